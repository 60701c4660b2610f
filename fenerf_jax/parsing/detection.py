"""Face proposals from scikit-image's LBP cascade or a sliding window. The parser verifies them."""

import cmath
import functools
import math
from collections.abc import Iterator

import numpy as np
import skimage.data
from PIL import Image
from skimage.feature import Cascade

from fenerf_jax.data.alignment import CropTransform

_WORKING_RESOLUTION = 400
_MIN_BOX_SIZE = 24  # the cascade's window, in pixels
_ROLL_DEGREES = (0, -25, 25)  # The cascade itself tolerates half of this step.
_MAX_CANDIDATES = 48
_CROP_AXIS_PER_BOX_SIZE = 0.8  # half of the FFHQ square's width, relative to the detected box's
_WINDOW_FRACTIONS = (0.65, 0.38)  # of the photo's shorter side
_MAX_WINDOWS_PER_AXIS = 12


def detect_face_candidates(photo: Image.Image) -> list[CropTransform]:
    """Returns approximate FFHQ squares of possible faces, the largest first."""
    gray = photo.convert("L")
    gray.thumbnail((_WORKING_RESOLUTION, _WORKING_RESOLUTION))
    if min(gray.size) <= _MIN_BOX_SIZE:
        return []
    candidates = [candidate for roll in _ROLL_DEGREES for candidate in _detect_at_roll(gray, roll)]
    return sorted(candidates, key=lambda candidate: -abs(candidate.axis))[:_MAX_CANDIDATES]


def make_sliding_windows(size: tuple[int, int]) -> list[CropTransform]:
    """Returns overlapping squares, at two scales, that cover a photo of (width, height) `size`."""
    width, height = 1, size[1] / size[0]
    windows = []
    for half_size in np.multiply(_WINDOW_FRACTIONS, min(width, height) / 2):
        xs, ys = (_get_window_centers(length, half_size) for length in (width, height))
        windows += [CropTransform(complex(x, y), complex(half_size)) for y in ys for x in xs]
    return windows


def _get_window_centers(length: float, half_size: float) -> np.ndarray:
    count = min(math.ceil(length / half_size / 0.8) - 1, _MAX_WINDOWS_PER_AXIS)
    return np.linspace(half_size, length - half_size, count)


def _detect_at_roll(gray: Image.Image, roll_degrees: float) -> Iterator[CropTransform]:
    """Yields the detections in a rotated copy of `gray`, in the coordinates of `gray`."""
    rotated = gray.rotate(roll_degrees, Image.Resampling.BILINEAR, expand=True)
    boxes = _load_cascade().detect_multi_scale(
        np.asarray(rotated),
        scale_factor=1.2,
        step_ratio=1.2,
        min_size=(_MIN_BOX_SIZE,) * 2,
        max_size=(min(gray.size),) * 2,
        min_neighbor_number=2,
    )
    to_image = cmath.rect(1, math.radians(roll_degrees)) / gray.width
    image_center = complex(*gray.size) / 2 / gray.width
    for box in boxes:
        box_center = complex(box["c"], box["r"]) + box["width"] * (1 + 1j) / 2
        center = (box_center - complex(*rotated.size) / 2) * to_image + image_center
        yield CropTransform(center, to_image * box["width"] * _CROP_AXIS_PER_BOX_SIZE)


@functools.cache
def _load_cascade() -> Cascade:
    return Cascade(skimage.data.lbp_frontal_face_cascade_filename())
