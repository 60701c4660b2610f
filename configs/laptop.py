"""A small model of real faces on black, for a CPU: under 15 minutes on 2 cores.

    python run_train.py --config configs/laptop.py [--config.data.path=DIRECTORY]

docs/quality.md has its results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.generator.update(
        code_size=64,
        mapping_width=64,
        mapping_layers=8,
        mapping_norm=0.5,
        width=64,
        shape_layers=4,
        texture_layers=2,
        label_layers=1,
        label_channels=18,
        grid_size=16,
        grid_channels=8,
    )
    config.discriminator.widths = (24, 32, 48, 64, 64)
    config.data.update(size=64, background="black", soft_labels=True)
    config.loss.update(pose_error="squared", pose_weight=5.0, semantic_weight=0.25, top_k_floor=1.0)
    config.recipe.update(
        adam_beta2=0.99,
        average_decay=0.995,
        mapping_rate_scale=0.1,
        density_rate_scale=15.0,
        noise_steps=300,
        fade_steps=150,
        decay_start=2200,
        decay_steps=2300,
    )
    config.stages.update(
        start=(0, 1500),
        resolution=(16, 32),
        batch=8,
        samples=12,
        backward_share=(1 / 4, 1 / 5),
        generator_rate=(6e-4, 2.5e-4),
        image_rate=1e-3,
        semantic_rate=1e-3,
    )
    config.train.update(steps=4500, log_every=50)
    return config
