"""Trilinear look-up in the learned feature grid, the paper's coordinate embedding."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_CORNERS = np.array(list(np.ndindex(2, 2, 2)), np.int32)


def interpolate_grid(
    grid: Float[Array, "res res res C"], points: Float[Array, "*S 3"]
) -> Float[Array, "*S C"]:
    """Returns the features at `points`.

    The grid is indexed [x, y, z], has its corner cells at ±1, and is zero outside.
    """
    resolution = len(grid)
    position = (points[..., None, :] + 1) * ((resolution - 1) / 2)
    cell = jnp.floor(position).astype(jnp.int32) + _CORNERS
    is_inside = (cell >= 0) & (cell < resolution)
    fraction = position - jnp.floor(position)
    axis_weights = jnp.where(is_inside, jnp.where(_CORNERS, fraction, 1 - fraction), 0)
    cell = cell.clip(0, resolution - 1)
    row = (cell[..., 0] * resolution + cell[..., 1]) * resolution + cell[..., 2]
    corners = grid.reshape(resolution**3, -1).at[row].get(mode="promise_in_bounds")
    weights = axis_weights[..., 0] * axis_weights[..., 1] * axis_weights[..., 2]
    # On a CPU, eight additions fuse with the look-up. A reduction does not, and is 5 times slower.
    return functools.reduce(jnp.add, (corners[..., i, :] * weights[..., i, None] for i in range(8)))
