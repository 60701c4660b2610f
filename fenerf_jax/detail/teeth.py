"""Draws the inside of a mouth that the photo shows closed.

Teeth are one or two pixels wide in a field's training images, so no render has them.
"""

import numpy as np
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops

# Fractions of the mouth's width. The edges are those between the teeth, outward from the middle.
_UPPER_EDGES = (0, 0.135, 0.235, 0.315, 0.375, 0.425, 0.47, 0.6)
_LOWER_EDGES = (0, 0.08, 0.165, 0.25, 0.32, 0.38, 0.6)
_UPPER_HEIGHT, _LOWER_HEIGHT = 0.145, 0.06

_ENAMEL_TINT = np.array([1.0, 0.95, 0.88], np.float32)


def draw_mouth_interior(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns an image with teeth and a cavity that fit the class "mouth" of `labels`."""
    is_mouth = labels == CLASS_IDS["mouth"]
    is_lip = (labels == CLASS_IDS["u_lip"]) | (labels == CLASS_IDS["l_lip"])
    columns = np.flatnonzero((is_mouth | is_lip).any(0))
    width = max(int(np.ptp(columns)), 4)
    top, bottom = _trace_outline(is_mouth, width)
    rows = np.arange(len(labels), dtype=np.float32)[:, None]
    x = abs(np.arange(labels.shape[1]) - columns.mean()) / width
    below_top, above_bottom = (rows - top) / width, (bottom - rows) / width

    lip_color = rgb[is_lip].mean(0) if is_lip.any() else rgb.mean((0, 1))
    enamel = _estimate_enamel_color(rgb, labels)
    side_shading = 1 - 0.8 * ops.smoothstep(x, 0.12, 0.48)
    tongue = ops.smoothstep(above_bottom, 0.2, 0.04) * side_shading
    image = lip_color * np.float32([1, 0.7, 0.7]) * (0.12 + 0.3 * tongue[..., None])
    gap = (bottom - top) / width
    lower_height = (gap - 0.6 * _UPPER_HEIGHT).clip(0, _LOWER_HEIGHT) * (1 - 2.5 * x**2)
    upper_height = _UPPER_HEIGHT * (1 - 2.4 * x**2)
    for edges, distance, height, brightness in (
        (_LOWER_EDGES, above_bottom, lower_height, 0.62),
        (_UPPER_EDGES, below_top, upper_height, 1.0),
    ):
        coverage, gum, shading = _draw_teeth(edges, x, distance, height, 1 / width)
        lip_shadow = 0.5 + 0.5 * ops.smoothstep(below_top, -0.01, 0.055)
        shading = (brightness * shading * side_shading * lip_shadow)[..., None]
        # Light that reaches a shadow has bounced off the lips and gums.
        albedo = enamel + gum[..., None] * (lip_color * np.float32([1, 0.8, 0.8]) - enamel)
        colors = albedo * shading ** np.float32([0.85, 1.05, 1.15])
        image = image + coverage[..., None] * (colors - image)
    return ops.blur_image(image, max(width / 220, 0.4))


def _trace_outline(is_mouth: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the smoothed top and bottom row of `is_mouth`, for every column."""
    columns, all_columns = np.flatnonzero(is_mouth.any(0)), np.arange(is_mouth.shape[1])
    outlines = is_mouth.argmax(0), len(is_mouth) - is_mouth[::-1].argmax(0)
    top, bottom = (
        ndimage.gaussian_filter1d(np.interp(all_columns, columns, x[columns]), width / 20)
        for x in outlines
    )
    return top, bottom


def _draw_teeth(
    edges: tuple[float, ...], x: np.ndarray, distance: np.ndarray, height: np.ndarray, pixel: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns (coverage, gum, shading) of one row of teeth, at `distance` from its lip."""
    position = np.interp(x, edges, np.arange(len(edges)))
    off_center = abs(2 * (position % 1) - 1)
    # The corners of each tooth are rounded, more so toward the back.
    tip = height * (1 - (0.1 + 0.35 * x) * off_center**4)
    coverage = ops.smoothstep(tip - distance, -pixel, pixel)
    groove_depth = 0.08 + 0.2 * abs(distance / 0.07 - 1).clip(0, 1)  # at the gum and the tip
    groove = groove_depth * ops.smoothstep(off_center, 0.72, 1)
    gum = ops.smoothstep(0.035 * off_center**3 - distance, -2 * pixel, 2 * pixel)
    return coverage, gum, (1 - groove) * (1 - 0.08 * off_center**2)


def _estimate_enamel_color(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the color of lit teeth, from the brightest skin and the colorfulness of the face."""
    skin = rgb[np.isin(labels, (CLASS_IDS["skin"], CLASS_IDS["nose"]))]
    if not len(skin):
        return 0.7 * _ENAMEL_TINT
    brightness = np.clip(0.47 + 0.5 * np.percentile(skin.max(-1), 90), 0, 0.92)
    saturation = np.clip(np.ptp(skin.mean(0)) / 0.1, 0, 1)  # 0 in a monochrome photo
    return brightness * (1 + saturation * (_ENAMEL_TINT - 1))
