"""A face's occupancy grid, with which many views of one shape skip its empty space."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets.field import ModulatedLayers, evaluate_trunk
from fenerf_jax.rendering.cameras import get_scene_half_extent
from fenerf_jax.utils.chunking import map_in_chunks

GRID_RESOLUTION = 64


def compute_occupancy_grid(
    camera: CameraConfig, backend_config: BackendConfig, layers: ModulatedLayers
) -> Bool[Array, "res res res"]:
    """Returns whether each cell of the scene's cube may hold density, judged by its corners."""
    half_extent = get_scene_half_extent(camera)
    coordinates = jnp.linspace(-half_extent, half_extent, GRID_RESOLUTION + 1)
    points = jnp.stack(jnp.meshgrid(coordinates, coordinates, coordinates, indexing="ij"), -1)
    density = map_in_chunks(
        lambda chunk: evaluate_trunk(layers, chunk, backend_config.precision)[1][:, 0],
        points.reshape(-1, 3),
        backend_config.chunk_size,
    ).reshape(*points.shape[:3], 1)
    max_density, min_density = nn.max_pool(density, (2, 2, 2)), -nn.max_pool(-density, (2, 2, 2))
    # The raw density is smooth, so half its range over the corners bounds its overshoot inside.
    return (max_density + (max_density - min_density) / 2 > 0)[..., 0]


def is_occupied(
    camera: CameraConfig, occupancy: Bool[Array, "res res res"], points: Float[Array, "*N 3"]
) -> Bool[Array, "*N"]:
    """Returns the occupancy at `points`. Points outside the grid count as occupied."""
    position = (points / get_scene_half_extent(camera) + 1) * (GRID_RESOLUTION / 2)
    cell = jnp.floor(position).astype(jnp.int32)
    return ((cell < 0) | (cell >= GRID_RESOLUTION)).any(-1) | occupancy[jnp.unstack(cell, axis=-1)]
