"""Systematic importance sampling without replacement."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_REDISTRIBUTION_STEPS = 4  # Each gives the probability above 1 to the remaining items.


def sample_systematic(
    importance: Float[Array, " N"], count: int, sampling_offset: Float[Array, ""]
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Returns indices and weights whose weighted sum is an unbiased estimate of the full sum.

    Inclusion probabilities are proportional to `importance`, and capped at 1. A weight is the
    inverse of its item's probability, or 0 for a slot that no item fills.

    Args:
        importance: Non-negative. N is at most 2^26, and at most 1,000 times `count`.
        count: The number of slots.
        sampling_offset: Uniform in [0, 1). It is the only source of randomness.
    """
    # Quantize probabilities to int32: a float32 cumsum loses small values.
    quantization_scale = min(2**16, 2**30 // count)
    # Reserve room for rounding every probability up, and for the rounding errors of the sums.
    budget = (count - len(importance) / quantization_scale) * (1 - 1e-4)

    importance = importance / (importance.max() + 1e-30)
    probabilities = jnp.zeros_like(importance)
    for _ in range(_REDISTRIBUTION_STEPS):
        is_capped = probabilities >= 1
        scale = (budget - is_capped.sum()) / (jnp.where(is_capped, 0, importance).sum() + 1e-20)
        probabilities = jnp.where(is_capped, 1, importance * scale).clip(0, 1)

    quantized_probabilities = jnp.ceil(probabilities * quantization_scale).astype(jnp.int32)
    cdf = jnp.cumsum(quantized_probabilities)
    offset = (sampling_offset * quantization_scale).astype(jnp.int32)
    positions = jnp.arange(count) * quantization_scale + offset
    indices = jnp.searchsorted(cdf, positions, side="right").clip(max=len(importance) - 1)
    weights = quantization_scale / jnp.maximum(quantized_probabilities[indices], 1)
    return indices, jnp.where(positions < cdf[-1], weights, 0)
