"""The face parser, from a pretrained ResNet-18: under 20 minutes on 2 cores.

    python run_train.py --config configs/parser.py [--config.data.path=DIRECTORY]

docs/benchmarks.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config("parser")
    config.data.size = 160  # Above the input resolution, because augmentation resamples.
    config.fit.update(batch=8, decay_steps=3200)
    config.train.update(steps=3200, log_every=50, checkpoint_every=500, sample_every=1000)
    return config
