"""`fenerf data align`: writes an FFHQ-aligned copy of a dataset."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from fenerf_jax.config.schema import DataConfig
from fenerf_jax.data.alignment import (
    compute_ffhq_crop,
    crop_image,
    crop_mask,
    detect_framing,
    get_center_crop,
)
from fenerf_jax.data.consistency import find_consistency_error
from fenerf_jax.data.correspondence import ROTATED
from fenerf_jax.data.error_collector import ErrorCollector
from fenerf_jax.data.image_folder import ImageFolder, detect_dataset_format, make_label_order_error
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.data.smoothing import SMOOTHED
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.images import has_cropped_tag
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.io.pairs import EncodedPair, encode_pair, write_pairs
from fenerf_jax.utils.console import print_message


def align_directory(
    path: str, output_directory: Path, resolution: int, label_order: str = "auto"
) -> None:
    """Writes each pair's whole FFHQ square, which training crops. Skips and lists invalid pairs."""
    listing, crop = list_pairs(path), DataConfig.crop
    detected_order = detect_dataset_format(listing, crop, label_order).label_order
    if detected_order is None:
        raise make_label_order_error(listing, "--label-order ")
    dataset = ImageFolder(
        listing, resolution, crop, detected_order, "aligned", label_order == "auto"
    )
    if consistency_error := find_consistency_error(dataset):
        raise consistency_error
    error_collector = ErrorCollector(len(dataset))

    def iterate_aligned_pairs() -> Iterator[EncodedPair]:
        align_pair = functools.partial(_align_pair, dataset)
        yield from error_collector.iter_valid(align_pair, "Aligning", fail_fast=False)
        # Raise inside the iterator, so that `write_pairs` creates no empty directories.
        if len(messages := error_collector.get_messages()) == len(dataset):
            raise UserError(f"No face in {listing.root} could be aligned. {messages[0]}")

    inputs = [listing.root / listing.layout.photos, listing.root / listing.layout.masks]
    write_pairs(
        output_directory, iterate_aligned_pairs(), OutputGuard(inputs, subject=listing.root)
    )
    listing.report_skipped()
    if error_collector.errors_by_kind:
        print_message(error_collector.format_skipped())


def _align_pair(dataset: ImageFolder, index: int) -> EncodedPair:
    """Returns the FFHQ square of one pair at `dataset.size`, named after its photo."""
    try:
        photo, ids = dataset.read_uncropped(index)
    except InvalidFileError as error:
        # Resampling would make these faults undetectable in other pairs from the same source.
        if error.kind in (SMOOTHED, ROTATED):
            raise UserError(str(error)) from error
        raise
    photo_name = dataset.listing.pairs[index].photo
    if (face := find_landmarks(ids)) is None:
        message = f"The mask of {dataset.listing.root / photo_name} is not clearly a face."
        raise InvalidFileError("no face", message)
    framing = detect_framing(face, ids.shape[::-1], dataset.crop)
    transform = get_center_crop(photo.size)
    if has_cropped_tag(photo) or framing == "cropped":
        transform = transform.rescale(1 / dataset.crop)  # Restores the margin as padding.
    elif framing == "unaligned":
        transform = compute_ffhq_crop(face)
    stem = os.path.splitext(photo_name.partition("/")[2])[0]
    rgb, mask = crop_image(photo, transform, dataset.size), crop_mask(ids, transform, dataset.size)
    return encode_pair(stem, rgb, mask, cropped=False)
