"""Reads a painted mask: finds the reference that it was painted over, and extracts the paint.

A reference is a render of the face, or the mask of the photo that the face was inverted from.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from fenerf_jax.data.alignment import CropTransform, crop_mask, get_center_crop
from fenerf_jax.data.label_orders import CANONICAL_ORDER, LABEL_ORDERS, to_canonical_order
from fenerf_jax.detail.image_ops import resize_labels
from fenerf_jax.editing.mask_difference import compute_outline_agreement, find_paint
from fenerf_jax.editing.mask_views import MaskView, get_display_view, read_view_tag
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import ImageLike
from fenerf_jax.io.masks import Mask, read_mask
from fenerf_jax.model import MAX_RESOLUTION, Model, View
from fenerf_jax.visualization import DisplayOptions, get_preview_sample_count

# A tile is intact if it keeps this fraction of its outlines, without and with encoding noise.
_MIN_TILE_AGREEMENT, _MIN_NOISY_TILE_AGREEMENT = 0.9, 0.7
_MIN_INTACT_FRACTION = 0.35  # of the tiles, for a mask to fit a reference
_MIN_RECORDED_INTACT_FRACTION = 0.15  # A recorded view need not be told from nearby poses.
_MIN_SAME_POSE_AGREEMENT = 0.4  # Renders of one pose at two resolutions agree more than this.
_EXACT_AGREEMENT = 0.97  # At this median over the tiles, no other reference is rendered.
_MAX_ASPECT_ERROR = 0.02
_MIN_CHANGED_FRACTION = 0.25  # of a layer's pixels, for it to be a plausible edit of a reference
_WHOLE_SQUARE = get_center_crop((1, 1))

type _Renderer = Callable[[MaskView], View]


class PaintedMask(NamedTuple):
    """A painted mask, in the face's framing."""

    view: MaskView
    before: View  # the face from `view`
    labels: np.ndarray  # `before.labels` with the paint applied
    is_render: bool = True  # whether it was painted over `before.labels` itself


class _Reference(NamedTuple):
    """Labels that a mask may have been painted over."""

    labels: np.ndarray
    view: MaskView  # from which the paint applies
    crop: CropTransform = _WHOLE_SQUARE  # the region of `labels` that `view` shows
    is_render: bool = False


class _Match(NamedTuple):
    mask: Mask  # in the canonical label order
    reference: _Reference
    agreement: np.ndarray  # from `compute_outline_agreement`


def read_painted_mask(
    model: Model,
    face: Face,
    source: ImageLike,
    yaw: float | None = None,
    pitch: float | None = None,
    samples: int | None = None,
) -> PaintedMask:
    """Returns the labels that a painted mask asks of `face`. The arguments are those of `edit`.

    Raises:
        UserError: If the mask fits no view of `face`, or is a layer whose view is ambiguous.
    """
    mask = read_mask(source, allow_empty_layer=True)
    render = functools.cache(lambda view: view.render_face(model, face))
    views = _list_views(model, face, mask, yaw, pitch, samples)
    photo_references = _list_photo_references(model, face, mask)
    if _is_paint_layer(mask):
        has_angles = yaw is not None or pitch is not None
        if not read_view_tag(mask.tags) and yaw is not None and pitch is None and face.pitch:
            raise UserError(
                f"{mask.name} is a transparent layer that records no view, and only yaw is given; "
                "give pitch too (--pitch), which is 0 by default in `fenerf render`."
            )
        reference = _select_layer_reference(
            mask, views[0], render, [] if has_angles else photo_references
        )
        assert mask.is_opaque is not None
        paint = np.ma.masked_array(to_canonical_order(mask, CANONICAL_ORDER), ~mask.is_opaque)
    else:
        match_groups = _iterate_match_groups(model, mask, views, samples, render, photo_references)
        mask, reference, _ = _select_match(mask, face, match_groups)
        paint = find_paint(mask, reference.labels)
    before = render(reference.view)
    # The ids are offset by 1, because `crop_mask` pads with 0.
    offset_ids = crop_mask((paint + np.uint8(1)).filled(0), reference.crop, len(before.labels))
    labels = np.where(offset_ids > 0, offset_ids - 1, before.labels)
    return PaintedMask(reference.view, before, labels, reference.is_render)


def _list_views(
    model: Model,
    face: Face,
    mask: Mask,
    yaw: float | None,
    pitch: float | None,
    samples: int | None,
) -> list[MaskView]:
    """Returns a view for each pose that `mask` may show, the most likely first."""
    # `fenerf render` defaults to pitch 0, and the API to the face's pose.
    poses = ((face.yaw, face.pitch), (face.yaw, 0.0), (0.0, 0.0))
    defaults = [get_display_view(model, *pose, DisplayOptions().for_face(face)) for pose in poses]
    recorded = [view] if (view := read_view_tag(mask.tags)) else []
    angles = {"yaw": yaw, "pitch": pitch}
    given: dict[str, Any] = {name: float(x) for name, x in angles.items() if x is not None}
    given |= {} if samples is None else {"samples": samples}
    return list(dict.fromkeys([view._replace(**given) for view in recorded + defaults] + recorded))


def _list_photo_references(model: Model, face: Face, mask: Mask) -> list[_Reference]:
    """Returns the photo's mask at full size, aligned and cropped, if it has `mask`'s shape."""
    if not (source := face.source):
        return []
    view = get_display_view(model, source.yaw, source.pitch, DisplayOptions().for_face(face))
    crop, fraction = CropTransform(source.center, source.axis), model.config.crop
    references = [_Reference(source.ids, view, crop)]
    if _has_aspect_ratio(mask, (1, 1)):
        resolution = min(len(mask.ids), MAX_RESOLUTION)
        for scale in dict.fromkeys((fraction, 1.0)):
            labels = crop_mask(source.ids, crop.rescale(1 / scale), resolution)
            references.append(_Reference(labels, view, _WHOLE_SQUARE.rescale(scale)))
    return [x for x in references if _has_aspect_ratio(mask, x.labels.shape)]


def _iterate_match_groups(
    model: Model,
    mask: Mask,
    views: list[MaskView],
    samples: int | None,
    render: _Renderer,
    photo_references: list[_Reference],
) -> Iterator[list[_Match]]:
    """Yields the comparisons of `mask` with its possible references, the cheapest group first."""
    orders = [CANONICAL_ORDER] if mask.has_canonical_order else LABEL_ORDERS
    for order in orders:  # The photo's mask may have come from another parser.
        if mask.ids.max() < len(LABEL_ORDERS[order]):
            reordered = mask._replace(ids=to_canonical_order(mask, order))
            yield [_compare(reordered, reference) for reference in photo_references]
    if not _has_aspect_ratio(mask, (1, 1)):
        return
    mask = mask._replace(ids=to_canonical_order(mask, CANONICAL_ORDER))
    recorded_view, size = read_view_tag(mask.tags), int(np.clip(len(mask.ids), 2, MAX_RESOLUTION))

    def compare_views(views: list[MaskView], **changes: Any) -> list[_Match]:
        # The API and the CLI have different default sample counts, which shift outlines slightly.
        default_counts = (get_preview_sample_count(model), model.config.samples)
        counts = default_counts if samples is None else (samples,)
        variants = (view._replace(samples=count, **changes) for view in views for count in counts)
        return [compare_view(view) for view in dict.fromkeys(variants)]

    def compare_view(view: MaskView) -> _Match:
        return _compare(mask, _Reference(render(view).labels, view, is_render=True))

    if views[0] == recorded_view and _is_fitting(match := compare_view(views[0])):
        yield [match]
        return
    # All poses are compared at once, because nearby ones share many outlines.
    resolution = views[0].resolution
    if size < resolution:
        yield compare_views(views, resolution=size)
    yield (matches := compare_views(views))
    best = max(matches, key=lambda match: match.agreement.mean())
    if size > resolution and best.agreement.mean() > _MIN_SAME_POSE_AGREEMENT:
        yield compare_views([best.reference.view], resolution=size)
    if model.config.resolution < size:  # An enlarged render of the API's default size.
        yield compare_views(views, resolution=model.config.resolution)


def _compare(mask: Mask, reference: _Reference) -> _Match:
    return _Match(mask, reference, compute_outline_agreement(mask, reference.labels))


def _select_match(mask: Mask, face: Face, match_groups: Iterator[list[_Match]]) -> _Match:
    """Returns the match whose outlines agree best. Raises if `mask` fits none."""
    fitting: list[_Match] = []
    conclusive = _EXACT_AGREEMENT if mask.blended_colors is None else _MIN_NOISY_TILE_AGREEMENT
    for matches in match_groups:
        fitting += filter(_is_fitting, matches)
        if any(np.median(match.agreement) >= conclusive for match in fitting):
            break
    if not fitting:
        raise _make_mismatch_error(mask, face)
    return max(fitting, key=lambda match: match.agreement.mean())


def _is_fitting(match: _Match) -> bool:
    """Returns whether enough of the reference's outlines are intact in the mask."""
    mask, reference, agreement = match
    scale = len(mask.ids) / len(reference.labels)
    # Nearby poses differ little, so a render must match as closely as the encoding allows.
    is_noiseless = scale >= 2 or (scale == 1 and mask.blended_colors is None)
    is_strict = is_noiseless and reference.is_render
    min_agreement = _MIN_TILE_AGREEMENT if is_strict else _MIN_NOISY_TILE_AGREEMENT
    is_recorded = reference.is_render and reference.view == read_view_tag(mask.tags)
    min_fraction = _MIN_RECORDED_INTACT_FRACTION if is_recorded else _MIN_INTACT_FRACTION
    return bool((agreement >= min_agreement).mean() >= min_fraction)


def _is_paint_layer(mask: Mask) -> bool:
    """Returns whether `mask` is paint alone, rather than a whole mask with transparent parts."""
    if mask.is_opaque is None:
        return False
    class_count = len(np.unique(mask.ids[mask.is_opaque]))
    return class_count < (3 if mask.is_opaque.mean() > 0.3 else 9)


def _select_layer_reference(
    layer: Mask, view: MaskView, render: _Renderer, photo_references: list[_Reference]
) -> _Reference:
    """Returns the reference of a layer, which has no outlines to compare. Raises if ambiguous."""
    assert layer.is_opaque is not None
    references = []
    if _has_aspect_ratio(layer, (1, 1)):
        references.append(_Reference(render(view).labels, view, is_render=True))
        if read_view_tag(layer.tags) or len(layer.ids) == view.resolution:
            return references[0]
    for reference in photo_references:
        if not any(np.allclose(reference.crop, x.crop, atol=1e-3) for x in references):
            references.append(reference)
    if len(references) > 1 and layer.is_opaque.any():
        plausible = [x for x in references if _extends_classes(layer, x.labels)]
        references = plausible if len(plausible) == 1 else []
    if not references:
        height, width = layer.ids.shape
        raise UserError(
            f"{layer.name} is a {width} x {height} transparent layer, whose framing cannot be "
            "determined; flatten it onto the mask that it was painted over."
        )
    return references[0]


def _extends_classes(layer: Mask, reference: np.ndarray) -> bool:
    """Returns whether each stroke of `layer` touches its class in `reference`, and enlarges it."""
    assert layer.is_opaque is not None
    shape = min(layer.ids.shape, reference.shape)
    ids, is_opaque, old_ids = (
        resize_labels(x, shape) for x in (layer.ids, layer.is_opaque, reference)
    )
    for class_id in np.unique(ids[is_opaque]):
        strokes, stroke_count = ndimage.label(is_opaque & (ids == class_id), np.ones((3, 3)))
        is_adjacent = ndimage.maximum_filter(old_ids == class_id, 3)
        if np.count_nonzero(np.unique(strokes[is_adjacent])) < stroke_count:
            return False
    return bool((is_opaque & (ids != old_ids)).sum() > _MIN_CHANGED_FRACTION * is_opaque.sum())


def _has_aspect_ratio(mask: Mask, shape: tuple[int, ...]) -> bool:
    height, width = mask.ids.shape
    return abs(width / height * shape[0] / shape[1] - 1) <= _MAX_ASPECT_ERROR


def _make_mismatch_error(mask: Mask, face: Face) -> UserError:
    height, width = mask.ids.shape
    cause = "is not the mask of its photo" if face.source else "the face stores no photo's mask"
    if _has_aspect_ratio(mask, (1, 1)):
        hint = "or give the --yaw and --pitch (yaw and pitch in Python) that it was rendered at"
    else:
        hint = f"without cropping it: this file is {width} x {height}, not square"
    return UserError(
        f"{mask.name} fits no view of this face, and {cause}.\n"
        f"Repaint the face's own mask.png, {hint}."
    )
