"""Applies a face's edits to the whole photo that it was inverted from, at that photo's size."""

import io

import numpy as np
from PIL import Image

from fenerf_jax.data.alignment import CropTransform, crop_with_rotation
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.photo_detail import PhotoDetail, apply_reshaping
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.face import Face
from fenerf_jax.io.color_profiles import convert_from_srgb
from fenerf_jax.io.images import ImageLike, get_source_name, read_photo, read_stored_pixels
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.model import Model

_COMPARISON_RESOLUTION = 64
_MIN_MATCH_PSNR = 30  # Resizing and JPEG keep more, and another frame of the same sitting less.


def paste_back(model: Model, face: Face, photo: ImageLike) -> Image.Image:
    """Returns `photo` with the edits of `face`. All other pixels keep their stored values.

    The result is upright, has 8 bits per channel, and keeps the photo's transparency. Its
    `info["icc_profile"]` is the photo's RGB profile, if any, and Pillow writes that to a PNG.

    Args:
        photo: The photo that `face` was inverted from, or a resized copy. The face's pose is
            ignored.

    Raises:
        UserError: If `face` has no detail, or `photo` is another photo.
    """
    model.check_face(face)
    srgb, result = read_photo(photo), read_stored_pixels(photo)
    check_original(face, srgb, get_source_name(photo, "The photo"))
    assert face.detail and face.source
    transform = CropTransform(face.source.center, face.source.axis).rescale(ops.CANVAS_SCALE)
    before = np.asarray(srgb)
    after = _apply_edits(face.detail, transform, before)
    is_changed = (before != after).any(-1)
    if not is_changed.any():
        return result
    # Adding the difference keeps the colors that are outside sRGB's gamut.
    profile = result.info.get("icc_profile")
    new, old = (convert_from_srgb(x[is_changed], profile).astype(int) for x in (after, before))
    pixels = np.array(result)
    pixels[is_changed, :3] = (pixels[is_changed, :3] + new - old).clip(0, 255)
    pasted = Image.fromarray(pixels)
    pasted.info = result.info
    return pasted


def encode_pasted_photo(photo: Image.Image) -> bytes:
    """Returns a result of `paste_back` as a PNG file, with its color profile."""
    photo.save(buffer := io.BytesIO(), "PNG", compress_level=2)
    return buffer.getvalue()


def check_original(face: Face, photo: ImageLike, name: str = "") -> None:
    """Raises `UserError` unless `face` has the detail of `photo`, or of a resized copy of it."""
    if not (face.detail and face.source):
        raise UserError(
            "The face has no photo's detail to paste back; invert the photo with its mask or a "
            "parser, and without --no-detail."
        )
    name = name or get_source_name(photo, "The photo")
    crop = CropTransform(face.source.center, face.source.axis)
    actual = crop_with_rotation(read_photo(photo), crop, 2 * _COMPARISON_RESOLUTION)
    images = (actual, ops.crop_canvas(face.detail.photo))
    psnr = compute_psnr(
        *(ops.to_float(ops.resize_image(x, _COMPARISON_RESOLUTION)) for x in images)
    )
    if psnr < _MIN_MATCH_PSNR:
        raise InvalidFileError(
            "other photo",
            f"{name} is not the photo that the face was inverted from (they agree to {psnr:.0f} "
            f"dB; expected {_MIN_MATCH_PSNR}). Give the original, without any edit or crop.",
        )


def _apply_edits(detail: PhotoDetail, transform: CropTransform, photo: np.ndarray) -> np.ndarray:
    """Returns the uint8 `photo` with the edits, which are resampled from the canvas."""
    recoloring = detail.rgb.astype(np.int16) - detail.reshaped_rgb
    is_edited = detail.flow.any(-1) | (detail.fill[..., 3] > 0) | recoloring.any(-1)
    if not is_edited.any():
        return photo
    # As complex numbers, a position in the canvas's pixels maps to `origin + step * position`.
    height, width = photo.shape[:2]
    origin, step = transform.map_to_image(0) * width, 2 * transform.axis * width / len(detail.photo)
    rows, columns = ops.find_window(is_edited, 2 + abs(detail.flow).max() / 16)
    corners = origin + step * np.add.outer(
        [columns.start, columns.stop], [1j * rows.start, 1j * rows.stop]
    )
    left, right = np.clip([corners.real.min(), corners.real.max() + 1], 0, width).astype(int)
    top, bottom = np.clip([corners.imag.min(), corners.imag.max() + 1], 0, height).astype(int)
    if left == right or top == bottom:
        return photo
    window = np.s_[top:bottom, left:right]
    centers = np.arange(left, right) + 0.5 + 1j * (np.arange(top, bottom)[:, None] + 0.5)
    points = _to_pairs((centers - origin) / step) - 0.5

    def sample_layer(layer: np.ndarray) -> np.ndarray:
        padded = np.pad(layer, ((1, 1), (1, 1), (0, 0)))  # Nothing changes beyond the canvas.
        return ops.sample_image(padded, points + 1)

    flow = _to_pairs(sample_layer(detail.get_flow()).view(np.complex64)[..., 0] * step)
    reshaped = apply_reshaping(photo[window], flow, sample_layer(detail.fill))
    result = photo.copy()
    result[window] = (reshaped + sample_layer(recoloring)).clip(0, 255)
    return result


def _to_pairs(points: np.ndarray) -> np.ndarray:
    """Returns complex `points` as float32 (x, y)."""
    return points.astype(np.complex64)[..., None].view(np.float32)
