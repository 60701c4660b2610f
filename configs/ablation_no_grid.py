"""The demo without the feature grid. The paper predicts a weaker effect of the texture code.

    python run_train.py --config configs/ablation_no_grid.py

docs/quality.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("demo")
    config.generator.grid_size = 0
    return config
