"""The paper's run on FFHQ, with its wider poses. FFHQ has no masks: see data/README.md.

    python run_train.py --config configs/ffhq.py

This preset has not been trained.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.path = "data/ffhq"
    config.camera.update(yaw_spread=0.4, pitch_spread=0.2)
    return config
