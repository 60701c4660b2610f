"""Tells saved faces, photos and masks apart by their content."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from PIL import Image

from fenerf_jax.errors import UserError
from fenerf_jax.io.images import open_image
from fenerf_jax.io.masks import read_mask

type Role = Literal["face", "photo", "mask"]

_SAMPLE_SIZE = 256  # Decoding the class colors of a whole photo would take seconds.


def assign_roles(paths: Sequence[Path]) -> dict[Role, Path]:
    """Returns the path of each role. Raises unless the files describe exactly one face."""
    hint = "open one photo, mask or saved face, or a photo with its mask or its saved face"
    if not 1 <= len(paths) <= 2:
        raise UserError(f"Got {len(paths)} files; {hint}.")
    roles = {_detect_role(path): path for path in paths}
    if len(roles) < len(paths):
        raise UserError(f"{paths[0]} and {paths[1]} both read as a {next(iter(roles))}; {hint}.")
    if roles.keys() == {"face", "mask"}:
        raise UserError(f"{roles['mask']} is a mask, which a saved face does not take; {hint}.")
    return roles


def _detect_role(path: Path) -> Role:
    with path.open("rb") as file:
        if file.read(9)[4:] == b"\0\0\0\0{":  # A safetensors header's length, then its JSON.
            return "face"
    with open_image(path) as image:
        size = min(image.width, _SAMPLE_SIZE), min(image.height, _SAMPLE_SIZE)
        sample = image.resize(size, Image.Resampling.NEAREST)
    try:
        read_mask(sample)
    except UserError:
        return "photo"
    return "mask"
