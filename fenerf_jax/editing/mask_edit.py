"""Fits one of a face's codes to repainted labels or colors, and preserves the rest of the view."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.editing import optimization
from fenerf_jax.editing.mask_views import MaskView
from fenerf_jax.face import Face
from fenerf_jax.latent_space import (
    LatentOffset,
    LatentStatistics,
    compute_film_offset,
    make_zero_offset,
)
from fenerf_jax.losses import compute_class_scores
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.model import Model, View
from fenerf_jax.nets.generator import build_field_from_film
from fenerf_jax.rendering.cameras import Rays, cast_rays
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.renderer import render_rays
from fenerf_jax.utils.typing import Params

MARGIN = 0.05  # how far around painted pixels colors may change, as a fraction of the width
MIN_REACHED_FRACTION = 0.85  # A class with fewer of its painted pixels relabeled is "unreached".

_BACKWARD_FRACTION = 0.25
_LEARNING_RATES = LatentOffset(subspace=0.03, residual=0.07)

_cast_rays = jax.jit(cast_rays, static_argnums=(0, 1))
_compute_film_offset = jax.jit(compute_film_offset)


class EditTarget(NamedTuple):
    """What one view of a face should show after a fit, in arrays of that view's size."""

    part: str  # the code that is optimized: "shape" or "texture"
    painted: np.ndarray  # the pixels that should change
    labels: np.ndarray
    rgb: np.ndarray
    has_color: np.ndarray | bool  # whether `rgb` is valid


class EditRegions[T](NamedTuple):
    """One value for each of the three regions that partition the image."""

    painted: T  # the pixels whose label should change
    margin: T  # the other pixels within `MARGIN` of those
    away: T  # the rest


class _RegionLoss(NamedTuple):
    """One region's loss settings. In `_EditProblem`, each is an array with a value for each ray."""

    ray_count: Any  # sampled in each step
    min_lead: Any  # by how much the target class's score should exceed all others
    label_weight: Any
    color_weight: Any


_REGION_LOSSES = EditRegions(
    painted=_RegionLoss(ray_count=192, min_lead=0.4, label_weight=1, color_weight=5),
    margin=_RegionLoss(ray_count=192, min_lead=0, label_weight=3, color_weight=0),
    away=_RegionLoss(ray_count=640, min_lead=0, label_weight=3, color_weight=450),
)
_RECOLORING_LOSSES = EditRegions(
    painted=_REGION_LOSSES.painted._replace(color_weight=150),
    margin=_REGION_LOSSES.margin._replace(color_weight=50),
    away=_REGION_LOSSES.away,
)


class _EditProblem(NamedTuple):
    """The arrays that stay constant during an edit."""

    field_params: Params
    statistics: LatentStatistics  # of the code that is optimized
    codes: dict[str, Any]
    ray_origin: Any
    ray_losses: _RegionLoss


class _RayTargets(NamedTuple):
    """Ray directions, and what each ray should render."""

    directions: Any
    labels: Any
    rgb: Any
    has_color: Any  # whether `rgb` is valid


def compute_edit_regions(painted: np.ndarray) -> EditRegions[np.ndarray]:
    """Returns a boolean mask of each region, given that of the painted pixels."""
    away = ~painted
    if painted.any():
        away = ndimage.distance_transform_edt(~painted) > max(MARGIN * len(painted), 1.5)
    return EditRegions(painted, ~painted & ~away, away)


def optimize_code(
    model: Model, face: Face, view: MaskView, target: EditTarget, steps: int, zoom: float = 1.0
) -> Iterator[Face]:
    """Optimizes the code `target.part`, and yields the face after each step.

    Each step samples a fixed number of rays from each region, so its cost does not depend on the
    mask's resolution.
    """
    options, part = model.get_render_options(view.samples), target.part
    pose = np.array([view.yaw, view.pitch], np.float32)
    origin, directions = jax.device_get(_cast_rays(options.camera, view.resolution, pose, zoom))
    has_color = np.broadcast_to(target.has_color, target.labels.shape).ravel()
    targets = _RayTargets(directions, target.labels.ravel(), target.rgb.reshape(-1, 3), has_color)
    regions = compute_edit_regions(target.painted)
    # An empty region samples painted pixels with zero weight, which keeps the step's shapes fixed.
    pixel_indices = [np.flatnonzero(x if x.any() else regions.painted) for x in regions]

    statistics, field_params = model.latent_statistics[part], model.get_field_params(face)
    codes, ray_losses = (
        {"shape": face.shape, "texture": face.texture},
        _make_ray_losses(part, regions),
    )
    problem = jax.device_put(_EditProblem(field_params, statistics, codes, origin, ray_losses))
    options = dataclasses.replace(options, backward_fraction=_BACKWARD_FRACTION)
    rng = np.random.default_rng(0)

    def run_step(*step_arguments: Any) -> Any:
        batch = jax.tree.map(operator.itemgetter(_sample_pixels(rng, pixel_indices)), targets)
        config = model.config.generator
        return _run_edit_step(config, options, part, problem, batch, *step_arguments)

    for offset in optimization.run_optimization(run_step, make_zero_offset(statistics), steps):
        film_offset = np.asarray(_compute_film_offset(problem.statistics, offset))
        edited_code: dict[str, Any] = {part: codes[part] + film_offset}
        yield dataclasses.replace(face, **edited_code)


def compute_reached_fractions(
    before: View, after: View, target_labels: np.ndarray
) -> dict[int, float]:
    """Returns the fraction of the painted pixels that took their label, by class id."""
    painted = before.labels != target_labels
    return {
        int(label): float((after.labels[painted & (target_labels == label)] == label).mean())
        for label in np.unique(target_labels[painted])
    }


def compute_edit_metrics(before: View, after: View, target_labels: np.ndarray) -> dict[str, Any]:
    """Returns how many painted pixels took their label, and how well the rest was preserved."""
    painted, _, away = compute_edit_regions(before.labels != target_labels)
    is_correct = after.labels == target_labels
    fractions = compute_reached_fractions(before, after, target_labels)
    class_accuracies = {CLASS_NAMES[label]: x for label, x in fractions.items()}
    return {
        "painted_pixels": int(painted.sum()),
        "reached": float(is_correct[painted].mean()) if painted.any() else 1.0,
        "reached_by_class": class_accuracies,
        "unreached": [name for name, x in class_accuracies.items() if x < MIN_REACHED_FRACTION],
        "psnr_away": compute_psnr(after.rgb[away], before.rgb[away]) if away.any() else None,
        "labels_kept_away": float(is_correct[away].mean()) if away.any() else None,
    }


def make_label_target(before: View, target_labels: np.ndarray) -> EditTarget:
    """Returns the target that repaints the labels of the render `before`.

    A painted pixel takes the color of the nearest interior pixel of its new class, if the class is
    visible. Without this target, labels would change and the image would not.
    """
    rgb, has_color = before.rgb.copy(), before.labels == target_labels
    for label in np.unique(target_labels[~has_color]):
        if (in_class := before.labels == label).any():
            edge_distance = ndimage.distance_transform_edt(in_class)
            is_interior = edge_distance >= min(edge_distance.max() / 2, MARGIN * len(rgb))
            nearest_interior = ndimage.distance_transform_edt(
                ~is_interior, return_distances=False, return_indices=True
            )
            painted = (target_labels == label) & ~in_class
            rgb[painted], has_color[painted] = before.rgb[*nearest_interior[:, painted]], True
    return EditTarget("shape", before.labels != target_labels, target_labels, rgb, has_color)


def _make_ray_losses(part: str, regions: EditRegions[np.ndarray]) -> _RegionLoss:
    """Returns the loss settings of each ray of a batch, in the order of `_sample_pixels`."""
    weights = _REGION_LOSSES if part == "shape" else _RECOLORING_LOSSES
    losses = [
        loss if region.any() else loss._replace(label_weight=0, color_weight=0)
        for region, loss in zip(regions, weights, strict=True)
    ]
    ray_counts = [loss.ray_count for loss in losses]
    return jax.tree.map(lambda *values: np.array(values, np.float32).repeat(ray_counts), *losses)


def _sample_pixels(rng: np.random.Generator, pixel_indices: list[np.ndarray]) -> np.ndarray:
    """Returns the pixels of one batch: `ray_count` of each region's `pixel_indices`."""
    selections = [
        rng.choice(indices, loss.ray_count, replace=loss.ray_count > len(indices))
        for indices, loss in zip(pixel_indices, _REGION_LOSSES, strict=True)
    ]
    return np.concatenate(selections)


def _compute_edit_loss(output: RenderOutput, batch: _RayTargets, losses: _RegionLoss) -> Array:
    """Returns a hinge loss on labels plus a squared error on colors, averaged in each region."""
    scores = compute_class_scores(output.logits[0], output.opacity[0])
    is_target = jax.nn.one_hot(batch.labels, len(CLASS_NAMES), dtype=bool)
    lead = jnp.where(is_target, scores, 0).sum(-1) - jnp.where(is_target, -jnp.inf, scores).max(-1)
    label_loss = jax.nn.relu(losses.min_lead - lead)
    color_loss = batch.has_color * jnp.square(output.rgb[0] - batch.rgb).mean(-1)
    ray_loss = losses.label_weight * label_loss + losses.color_weight * color_loss
    return (ray_loss / losses.ray_count).sum()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_edit_step(
    config: GeneratorConfig,
    options: RenderOptions,
    part: str,
    problem: _EditProblem,
    batch: _RayTargets,
    learning_rate_scale: Array,
    sampling_offset: Array,
    latent_offset: LatentOffset,
    optimizer_state: Any,
) -> tuple[LatentOffset, Any]:
    """Returns (latent_offset, optimizer_state) after one step of Adam on `batch`."""
    rays = Rays(problem.ray_origin[None], batch.directions[None])

    def compute_loss(offset: LatentOffset) -> Array:
        code = problem.codes[part] + compute_film_offset(problem.statistics, offset)
        codes = {name: x[None] for name, x in (problem.codes | {part: code}).items()}
        field = build_field_from_film(config, problem.field_params, **codes)
        output = render_rays(options, field, rays, None, sampling_offset[None])
        return _compute_edit_loss(output, batch, problem.ray_losses)

    return optimization.apply_adam_step(
        compute_loss, _LEARNING_RATES, learning_rate_scale, latent_offset, optimizer_state
    )
