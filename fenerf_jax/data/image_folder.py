"""A data source for photos and masks on disk, and detection of their label order and framing."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from fenerf_jax.data.alignment import Framing, crop_image, crop_mask, detect_framing, get_model_crop
from fenerf_jax.data.correspondence import check_exif_rotation
from fenerf_jax.data.examples import Example
from fenerf_jax.data.label_orders import (
    CANONICAL_ORDER,
    LABEL_ORDERS,
    detect_label_order,
    to_canonical_order,
)
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.data.layouts import DatasetListing, Pair, compute_digest
from fenerf_jax.data.smoothing import check_smoothing
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.images import has_cropped_tag, has_exif_rotation, open_image, read_photo
from fenerf_jax.io.masks import Mask, read_mask
from fenerf_jax.utils.parallel import map_in_threads

_VERSION = 3  # Increment it when decoding or validation changes, to invalidate cached results.
_MAX_SAMPLED_PAIRS = 200
_MIN_ALIGNED_FRACTION = 0.7


@dataclass(frozen=True)
class ImageFolder:
    """A `DataSource` that reads, validates and crops the pairs of a listing."""

    listing: DatasetListing
    size: int
    crop: float
    label_order: str
    framing: Framing
    verify_label_order: bool = True  # whether to reject a mask that is clearly in another order

    @property
    def identity(self) -> str:
        return self.listing.identity

    @property
    def fingerprint(self) -> str:
        settings = (self.size, self.crop, self.label_order, self.framing, self.verify_label_order)
        return compute_digest(self.listing.fingerprint, settings, _VERSION)

    def __len__(self) -> int:
        return len(self.listing.pairs)

    def __getitem__(self, index: int) -> Example:
        photo, ids = self.read_uncropped(index, round(2 * self.size / self.crop))
        transform = get_model_crop(self.framing, None, photo.size, self.crop)
        rgb = crop_image(photo, transform, self.size)
        return Example(rgb, crop_mask(ids, transform, self.size))

    def read_uncropped(
        self, index: int, min_resolution: int | None = None
    ) -> tuple[Image.Image, np.ndarray]:
        """Returns (photo, canonical class ids). See `read_photo` for `min_resolution`."""
        pair = self.listing.pairs[index]
        photo_path = self.listing.root / pair.photo
        photo = read_photo(photo_path, min_resolution)
        mask = _read_pair_mask(self.listing, pair)
        ids = to_canonical_order(mask, self.label_order)
        check_aspect_ratios(photo_path, photo, ids)
        if has_exif_rotation(photo):
            check_exif_rotation(photo_path, photo, ids)
        if self.verify_label_order and not find_landmarks(ids):
            self._check_label_order(mask)
        return photo, ids

    def _check_label_order(self, mask: Mask) -> None:
        # Drop the mask's flags, so that only its geometry counts.
        detected_order = detect_label_order(Mask(mask.ids, mask.name))
        if detected_order not in (None, self.label_order):
            raise InvalidFileError(
                "another label order",
                f"{mask.name} is in the {detected_order} label order; expected {self.label_order}, "
                "like most masks in the dataset. Convert or remove it.",
            )


def _read_pair_mask(listing: DatasetListing, pair: Pair) -> Mask:
    mask = read_mask(listing.get_mask_paths(pair))
    check_smoothing(mask)
    return mask


def get_sample_indices(pair_count: int) -> list[int]:
    """Returns the evenly spaced indices of the pairs that represent a dataset."""
    return np.unique(np.linspace(0, pair_count - 1, _MAX_SAMPLED_PAIRS).astype(int)).tolist()


def check_aspect_ratios(name: object, photo: Image.Image, ids: np.ndarray) -> None:
    """Raises if the aspect ratios of the photo `name` and of its mask differ by over 2%."""
    mask_height, mask_width = ids.shape
    if abs(photo.width / photo.height * mask_height / mask_width - 1) > 0.02:
        raise InvalidFileError(
            "shapes differ",
            f"{name} ({photo.width} x {photo.height}) and its mask ({mask_width} x {mask_height}) "
            "differ in shape; expected one aspect ratio. Crop and rotate both in the same way.",
        )


class DatasetFormat(NamedTuple):
    """The conventions that most of a sample of pairs follow."""

    label_order: str | None  # None if no order has a majority
    framing: Framing
    aligned_fraction: float | None  # of the sampled faces; None if the sample has no face


class _PairFormat(NamedTuple):
    label_order: str | None  # None if ambiguous
    framing: Framing | None  # None if the mask is not a face


def detect_dataset_format(
    listing: DatasetListing, crop: float, order: str = "auto"
) -> DatasetFormat:
    """Returns the format by a vote of evenly spaced pairs.

    Invalid files do not vote. They are reported later, when every file is read.

    Args:
        order: The label order, or "auto" to detect it.
    """
    indices = get_sample_indices(len(listing.pairs))
    results = map_in_threads(
        lambda index: _detect_pair_format(listing, listing.pairs[index], crop, order), indices
    )
    votes = [result for result in results if result is not None]
    if not votes:  # The files are invalid in any label order, so do not ask for one.
        return DatasetFormat(CANONICAL_ORDER if order == "auto" else order, "aligned", None)

    orders = [vote.label_order for vote in votes]
    label_order = statistics.mode(orders)
    if 2 * orders.count(label_order) <= len(orders):
        label_order = None

    framings = [vote.framing for vote in votes if vote.framing]
    if not framings:
        return DatasetFormat(label_order, "aligned", None)
    aligned_fraction = 1 - framings.count("unaligned") / len(framings)
    # At 70% or more aligned, "aligned" or "cropped" outnumbers "unaligned".
    is_aligned = aligned_fraction >= _MIN_ALIGNED_FRACTION
    framing: Framing = statistics.mode(framings) if is_aligned else "unaligned"
    return DatasetFormat(label_order, framing, aligned_fraction)


def _detect_pair_format(
    listing: DatasetListing, pair: Pair, crop: float, order: str
) -> _PairFormat | None:
    """Returns the format of one pair, or None if one of its files is invalid."""
    try:
        mask = _read_pair_mask(listing, pair)
        label_order = detect_label_order(mask) if order == "auto" else order
        with open_image(listing.root / pair.photo) as photo:
            if has_cropped_tag(photo):
                return _PairFormat(label_order, "cropped")
        face = find_landmarks(to_canonical_order(mask, label_order)) if label_order else None
    except InvalidFileError:
        return None
    framing = detect_framing(face, mask.ids.shape[::-1], crop) if face else None
    return _PairFormat(label_order, framing)


def make_label_order_error(listing: DatasetListing, option: str) -> UserError:
    """Returns the error for an ambiguous label order. `option` ends in a space or "="."""
    return UserError(
        f"The masks in {listing.root} are not clearly faces in any known label order. "
        f"Specify it with {option}ORDER: {', '.join(LABEL_ORDERS)}."
    )


def make_alignment_error(
    listing: DatasetListing, dataset_format: DatasetFormat, option_prefix: str = "--config.data."
) -> UserError:
    """Returns the error for a dataset with too few aligned faces."""
    return UserError(
        f"Only {dataset_format.aligned_fraction:.0%} of the faces in {listing.root} are aligned; "
        f"expected at least {_MIN_ALIGNED_FRACTION:.0%}. Align them with `fenerf data align`, or "
        f"use them as they are with {option_prefix}framing=cropped."
    )
