"""Builds transforms between embedded ICC profiles and sRGB."""

import functools
import io
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_MODES_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_PROBE_LEVELS = np.arange(0, 256, 17, dtype=np.uint8)

# The XYZ of red, green and blue under D50, by ITU-T H.273 code: BT.2020 and Display P3.
_NCLX_PRIMARIES = {
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7969)),
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),
}
_NCLX_HDR_TRANSFERS = (16, 18)  # PQ and HLG


@functools.lru_cache(maxsize=16)
def build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB for an image of `mode`, or None if it needs none.

    A profile of another color space is left over from a mode conversion. Viewers ignore it too.

    Raises:
        ValueError: If the profile is invalid.
    """
    base_mode = mode if mode == "CMYK" else "L" if mode in ("1", "L", "LA") else "RGB"
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        input_mode = _MODES_BY_COLOR_SPACE.get(profile.profile.xcolor_space, "")
        if input_mode != base_mode and (input_mode, base_mode) != ("RGB", "L"):
            return None
        # LittleCMS's optimized gray curve has 33 nodes, which is inaccurate in the shadows.
        flags = ImageCms.Flags.NOOPTIMIZE if input_mode == "L" else ImageCms.Flags.NONE
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(profile, srgb, input_mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError("invalid ICC profile") from error
    return None if _is_identity(transform) else transform


def is_rgb_profile(icc_profile: bytes | None) -> bool:
    """Returns whether a valid profile, if there is one, describes an RGB space."""
    return icc_profile is not None and icc_profile[16:20] == b"RGB "


def convert_from_srgb(colors: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """Returns uint8 sRGB `colors` [N, 3] in the space of an RGB profile, if there is one."""
    if not (icc_profile and build_srgb_transform(icc_profile, "RGB")):
        return colors
    profiles = ImageCms.createProfile("sRGB"), ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
    transform = ImageCms.buildTransform(*profiles, "RGB", "RGB")
    return np.asarray(transform.apply(Image.fromarray(colors[None])))[0]


def convert_nclx_to_icc(nclx_profile: Mapping[str, Any]) -> bytes | None:
    """Returns an ICC profile with the wide-gamut primaries that a HEIF file declares, if any.

    Raises:
        ValueError: If the file is HDR, which needs tone mapping.
    """
    if nclx_profile.get("transfer_characteristics") in _NCLX_HDR_TRANSFERS:
        raise ValueError("HDR transfer function")
    if not (primaries := _NCLX_PRIMARIES.get(nclx_profile.get("color_primaries", 0))):
        return None
    # Pillow cannot create a profile from primaries, so overwrite those of sRGB.
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for signature, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(signature) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Returns whether `transform` only adds rounding error, as the many sRGB profiles do."""
    colors = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(transform.input_mode)
    errors = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(abs(errors).max() <= 1)
