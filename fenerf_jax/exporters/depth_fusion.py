"""Fuses a face's rendered depth maps into a truncated signed distance (Curless and Levoy, 1996).

The field itself does not define a surface: no density threshold suits every model, and label
logits are trained, and edited, only as sums along rays. So the surface comes from the renders.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import ndimage

from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.exporters.isosurface import ImplicitFunction
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View
from fenerf_jax.rendering import cameras
from fenerf_jax.utils.chunking import map_in_host_chunks

# Yaw and pitch, in standard deviations of the training poses.
_NORMALIZED_POSES = ((0, 0), (-1.7, 0), (1.7, 0), (0, -1.7), (0, 1.7))
_TRUNCATION = 0.35  # of the scene's half extent; covers how far a diffuse face's views disagree
_SILHOUETTE_GAIN = 3.0  # depth per unit of distance from the silhouette, where rays are grazing
_OCCLUDED_WEIGHT = 0.02  # relative to a view in which the point is visible
_FRUSTUM_FADE = 0.05  # of the image's width
_BACK_RESOLUTION = 40
_BACK_OPTICAL_DEPTH = math.log(2) / 2
_CHUNK_SIZE = 2**15

_cast_rays = jax.jit(cameras.cast_rays, static_argnums=(0, 1))


class _DepthMap(NamedTuple):
    """One view's inputs to the fusion, [H, W] each."""

    depth: np.ndarray
    foreground_depth: np.ndarray  # on the background, that of the nearest foreground pixel
    silhouette_distance: np.ndarray  # in world units, negative on the background
    weight: np.ndarray


def get_view_poses(camera: CameraConfig) -> np.ndarray:
    """Returns the poses [5, 2] of the cameras: front, left, right, below and above."""
    pose_std = camera.yaw_spread, camera.pitch_spread
    return np.multiply(_NORMALIZED_POSES, pose_std, dtype=np.float32)


def fuse_views(model: Model, face: Face, views: list[View]) -> ImplicitFunction:
    """Returns the signed distance in the scene's cube, given the renders at `get_view_poses`."""
    camera = model.config.camera
    depth_maps = [_make_depth_map(camera, view) for view in views]
    stacked = jax.tree.map(lambda *maps: np.stack(maps, dtype=np.float32), *depth_maps)
    inputs = jax.device_put((stacked, _compute_back_depth(model, face)))
    evaluate = functools.partial(_compute_signed_distance, camera, *inputs)
    return lambda points: map_in_host_chunks(evaluate, points.astype(np.float32), _CHUNK_SIZE)


def _make_depth_map(camera: CameraConfig, view: View) -> _DepthMap:
    """Returns a render's depth, silhouette and weights."""
    # An edit can leave unlabeled pixels between two classes. They are not holes in the surface.
    foreground = ndimage.binary_fill_holes(view.labels > 0)
    if not foreground.any():
        ones = np.ones_like(view.depth)
        return _DepthMap(view.depth, view.depth, -ones, ones)
    outside, nearest = ndimage.distance_transform_edt(~foreground, return_indices=True)
    inside = ndimage.distance_transform_edt(foreground) if outside.any() else len(foreground)
    pixel_distance = ndimage.gaussian_filter(np.where(foreground, inside - 0.5, 0.5 - outside), 1)
    pixel_size = 2 * cameras.get_tan_half_fov(camera) / (len(foreground) - 1)
    depth = view.depth[tuple(nearest)]
    # Depth is unreliable at grazing angles, and across the edges of occluders.
    cosine = cameras.compute_normals(camera, depth)[..., 2].clip(0.1)
    weight = ndimage.gaussian_filter(cosine, len(foreground) / 64)
    return _DepthMap(view.depth, depth, pixel_size * pixel_distance, weight)


def _compute_back_depth(model: Model, face: Face) -> np.ndarray:
    """Returns the depth [H, W] at which the density ends, along the front camera's rays.

    No render shows the back of the head, so the empty space behind it would otherwise be solid.
    """
    camera = model.config.camera
    depths, step = np.linspace(camera.near, camera.far, _BACK_RESOLUTION, retstep=True)
    rays = jax.device_get(_cast_rays(camera, _BACK_RESOLUTION, np.zeros(2, np.float32)))
    points = rays.origin + depths[::-1, None] * rays.directions[:, None]
    optical_depth = step * model.query(face, points).density
    remaining = _BACK_OPTICAL_DEPTH - (optical_depth.cumsum(-1) - optical_depth)
    empty_steps = (remaining / (optical_depth + 1e-9)).clip(0, 1).sum(-1)
    back_depth = (camera.far - step * (empty_steps - 1)).reshape(_BACK_RESOLUTION, -1)
    # The dilation keeps this coarse map from cutting into the silhouette.
    return ndimage.gaussian_filter(ndimage.maximum_filter(back_depth, 3), 1).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _compute_signed_distance(
    camera: CameraConfig,
    depth_maps: _DepthMap,
    back_depth: Float[Array, "H W"],
    normalized_points: Float[Array, "N 3"],
) -> Float[Array, " N"]:
    """Returns the views' weighted mean distance behind the surface, truncated to [-1, 1]."""
    half_extent, resolution = cameras.get_scene_half_extent(camera), depth_maps.depth.shape[-1]
    points, truncation = half_extent * normalized_points, _TRUNCATION * half_extent

    project = functools.partial(cameras.project_points, camera, resolution, points=points)
    row, column, point_depth = jax.vmap(project)(jnp.asarray(get_view_poses(camera)))
    pixels = jnp.stack([row, column], 1) / (resolution - 1)  # [view, 2, N]
    samples = jax.tree.map(lambda maps: jax.vmap(_sample_image)(maps, pixels), depth_maps)
    frustum_margin = 0.5 / (resolution - 1) + jnp.minimum(pixels, 1 - pixels).min(1)
    silhouette = _SILHOUETTE_GAIN * samples.silhouette_distance / truncation
    distance = jnp.minimum((point_depth - samples.foreground_depth) / truncation, silhouette)

    # A view has no information outside its frustum, or far behind anything opaque. That includes
    # unlabeled pixels, whose rays would otherwise cut tunnels through the head.
    occlusion = (point_depth - samples.depth).clip(0) / truncation
    weight = samples.weight * (jnp.exp(-jnp.square(2 * occlusion)) + _OCCLUDED_WEIGHT)
    weight *= (frustum_margin / _FRUSTUM_FADE).clip(0, 1).at[0].set(1)
    fused = (weight * distance.clip(-1, 1)).sum(0) / weight.sum(0)

    # The back never comes within `truncation` of the front, where it would open a hole.
    back = (_sample_image(back_depth, pixels[0]) - point_depth[0]) / truncation
    back = jnp.maximum(back, 1 - distance[0])
    # The front view's frustum and silhouette clip the mesh.
    frustum = frustum_margin[0] * 2 * cameras.get_tan_half_fov(camera) / truncation
    return jnp.stack([fused, back, frustum, silhouette[0]]).min(0).clip(-1, 1)


def _sample_image(image: Float[Array, "H W"], pixels: Float[Array, "2 N"]) -> Float[Array, " N"]:
    """Returns bilinear samples at rows and columns that are normalized to [0, 1]."""
    indices = jnp.unstack(pixels * (len(image) - 1))
    return jax.scipy.ndimage.map_coordinates(image, indices, order=1, mode="nearest")
