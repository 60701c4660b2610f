"""The generator of models/faces.safetensors: 64 px faces on black, in about two hours on one core.

    python run_train.py --config configs/faces.py [--config.data.path=DIRECTORY]

models/README.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import preset


def get_config() -> ConfigDict:
    config = preset("laptop")
    config.generator.update(mapping_width=128, mapping_layers=6, shape_layers=5, grid_size=32)
    config.discriminator.widths = (16, 32, 48, 64, 64, 64)
    config.loss.feature_resolution = 64
    config.recipe.update(
        average_decay=0.997, grid_rate_scale=8.0, decay_start=5500, decay_steps=1400
    )
    config.stages.update(
        start=(0, 1500, 5500),
        resolution=(16, 32, 64),
        backward_share=(1 / 3, 1 / 5, 1 / 12),
        generator_rate=(6e-4, 2.5e-4, 2e-4),
        feature_weight=(0.0, 1.0, 1.0),
    )
    config.train.update(steps=7350, checkpoint_every=500, sample_every=500)
    return config
