"""The paper's two encoders, for a `celebahq` model or an imported one.

    python run_train.py --config configs/celebahq_encoder.py [--config.model=MODEL]

This preset has not been trained. The paper gives no schedule, so this one is the project's choice.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config("encoder")
    config.model = "runs/celebahq"
    config.encoder.update(widths=(64, 128, 256, 512), width=256, head_width=512)
    config.fit.update(rate=3e-4, warmup_steps=500, decay_steps=50_000, pretrained_rate_scale=0.5)
    config.train.steps = 50_000
    return config
