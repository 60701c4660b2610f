"""A polynomial sine. Its argument is in turns, so range reduction is one rounding."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The odd polynomial of degree 11 nearest to sin(2 pi x) on [-1/2, 1/2]; its error is under 1e-7.
_COEFFICIENTS = (6.283182793, -41.34141938, 81.59613849, -76.57968507, 41.20373129, -12.26884019)


@jax.custom_jvp
def fast_sine(turns: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns sin(2 pi turns)."""
    x = turns - jnp.round(turns)
    square, total = x * x, jnp.asarray(_COEFFICIENTS[-1], x.dtype)
    for coefficient in _COEFFICIENTS[-2::-1]:
        total = total * square + coefficient
    return x * total


@fast_sine.defjvp
def _differentiate_sine(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return fast_sine(primals[0]), math.tau * fast_sine(primals[0] + 0.25) * tangents[0]
