"""A mid-size generator of 128 px faces on black, for one GPU.

    python run_train.py --config configs/faces_gpu.py [--config.data.path=DIRECTORY]

This preset has not been trained.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.generator.update(
        code_size=128,
        mapping_width=256,
        mapping_layers=6,
        mapping_norm=0.5,
        width=128,
        label_layers=1,
        label_channels=18,
        grid_size=48,
        grid_channels=16,
    )
    config.discriminator.widths = (64, 64, 128, 160, 192, 192, 192)
    config.data.update(background="black", soft_labels=True)
    config.loss.update(
        pose_error="squared", pose_weight=5.0, semantic_weight=0.25, top_k_floor=1.0, r1_weight=0.5
    )
    config.recipe.update(
        adam_beta2=0.99,
        average_decay=0.998,
        mapping_rate_scale=0.15,
        density_rate_scale=10.0,
        grid_rate_scale=15.0,
        noise_steps=800,
        fade_steps=800,
        augment=0.5,
    )
    config.stages.update(
        start=(0, 6000, 22_000),
        resolution=(32, 64, 128),
        batch=(32, 32, 16),
        samples=24,
        backward_share=(1 / 3, 1 / 8, 1 / 12),
        generator_rate=(2e-4, 1.2e-4, 7e-5),
        image_rate=(5e-4, 3.5e-4, 2.5e-4),
        semantic_rate=(5e-4, 3.5e-4, 2e-4),
        feature_weight=(0.0, 1.0, 1.5),
    )
    config.compute.chunk = 2**21
    config.train.update(steps=100_000, log_every=200, checkpoint_every=4000, sample_every=4000)
    return config
