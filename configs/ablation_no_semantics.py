"""The demo without the semantic discriminator. The paper predicts worse geometry.

    python run_train.py --config configs/ablation_no_semantics.py

The model's label output is untrained. docs/quality.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("demo")
    config.loss.semantic_weight = 0.0
    return config
