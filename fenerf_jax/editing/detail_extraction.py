"""Cuts a photo's canvas, and attaches it to the face that was inverted from it."""

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.data.alignment import CropTransform, crop_mask, crop_with_rotation
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.head_outline import segment_head
from fenerf_jax.detail.photo_detail import MAX_RESOLUTION, PhotoDetail
from fenerf_jax.editing.registration import estimate_depth
from fenerf_jax.face import Face
from fenerf_jax.model import Model
from fenerf_jax.parsing.parser import Parser

_MIN_RESOLUTION = 128
_MAX_SCALP_FRACTION, _MAX_SCALP_CONTRAST = 0.16, 0.35  # relative to the skin's area and color
_DOWNSCALING_TOLERANCE = 1.1
_MIN_WIDTH_FOR_MAX_RESOLUTION = 896  # Edits are four times slower there.
# The parser sees the whole canvas for the hair, and the FFHQ square and the crop for precision.
_PARSED_FRACTIONS = (1, 5 / 8, 1 / 2)


def get_detail_resolution(photo: Image.Image, crop: CropTransform) -> int:
    """Returns the power of two that is the width of the crop in a face's detail."""
    native_width = 2 * abs(crop.axis) * photo.width
    if native_width > _MIN_WIDTH_FOR_MAX_RESOLUTION:
        return MAX_RESOLUTION
    resolution = 2 ** int(np.ceil(np.log2(native_width / _DOWNSCALING_TOLERANCE)))
    return int(np.clip(resolution, _MIN_RESOLUTION, MAX_RESOLUTION // 2))


def extract_detail(
    model: Model, face: Face, photo: Image.Image, parser: Parser | None
) -> PhotoDetail:
    """Returns the detail of `face`. Its labels are the parser's, or else those of its source."""
    assert face.source
    crop = CropTransform(face.source.center, face.source.axis)
    transform = crop.rescale(ops.CANVAS_SCALE)
    size = ops.CANVAS_SCALE * get_detail_resolution(photo, crop)
    canvas = crop_with_rotation(photo, transform, size)
    if parser:
        is_inside = crop_mask(np.ones(photo.size[::-1], np.uint8), transform, size)
        labels = _relabel_shaved_scalp(canvas, _parse_canvas(parser, canvas) * is_inside)
    else:
        labels = crop_mask(face.source.ids, transform, size)
    labels, matte = segment_head(canvas, labels)
    depth = estimate_depth(model, face, (face.yaw, face.pitch), labels)
    flow, fill = np.zeros((size, size, 2), np.int16), np.zeros((size, size, 4), np.uint8)
    return PhotoDetail(canvas, labels, matte, depth, face.yaw, face.pitch, flow, fill)


def _parse_canvas(parser: Parser, canvas: np.ndarray) -> np.ndarray:
    """Returns the canvas's class ids, from the blended logits of concentric squares."""
    squares = [_get_central_square(canvas, fraction) for fraction in _PARSED_FRACTIONS]
    size = min(len(canvas), 512)
    logits = np.zeros((size, size, 1), np.float32)
    for fraction, square_logits in zip(
        _PARSED_FRACTIONS, parser.predict_logits(squares), strict=True
    ):
        resized = ops.resize_image(square_logits, round(fraction * size))
        if fraction == 1:
            logits = resized
            continue
        ramp = ops.smoothstep(abs(np.linspace(-1, 1, len(resized), dtype=np.float32)), 1, 0.75)
        blended = _get_central_square(logits, fraction)
        blended += 0.65 * np.outer(ramp, ramp)[..., None] * (resized - blended)
    return ops.resize_image(logits, len(canvas)).argmax(-1).astype(np.uint8)


def _relabel_shaved_scalp(canvas: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `labels` with skin for the little, skin-colored "hair" that a parser sees there."""
    is_hair, is_skin = labels == CLASS_IDS["hair"], labels == CLASS_IDS["skin"]
    if not 0 < is_hair.sum() < _MAX_SCALP_FRACTION * is_skin.sum():
        return labels
    hair_color, skin_color = (np.median(canvas[x], 0) for x in (is_hair, is_skin))
    is_scalp = abs(hair_color - skin_color).sum() < _MAX_SCALP_CONTRAST * skin_color.sum()
    return np.where(is_hair & is_scalp, np.uint8(CLASS_IDS["skin"]), labels)


def _get_central_square(image: np.ndarray, fraction: float) -> np.ndarray:
    margin = round(len(image) * (1 - fraction) / 2)
    return image[margin : len(image) - margin, margin : len(image) - margin]
