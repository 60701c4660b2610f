"""The parser of models/faces.safetensors: 192 px, in under an hour on a CPU.

    python run_train.py --config configs/faces_parser.py [--config.data.path=DIRECTORY]

models/README.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config("parser")
    config.data.size = 256
    config.parser.resolution = 192
    config.augment.colour = 0.4
    config.fit.update(batch=6, decay_steps=2000)
    config.train.update(steps=2000, log_every=50, checkpoint_every=250, sample_every=2000)
    return config
