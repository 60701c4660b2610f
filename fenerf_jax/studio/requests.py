"""The schema of API requests. No field is ever used as a file system path."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from fenerf_jax.config.validation import Range, validate_value
from fenerf_jax.errors import UserError
from fenerf_jax.model import MAX_RESOLUTION, MAX_SEED

Seed = Annotated[int, Range(0, MAX_SEED)]
MixWeight = Annotated[float, Range(0, 1)]
Angle = Annotated[float, Range(-1.6, 1.6)]
Layer = Literal["portrait", "photo", "image", "labels", "overlay", "depth"]


@dataclass(frozen=True)
class UploadedFile:
    """A reference to a file that the page holds, and uploads on demand.

    Attributes:
        key: The file's key in the `FileStore`, or empty for no file.
        name: The name for error messages.
    """

    key: str = ""
    name: str = ""


@dataclass(frozen=True)
class Blend:
    """A base face and the slider values that modify it.

    Attributes:
        face: The key of a face file, or empty to sample `seed`.
        seed: The seed of the base face if `face` is empty.
        truncation: Scales the base face's distance from the mean face.
        partner: The seed of the face to mix with.
        shape: The weight of the partner's shape code.
        texture: The weight of the partner's texture code.
    """

    face: str = ""
    seed: Seed = 0
    truncation: Annotated[float, Range(0, 2)] = 1.0
    partner: Seed = 0
    shape: MixWeight = 0.0
    texture: MixWeight = 0.0


@dataclass(frozen=True)
class Paint:
    """A square layer of class ids, and the pose at which it was painted.

    Attributes:
        runs: The ids in run-length encoding, or empty for no paint. 255 is unpainted.
    """

    yaw: Angle = 0.0
    pitch: Angle = 0.0
    resolution: Annotated[int, Range(1, MAX_RESOLUTION)] = 1
    runs: str = ""


@dataclass(frozen=True)
class EditEntry:
    """One entry of the page's edit list.

    Attributes:
        kind: Selects which of `strength`, `color` and `paint` applies.
        name: The named change, or the class to recolor.
    """

    kind: Literal["change", "color", "paint"] = "change"
    name: str = ""
    strength: Annotated[float, Range(-1, 1)] = 0.0
    color: str = ""
    paint: Paint = Paint()


@dataclass(frozen=True)
class StudioRequest:
    """The body of every API request. Each route reads only the fields that it needs.

    Attributes:
        model: The model id that the page expects, or empty to accept any.
        blend: The face before `edits`.
        edits: The edits, oldest first.
        photo: The original photo of the face.
        yaw: The camera's yaw in radians.
        pitch: The camera's pitch in radians.
        layer: The image to render.
        preview: Whether to render at the reduced quality used while dragging.
        files: The files to open.
        kind: What to export.
        paint: The unapplied paint of an exported mask.
    """

    model: str = ""
    blend: Blend = Blend()
    edits: tuple[EditEntry, ...] = ()
    photo: UploadedFile = UploadedFile()
    yaw: Angle = 0.0
    pitch: Angle = 0.0
    layer: Layer = "image"
    preview: bool = False
    files: tuple[UploadedFile, ...] = ()
    kind: Literal["photo", "image", "mask", "face", "video", "mesh"] = "face"
    paint: Paint = Paint()


def parse_request(body: bytes) -> StudioRequest:
    """Returns the request in a JSON body. A null or an empty list selects the field's default."""
    try:
        values = json.loads(body)
    except (ValueError, RecursionError):
        raise UserError("The request body is not JSON.") from None
    if isinstance(values, dict):
        values = {key: value for key, value in values.items() if value not in (None, [])}
    request: StudioRequest = validate_value(StudioRequest, values, "request")
    return request
