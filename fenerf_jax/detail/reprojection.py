"""Renders a photo's head from another pose, by casting rays at its depth map."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from fenerf_jax.class_sets import MIRRORED_IDS
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.photo_detail import PhotoDetail
from fenerf_jax.rendering.cameras import cast_rays, compute_pixel_center_zoom, project_points

_RAY_GRID_SIZE = 64  # The depth is smooth, so its intersections are interpolated.
_RAY_STEPS = 20
_DEPTH_MARGIN = 0.03  # beyond the near and far limits
_MIN_MIRRORED_YAW = 0.1  # A more frontal photo shows both sides equally.
_EXPOSING_TURNS = (0.3, 0.6)  # in radians: over these, a view comes to see past the photo's outline


class _Intersections(NamedTuple):
    """Where a coarse grid of rays hits the depth map."""

    points: np.ndarray  # [n, n, 2]: (x, y) in the photo's crop, which spans 0..1
    depth: np.ndarray  # [n, n]: along each ray


def render_detail(
    camera: CameraConfig,
    detail: PhotoDetail,
    pose: tuple[float, float],
    resolution: int,
    zoom: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the fields of a `View`. At the photo's pose and size, they are its crop."""
    hits = _intersect_view(camera, detail, pose, zoom)
    rgba, labels, depth = _sample_canvas(detail, hits, resolution)
    if abs(detail.yaw) > _MIN_MIRRORED_YAW and (pose[0] - detail.yaw) * detail.yaw < 0:
        # The hidden side looks like the visible one, seen from the opposite yaw in a mirror.
        mirrored_hits = _intersect_view(camera, detail, (-pose[0], pose[1]), zoom)
        turn = pose[0] - detail.yaw
        weights = _compute_mirror_weights(hits, mirrored_hits, rgba[..., 3], turn)
        mirrored_rgba, mirrored_labels, _ = (
            x[:, ::-1] for x in _sample_canvas(detail, mirrored_hits, resolution)
        )
        weights *= mirrored_rgba[..., 3]
        rgba += weights[..., None] * (mirrored_rgba - rgba)
        labels = np.where(weights > 0.5, MIRRORED_IDS[mirrored_labels], labels)
    opacity = rgba[..., 3]
    return rgba[..., :3], labels, depth + (1 - opacity) * (camera.far - depth), opacity


def project_to_view(
    camera: CameraConfig, detail: PhotoDetail, pose: tuple[float, float], resolution: int
) -> np.ndarray:
    """Returns the (x, y) of each pixel of the photo's crop, in the pixels of a view from `pose`."""
    source_pose, depth = np.float32([detail.yaw, detail.pitch]), ops.crop_canvas(detail.depth)
    points = np.asarray(_project_depth(camera, depth, source_pose, np.float32(pose)))
    return _resize_points(points, detail.resolution) * resolution - 0.5


def _intersect_view(
    camera: CameraConfig, detail: PhotoDetail, pose: tuple[float, float], zoom: float
) -> _Intersections:
    source_pose = np.float32([detail.yaw, detail.pitch])
    if zoom == 1 and np.array_equal(source_pose, np.float32(pose)):
        depth = ops.resize_image(ops.crop_canvas(detail.depth), _RAY_GRID_SIZE)
        return _Intersections(_make_unit_grid(len(depth)), depth)
    hits = _intersect_rays(camera, detail.depth, source_pose, np.float32(pose), np.float32(zoom))
    return _Intersections(*jax.device_get(hits))


def _sample_canvas(
    detail: PhotoDetail, hits: _Intersections, resolution: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns (premultiplied RGBA, labels, depth) at `resolution`."""
    points = (_resize_points(hits.points, resolution) - 0.5) / ops.CANVAS_SCALE + 0.5
    foreground = detail.foreground
    if resolution < detail.resolution:  # Sampling alone would alias.
        foreground = ops.resize_image(foreground, ops.CANVAS_SCALE * resolution)
    rgba = ops.sample_image(foreground, points * len(foreground) - 0.5, cubic=True)
    labels = ops.sample_labels(detail.labels, points * len(detail.labels) - 0.5)
    return ops.to_float(rgba), labels, ops.resize_image(hits.depth, resolution)


def _compute_mirror_weights(
    hits: _Intersections, mirrored_hits: _Intersections, opacity: np.ndarray, turn: float
) -> np.ndarray:
    """Returns 1 where the photo is missing, or is stretched far more than its mirror image.

    Args:
        opacity: That of the photo's view, whose size the result has.
        turn: The yaw from the photo's pose to the view's.
    """
    slopes = (len(x.points) * np.gradient(x.points[..., 0], axis=1) for x in (hits, mirrored_hits))
    density, mirrored_density = (x.clip(0.01, 1) for x in slopes)
    side = ops.smoothstep(
        np.sign(turn) * np.linspace(-1, 1, len(density), dtype=np.float32), 0, 0.2
    )
    exposure = side * float(ops.smoothstep(np.array(abs(turn)), *_EXPOSING_TURNS))
    density = ops.blur_image(
        density * (1 - exposure * (1 - ops.resize_image(opacity, density.shape))), 1.5
    )
    advantage = ops.blur_image(mirrored_density, 1.5)[:, ::-1] / density.clip(0.01)
    weights = ops.smoothstep(density, 0.65, 0.4) * ops.smoothstep(advantage, 1.3, 1.8)
    return ops.resize_image(weights, opacity.shape)


def _make_unit_grid(size: int) -> np.ndarray:
    """Returns the (x, y) of the pixel centers of an image that spans 0..1."""
    return (ops.make_pixel_grid((size, size)) + 0.5) / size


def _resize_points(points: np.ndarray, size: int) -> np.ndarray:
    """Resizes the displacements, since resizing the points would clamp them at the edges."""
    return _make_unit_grid(size) + ops.resize_image(points - _make_unit_grid(len(points)), size)


@functools.partial(jax.jit, static_argnums=0)
def _intersect_rays(
    camera: CameraConfig, depth_map: Array, source_pose: Array, pose: Array, zoom: Array
) -> tuple[Float[Array, "n n 2"], Float[Array, "n n"]]:
    """Returns the fields of `_Intersections`: each ray's first crossing of `depth_map`."""
    zoom = zoom * compute_pixel_center_zoom(_RAY_GRID_SIZE, math.inf)
    origin, directions = cast_rays(camera, _RAY_GRID_SIZE, pose, zoom)

    def project(depths: Array) -> tuple[Array, Array, Array]:
        return project_points(camera, 2, source_pose, origin + depths[..., None] * directions)

    steps = jnp.linspace(camera.near - _DEPTH_MARGIN, camera.far + _DEPTH_MARGIN, _RAY_STEPS)
    *coordinates, distances = project(steps[:, None])
    indices = [((x - 0.5) / ops.CANVAS_SCALE + 0.5) * len(depth_map) - 0.5 for x in coordinates]
    penetration = distances - map_coordinates(depth_map, indices, order=1, mode="nearest")
    # The fraction of each step that the ray travels, up to and including its first crossing.
    before, after = penetration[:-1], penetration[1:]
    fractions = jnp.where(after > 0, before / jnp.minimum(before - after, -1e-9), 1).clip(0, 1)
    is_reached = jax.lax.cummax(before, axis=0) <= 0
    depths = steps[0] + (steps[1] - steps[0]) * (is_reached * fractions).sum(0)
    rows, columns, _ = project(depths)
    shape = (_RAY_GRID_SIZE, _RAY_GRID_SIZE)
    return jnp.stack([columns, rows], -1).reshape(*shape, 2), depths.reshape(shape)


@functools.partial(jax.jit, static_argnums=0)
def _project_depth(
    camera: CameraConfig, depth: Array, source_pose: Array, pose: Array
) -> Float[Array, "n n 2"]:
    """Returns the (x, y), in 0..1, at which `pose` sees each pixel of the crop's `depth`."""
    zoom = compute_pixel_center_zoom(len(depth), math.inf)
    origin, directions = cast_rays(camera, len(depth), source_pose, zoom)
    rows, columns, _ = project_points(camera, 2, pose, origin + depth.reshape(-1, 1) * directions)
    return jnp.stack([columns, rows], -1).reshape(*depth.shape, 2)
