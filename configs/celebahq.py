"""The paper's run on CelebAMask-HQ as downloaded. These are the defaults of every key.

    python run_train.py --config configs/celebahq.py

This preset has not been trained to completion. The authors report 2 days on 8 V100s.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    return paper_config()
