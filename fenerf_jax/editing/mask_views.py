"""The view that a mask was rendered from, and its record in a PNG text chunk."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View, check_pose, check_resolution, check_samples
from fenerf_jax.visualization import DisplayOptions, get_preview_sample_count

_TAG_KEY = "fenerf_jax.view"


class MaskView(NamedTuple):
    """The arguments of `Model.render` that determine a face's labels."""

    yaw: float
    pitch: float
    resolution: int
    samples: int

    def render_face(self, model: Model, face: Face) -> View:
        """Returns the render of `face` from this view."""
        return model.render(face, *self)

    def encode_tags(self) -> dict[str, str]:
        """Returns the PNG text that `read_view_tag` reads."""
        return {_TAG_KEY: json.dumps(self._asdict())}


def get_display_view(
    model: Model, yaw: float, pitch: float, options: DisplayOptions = DisplayOptions()
) -> MaskView:
    """Returns the view that `options` renders at a pose."""
    samples = options.samples or get_preview_sample_count(model)
    return MaskView(float(yaw), float(pitch), options.get_resolution(model), samples)


def read_view_tag(tags: Iterable[tuple[str, str]]) -> MaskView | None:
    """Returns the view in a file's PNG text, or None if it records no valid one."""
    try:
        yaw, pitch, resolution, samples = MaskView(**json.loads(dict(tags)[_TAG_KEY]))
        view = MaskView(float(yaw), float(pitch), int(resolution), int(samples))
        check_pose(view.yaw, view.pitch)
        check_resolution(view.resolution)
        check_samples(view.samples)
    except (KeyError, OverflowError, TypeError, ValueError, UserError):
        return None
    return view
