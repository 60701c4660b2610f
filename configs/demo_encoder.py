"""Encoders for the `demo` model: no download, and minutes on 2 cores.

    python run_train.py --config configs/demo_encoder.py

Train the `demo` preset first.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("laptop_encoder")
    config.model = "runs/demo"
    config.data.update(path="", synthetic=1500)
    config.fit.decay_steps = 800
    config.train.update(steps=800, sample_every=400, checkpoint_every=400)
    return config
