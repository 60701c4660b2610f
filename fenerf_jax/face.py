"""A face: the shape code, texture code and pose that a model renders."""

import base64
import dataclasses
import io
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.config.choices import LatentPart
from fenerf_jax.detail.photo_detail import PhotoDetail, decode_detail, encode_detail
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.io.images import encode_mask_png, open_image
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.io.tensors import encode_tensors, read_tensors
from fenerf_jax.utils.typing import Params

_FORMAT_VERSION = 2  # Version 1 has no detail.
_TEXTURE_LAYER_PREFIXES = ("colour_", "rgb")
_ZERO_OFFSETS = {"kernel": 0, "bias": 0}


class SourceMask(NamedTuple):
    """The mask of the photo that a face was inverted from, which `edit` accepts repainted."""

    ids: np.ndarray  # uint8 [height, width], at its original size
    center: complex  # With `axis`, the `CropTransform` of the region that was fitted.
    axis: complex
    yaw: float  # With `pitch`, the fitted pose, which the face's own may no longer be.
    pitch: float


@dataclass(frozen=True, eq=False)
class Face:
    """An immutable face, from `Model.sample`, `Model.map`, `invert`, `edit` or `Face.load`.

    Attributes:
        shape: The FiLM code that sets geometry and labels, [2, shape layers, width]: raw
            frequencies, then phases.
        texture: The FiLM code that sets colors, [2, texture layers, width].
        yaw: The default camera angle in radians; positive is toward +x.
        pitch: The default camera angle in radians; positive is up.
        model: The fingerprint of the only generator that can render these codes.
        tuning: Offsets to the field's layers from pivotal tuning, by layer name. Usually empty.
        source: The photo's mask, if the face was inverted with one. Equality ignores it.
        detail: The photo itself, with its edits, if the face was inverted with a mask or a parser.
    """

    shape: np.ndarray
    texture: np.ndarray
    yaw: float
    pitch: float
    model: str
    tuning: Params = field(default_factory=dict, repr=False)
    source: SourceMask | None = field(default=None, repr=False)
    detail: PhotoDetail | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Round to the stored precision, so that a face equals its saved copy.
        for name in ("yaw", "pitch"):
            object.__setattr__(self, name, float(np.float32(getattr(self, name))))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Face):
            return NotImplemented
        leaves, other_leaves = (
            dict(jax.tree.leaves_with_path(vars(x) | {"source": None, "detail": detail}))
            for x in (self, other)
            for detail in [x.detail and x.detail.get_fields()]
        )
        return leaves.keys() == other_leaves.keys() and all(
            np.array_equal(leaf, other_leaves[path]) for path, leaf in leaves.items()
        )

    @property
    def pose(self) -> np.ndarray:
        """The array [yaw, pitch]."""
        return np.array([self.yaw, self.pitch], np.float32)

    def with_pose(self, yaw: float, pitch: float) -> "Face":
        """Returns this face at another pose, in radians."""
        return dataclasses.replace(self, yaw=yaw, pitch=pitch)

    def turn(self, yaw: float = 0.0, pitch: float = 0.0) -> "Face":
        """Returns this face turned from its pose, which `invert` sets to the photo's."""
        return self.with_pose(self.yaw + yaw, self.pitch + pitch)

    def without_detail(self) -> "Face":
        """Returns this face without its photo, so that it renders from the field alone."""
        return dataclasses.replace(self, detail=None) if self.detail else self

    def with_shape(self, other: "Face") -> "Face":
        """Returns a face with the shape of `other`, and this face's texture and pose."""
        return self.interpolate(other, 1.0, "shape")

    def with_texture(self, other: "Face") -> "Face":
        """Returns a face with the texture of `other`, and this face's shape and pose."""
        return self.interpolate(other, 1.0, "texture")

    def interpolate(self, other: "Face", amount: float, part: LatentPart = "both") -> "Face":
        """Returns the linear interpolation from this face to `other`, tuning offsets included.

        A photo cannot be interpolated, so the result has detail only if it has this face's codes.

        Args:
            other: A face of the same model.
            amount: 0 gives this face and 1 gives `other`. Values out to -10 and 10 extrapolate.
            part: The code to interpolate. The pose is interpolated only with "both".
        """
        if other.model != self.model:
            raise UserError(
                f"other.model is {other.model!r}; expected {self.model!r}. "
                "Faces of different models cannot be mixed."
            )
        check_latent_part(part)
        check_range("amount", amount, -10, 10)
        shape_amount = 0.0 if part == "texture" else float(amount)
        texture_amount = 0.0 if part == "shape" else float(amount)
        pose_amount = float(amount) if part == "both" else 0.0
        tuning = {}
        for name in self.tuning | other.tuning:
            start, end = (face.tuning.get(name, _ZERO_OFFSETS) for face in (self, other))
            is_texture = name.startswith(_TEXTURE_LAYER_PREFIXES)
            layer_amount = texture_amount if is_texture else shape_amount
            tuning[name] = {key: _lerp(start[key], end[key], layer_amount) for key in start}
        shape = _lerp(self.shape, other.shape, shape_amount)
        texture = _lerp(self.texture, other.texture, texture_amount)
        yaw, pitch = _lerp(self.pose, other.pose, pose_amount).tolist()
        source = None if shape_amount else self.source
        detail = None if shape_amount or texture_amount else self.detail
        return Face(shape, texture, yaw, pitch, self.model, tuning, source, detail)

    def save(self, path: os.PathLike[str] | str, force: bool = False) -> None:
        """Writes a .safetensors file. Without `force` it replaces only one that `save` wrote."""
        OutputGuard(force=force).write(path, self.encode())

    def encode(self) -> bytes:
        """Returns the content of the face's file."""
        codes = {"shape": self.shape, "texture": self.texture}
        arrays = {**codes, "pose": self.pose, "tuning": self.tuning}
        # The photo is in the header, because exported functions take all of a file's arrays.
        header: dict[str, Any] = {"model": self.model}
        if self.source:
            header["source"] = _encode_source(self.source)
        if self.detail:
            header["detail"] = encode_detail(self.detail)
        return encode_tensors("face", _FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: os.PathLike[str] | str) -> "Face":
        """Returns the face that `save` wrote. Raises `UserError` for any other file."""
        header, arrays = read_tensors(resolve_path(path), "face", _FORMAT_VERSION)
        try:
            yaw, pitch = map(float, arrays["pose"].tolist())
            shape, texture = (np.asarray(arrays[name], np.float32) for name in ("shape", "texture"))
            tuning = dict(arrays.get("tuning", {}))
            source = _decode_source(header["source"]) if "source" in header else None
            detail = decode_detail(header["detail"]) if "detail" in header else None
            return cls(shape, texture, yaw, pitch, str(header["model"]), tuning, source, detail)
        except (AttributeError, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is damaged; expected a model fingerprint and the arrays shape, texture "
                "and pose, with an intact photo if it has one."
            ) from error


def check_latent_part(part: str) -> None:
    if part not in get_args(LatentPart):
        raise UserError(f"part is {part!r}; expected 'shape', 'texture' or 'both'.")


def _encode_source(source: SourceMask) -> dict[str, Any]:
    return {
        "png": base64.b64encode(encode_mask_png(source.ids)).decode(),
        "crop": [[x.real, x.imag] for x in (source.center, source.axis)],
        "pose": [source.yaw, source.pitch],
    }


def _decode_source(values: dict[str, Any]) -> SourceMask:
    """Inverts `_encode_source`. Raises a built-in exception for invalid values."""
    png = Image.open(io.BytesIO(base64.b64decode(values["png"])), formats=["PNG"])
    with open_image(png) as image:
        ids = np.asarray(image)
    center, axis = (complex(*point) for point in values["crop"])
    yaw, pitch = map(float, values["pose"])
    if png.mode != "P" or ids.max() >= len(CLASS_NAMES) or not np.isfinite([center, axis]).all():
        raise ValueError("invalid source mask")
    return SourceMask(ids, center, axis, yaw, pitch)


def _lerp(start: np.ndarray, end: np.ndarray, amount: float) -> np.ndarray:
    return (1 - amount) * start + amount * end
