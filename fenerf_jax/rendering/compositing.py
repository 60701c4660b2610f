"""Alpha compositing of a ray's samples (NeRF, equation 3), for colors and labels alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fenerf_jax.nets.field import FieldValues

_LAST_DELTA = 1e10


class RenderOutput(NamedTuple):
    """Weighted sums along rays. Every field is zero where a ray has no density."""

    rgb: Array  # [..., 3]
    logits: Array  # [..., K]
    depth: Array
    opacity: Array
    solidity: Array  # the opacity without the last sample, whose infinite delta makes a backdrop


def compute_deltas(depths: Float[Array, " S"]) -> Float[Array, " S"]:
    """Returns the distance from each sample to the next one along the ray."""
    return jnp.where(_compute_precedence(depths), depths - depths[:, None], _LAST_DELTA).min(-1)


def compute_alpha_weights(
    depths: Float[Array, " S"], density: Float[Array, " S"]
) -> Float[Array, " S"]:
    """Returns each sample's alpha times its transmittance.

    Args:
        depths: In any order. Rays are short, so comparing every pair is faster than sorting.
        density: Before the ReLU.
    """
    optical_depth = jax.nn.relu(density) * compute_deltas(depths)
    depth_in_front = jnp.where(_compute_precedence(depths), optical_depth[:, None], 0).sum(0)
    return -jnp.expm1(-optical_depth) * jnp.exp(-depth_in_front)


def composite_samples(depths: Float[Array, " S"], values: FieldValues) -> RenderOutput:
    """Returns one ray's outputs."""
    weights = compute_alpha_weights(depths, values.density)
    return RenderOutput(
        rgb=(weights[:, None] * values.rgb).sum(0),
        logits=(weights[:, None] * values.logits).sum(0),
        depth=(weights * depths).sum(),
        opacity=weights.sum(),
        solidity=jnp.where(depths < depths.max(), weights, 0).sum(),
    )


def _compute_precedence(depths: Float[Array, " S"]) -> Bool[Array, "S S"]:
    """Returns whether sample i comes before sample j, at [i, j]. Ties go by index."""
    index = jnp.arange(len(depths))
    # Exclude the diagonal: XLA may compute a depth twice and round the copies differently.
    is_other, is_later = index != index[:, None], index > index[:, None]
    return is_other & jnp.where(is_later, depths >= depths[:, None], depths > depths[:, None])
