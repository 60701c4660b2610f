"""Edits a face that has a photo's detail.

The mask's deformation moves the photo's pixels. The field is fitted to the same mask, and supplies
the depth of the result and the colors of any class that the photo lacks.
"""

import dataclasses

import cv2
import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail import recoloring
from fenerf_jax.detail.deformation import apply_deformation, estimate_deformation
from fenerf_jax.detail.photo_detail import PhotoDetail
from fenerf_jax.detail.reprojection import project_to_view
from fenerf_jax.editing import field_edit, registration
from fenerf_jax.editing.field_edit import EditOutcome, EditRequest
from fenerf_jax.editing.mask_edit import compute_reached_fractions
from fenerf_jax.editing.mask_views import MaskView
from fenerf_jax.editing.named_edits import NAMED_EDITS
from fenerf_jax.editing.painted_mask import PaintedMask
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View

# Fractions of the crop's width.
_DEPTH_RADIUS = 0.08  # around a changed label; the depth beyond it stays
_MAX_GAP = 0.012  # between paint and its class, if it was painted over other outlines


def edit_photo(model: Model, face: Face, request: EditRequest) -> EditOutcome:
    """Returns `face` with `request` applied to its detail and to its field."""
    assert face.detail
    original = detail = face.detail
    fit = _FieldFit(model, face, request)
    failed: list[int | str] = []
    if (request.mask.labels != request.mask.before.labels).any():
        target = _transfer_paint(model, detail, request.mask)
        target, field_rgb, failed_ids = _draw_missing_classes(fit, detail.labels, target)
        failed += failed_ids
        if (target != detail.labels).any():
            deformation = estimate_deformation(detail.labels, target, detail.resolution)
            detail = apply_deformation(detail, deformation, field_rgb)
    for name, strength in request.changes.items():
        if named_deformation := NAMED_EDITS[name](detail.labels, strength):
            detail = apply_deformation(detail, named_deformation)
        else:
            failed.append(name)
    if request.steps and (is_changed := detail.labels != original.labels).any():
        fit.fit_labels(original.labels, detail.labels)
        detail = dataclasses.replace(
            detail, depth=_update_depth(model, fit.face, detail, is_changed)
        )

    for name, color in request.colors.items():
        if recoloring.select_region(detail.labels, name).any():
            detail = _set_color(detail, name, color)
        else:
            failed.append(name)
    if request.steps and request.colors:
        fit.fit_colors()

    if detail is original:
        return EditOutcome(face, request.mask.before, request.mask.labels, failed)
    face = dataclasses.replace(fit.face, detail=detail)
    after = request.mask.view.render_face(model, face)
    return EditOutcome(
        face, after, after.labels if request.changes else request.mask.labels, failed
    )


class _FieldFit:
    """The field of a face at its photo's pose, as it follows the edits of the photo."""

    def __init__(self, model: Model, face: Face, request: EditRequest) -> None:
        assert face.detail
        self.model, self.face, self.request = model, face, request
        pose = face.detail.yaw, face.detail.pitch
        self._view = MaskView(*pose, registration.FIELD_RESOLUTION, model.config.samples)

    def render(self) -> View:
        return registration.render_field(self.model, self.face, self._view.yaw, self._view.pitch)

    def fit_labels(self, old_labels: np.ndarray, new_labels: np.ndarray) -> tuple[View, np.ndarray]:
        """Paints the difference of two canvases. Returns the former render and its target."""
        before = self.render()
        old, new = (
            ops.resize_labels(ops.crop_canvas(x), len(before.labels))
            for x in (old_labels, new_labels)
        )
        target = np.where(old != new, new, before.labels)
        self.face = field_edit.fit_labels(
            self.model, self.face, self._view, before, target, self.request, registration.FIELD_ZOOM
        )
        return before, target

    def fit_colors(self) -> None:
        self.face = field_edit.fit_colors(
            self.model, self.face, self._view, self.render(), self.request, registration.FIELD_ZOOM
        )


def _transfer_paint(model: Model, detail: PhotoDetail, mask: PaintedMask) -> np.ndarray:
    """Returns the canvas's labels with the paint of `mask`, which may show another pose."""
    paint = np.where(mask.labels != mask.before.labels, mask.labels + np.uint8(1), np.uint8(0))
    pose = mask.view.yaw, mask.view.pitch
    is_same_pose = np.allclose(pose, (detail.yaw, detail.pitch), 0, 1e-6)
    is_exact = mask.is_render and is_same_pose and len(paint) == detail.resolution
    if is_same_pose:
        paint = ops.resize_labels(paint, detail.resolution)
    else:
        points = project_to_view(model.config.camera, detail, pose, len(paint))
        paint = ops.sample_labels(np.pad(paint, 1), points + 1)
    paint = ops.pad_to_canvas(paint)
    target = np.where(paint > 0, paint - np.uint8(1), detail.labels)
    radius = max(round(_MAX_GAP * detail.resolution / 2), detail.resolution // len(mask.labels))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    for offset_id in () if is_exact else np.unique(paint[paint > 0]):
        closed = cv2.morphologyEx((target == offset_id - 1).view(np.uint8), cv2.MORPH_CLOSE, kernel)
        is_near = cv2.dilate((paint == offset_id).view(np.uint8), kernel, iterations=2)
        target[(closed & is_near > 0) & (paint == 0)] = offset_id - 1
    return target


def _draw_missing_classes(
    fit: _FieldFit, labels: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, list[int]]:
    """Fits the field to the classes that only `target` has.

    Returns:
        `target` without those that failed, the field's colors on the canvas, and the failed ids.
    """
    available_ids = np.union1d(np.unique(labels), [CLASS_IDS["mouth"]])
    missing_ids = np.setdiff1d(target[target != labels], available_ids).tolist()
    field_rgb, failed_ids, face = None, missing_ids, fit.face
    if missing_ids and fit.request.steps:
        before, field_target = fit.fit_labels(labels, target)
        fractions = compute_reached_fractions(before, after := fit.render(), field_target)
        failed_ids = [x for x in missing_ids if fractions.get(x, 0) < field_edit.MIN_DRAWN_FRACTION]
        field_rgb = ops.resize_image(
            registration.register_field(after, target)[..., :3], labels.shape
        )
    if failed_ids:
        fit.face = face
    return np.where(np.isin(target, failed_ids), labels, target), field_rgb, failed_ids


def _update_depth(
    model: Model, face: Face, detail: PhotoDetail, is_changed: np.ndarray
) -> np.ndarray:
    """Returns the depth of `detail`, replaced by the field's near the changed pixels."""
    depth = registration.estimate_depth(model, face, (detail.yaw, detail.pitch), detail.labels)
    distance = ops.resize_image(ops.compute_distance(is_changed), depth.shape) / detail.resolution
    return detail.depth + ops.smoothstep(distance, _DEPTH_RADIUS, 0) * (depth - detail.depth)


def _set_color(detail: PhotoDetail, name: str, color: recoloring.Color) -> PhotoDetail:
    """Returns `detail` with a color for the region `name`, in place of any for it or its parts."""
    classes = set(recoloring.COLOR_REGIONS[name])
    colors = {k: x for k, x in detail.colors.items() if set(recoloring.COLOR_REGIONS[k]) - classes}
    detail = dataclasses.replace(detail, colors=colors)
    source = recoloring.measure_color(ops.to_float(detail.rgb), detail.labels, name)
    return dataclasses.replace(detail, colors=colors | {name: recoloring.Recoloring(source, color)})
