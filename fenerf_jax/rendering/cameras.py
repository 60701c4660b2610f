"""A pinhole camera on the unit sphere that looks at the origin. y is up; the face looks along +z.

A pose is (yaw, pitch) in radians. Positive yaw moves the camera toward +x, and positive pitch up.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.config.schema import CameraConfig

FRONT_DIRECTION = (0.0, 0.0, -1.0)  # the viewing direction at the pose (0, 0)


class Rays(NamedTuple):
    origin: Array  # [..., 3]
    directions: Array  # [..., R, 3], of unit length, row by row from the top


def sample_pose(camera: CameraConfig, key: Array) -> Float[Array, "2"]:
    """Returns a pose from the training distribution, a centered Gaussian."""
    return jax.random.normal(key, (2,)) * jnp.array([camera.yaw_spread, camera.pitch_spread])


def get_tan_half_fov(camera: CameraConfig) -> float:
    """Returns half the image's width at a distance of 1."""
    return math.tan(math.radians(camera.fov_degrees) / 2)


def get_scene_half_extent(camera: CameraConfig) -> float:
    """Returns half the edge of the cube around the origin that reaches from near to far."""
    return max(1 - camera.near, camera.far - 1)


def cast_rays(
    camera: CameraConfig, resolution: int, pose: Float[Array, "2"], zoom: Array | float = 1.0
) -> Rays:
    """Returns one ray for each pixel. The outermost rays lie on the edges of the field of view."""
    eye, right, up = _compute_camera_axes(pose)
    half_width = get_tan_half_fov(camera)
    coordinates = jnp.linspace(-half_width, half_width, resolution) / zoom
    directions = coordinates[:, None] * right - coordinates[:, None, None] * up - eye
    directions = directions.reshape(-1, 3)
    return Rays(eye, directions / jnp.linalg.norm(directions, axis=-1, keepdims=True))


def project_points(
    camera: CameraConfig, resolution: int, pose: Float[Array, "2"], points: Float[Array, "*S 3"]
) -> tuple[Array, Array, Array]:
    """Returns each point's row and column in pixels, and its distance from the camera."""
    eye, right, up = _compute_camera_axes(pose)
    offset, center = points - eye, (resolution - 1) / 2
    scale = center / get_tan_half_fov(camera) / -(offset * eye).sum(-1)
    row = center - scale * (offset * up).sum(-1)
    column = center + scale * (offset * right).sum(-1)
    return row, column, jnp.linalg.norm(offset, axis=-1)


def compute_pixel_center_zoom(resolution: int, photo_resolution: int | float) -> float:
    """Returns the zoom that aligns a render's rays with the pixel centers of a downsampled photo.

    Rays span the image from edge to edge, so without it a face that is fitted at `resolution`
    would be too large at `photo_resolution`.
    """
    return (1 - 1 / photo_resolution) / (1 - 1 / resolution)


def compute_normals(camera: CameraConfig, depth: np.ndarray, zoom: float = 1.0) -> np.ndarray:
    """Returns a depth map's unit normals, in camera axes: right, up, and toward the camera."""
    coordinates = np.linspace(-1, 1, len(depth), dtype=np.float32) * get_tan_half_fov(camera) / zoom
    rays = np.stack(np.broadcast_arrays(coordinates, -coordinates[:, None], np.float32(-1)), -1)
    points = rays * (depth / np.linalg.norm(rays, axis=-1))[..., None]
    normals = np.cross(*np.gradient(points, axis=(0, 1)))
    return normals / np.linalg.norm(normals, axis=-1, keepdims=True)


def _compute_camera_axes(pose: Array) -> tuple[Array, Array, Array]:
    """Returns the camera's position, and its right and up vectors."""
    yaw, pitch = pose
    eye = jnp.stack([jnp.sin(yaw) * jnp.cos(pitch), jnp.sin(pitch), jnp.cos(yaw) * jnp.cos(pitch)])
    right = jnp.stack([jnp.cos(yaw), jnp.zeros_like(yaw), -jnp.sin(yaw)])
    return eye, right, jnp.cross(eye, right)
