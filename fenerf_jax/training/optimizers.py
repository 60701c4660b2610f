"""The optimizers. Each parameter's learning rate scale is applied by `PackedParams`.

A transformation's index in its chain is part of the checkpoint keys.
"""

import optax
from jaxtyping import Array

from fenerf_jax.config.runs import FitConfig
from fenerf_jax.config.schema import RecipeConfig

_SUPERVISED_CLIP_NORM = 1.0
_MIN_LEARNING_RATE_FRACTION = 0.01


def create_gan_optimizer(
    recipe: RecipeConfig, learning_rate: Array | float
) -> optax.GradientTransformation:
    """Returns clipped Adam with beta1 = 0, which equals this RMSProp and stores no momentum."""
    return optax.chain(
        optax.clip_by_global_norm(recipe.clip_norm),
        optax.scale_by_rms(recipe.adam_beta2, eps_in_sqrt=False, bias_correction=True),
        optax.scale_by_learning_rate(learning_rate),
    )


def create_supervised_optimizer(fit: FitConfig) -> optax.GradientTransformation:
    """Returns clipped AdamW with a linear warm-up and a cosine decay."""
    min_learning_rate = fit.rate * _MIN_LEARNING_RATE_FRACTION
    decay_steps = max(fit.decay_steps, fit.warmup_steps + 1)
    schedule = optax.warmup_cosine_decay_schedule(
        min_learning_rate, fit.rate, fit.warmup_steps, decay_steps, min_learning_rate
    )
    return optax.chain(
        optax.clip_by_global_norm(_SUPERVISED_CLIP_NORM),
        optax.adamw(schedule, b2=0.99, weight_decay=fit.weight_decay),
    )
