"""Converts renders and masks to 8-bit images, and arranges them in grids."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from jaxtyping import UInt8
from PIL import ImageColor

from fenerf_jax.class_sets import PALETTE, remove_background
from fenerf_jax.config.choices import BackgroundCriterion, DisplayLayer
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.detail.image_ops import to_uint8
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View, check_pose, check_resolution, check_samples
from fenerf_jax.rendering.cameras import compute_normals

ImageArray = UInt8[np.ndarray, "_ _ _"]  # RGB or RGBA

LAYERS = get_args(DisplayLayer)
MAX_GRID_PIXELS = 2**28
_MIN_TILE_SIZE = 128
_MIN_PREVIEW_SAMPLES = 24  # Fewer samples per ray show as banding.
_OVERLAY_GRID_COLUMNS = 8


@dataclass(frozen=True)
class BackgroundOptions:
    """How a render's background is replaced.

    Attributes:
        color: A CSS color, or "transparent".
        by: Whether the background is the pixels of class 0, or those of low opacity.
        threshold: The opacity below which a pixel is background, if `by` is "opacity".
    """

    color: str = "white"
    by: BackgroundCriterion = "label"
    threshold: float = 0.9

    def __post_init__(self) -> None:
        check_range("threshold", self.threshold, 0, 1)
        if self.by not in ("label", "opacity"):
            raise UserError(f"background.by is {self.by!r}; expected 'label' or 'opacity'.")
        _parse_color(self.color)

    def apply(self, image: ImageArray, view: View) -> ImageArray:
        """Returns `image` with the background of `view` filled. RGBA unless `color` is opaque."""
        is_foreground = view.labels > 0 if self.by == "label" else view.opacity >= self.threshold
        fill = _parse_color(self.color)
        rgba = np.dstack([image, np.full(is_foreground.shape, 255, np.uint8)])
        channel_count = 3 if fill[3] == 255 else 4
        return np.where(is_foreground[..., None], rgba, fill)[..., :channel_count]


@dataclass(frozen=True)
class DisplayOptions:
    """How faces are rendered for display. The three flags are as in `Model.render`.

    Attributes:
        layers: Names from `LAYERS`. Each gives one tile.
        resolution: Defaults to that of a face's detail, or to that of training and at least 128.
        samples: Per ray. Defaults to that of training, and at least 24.
        background: None keeps the rendered background.
    """

    layers: Sequence[str] = ("image", "labels")
    resolution: int | None = None
    samples: int | None = None
    lock_view: bool = False
    background: BackgroundOptions | None = None
    exact: bool = False
    detail: bool = True

    def __post_init__(self) -> None:
        if not self.layers or not set(self.layers) <= set(LAYERS):
            raise UserError(f"layers is {self.layers!r}; expected some of {', '.join(LAYERS)}.")
        if self.resolution is not None:
            check_resolution(self.resolution)
        if self.samples is not None:
            check_samples(self.samples)

    def for_face(self, face: Face) -> "DisplayOptions":
        """Returns these options, with the resolution of the detail of `face` as their default."""
        if self.resolution or not (self.detail and face.detail):
            return self
        return dataclasses.replace(self, resolution=face.detail.resolution)

    def get_resolution(self, model: Model) -> int:
        return self.resolution or max(model.config.resolution, _MIN_TILE_SIZE)

    def render_view(
        self, model: Model, face: Face, yaw: float | None, pitch: float | None, **kwargs: Any
    ) -> View:
        """Returns `model.render` with these options and any further `kwargs`."""
        resolution = self.for_face(face).get_resolution(model)
        kwargs |= {"exact": self.exact, "detail": self.detail}
        samples = self.samples or get_preview_sample_count(model)
        return model.render(face, yaw, pitch, resolution, samples, self.lock_view, **kwargs)

    def render_tiles(
        self,
        model: Model,
        face: Face,
        yaw: float | None,
        pitch: float | None,
        zoom: float = 1.0,
        **kwargs: Any,
    ) -> list[ImageArray]:
        """Returns one image for each of `layers`, from a single render."""
        view = self.render_view(model, face, yaw, pitch, zoom=zoom, **kwargs)
        tiles = [visualize_layer(layer, view, model.config.camera, zoom) for layer in self.layers]
        return [self.background.apply(tile, view) for tile in tiles] if self.background else tiles


def get_preview_sample_count(model: Model) -> int:
    """Returns the samples per ray for display: those of training, but enough to avoid banding."""
    return max(model.config.samples, _MIN_PREVIEW_SAMPLES)


def get_preview_yaws(model: Model, count: int) -> list[float]:
    """Returns evenly spaced yaws within 1.5 standard deviations of the training poses."""
    max_yaw = 1.5 * model.config.camera.yaw_spread if count > 1 else 0.0
    return np.linspace(-max_yaw, max_yaw, count).tolist()


def overlay_labels(photo: ImageArray, labels: np.ndarray) -> ImageArray:
    """Returns `photo` with the class colors blended over its foreground."""
    return to_uint8(np.where(labels[..., None], 0.6 * photo + 0.4 * PALETTE[labels], photo) / 255)


def visualize_layer(layer: str, view: View, camera: CameraConfig, zoom: float = 1.0) -> ImageArray:
    """Returns one of `LAYERS` as an RGB image. `zoom` is the one that `view` was rendered with."""
    match layer:
        case "image":
            return to_uint8(view.rgb)
        case "labels":
            return PALETTE[view.labels]
        case "overlay":
            return overlay_labels(to_uint8(view.rgb), view.labels)
        case "depth":
            brightness = (camera.far - view.depth) / (camera.far - camera.near)
            return to_uint8(np.stack([brightness.clip(0, 1) ** 1.5 * 1.3] * 3, -1))
        case _:
            normals = compute_normals(camera, view.depth, zoom)
            return to_uint8(remove_background((normals + 1) / 2, view.labels))


def make_image_grid(rows: Sequence[Sequence[ImageArray]], enlarge: bool = True) -> ImageArray:
    """Returns equally sized tiles as one image. `enlarge` repeats the pixels of small tiles."""
    scale = max(_MIN_TILE_SIZE // len(rows[0][0]), 1) if enlarge else 1
    grid = np.concatenate([np.concatenate(row, 1) for row in rows])
    return grid.repeat(scale, 0).repeat(scale, 1)


def make_overlay_grid(pairs: Sequence[tuple[ImageArray, np.ndarray]]) -> ImageArray:
    """Returns a grid that shows each (photo, mask) pair as the photo and its overlay."""
    tiles = [tile for photo, mask in pairs for tile in (photo, overlay_labels(photo, mask))]
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % _OVERLAY_GRID_COLUMNS)
    return make_image_grid(list(itertools.batched(tiles, _OVERLAY_GRID_COLUMNS)))


def render_view_grid(
    model: Model,
    face: Face,
    display_options: DisplayOptions,
    yaws: Sequence[float],
    pitch: float = 0.0,
) -> ImageArray:
    """Returns a grid with a column for each yaw and a row for each layer."""
    _check_grid_size(model, display_options.for_face(face), len(yaws))
    for yaw in yaws:
        check_pose(yaw, pitch)
    columns = [display_options.render_tiles(model, face, yaw, pitch) for yaw in yaws]
    return make_image_grid(list(zip(*columns, strict=True)), enlarge=False)


def render_mixing_grid(
    model: Model,
    shapes: Sequence[Face],
    textures: Sequence[Face],
    display_options: DisplayOptions,
    yaw: float = 0.0,
    pitch: float = 0.0,
) -> ImageArray:
    """Returns a grid with a row for each shape and a column for each texture.

    The first row and column show the unmixed faces. Like the mixes, they have no photo's detail.
    """
    display_options = dataclasses.replace(display_options, detail=False)
    _check_grid_size(model, display_options, (len(shapes) + 1) * (len(textures) + 1))

    def render_cell(face: Face) -> ImageArray:
        return np.concatenate(display_options.render_tiles(model, face, yaw, pitch), 1)

    header = [render_cell(face) for face in textures]
    rows = [[np.zeros_like(header[0]), *header]]
    for face in shapes:
        rows.append([render_cell(face), *(render_cell(face.with_texture(x)) for x in textures)])
    return make_image_grid(rows, enlarge=False)


def render_sample_grid(model: Model, seeds: Sequence[int], resolution: int) -> ImageArray:
    """Returns a grid with a row for each seed: its image, labels and depth, each at three yaws."""
    display_options = DisplayOptions(("image", "labels", "depth"), resolution)
    yaws = get_preview_yaws(model, 3)
    rows = []
    for face in model.sample(seeds):
        views = [display_options.render_tiles(model, face, yaw, 0.0) for yaw in yaws]
        rows.append([tile for layer in zip(*views, strict=True) for tile in layer])
    return make_image_grid(rows)


def _check_grid_size(model: Model, display_options: DisplayOptions, view_count: int) -> None:
    tile_count = view_count * len(display_options.layers)
    resolution = display_options.get_resolution(model)
    if tile_count * resolution**2 > MAX_GRID_PIXELS:
        raise UserError(
            f"{tile_count} tiles at resolution {resolution} exceed the limit of "
            f"{MAX_GRID_PIXELS:,} pixels; use fewer views or layers, or a lower resolution."
        )


def _parse_color(color: str) -> UInt8[np.ndarray, "4"]:
    try:
        rgba = ImageColor.getcolor("#00000000" if color == "transparent" else color, "RGBA")
    except ValueError:
        raise UserError(
            f"background color is {color!r}; expected a color name, '#rrggbb' or 'transparent'."
        ) from None
    return np.array(rgba, np.uint8)
