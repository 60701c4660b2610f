"""Writes photos and masks as a dataset directory with images/ and masks/."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fenerf_jax.io.images import encode_mask_png, encode_photo_png
from fenerf_jax.io.outputs import OutputGuard

_SUBDIRECTORIES = ("images", "masks")


class EncodedPair(NamedTuple):
    """The PNG files of a photo and its mask."""

    name: str  # a relative path without an extension
    photo: bytes
    mask: bytes


def encode_pair(name: str, photo: np.ndarray, mask: np.ndarray, cropped: bool) -> EncodedPair:
    """Returns both PNG files. `cropped` tags them as already having a model's crop."""
    return EncodedPair(name, encode_photo_png(photo, cropped), encode_mask_png(mask, cropped))


def write_numbered_pairs(
    directory: Path, pairs: Iterable[tuple[np.ndarray, np.ndarray]], count: int, guard: OutputGuard
) -> None:
    """Writes `count` rendered (photo, mask) pairs as 000000.png and so on, tagged as cropped."""
    progress_bar = tqdm(pairs, "Writing", count, unit="face", disable=None, delay=0.1)
    encoded_pairs = (
        encode_pair(f"{index:06d}", photo, mask, cropped=True)
        for index, (photo, mask) in enumerate(progress_bar)
    )
    write_pairs(directory, encoded_pairs, guard)


def write_pairs(directory: Path, pairs: Iterable[EncodedPair], guard: OutputGuard) -> None:
    """Creates images/ and masks/ only once both are complete. `guard` may allow replacing them."""
    output_paths = [directory / subdirectory for subdirectory in _SUBDIRECTORIES]
    guard.check(*output_paths)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".partial-") as staging_directory:
        for subdirectory in _SUBDIRECTORIES:
            Path(staging_directory, subdirectory).mkdir()
        for name, *contents in pairs:
            for subdirectory, content in zip(_SUBDIRECTORIES, contents, strict=True):
                path = Path(staging_directory, subdirectory, f"{name}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        guard.check(*output_paths)
        for path in output_paths:
            if path.exists():
                path.rename(Path(staging_directory, f"previous_{path.name}"))
            Path(staging_directory, path.name).rename(path)
            guard.record(path)
