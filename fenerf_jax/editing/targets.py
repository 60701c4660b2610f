"""Reads, aligns and crops a photo and its mask into the target of an inversion."""

from typing import NamedTuple, cast, get_args

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_NAMES, remove_background
from fenerf_jax.config.schema import ModelConfig
from fenerf_jax.data.alignment import (
    CropTransform,
    Framing,
    crop_image,
    crop_mask,
    detect_framing,
    get_model_crop,
)
from fenerf_jax.data.image_folder import check_aspect_ratios
from fenerf_jax.data.label_orders import to_canonical_order
from fenerf_jax.data.landmarks import Landmarks, find_landmarks
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import ImageLike, get_source_name, has_cropped_tag, read_photo
from fenerf_jax.io.masks import MaskLike, read_mask
from fenerf_jax.model import Model, View
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom

_MAX_OVERSAMPLING = 4
_MAX_BLACK_LEVEL = 0.02


class InversionTarget(NamedTuple):
    """A square photo and mask, whose resolution is a multiple of the render's."""

    rgb: np.ndarray | None  # in 0..1; on black if the model is and the input's labels are known
    ids: np.ndarray | None
    has_background: bool  # whether `rgb` may show a background that the model cannot render
    framing: Framing  # of the input
    source_ids: np.ndarray | None = None  # the input's or the parser's mask, before cropping
    crop: CropTransform | None = None  # the region of the input that `rgb` and `ids` show
    source_photo: Image.Image | None = None
    face_count: int | None = None  # in `source_photo`, if the parser made the labels

    @property
    def resolution(self) -> int:
        return max(len(x) for x in (self.rgb, self.ids) if x is not None)

    def get_rgb(self, resolution: int) -> np.ndarray | None:
        """Returns the photo at `resolution`, or None without a photo."""
        return None if self.rgb is None else _average_pool(self.rgb, resolution)

    def get_class_fractions(self, resolution: int) -> np.ndarray | None:
        """Returns each class's fraction of each pixel at `resolution`, or None without a mask."""
        one_hot = np.eye(len(CLASS_NAMES), dtype=np.float32)
        return None if self.ids is None else _average_pool(one_hot[self.ids], resolution)


class _Inputs(NamedTuple):
    """A photo and its labels before cropping. At least one of them is present."""

    name: str  # for error messages
    photo: Image.Image | None
    ids: np.ndarray | None  # from the mask, or else from the parser
    landmarks: Landmarks | None
    face_count: int | None  # according to the parser
    is_tagged_cropped: bool

    @property
    def mask_size(self) -> tuple[int, int]:
        return (0, 0) if self.ids is None else (self.ids.shape[1], self.ids.shape[0])

    @property
    def size(self) -> tuple[int, int]:
        return self.photo.size if self.photo else self.mask_size


def read_targets(
    config: ModelConfig,
    resolution: int,
    photo: ImageLike | None,
    mask: MaskLike | None,
    parser: Parser | None = None,
    label_order: str = "auto",
    framing: str = "auto",
) -> list[InversionTarget]:
    """Returns one target, or two candidates if a square input may or may not be cropped already.

    The arguments after `config` are those of `invert`.
    """
    if framing not in (choices := ("auto", *get_args(Framing))):
        raise UserError(f"framing is {framing!r}; expected one of {', '.join(choices)}.")
    if photo is None and mask is None:
        raise UserError("There is nothing to invert; expected a photo, a mask or both.")
    inputs = _read_inputs(photo, mask, parser, label_order)
    framings = _infer_framings(inputs, config) if framing == "auto" else [cast(Framing, framing)]
    if framings == ["unaligned"] and not inputs.landmarks:
        has_labels = inputs.ids is not None
        hint = "its mask is not clearly a face" if has_labels else "give its mask, or a parser"
        raise InvalidFileError("no face", f"{inputs.name} must be aligned, but cannot be: {hint}.")
    return [_make_target(inputs, config, candidate, resolution) for candidate in framings]


def render_target_view(model: Model, face: Face, target: InversionTarget, resolution: int) -> View:
    """Returns a render of `face` whose pixels line up with those of `target` at `resolution`."""
    zoom = compute_pixel_center_zoom(resolution, target.resolution)
    return model.render(face, resolution=resolution, zoom=zoom, detail=False)


def has_black_background(rgb: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether the background of `rgb` is black already, as that of a render is."""
    background = rgb[labels == 0]
    return not background.size or bool(np.median(background) < _MAX_BLACK_LEVEL)


def _read_inputs(
    photo: ImageLike | None, mask: MaskLike | None, parser: Parser | None, label_order: str
) -> _Inputs:
    image = None if photo is None else read_photo(photo)
    name = get_source_name(mask if photo is None else photo, "The image")
    ids, face_count, is_tagged_cropped = None, None, image is not None and has_cropped_tag(image)
    if mask is not None:
        stored_mask = read_mask(mask)
        ids = to_canonical_order(stored_mask, label_order)
        is_tagged_cropped |= stored_mask.is_cropped
        if image:
            check_aspect_ratios(name, image, ids)
    elif image and parser:
        result = parser.require_face(name, parser.parse([image])[0])
        ids, face_count = result.get_mask(image.size), result.face_count
    landmarks = None if ids is None else find_landmarks(ids)
    return _Inputs(name, image, ids, landmarks, face_count, is_tagged_cropped)


def _infer_framings(inputs: _Inputs, config: ModelConfig) -> list[Framing]:
    """Returns the framings that are consistent with the inputs' tag, landmarks and size."""
    is_square = inputs.size[0] == inputs.size[1]
    if inputs.is_tagged_cropped and is_square:
        return ["cropped"]
    if inputs.landmarks:
        return [detect_framing(inputs.landmarks, inputs.mask_size, config.crop)]
    if is_square:
        return ["aligned", "cropped"] if config.crop < 1 else ["aligned"]
    return ["unaligned"]


def _make_target(
    inputs: _Inputs, config: ModelConfig, framing: Framing, resolution: int
) -> InversionTarget:
    """Returns `inputs` cropped as the model's training images were, assuming `framing`."""
    transform = get_model_crop(framing, inputs.landmarks, inputs.size, config.crop)
    crop_resolution = resolution * _compute_oversampling(transform, inputs.size[0], resolution)
    rgb = ids = None
    if inputs.photo is not None:
        rgb = crop_image(inputs.photo, transform, crop_resolution).astype(np.float32) / 255
    if inputs.ids is not None:
        ids = crop_mask(inputs.ids, transform, crop_resolution)
    needs_black = config.background == "black"
    # Masking an image that is on black already would clip its soft outline.
    if needs_black and rgb is not None and ids is not None and not has_black_background(rgb, ids):
        rgb = remove_background(rgb, ids)
    has_background = needs_black and ids is None
    source = inputs.ids, transform, inputs.photo, inputs.face_count
    return InversionTarget(rgb, ids, has_background, framing, *source)


def _compute_oversampling(transform: CropTransform, image_width: int, resolution: int) -> int:
    """Returns how many of the input's pixels span one pixel of the render, within limits."""
    crop_width = 2 * abs(transform.axis) * image_width
    return int(np.clip(round(crop_width / resolution), 1, _MAX_OVERSAMPLING))


def _average_pool(image: np.ndarray, resolution: int) -> np.ndarray:
    factor = len(image) // resolution
    return image.reshape(resolution, factor, resolution, factor, -1).mean((1, 3))
