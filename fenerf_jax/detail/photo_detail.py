"""What a face keeps of its photo, and how a face file stores it."""

import base64
import dataclasses
import functools
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail import matting
from fenerf_jax.detail.recoloring import COLOR_REGIONS, Recoloring, recolor_canvas

MAX_RESOLUTION = 1024  # of the crop
FLOW_SCALE = 32  # stored units in a pixel

_CHANNEL_SHAPES = {"photo": (3,), "labels": (), "matte": (), "flow": (2,), "fill": (4,)}
_STORED_DTYPES = dict.fromkeys(_CHANNEL_SHAPES, "u1") | {"flow": "<i2", "depth": "<f4"}


@dataclass(frozen=True, eq=False)
class PhotoDetail:
    """A photo's canvas, and the composition of all edits to it.

    The photo itself never changes, so any chain of edits resamples it once.

    Attributes:
        photo: uint8 [N, N, 3], as it was inverted.
        labels: uint8 [N, N], after the edits. So are `matte` and `depth`.
        matte: uint8 [N, N], the head's alpha.
        depth: float32 [n, n], the distance from the camera, continued beyond the head.
        yaw: With `pitch`, the photo's pose.
        flow: int16 [N, N, 2], from the edited canvas to `photo`, in 1 / `FLOW_SCALE` pixels.
        fill: uint8 [N, N, 4], premultiplied: new content, which covers the warped photo.
        colors: Applied last, by their names in `COLOR_REGIONS`.
    """

    photo: np.ndarray
    labels: np.ndarray
    matte: np.ndarray
    depth: np.ndarray
    yaw: float
    pitch: float
    flow: np.ndarray
    fill: np.ndarray
    colors: dict[str, Recoloring] = field(default_factory=dict)

    @property
    def resolution(self) -> int:
        """The width of the model's crop, in the canvas's pixels."""
        return len(self.photo) // ops.CANVAS_SCALE

    @functools.cached_property
    def reshaped_rgb(self) -> np.ndarray:
        """The uint8 canvas with `flow` and `fill`, but without `colors`."""
        return apply_reshaping(self.photo, self.get_flow(), self.fill)

    @functools.cached_property
    def rgb(self) -> np.ndarray:
        """The uint8 canvas with all edits."""
        rgb = self.reshaped_rgb
        for name, recoloring in self.colors.items():
            rgb = recolor_canvas(rgb, self.labels, self.matte, name, recoloring)
        return rgb

    @functools.cached_property
    def foreground(self) -> np.ndarray:
        """The head in `rgb`, as premultiplied uint8 RGBA."""
        return matting.extract_foreground(self.rgb, self.matte)

    def get_flow(self) -> np.ndarray:
        """Returns `flow` in pixels."""
        return self.flow * np.float32(1 / FLOW_SCALE)

    def get_fields(self) -> dict[str, Any]:
        """Returns the attributes that are stored, by name."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}


def apply_reshaping(photo: np.ndarray, flow: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """Returns the uint8 `photo` warped by `flow`, under the premultiplied uint8 RGBA `fill`."""
    rgb = ops.warp_image(photo, flow, cubic=True) if flow.any() else photo.copy()
    is_filled = fill[..., 3] > 0
    colors, layer = ops.to_float(rgb[is_filled]), ops.to_float(fill[is_filled])
    rgb[is_filled] = ops.to_uint8(layer[:, :3] + (1 - layer[:, 3:]) * colors)
    return rgb


def encode_detail(detail: PhotoDetail) -> dict[str, Any]:
    """Returns JSON values. Each array is a PNG file in base64."""
    values: dict[str, Any] = {"pose": [detail.yaw, detail.pitch], "colors": detail.colors}
    for name, dtype in _STORED_DTYPES.items():
        array = np.ascontiguousarray(getattr(detail, name), dtype)
        # Two int16 values, or one float32, have the size of an RGBA pixel.
        pixels = array if dtype == "u1" else array.view(np.uint8).reshape(*array.shape[:2], 4)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        values[name] = base64.b64encode(buffer.getvalue()).decode()
    return values


def decode_detail(header: dict[str, Any]) -> PhotoDetail:
    """Inverts `encode_detail`. Raises a built-in exception for invalid values."""
    images = {name: _decode_png(header[name]).view(x) for name, x in _STORED_DTYPES.items()}
    size, depth = len(images["photo"]), images.pop("depth").squeeze(2)
    yaw, pitch = map(float, header["pose"])
    colors = {}
    for name, values in header["colors"].items():
        source, target = np.array(values, float).reshape(2, 3).clip(0, 1).tolist()
        colors[name] = Recoloring(tuple(source), tuple(target))
    if not (
        all(images[name].shape == (size, size, *x) for name, x in _CHANNEL_SHAPES.items())
        and size % 64 == 0
        and depth.shape == (len(depth), len(depth))
        and np.isfinite(depth).all()
        and len(depth) % 4 == 0
        and images["labels"].max() < len(CLASS_NAMES)
        and colors.keys() <= COLOR_REGIONS.keys()
        and np.isfinite([yaw, pitch, *np.ravel(list(colors.values()))]).all()
    ):
        raise ValueError("invalid detail")
    return PhotoDetail(**images, depth=depth, yaw=yaw, pitch=pitch, colors=colors)


def _decode_png(content: str) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(content)), formats=["PNG"])
    except Image.DecompressionBombError as error:
        raise ValueError("invalid detail") from error
    if max(image.size) > ops.CANVAS_SCALE * MAX_RESOLUTION or image.mode not in (
        "L",
        "RGB",
        "RGBA",
    ):
        raise ValueError("invalid detail")
    return np.array(image)
