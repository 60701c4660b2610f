"""FFHQ face alignment (StyleGAN, appendix A), and detection of images that already have it.

Points are complex numbers x + iy, with y down, in units of the image's width. One transform
therefore applies to a photo and to its mask, whatever their resolutions. A `size` is
(width, height) in pixels, and `crop` is the central fraction of the FFHQ square that a model sees.
"""

import cmath
import math
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from fenerf_jax.data.landmarks import Landmarks

# "aligned" is the whole FFHQ square, and "cropped" is its central `crop`.
Framing = Literal["aligned", "cropped", "unaligned"]


class CropTransform(NamedTuple):
    """A square region of an image, which may be rotated."""

    center: complex
    axis: complex  # from the center to the midpoint of the right edge

    def rescale(self, fraction: float) -> "CropTransform":
        """Returns the concentric square that is `fraction` times as wide."""
        return CropTransform(self.center, self.axis * fraction)

    def map_to_image(self, point: complex) -> complex:
        """Returns the image position of a point of the crop, whose corners are 0 and 1 + i."""
        return self.center + self.axis * (2 * point - (1 + 1j))


def compute_ffhq_crop(face: Landmarks) -> CropTransform:
    """Returns the FFHQ square of a face."""
    eye_center, eye_to_eye = (face.left_eye + face.right_eye) / 2, face.right_eye - face.left_eye
    eye_to_mouth = face.mouth - eye_center
    direction = cmath.rect(1, cmath.phase(eye_to_eye - 1j * eye_to_mouth))
    half_width = max(2 * abs(eye_to_eye), 1.8 * abs(eye_to_mouth))
    return CropTransform(eye_center + 0.1 * eye_to_mouth, direction * half_width)


def get_center_crop(size: tuple[int, ...]) -> CropTransform:
    """Returns the largest centered square in an image of this size."""
    return CropTransform(complex(1, size[1] / size[0]) / 2, complex(min(size) / size[0] / 2))


def detect_framing(face: Landmarks, size: tuple[int, ...], crop: float) -> Framing:
    """Returns the framing of an image, by comparing its FFHQ square with its center crop.

    Landmarks from a mask are approximate, so realigning an aligned image would only add error.
    """
    center_crop, ffhq_crop = get_center_crop(size), compute_ffhq_crop(face)
    shift = abs(ffhq_crop.center - center_crop.center) / abs(2 * center_crop.axis)
    scale = abs(ffhq_crop.axis / center_crop.axis)
    roll = abs(math.degrees(cmath.phase(ffhq_crop.axis)))
    if crop == 1:  # Loose limits: such data may follow another convention, like synthetic heads.
        return "aligned" if shift < 0.25 and roll < 15 and 0.65 < scale < 1.4 else "unaligned"
    pixel_size = 1 / min(size)
    if shift > 0.03 + 2 * pixel_size or roll > 5 + 300 * pixel_size or not 0.9 < scale < 1.2 / crop:
        return "unaligned"
    return "aligned" if scale < crop**-0.6 else "cropped"


def get_model_crop(
    framing: Framing, face: Landmarks | None, size: tuple[int, ...], crop: float
) -> CropTransform:
    """Returns the region that a model sees. Only the "unaligned" framing requires `face`."""
    if framing == "unaligned":
        assert face is not None
        return compute_ffhq_crop(face).rescale(crop)
    return get_center_crop(size).rescale(crop if framing == "aligned" else 1)


def crop_image(photo: Image.Image, transform: CropTransform, resolution: int) -> np.ndarray:
    """Returns the antialiased crop as uint8 RGB, padded by repeating the photo's edges."""
    if box := _get_axis_aligned_box(photo, transform):
        return np.asarray(photo.resize((resolution, resolution), Image.Resampling.LANCZOS, box))
    return crop_with_rotation(photo, transform, resolution)


def crop_mask(ids: np.ndarray, transform: CropTransform, resolution: int) -> np.ndarray:
    """Returns the nearest-neighbor crop of a mask, padded with background."""
    image, width, size = Image.fromarray(ids), ids.shape[1], (resolution, resolution)
    if box := _get_axis_aligned_box(image, transform):
        return np.asarray(image.resize(size, Image.Resampling.NEAREST, box))
    step = 2 * transform.axis * width / resolution
    return _warp_mask(image, size, step, transform.map_to_image(0) * width)


def uncrop_mask(ids: np.ndarray, transform: CropTransform, size: tuple[int, int]) -> np.ndarray:
    """Inverts `crop_mask`: returns a mask of `size`, with background outside the crop."""
    step = len(ids) / (2 * transform.axis)
    return _warp_mask(Image.fromarray(ids), size, step / size[0], -transform.map_to_image(0) * step)


def _get_axis_aligned_box(
    image: Image.Image, transform: CropTransform
) -> tuple[float, float, float, float] | None:
    """Returns the crop as a Pillow box, or None if it is rotated or needs over 2% of padding."""
    low, high = (transform.map_to_image(corner) * image.width for corner in (0, 1 + 1j))
    box = np.array([low.real, low.imag, high.real, high.imag])
    left, top, right, bottom = clipped_box = box.clip(0, image.size * 2)
    is_rotated = transform.axis.imag or transform.axis.real < 0
    if is_rotated or abs(clipped_box - box).max() > 0.02 * min(image.size):
        return None
    return left, top, right, bottom


def crop_with_rotation(photo: Image.Image, transform: CropTransform, resolution: int) -> np.ndarray:
    """Returns `crop_image` with exactly the geometry of `transform`, even beyond the edges."""
    # Resize the crop's bounding box, then sample it: sampling alone would alias.
    center, axis = transform.center * photo.width, transform.axis * photo.width
    center_xy, half_extent = np.array([center.real, center.imag]), abs(axis.real) + abs(axis.imag)
    last_pixel = np.array(photo.size) - 1
    low = np.clip(center_xy - half_extent, 0, last_pixel)
    high = np.clip(center_xy + half_extent, 0, last_pixel) + 1
    size = np.ceil((high - low) * resolution / abs(2 * axis)).astype(int)
    resized = photo.resize(tuple(size), Image.Resampling.LANCZOS, (*low, *high))

    coordinates = (2 * np.arange(resolution) + 1) / resolution - 1
    points = center + axis * (coordinates + 1j * coordinates[:, None])
    columns = (points.real - low[0]) * size[0] / (high[0] - low[0]) - 0.5
    rows = (points.imag - low[1]) * size[1] / (high[1] - low[1]) - 0.5
    channels = [
        ndimage.map_coordinates(np.asarray(channel, np.float32), [rows, columns], mode="nearest")
        for channel in resized.split()
    ]
    return np.stack(channels, -1).round().clip(0, 255).astype(np.uint8)


def _warp_mask(
    image: Image.Image, size: tuple[int, int], step: complex, origin: complex
) -> np.ndarray:
    """Returns a mask of `size` whose pixel p is the pixel of `image` at `origin + step * p`."""
    matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    return np.asarray(image.transform(size, Image.Transform.AFFINE, matrix))
