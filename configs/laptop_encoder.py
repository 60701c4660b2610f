"""Encoders for the `laptop` model: minutes on 2 cores.

    python run_train.py --config configs/laptop_encoder.py [--config.model=MODEL]

docs/benchmarks.md has their results.
"""

from ml_collections import ConfigDict

from fenerf_jax.config.loading import paper_config


def get_config() -> ConfigDict:
    config = paper_config("encoder")
    config.model = "runs/laptop"
    config.data.size = 64
    config.encoder.update(resolution=64, widths=(16, 32, 64), width=32, head_width=128)
    # LPIPS would cost more than the rest of the step.
    config.loss.update(resolution=32, backward_share=1 / 8, perceptual_weight=0.0, pixel_weight=4.0)
    config.fit.update(batch=8, rate=1.5e-3, decay_steps=2400, pretrained="")
    config.train.update(steps=2400, log_every=50, sample_every=1200)
    return config
