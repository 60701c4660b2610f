"""The encoders of models/faces.safetensors, in minutes on 2 cores.

    python run_train.py --config configs/faces_encoder.py [--config.model=MODEL]

Train the `faces` preset first.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("laptop_encoder")
    config.model = "runs/faces"
    config.fit.decay_steps = 1000
    config.train.update(steps=1000, sample_every=1000)
    return config
