"""`edit`: validates a request, and applies it to a face's photo or to its field alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageColor

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.config import choices
from fenerf_jax.detail.recoloring import COLOR_REGIONS, Color
from fenerf_jax.editing import field_edit, optimization, photo_edit
from fenerf_jax.editing.field_edit import EditRequest
from fenerf_jax.editing.mask_edit import compute_edit_metrics
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.editing.named_edits import sort_changes
from fenerf_jax.editing.painted_mask import PaintedMask, read_painted_mask
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.face import Face
from fenerf_jax.io.images import ImageLike
from fenerf_jax.model import Model, View
from fenerf_jax.visualization import DisplayOptions


class Edit(NamedTuple):
    """The result of `edit`."""

    face: Face
    report: dict[str, Any]
    view: View  # the edited face at the mask's pose and resolution, or else at its own


def edit(
    model: Model,
    face: Face,
    mask: ImageLike | None = None,
    changes: Mapping[str, float] | None = None,
    colors: Mapping[str, str] | None = None,
    *,
    yaw: float | None = None,
    pitch: float | None = None,
    samples: int | None = None,
    steps: int | None = None,
    detail: bool = True,
    progress: Callable[[Face], None] | None = None,
) -> Edit:
    """Returns `face` with `mask`, `changes` and `colors` applied in order. See docs/editing.md.

    Args:
        mask: A rendered mask of `face` or the mask of its photo, repainted, or the paint alone on
            transparency: a file, a Pillow image or an array, at any size.
        changes: Strengths from -1 to 1, by name: "smile", "mouth_open", "eyes_open",
            "brow_height", "nose_width", "jaw_width" or "hairline".
        colors: CSS colors, by the name of a class or "lips", "eyes" or "brows".
        yaw: The yaw at which the mask was rendered; by default the recorded one, or the face's.
        pitch: Likewise, the pitch.
        samples: The samples per ray with which the mask was rendered; by default inferred.
        steps: The length of each fit of the field. With 0, only a photo's detail is edited.
        detail: If False, the field alone is edited, and the result has no detail.
        progress: Called with the face after every step.

    Raises:
        UserError: If an argument is invalid, or `mask` fits no view of `face`.
    """
    if mask is None and changes is None and colors is None:
        raise UserError("There is nothing to edit; expected a mask, changes or colors.")
    changes, target_colors = sort_changes(changes or {}), parse_colors(colors or {})
    face = face if detail else face.without_detail()
    steps = get_default_steps(face) if steps is None else steps
    check_range("steps", steps, 0 if face.detail else 1, optimization.MAX_STEPS)
    if mask is None:
        pose = face.yaw if yaw is None else yaw, face.pitch if pitch is None else pitch
        view = get_display_view(model, *pose, DisplayOptions(samples=samples).for_face(face))
        before = view.render_face(model, face)
        painted = PaintedMask(view, before, before.labels)
    else:
        painted = read_painted_mask(model, face, mask, yaw, pitch, samples)
    request = EditRequest(painted, changes, target_colors, steps, progress)
    apply_request = photo_edit.edit_photo if face.detail else field_edit.edit_field
    edited_face, after, target_labels, failed = apply_request(model, face, request)
    report = compute_edit_metrics(painted.before, after, target_labels) | {
        "failed": [CLASS_NAMES[x] if isinstance(x, int) else x for x in failed],
        "changed": edited_face is not face,
        "changes": changes,
        "colors": dict(colors or {}),
        **painted.view._asdict(),
    }
    return Edit(edited_face, report, after)


def get_default_steps(face: Face) -> int:
    """Returns the default of `edit`'s `steps`."""
    return choices.DETAIL_EDIT_STEPS if face.detail else choices.DEFAULT_EDIT_STEPS


def parse_colors(colors: Mapping[str, str]) -> dict[str, Color]:
    """Validates `edit`'s `colors`, and returns them as RGB in 0..1."""
    parsed = {}
    for name, color in colors.items():
        if name not in COLOR_REGIONS:
            raise UserError(f"There is no class {name!r}; expected {', '.join(COLOR_REGIONS)}.")
        try:
            red, green, blue = (np.array(ImageColor.getcolor(color, "RGB")) / 255).tolist()
        except (AttributeError, TypeError, ValueError):
            raise UserError(
                f"The color of {name} is {color!r}; expected a color name or '#rrggbb'."
            ) from None
        parsed[name] = red, green, blue
    return parsed
