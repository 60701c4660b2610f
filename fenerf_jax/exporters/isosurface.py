"""Extracts the zero level set of a function by marching cubes, one slab of voxels at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage
from skimage import measure

# Maps points [N, 3] in [-1, 1] to values [N] in [-1, 1], which are positive inside the surface.
type ImplicitFunction = Callable[[np.ndarray], np.ndarray]

_SLAB_VOXEL_COUNT = 2**22
_BLOCK_SIZE = 4  # voxels along each axis
_MIN_MAGNITUDE = 1e-3  # keeps each vertex strictly between two voxels, also in float32


def extract_isosurface(
    function: ImplicitFunction, resolution: int, exact: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices [V, 3] and counterclockwise triangles [T, 3] of a closed surface.

    Both are empty if `function` is nowhere positive.

    Args:
        resolution: Voxels along each axis of the cube from -1 to 1, which clips the surface.
        exact: Whether to evaluate every voxel, instead of only the blocks near the surface.
    """
    vertices, triangles, vertex_count = [np.empty((0, 3))], [np.empty((0, 3), int)], 0
    for start, slab in _iterate_slabs(function, resolution, exact):
        if slab.max() > 0:
            slab_vertices, slab_triangles, _, _ = measure.marching_cubes(
                slab, 0, gradient_direction="ascent"
            )
            vertices.append(slab_vertices + np.array([start, -1.0, -1.0]))
            triangles.append(slab_triangles + vertex_count)
            vertex_count += len(slab_vertices)
    merged, vertex_ids = _merge_vertices(np.concatenate(vertices), resolution)
    return _normalize_indices(merged, resolution), vertex_ids[np.concatenate(triangles)]


def _iterate_slabs(
    function: ImplicitFunction, resolution: int, exact: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each slab's first x index and its values. Consecutive slabs share one plane.

    The volume has a negative border, at the indices -1 and `resolution`, which closes the surface.
    """
    block_signs = _classify_blocks(function, resolution)
    block_ids = np.arange(resolution) // _BLOCK_SIZE
    thickness = max(_SLAB_VOXEL_COUNT // resolution**2, 1)
    shared_plane = np.full((1, resolution + 2, resolution + 2), -1, np.float32)
    for start in range(0, resolution, thickness):
        values = block_signs[np.ix_(block_ids[start : start + thickness], block_ids, block_ids)]
        selected = (values == 0) | exact
        indices = np.argwhere(selected) + np.array([start, 0, 0])
        samples = function(_normalize_indices(indices, resolution))
        values[selected] = np.where(abs(samples) < _MIN_MAGNITUDE, -_MIN_MAGNITUDE, samples)
        is_last = start + thickness >= resolution
        values = np.pad(values, ((0, int(is_last)), (1, 1), (1, 1)), constant_values=-1)
        yield start - 1, np.concatenate([shared_plane, values])
        shared_plane = values[-1:]


def _classify_blocks(function: ImplicitFunction, resolution: int) -> np.ndarray:
    """Returns 1 for each block inside the surface, -1 outside it, and 0 near it."""
    shape = (-(-resolution // _BLOCK_SIZE),) * 3
    centers = _BLOCK_SIZE * np.indices(shape).reshape(3, -1).T + (_BLOCK_SIZE - 1) / 2
    inside = function(_normalize_indices(centers, resolution)).reshape(shape) > 0
    all_inside = ndimage.minimum_filter(inside, 3, mode="constant")
    return all_inside.astype(np.float32) - ~ndimage.maximum_filter(inside, 3)


def _merge_vertices(vertices: np.ndarray, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unique vertices, and the index among them of each input vertex.

    A vertex is identified by the grid edge or cell that contains it, which rounding cannot change.
    """
    doubled_indices = (np.floor(vertices) + np.ceil(vertices)).astype(int) + 2
    keys = np.ravel_multi_index(tuple(doubled_indices.T), (2 * resolution + 3,) * 3)
    _, first_indices, vertex_ids = np.unique(keys, return_index=True, return_inverse=True)
    return vertices[first_indices], vertex_ids


def _normalize_indices(indices: np.ndarray, resolution: int) -> np.ndarray:
    """Returns voxel indices as coordinates from -1 to 1."""
    return indices * (2 / (resolution - 1)) - 1
