"""A change of a face's shape in the image plane, and its application to a photo's detail."""

import dataclasses
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.inpainting import synthesize_fill
from fenerf_jax.detail.label_flow import estimate_label_flow
from fenerf_jax.detail.photo_detail import FLOW_SCALE, PhotoDetail

# Fractions of the crop's width.
SUPPORT_RADIUS = 0.14  # around painted pixels; nothing beyond it changes
_DECAY_LENGTH = 0.06
_CELL_SIZES = (1 / 24, 1 / 48, 1 / 96, 1 / 192)
_MAX_MOVED_THICKNESS = 0.07  # Thicker paint covers the photo, since moving it would distort it.
_BORDER = 0.012  # An outline's colors, such as a brow's stray hairs, reach this far beyond it.
_MAX_SLIVER_RADIUS = 0.0035
_MAX_LIP_SLIVER_RADIUS = 0.012  # Lip color in the mouth's dark corners would stand out.

_LIP_IDS = (CLASS_IDS["u_lip"], CLASS_IDS["l_lip"])
_MAX_AREA_RATIO = (
    3  # A class that shrinks by more is erased, and a mouth that grows by more is new.
)


class Deformation(NamedTuple):
    """A change of a mask, as arrays of that mask's size."""

    flow: np.ndarray
    labels: np.ndarray  # the result
    is_new: np.ndarray  # the pixels whose content no warp provides


def estimate_deformation(labels: np.ndarray, target: np.ndarray, crop_width: int) -> Deformation:
    """Returns the deformation of `labels` into its repainted version `target`, which differs."""
    radius = SUPPORT_RADIUS * crop_width
    window = ops.find_window(labels != target, radius)
    source, painted = labels[window], target[window]
    is_new = _find_unmatched_pixels(source, painted, _BORDER * crop_width)
    is_covered = _find_thick_paint(source, painted, crop_width)
    source = np.where(is_covered, painted, source)
    cell_sizes = tuple(x * crop_width for x in _CELL_SIZES)
    flow = estimate_label_flow(source, painted, is_new, cell_sizes, _DECAY_LENGTH * crop_width)
    is_new |= _add_border(is_covered, painted, 2 * _BORDER * crop_width)
    flow *= ops.smoothstep(ops.compute_distance(source != painted), radius, radius / 3)[..., None]

    is_wrong = ops.warp_labels(source, flow) != painted
    # Slivers along outlines are the flow's rounding, and look better than a fill.
    is_lip = np.isin(painted, _LIP_IDS)
    is_new |= _remove_slivers(is_wrong & ~is_lip, _MAX_SLIVER_RADIUS * crop_width)
    is_new |= _remove_slivers(is_wrong & is_lip, _MAX_LIP_SLIVER_RADIUS * crop_width)
    shape = labels.shape
    deformation = Deformation(np.zeros((*shape, 2), np.float32), target, np.zeros(shape, bool))
    deformation.flow[window], deformation.is_new[window] = flow, is_new
    return deformation


def apply_deformation(
    detail: PhotoDetail, deformation: Deformation, field_rgb: np.ndarray | None = None
) -> PhotoDetail:
    """Returns `detail` with one more deformation of its canvas.

    Args:
        field_rgb: The edited field's colors on the canvas, for classes that the photo lacks.
    """
    flow, labels, is_new = deformation
    is_moved = (flow[..., 0] != 0) | (flow[..., 1] != 0)
    if not (is_changed := is_moved | is_new).any():
        return dataclasses.replace(detail, labels=labels)
    window = ops.find_window(is_changed, 0)
    points = ops.make_pixel_grid(flow.shape)[window] + flow[window]
    total_flow, fill, matte = detail.flow.copy(), detail.fill.copy(), detail.matte.copy()
    composed = ops.sample_image(detail.flow.astype(np.float32), points) + FLOW_SCALE * flow[window]
    total_flow[window] = composed.round().clip(-(2**15), 2**15 - 1)
    fill[window], matte[window] = (ops.sample_image(x, points) for x in (detail.fill, detail.matte))
    depth_flow = ops.resize_image(flow, detail.depth.shape) * (len(detail.depth) / len(flow))
    depth = ops.warp_image(detail.depth, depth_flow)
    warped = dataclasses.replace(
        detail, flow=total_flow, fill=fill, matte=matte, labels=labels, depth=depth
    )
    if is_new.any():
        layer = synthesize_fill(warped.reshaped_rgb, labels, is_new, field_rgb)
        is_filled = layer[..., 3] > 0
        new, fill = ops.to_float(layer[is_filled]), fill.copy()
        fill[is_filled] = ops.to_uint8(new + (1 - new[:, 3:]) * ops.to_float(fill[is_filled]))
        matte[is_new & (labels == 0)] = 0
    matte[labels > 0] = 255
    return dataclasses.replace(warped, fill=fill)


def _find_unmatched_pixels(source: np.ndarray, target: np.ndarray, margin: float) -> np.ndarray:
    """Returns the pixels of `target` that no motion of the outlines of `source` explains."""
    is_unmatched = np.zeros(source.shape, bool)
    is_painted = source != target
    for class_id in np.union1d(source[is_painted], target[is_painted]):
        before, after = source == class_id, target == class_id
        if before.sum() > _MAX_AREA_RATIO * after.sum():
            if class_id != CLASS_IDS["mouth"]:  # A mouth closes by the motion of its lips.
                is_unmatched |= _add_border(before & ~after, target, margin)
        elif class_id == CLASS_IDS["mouth"] and after.sum() > _MAX_AREA_RATIO * before.sum():
            is_unmatched |= after
        elif class_id not in _LIP_IDS:  # Lips move as a whole.
            components, _ = ndimage.label(after)
            is_unmatched |= after & ~np.isin(components, np.unique(components[before]))
    return is_unmatched


def _find_thick_paint(source: np.ndarray, target: np.ndarray, crop_width: int) -> np.ndarray:
    """Returns the connected strokes that are too thick for a flow."""
    is_thick = np.zeros(source.shape, bool)
    for class_id in np.setdiff1d(target[source != target], (*_LIP_IDS, CLASS_IDS["mouth"])):
        is_stroke = (target == class_id) & (source != class_id)
        is_core = ops.compute_distance(~is_stroke) > _MAX_MOVED_THICKNESS / 2 * crop_width
        strokes, _ = ndimage.label(is_stroke)
        is_thick |= np.isin(strokes, np.unique(strokes[is_core]))
    return is_thick


def _add_border(region: np.ndarray, labels: np.ndarray, width: float) -> np.ndarray:
    """Returns `region`, extended by `width` pixels into the classes that it has in `labels`."""
    return (ops.compute_distance(region) <= width) & np.isin(labels, np.unique(labels[region]))


def _remove_slivers(region: np.ndarray, radius: float) -> np.ndarray:
    kernel = np.ones((2 * round(radius) + 1,) * 2, np.uint8)
    return cv2.morphologyEx(region.view(np.uint8), cv2.MORPH_OPEN, kernel) > 0
