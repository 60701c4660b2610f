"""Corrects the outline of a parsed head, so that no background shows in views on black."""

import cv2
import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail import matting

# Fractions of the crop's width.
_OUTLINE_BAND, _HAIR_BAND = 0.012, 0.025  # half widths
_HIGHLIGHT_SIGMA = 0.012
_MAX_LEAK_DEPTH = 0.1

# Fractions of the crop's area.
_MIN_PART_AREA, _MIN_GAP_AREA = 0.04, 0.0001

# Color distances.
_MAX_LEAK_ERROR, _MAX_AMBIGUOUS_LEAK_ERROR = 0.2, 0.08
_MIN_LEAK_CONTRAST, _MIN_HAIR_CONTRAST = 0.3, 1.4

_MIN_OPAQUE_ALPHA = 0.95
_OUTER_IDS = [
    CLASS_IDS[name]
    for name in ("skin", "l_ear", "r_ear", "hair", "hat", "ear_r", "neck_l", "neck", "cloth")
]


def segment_head(photo: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (labels, uint8 matte) of a canvas. Only opaque pixels have a foreground label."""
    rgb, crop_width = ops.to_float(photo), len(labels) / ops.CANVAS_SCALE
    error = matting.compute_color_distance(rgb, matting.estimate_background(rgb, labels == 0))
    # Only then does color tell a gap in the hair from a highlight or a shadow.
    hair_errors = error[labels == CLASS_IDS["hair"]]
    has_distinct_hair = bool(hair_errors.size and np.median(hair_errors) > _MIN_HAIR_CONTRAST)
    is_background = _find_background(rgb, labels, error, has_distinct_hair)
    is_head = _remove_islands(~is_background, _MIN_PART_AREA * crop_width**2)
    if labels.all() or not is_head.any():
        return labels, ops.to_uint8(np.float32(labels > 0))

    nearest_labels = ops.sample_labels(labels, ops.find_nearest_pixels(is_head))
    is_hair = has_distinct_hair * ops.blur_image(nearest_labels == CLASS_IDS["hair"], 2)
    band = crop_width * (_OUTLINE_BAND + is_hair * (_HAIR_BAND - _OUTLINE_BAND))
    alpha = matting.estimate_alpha(rgb, is_head, band)
    # A translucent patch among opaque pixels is a highlight, since a gap has an alpha of 0.
    is_enclosed = ops.blur_image(alpha, _HIGHLIGHT_SIGMA * crop_width) > 0.82
    is_opaque = (alpha > _MIN_OPAQUE_ALPHA) | (is_head & is_enclosed & (alpha > 0.3))
    is_head = ops.blur_image(is_opaque, crop_width / 400) > 0.6
    return nearest_labels * is_head, ops.to_uint8(np.maximum(alpha, is_head))


def _find_background(
    rgb: np.ndarray, labels: np.ndarray, error: np.ndarray, has_distinct_hair: bool
) -> np.ndarray:
    """Returns the background of `labels`, and the gaps that their coarse outline spans.

    Args:
        error: Each pixel's distance from the background's local color.
    """
    is_background, crop_width = labels == 0, len(labels) / ops.CANVAS_SCALE
    is_near = ops.compute_distance(is_background) < _MAX_LEAK_DEPTH * crop_width
    # Clothes often match a backdrop, and so may the highlights of skin and fair hair.
    is_cloth = _remove_islands(labels == CLASS_IDS["cloth"], _MIN_PART_AREA * crop_width**2)
    radius = _HAIR_BAND * crop_width
    is_cloth = ops.compute_distance(ops.compute_distance(~is_cloth) > radius) <= radius
    is_ambiguous = labels == CLASS_IDS["skin"]
    if not has_distinct_hair:
        is_ambiguous |= labels == CLASS_IDS["hair"]
    max_error = np.where(is_ambiguous, _MAX_AMBIGUOUS_LEAK_ERROR, _MAX_LEAK_ERROR)
    is_leak = (ops.blur_image(error, 1) < max_error) & is_near & ~is_cloth
    # A leak differs from the head around it. Dark hair on a dark backdrop does not.
    is_reference = ~is_background & (ops.compute_distance(is_leak) > _OUTLINE_BAND * crop_width)
    head_color = matting.estimate_local_color(rgb, is_reference)
    is_leak &= matting.compute_color_distance(rgb, head_color) > _MIN_LEAK_CONTRAST
    is_leak &= np.isin(labels, _OUTER_IDS)
    return is_background | _remove_islands(is_background | is_leak, _MIN_GAP_AREA * crop_width**2)


def _remove_islands(region: np.ndarray, min_area: float) -> np.ndarray:
    """Returns the connected components of `region` that have at least `min_area` pixels."""
    _, components, statistics, _ = cv2.connectedComponentsWithStats(region.view(np.uint8))
    return region & (statistics[:, cv2.CC_STAT_AREA] >= min_area).take(components.astype(int))
