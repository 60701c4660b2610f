"""Tests whether a mask belongs to a photo, by correlating class boundaries with photo edges."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from fenerf_jax.data.landmarks import downsample_mask, find_landmarks
from fenerf_jax.errors import InvalidFileError

type Mismatch = Literal["rotated", "mirrored", "shuffled"]

ROTATED = "rotations differ"  # an `InvalidFileError.kind`
THUMBNAIL_RESOLUTION = 192

_MIN_RESOLUTION, _MAX_RESOLUTION = 16, 64  # of the region that is compared
_TRANSPOSITION_MARGIN = 0.1  # No transposition gains over 0.07 on 5,000 CelebAMask-HQ pairs.
_OTHER_PHOTO_MARGIN, _OTHER_PHOTO_RATIO = 0.02, 1.25


class MaskBoundaries(NamedTuple):
    """The class boundaries in the bounding box of a mask's foreground."""

    values: np.ndarray  # as `_normalize` returns them
    box: np.ndarray  # (left, top, right, bottom), as fractions of the image
    resolution: int

    def correlate(self, thumbnail: Image.Image) -> float:
        """Returns the Pearson correlation with the edges of a photo from `make_thumbnail`."""
        size, box = (self.resolution,) * 2, tuple(self.box * THUMBNAIL_RESOLUTION)
        pixels = np.asarray(thumbnail.resize(size, Image.Resampling.BOX, box), np.float32)
        # The square root keeps high-contrast backgrounds from dominating.
        edges = np.sqrt(abs(_compute_differences(pixels)).sum(-1))
        return float(_normalize(edges) @ self.values)


def make_thumbnail(photo: Image.Image) -> Image.Image:
    """Returns a small square copy, stretched so that every transposition has the same shape."""
    return photo.resize((THUMBNAIL_RESOLUTION,) * 2, Image.Resampling.BOX)


def compute_mask_boundaries(ids: np.ndarray) -> MaskBoundaries | None:
    """Returns the boundaries of canonical ids, or None if they are not a face or are too small."""
    image = Image.fromarray(ids := downsample_mask(ids))
    if not find_landmarks(ids) or not (box := image.getbbox()):
        return None
    resolution = min(box[2] - box[0], box[3] - box[1], _MAX_RESOLUTION)
    if resolution < _MIN_RESOLUTION:
        return None
    region = np.asarray(image.resize((resolution,) * 2, Image.Resampling.NEAREST, box))
    values = _normalize(np.float32(_compute_differences(region) != 0))
    return MaskBoundaries(values, np.divide(box, image.size * 2), resolution)


def find_mismatch(
    boundaries: MaskBoundaries, thumbnail: Image.Image, other_thumbnails: Sequence[Image.Image] = ()
) -> Mismatch | None:
    """Returns the kind of photo that fits a mask clearly better than its own does, if any."""
    own_score = boundaries.correlate(thumbnail)
    candidates: list[tuple[float, Mismatch]] = []
    for method in Image.Transpose:
        score = boundaries.correlate(thumbnail.transpose(method))
        if score > own_score + _TRANSPOSITION_MARGIN:
            is_mirrored = method == Image.Transpose.FLIP_LEFT_RIGHT
            candidates.append((score, "mirrored" if is_mirrored else "rotated"))
    for score in map(boundaries.correlate, other_thumbnails):
        if score > max(own_score + _OTHER_PHOTO_MARGIN, own_score * _OTHER_PHOTO_RATIO):
            candidates.append((score, "shuffled"))
    return max(candidates)[1] if candidates else None


def check_exif_rotation(name: object, photo: Image.Image, ids: np.ndarray) -> None:
    """Raises if the mask fits the EXIF-rotated photo `name` only in another orientation."""
    boundaries = compute_mask_boundaries(ids)
    if boundaries and find_mismatch(boundaries, make_thumbnail(photo)):
        raise InvalidFileError(
            ROTATED,
            f"{name} has an EXIF rotation that its mask lacks. Rotate the mask in the same way, "
            "or remove the photo's orientation tag.",
        )


def _compute_differences(pixels: np.ndarray) -> np.ndarray:
    """Returns the vertical and horizontal central differences, stacked."""
    return np.stack([pixels[2:, 1:-1] - pixels[:-2, 1:-1], pixels[1:-1, 2:] - pixels[1:-1, :-2]])


def _normalize(values: np.ndarray) -> np.ndarray:
    """Returns `values` flattened, with zero mean and unit norm."""
    centered = values.ravel() - values.mean()
    return centered / (np.linalg.norm(centered) + 1e-6)
