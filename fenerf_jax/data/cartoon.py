"""A procedural cartoon head, made of ellipsoids with a painted face, and its ray tracer.

Lengths are in hundredths of the camera's distance, so that the image spans about ±10.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS

_UNIT = 0.01
_EYE_HEIGHT = 1.0
# In the plane of symmetry, so that mirrored images have the same distribution.
_LIGHT_DIRECTION = np.array([0.0, 0.45, 0.89], np.float32)

_SKIN_TONES = np.array(
    [[1.0, 0.87, 0.76], [0.95, 0.74, 0.57], [0.76, 0.53, 0.36], [0.52, 0.34, 0.23]]
)
_HAIR_COLORS = [
    (0.24, 0.19, 0.2),
    (0.42, 0.25, 0.14),
    (0.95, 0.77, 0.36),
    (0.8, 0.36, 0.14),
    (0.75, 0.75, 0.78),
]
_IRIS_COLORS = [(0.3, 0.17, 0.08), (0.15, 0.4, 0.7), (0.18, 0.45, 0.25)]


class HeadShape(NamedTuple):
    """The parameters that determine a head's geometry and mask."""

    width: float
    height: float
    cheek_scale: float
    eye_offset: float
    eye_size: float
    brow_lift: float
    nose_size: float
    mouth_width: float
    mouth_opening: float
    ear_size: float
    hairline: float
    parting: float
    hair_volume: float
    hair_length: float  # 0 for short hair
    has_glasses: bool


class HeadColors(NamedTuple):
    """RGB albedos in [0, 1]."""

    skin: np.ndarray
    hair: np.ndarray
    iris: np.ndarray
    lips: np.ndarray
    glasses: np.ndarray
    cloth: np.ndarray


def sample_head_shape(rng: np.random.Generator) -> HeadShape:
    """Returns a random shape. The order of the samples determines what each seed gives."""
    return HeadShape(
        width=rng.uniform(5.3, 6.3),
        height=rng.uniform(6.6, 7.3),
        cheek_scale=rng.uniform(0.84, 0.97),
        eye_offset=rng.uniform(2.2, 2.6),
        eye_size=rng.uniform(1.05, 1.35),
        brow_lift=rng.uniform(0.6, 1.0),
        nose_size=rng.uniform(0.85, 1.25),
        mouth_width=rng.uniform(1.9, 2.7),
        mouth_opening=max(rng.uniform(-0.6, 1.2), 0.0),
        ear_size=rng.uniform(1.2, 1.6),
        hairline=rng.uniform(4.2, 5.5),
        parting=rng.uniform(-2.5, 2.5),
        hair_volume=rng.uniform(0.6, 1.4),
        hair_length=rng.uniform(6.0, 8.5) if rng.random() < 0.45 else 0.0,
        has_glasses=rng.random() < 0.2,
    )


def sample_head_colors(rng: np.random.Generator) -> HeadColors:
    """Returns random colors, with the skin interpolated between the reference tones."""
    tone = rng.uniform(0, len(_SKIN_TONES) - 1)
    tone_indices = range(len(_SKIN_TONES))
    skin = np.array([np.interp(tone, tone_indices, channel) for channel in _SKIN_TONES.T])
    return HeadColors(
        skin=skin,
        hair=rng.choice(_HAIR_COLORS) * rng.uniform(0.9, 1.05),
        iris=rng.choice(_IRIS_COLORS),
        lips=skin * [0.92, 0.45, 0.52] * rng.uniform(0.85, 1.05),
        glasses=rng.uniform(0.05, 0.4, 3),
        cloth=rng.uniform(0.2, 0.9, 3),
    )


class _GBuffer:
    """The depth, class, albedo and shading of the nearest surface so far along each ray."""

    def __init__(self, origin: np.ndarray, directions: np.ndarray) -> None:
        self.origin, self.directions = origin[:, None], np.ascontiguousarray(directions.T)
        self.depth = np.full(len(directions), np.inf, np.float32)
        self.labels = np.zeros(len(directions), np.uint8)
        self.albedo = np.zeros_like(directions)
        self.shading = np.ones_like(self.depth)

    def get_surface_points(self) -> np.ndarray:
        """Returns the hit points as [3, rays], with the origin for rays that hit nothing."""
        return self.origin + np.where(self.labels > 0, self.depth, 0) * self.directions

    def paint_rays(self, rays: np.ndarray, class_name: str, color: np.typing.ArrayLike) -> None:
        """Sets the class and albedo of `rays`, which is an index array or a boolean mask."""
        self.labels[rays], self.albedo[rays] = CLASS_IDS[class_name], color

    def add_ellipsoid(
        self,
        center: tuple[float, float, float],
        radii: tuple[float, float, float],
        class_name: str,
        color: np.ndarray,
        is_surface: Callable[..., np.ndarray] | None = None,
    ) -> None:
        """Draws an axis-aligned ellipsoid with a depth test and diffuse shading.

        Args:
            is_surface: Maps (x, y, z) to whether that point is drawn. The result is an open
                shell, so its back faces are drawn too.
        """
        offset, scale = (np.array(vector, np.float32)[:, None] for vector in (center, radii))
        # In these coordinates the ellipsoid is the unit sphere.
        origin, directions = (self.origin - offset) / scale, self.directions / scale
        squared_norm = np.square(directions).sum(0)
        closest_depth = -(origin * directions).sum(0) / squared_norm
        squared_distance = np.square(origin + closest_depth * directions).sum(0)
        hits = np.flatnonzero(squared_distance < 1)
        half_chord = np.sqrt((1 - squared_distance[hits]) / squared_norm[hits])
        for sign in (-1, 1) if is_surface else (-1,):
            depth = closest_depth[hits] + sign * half_chord
            points = self.origin + depth * self.directions[:, hits]
            visible = (depth < self.depth[hits]) & (is_surface(*points) if is_surface else True)
            normals = -sign * (points[:, visible] - offset) / scale**2
            cosine = (_LIGHT_DIRECTION[:, None] * normals).sum(0) / np.linalg.norm(normals, axis=0)
            rays = hits[visible]
            self.depth[rays], self.shading[rays] = depth[visible], 0.72 + 0.3 * cosine
            self.paint_rays(rays, class_name, color)


def trace_rays(
    shape: HeadShape, colors: HeadColors, origin: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each ray's (RGB, class id, depth). Rays and depths are in world coordinates."""
    buffer = _GBuffer(origin / _UNIT, directions)
    width, height, skin = shape.width, shape.height, colors.skin
    buffer.add_ellipsoid((0, 0.6, 0), (width, height, 6.0), "skin", skin)
    jaw_radii = (width * shape.cheek_scale, height - 1.9, 5.3)
    buffer.add_ellipsoid((0, -1.6, 0.5), jaw_radii, "skin", skin)
    _paint_face(buffer, shape, colors)

    nose_radii = (shape.nose_size, 1.05 * shape.nose_size, 1.5 * shape.nose_size)
    buffer.add_ellipsoid((0, -1.0, 5.9), nose_radii, "nose", skin * [1, 0.9, 0.87])
    for sign, name in ((1, "l_ear"), (-1, "r_ear")):
        radii = (0.7 * shape.ear_size, shape.ear_size, 0.7)
        buffer.add_ellipsoid((sign * width, -0.3, 0.4), radii, name, skin * [1, 0.92, 0.9])
    buffer.add_ellipsoid((0, -7, -0.8), (2.5, 7, 2.5), "neck", 0.88 * skin)
    buffer.add_ellipsoid((0, -13, -1), (9, 4.6, 4.6), "cloth", colors.cloth)
    _add_hair(buffer, shape, colors)
    if shape.has_glasses:
        _add_glasses(buffer, shape, colors)
    return buffer.albedo * buffer.shading[:, None], buffer.labels, buffer.depth * _UNIT


def _paint_face(buffer: _GBuffer, shape: HeadShape, colors: HeadColors) -> None:
    """Paints the cheeks, eyes, brows and mouth onto the front of the head."""
    x, y, z = buffer.get_surface_points()
    front = (buffer.labels > 0) & (z > 0)
    blush = np.exp(-(np.square(abs(x) - 3.4) + np.square(y + 1.7)) / 1.8) * front
    buffer.albedo *= 1 - blush[:, None] * np.array([0, 0.2, 0.17], np.float32)

    size = shape.eye_size
    for sign, prefix in ((1, "l"), (-1, "r")):
        dx, dy = sign * x - shape.eye_offset, y - _EYE_HEIGHT
        radius = np.hypot(dx, dy) / size
        buffer.paint_rays(front & (radius < 1), f"{prefix}_eye", (1, 1, 1))
        buffer.paint_rays(front & (radius < 0.68), f"{prefix}_eye", colors.iris)
        buffer.paint_rays(front & (radius < 0.38), f"{prefix}_eye", (0.04, 0.04, 0.06))
        glint = np.hypot(dx, dy - 0.36 * size) < 0.16 * size
        buffer.paint_rays(front & glint, f"{prefix}_eye", (1, 1, 1))
        arch = dy - size - shape.brow_lift + 0.2 * dx**2
        brow = np.hypot(dx / 1.45, arch / 0.36) < 1
        buffer.paint_rays(front & brow, f"{prefix}_brow", 0.6 * colors.hair)

    dx = x / shape.mouth_width
    dy = y + 3.5 - 0.85 * dx**2  # the height above the smile's parabola
    taper = np.sqrt((1 - dx**2).clip(0))
    bottom = -shape.mouth_opening * taper**2
    opening = front & (dy < 0) & (dy >= bottom)
    buffer.paint_rays(front & (dy >= 0) & (dy < 0.4 * taper), "u_lip", 0.9 * colors.lips)
    buffer.paint_rays(front & (dy < bottom) & (dy > bottom - 0.55 * taper), "l_lip", colors.lips)
    buffer.paint_rays(opening, "mouth", (0.35, 0.06, 0.1))
    buffer.paint_rays(opening & (dy >= -0.5), "mouth", (1, 1, 0.97))  # the teeth


def _add_hair(buffer: _GBuffer, shape: HeadShape, colors: HeadColors) -> None:
    def is_outside_face(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        fringe = shape.hairline + 0.7 - 0.22 * abs(x - shape.parting) - 0.05 * x**2
        return (y > fringe) | ((z < 1.8) & (y > 1.2)) | ((z < -1) & (y > -3))

    volume = shape.hair_volume
    cap_radii = (shape.width + volume, shape.height + volume, 6.1 + 0.4 * volume)
    buffer.add_ellipsoid((0, 0.8, 0), cap_radii, "hair", colors.hair, is_outside_face)
    if shape.hair_length:
        center = (0, 6 - shape.hair_length, -2.6)
        radii = (shape.width + volume + 0.9, shape.hair_length + 1, 4.2)
        buffer.add_ellipsoid(center, radii, "hair", 0.9 * colors.hair)


def _add_glasses(buffer: _GBuffer, shape: HeadShape, colors: HeadColors) -> None:
    def is_rim_or_bar(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        radius, rim = np.hypot(abs(x) - shape.eye_offset, y - _EYE_HEIGHT), shape.eye_size + 0.55
        bar = (radius > rim) & (abs(y - _EYE_HEIGHT - 0.3) < 0.2)
        return (z > 0) & ((abs(radius - rim) < 0.22) | bar)

    shell = (shape.width + 0.3, 14.0, 6.5)
    buffer.add_ellipsoid((0, _EYE_HEIGHT, 0), shell, "eye_g", colors.glasses, is_rim_or_bar)
