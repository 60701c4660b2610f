"""Edits a face that has no photo's detail, by fitting its codes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fenerf_jax.detail import recoloring
from fenerf_jax.editing import mask_edit, optimization
from fenerf_jax.editing.mask_views import MaskView
from fenerf_jax.editing.named_edits import NAMED_EDITS
from fenerf_jax.editing.painted_mask import PaintedMask
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View

MIN_DRAWN_FRACTION = 0.05  # A class with fewer relabeled pixels has failed, and is not applied.


class EditRequest(NamedTuple):
    """The validated arguments of `edit`."""

    mask: PaintedMask
    changes: dict[str, float]
    colors: dict[str, recoloring.Color]
    steps: int
    progress: Callable[[Face], None] | None


class EditOutcome(NamedTuple):
    """An edited face, which is the input itself if nothing was applied."""

    face: Face
    view: View  # from the mask's view, like `target_labels`
    target_labels: np.ndarray
    failed: list[int | str]  # class ids, and the names of changes and colors


def edit_field(model: Model, face: Face, request: EditRequest) -> EditOutcome:
    """Returns `face` fitted to `request`."""
    view, before, target_labels = request.mask[:3]
    painted_ids = np.unique(target_labels[target_labels != before.labels])
    failed: list[int | str] = []
    for name, strength in request.changes.items():
        if deformation := NAMED_EDITS[name](target_labels, strength):
            target_labels = deformation.labels
        else:
            failed.append(name)

    after, labels = before, target_labels
    while (labels != before.labels).any():
        candidate = fit_labels(model, face, view, before, labels, request)
        candidate_view = view.render_face(model, candidate)
        fractions = mask_edit.compute_reached_fractions(before, candidate_view, labels)
        failed_ids = [label for label, x in fractions.items() if x < MIN_DRAWN_FRACTION]
        if not failed_ids:
            face, after = candidate, candidate_view
            break
        # Paint that the model cannot draw only deforms the face, so start again without it.
        # A named change also shifts slivers of other classes, which nobody asked for.
        failed += np.intersect1d(failed_ids, painted_ids).tolist()
        labels = np.where(np.isin(labels, failed_ids), before.labels, labels)

    failed += [x for x in request.colors if not recoloring.select_region(after.labels, x).any()]
    if (recolored := fit_colors(model, face, view, after, request)) is not face:
        face, after = recolored, view.render_face(model, recolored)
    return EditOutcome(face, after, target_labels, failed)


def fit_labels(
    model: Model,
    face: Face,
    view: MaskView,
    before: View,
    labels: np.ndarray,
    request: EditRequest,
    zoom: float = 1.0,
) -> Face:
    """Returns `face` with its shape fitted to `labels`. `before` is its field from `view`."""
    if (labels == before.labels).all():
        return face
    target = mask_edit.make_label_target(before, labels)
    faces = mask_edit.optimize_code(model, face, view, target, request.steps, zoom)
    return optimization.run_to_completion(faces, request.progress)


def fit_colors(
    model: Model, face: Face, view: MaskView, before: View, request: EditRequest, zoom: float = 1.0
) -> Face:
    """Returns `face` with its texture fitted to `request.colors`, where those are visible."""
    rgb, is_recolored = before.rgb.copy(), np.zeros(before.labels.shape, bool)
    for name, color in request.colors.items():
        if (region := recoloring.select_region(before.labels, name)).any():
            source = recoloring.measure_color(before.rgb, before.labels, name)
            change = recoloring.Recoloring(source, color)
            rgb[region] = recoloring.transfer_color(before.rgb[region], change)
            is_recolored |= region
    if not is_recolored.any():
        return face
    target = mask_edit.EditTarget("texture", is_recolored, before.labels, rgb, True)
    faces = mask_edit.optimize_code(model, face, view, target, request.steps, zoom)
    return optimization.run_to_completion(faces, request.progress)
