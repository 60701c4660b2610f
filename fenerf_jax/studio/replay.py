"""Computes the face that a request describes, by replaying its edits on its base face."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fenerf_jax.detail import image_ops
from fenerf_jax.editing import face_edit
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.model import Model
from fenerf_jax.studio.caches import FileStore, LruCache
from fenerf_jax.studio.events import EventCallback, JsonObject, make_step_callback
from fenerf_jax.studio.paint import make_painted_mask
from fenerf_jax.studio.requests import Blend, EditEntry, StudioRequest, UploadedFile
from fenerf_jax.visualization import DisplayOptions

PARTNER_TRUNCATION = 0.7

_DETAIL_DRAFT_RESOLUTION = 384  # At 1,024 px, a change alone takes over half a second.
_FIELD_DRAFT_STEPS = 16  # A face without detail changes only through the fit.
_CANCELLATION_POLL_SECONDS = 0.1

type _Stage = tuple[EditEntry, ...]  # The edits of one call to `edit`, all of one kind.


class Replay(NamedTuple):
    """A face after some edits.

    Attributes:
        outcomes: For each edit: "changed", the "failed" and "unreached" names, and any "error".
        is_draft: Whether some edit skipped or shortened the field's fit.
    """

    face: Face
    outcomes: dict[EditEntry, JsonObject]
    is_draft: bool = False


class EditReplayer:
    """Replays edit lists, and caches the face after each stage. Its methods are thread-safe."""

    def __init__(self, model: Model, display_options: DisplayOptions, files: FileStore) -> None:
        self._model, self._display_options, self._files = model, display_options, files
        self._loaded_faces = LruCache[Face](4)
        # Separate caches, so that a slider's many drafts evict no fitted face.
        self._fitted, self._drafts = LruCache[Replay](12), LruCache[Replay](16)
        self._fit_lock = threading.Lock()

    def get_draft(self, request: StudioRequest) -> Replay:
        """Returns the face quickly: stages that are not fitted yet are approximated.

        The detail of such a draft, and that of a preview, is downscaled.
        """
        blend, stages = _normalize_blend(request.blend), _group_stages(request.edits)
        replay, fitted_count = self._find_fitted_prefix(blend, stages)
        if replay.face.detail and (request.preview or fitted_count < len(stages)):
            key = blend, stages[:fitted_count], fitted_count
            replay = self._drafts.get_or_compute(key, functools.partial(_downscale_detail, replay))
        for index in range(fitted_count, len(stages)):
            steps = 0 if replay.face.detail else _FIELD_DRAFT_STEPS
            compute = functools.partial(self._apply_stage, replay, stages[index], steps)
            key = blend, stages[: index + 1], fitted_count
            replay = self._drafts.get_or_compute(key, compute)._replace(is_draft=True)
        return replay

    def fit_edits(self, request: StudioRequest, on_event: EventCallback) -> Replay:
        """Returns the face with every edit at full quality."""
        blend, stages = _normalize_blend(request.blend), _group_stages(request.edits)
        # One fit at a time, so that a download reuses the running fit instead of repeating it.
        while not self._fit_lock.acquire(timeout=_CANCELLATION_POLL_SECONDS):
            on_event({})
        try:
            replay, fitted_count = self._find_fitted_prefix(blend, stages)
            for index in range(fitted_count, len(stages)):
                step_count = face_edit.get_default_steps(replay.face)
                progress = make_step_callback(
                    on_event, step_count, index - fitted_count, len(stages) - fitted_count
                )
                compute = functools.partial(
                    self._apply_stage, replay, stages[index], None, progress
                )
                replay = self._fitted.get_or_compute((blend, stages[: index + 1]), compute)
            return replay
        finally:
            self._fit_lock.release()

    def _find_fitted_prefix(self, blend: Blend, stages: tuple[_Stage, ...]) -> tuple[Replay, int]:
        """Returns the result of the longest cached prefix of `stages`, and its length."""
        for count in range(len(stages), 0, -1):
            if replay := self._fitted.get((blend, stages[:count])):
                return replay, count
        return Replay(self._blend_faces(blend), {}), 0

    def _blend_faces(self, blend: Blend) -> Face:
        model = self._model
        if blend.face:
            face = self._loaded_faces.get_or_compute(blend.face, lambda: self._load(blend.face))
        else:
            face = model.sample(blend.seed)
        if blend.truncation != 1:
            face = model.get_mean_face().interpolate(face, blend.truncation)
        if blend.shape or blend.texture:
            partner = model.sample(blend.partner, PARTNER_TRUNCATION)
            face = face.interpolate(partner, blend.shape, "shape")
            face = face.interpolate(partner, blend.texture, "texture")
        return face

    def _load(self, key: str) -> Face:
        with self._files.use_files(UploadedFile(key, "The face")) as (path,):
            face = Face.load(path)
        self._model.check_face(face)
        return face

    def _apply_stage(
        self,
        replay: Replay,
        stage: _Stage,
        steps: int | None,
        progress: Callable[[Face], None] | None = None,
    ) -> Replay:
        """Returns `replay` after `stage`. A rejected stage keeps the face, so later ones apply."""
        face = replay.face
        try:
            arguments = self._make_edit_arguments(face, stage)
            face, report, _ = face_edit.edit(
                self._model, face, steps=steps, progress=progress, **arguments
            )
        except UserError as error:
            report = {"error": str(error)}
        return Replay(face, replay.outcomes | {x: _get_outcome(x, report) for x in stage})

    def _make_edit_arguments(self, face: Face, stage: _Stage) -> dict[str, Any]:
        match stage[0].kind:
            case "change":
                return {"changes": {edit.name: edit.strength for edit in stage}}
            case "color":
                return {"colors": {edit.name: edit.color for edit in stage}}
        paint, options = stage[0].paint, self._display_options.for_face(face)
        view = get_display_view(self._model, paint.yaw, paint.pitch, options)
        return {"mask": make_painted_mask(self._model, face, view, paint)}


def _downscale_detail(replay: Replay) -> Replay:
    """Returns `replay` with its face's detail at _DETAIL_DRAFT_RESOLUTION, or less."""
    detail = replay.face.detail
    if not detail or detail.resolution <= _DETAIL_DRAFT_RESOLUTION:
        return replay
    size = image_ops.CANVAS_SCALE * _DETAIL_DRAFT_RESOLUTION
    flow = image_ops.resize_image(detail.flow, size) * (size / len(detail.flow))
    detail = dataclasses.replace(
        detail,
        labels=image_ops.resize_labels(detail.labels, size),
        flow=flow.round().astype(detail.flow.dtype),
        photo=image_ops.resize_image(detail.photo, size),
        matte=image_ops.resize_image(detail.matte, size),
        fill=image_ops.resize_image(detail.fill, size),
    )
    return replay._replace(face=dataclasses.replace(replay.face, detail=detail))


def _normalize_blend(blend: Blend) -> Blend:
    """Returns `blend` without an unused partner, which would otherwise cause a cache miss."""
    return blend if blend.shape or blend.texture else dataclasses.replace(blend, partner=0)


def _group_stages(edits: Sequence[EditEntry]) -> tuple[_Stage, ...]:
    """Returns a stage for each paint, and between paints one for all changes and one for colors.

    So moving any slider costs one fit, however many others are set. Paint keeps its position in
    the order, because it was drawn over the result of the edits before it.
    """
    stages: list[_Stage] = []
    for is_paint, group in itertools.groupby(edits, lambda edit: edit.kind == "paint"):
        entries = list(group)
        if is_paint:
            stages += [(edit,) for edit in entries]
        else:
            stages += [tuple(x for x in entries if x.kind == kind) for kind in ("change", "color")]
    return tuple(filter(None, stages))


def _get_outcome(edit: EditEntry, report: JsonObject) -> JsonObject:
    """Returns the part of a stage's report that concerns `edit`. Classes count only for paint."""
    is_paint = edit.kind == "paint"
    failed = [name for name in report.get("failed", []) if is_paint or name == edit.name]
    return {
        "changed": report.get("changed", False),
        "failed": failed,
        "unreached": [x for x in report.get("unreached", []) if is_paint and x not in failed],
        "error": report.get("error", ""),
    }
