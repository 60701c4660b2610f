"""The laptop model on built-in synthetic heads: no download, and under 10 minutes on 2 cores.

    make demo

docs/quality.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("laptop")
    config.data.update(path="", synthetic=1500, crop=1.0)
    config.recipe.update(average_decay=0.99, decay_start=1000, decay_steps=600)
    config.stages.start = (0, 800)
    config.train.update(steps=1600, sample_every=800, checkpoint_every=800)
    return config
