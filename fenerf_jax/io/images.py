"""Reads photos, and encodes images and masks."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.errors import UNREADABLE, InvalidFileError, UserError
from fenerf_jax.io.color_profiles import build_srgb_transform, convert_nclx_to_icc, is_rgb_profile
from fenerf_jax.utils.storage import make_path

type ImageLike = os.PathLike[str] | str | Image.Image | np.ndarray
type PngTags = dict[str, str] | None  # text chunks, by key

MAX_PIXELS = 64_000_000

# An allowlist, because Pillow reads some formats (EPS) by executing them.
_READABLE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")

# A PNG text chunk that marks an image as having a model's crop, so that it is not cropped again.
_TAG_KEY, _CROPPED_TAG = "fenerf_jax", "cropped"
_ORIENTATION_KEY = "applied_orientation"  # in the `info` of a photo from `read_photo`

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower.


def get_source_name(source: object, default: str) -> str:
    """Returns a name for error messages: `source` if it is a path, else `default`."""
    return os.fspath(source) if isinstance(source, os.PathLike | str) else default


def has_cropped_tag(image: Image.Image) -> bool:
    """Returns whether `image` was written with `cropped=True`."""
    return image.info.get(_TAG_KEY) == _CROPPED_TAG


def has_exif_rotation(photo: Image.Image) -> bool:
    """Returns whether `read_photo` rotated or flipped `photo` by its EXIF orientation."""
    return photo.info.get(_ORIENTATION_KEY) in range(2, 9)


@contextlib.contextmanager
def open_image(source: os.PathLike[str] | str | Image.Image) -> Iterator[Image.Image]:
    """Yields an image whose size has been checked but whose pixels are not yet decoded.

    Raises:
        InvalidFileError: If opening fails, or if decoding fails inside the `with` block.
    """
    name = get_source_name(source, "The image")
    size_error = InvalidFileError(
        UNREADABLE, f"{name} has over {MAX_PIXELS:,} pixels; downscale it."
    )
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                file = stack.enter_context(make_path(source).expanduser().open("rb"))
                image = stack.enter_context(_open_image_file(file, name))
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            yield image
    except Image.DecompressionBombError as error:
        raise size_error from error
    except FileNotFoundError as error:
        raise InvalidFileError(UNREADABLE, f"There is no file {name}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "unknown format" if is_unknown else " ".join(str(error).split())
        message = f"{name} cannot be read as an image ({cause}); save it as PNG or JPEG."
        raise InvalidFileError(UNREADABLE, message) from error


def read_photo(source: ImageLike, min_resolution: int | None = None) -> Image.Image:
    """Returns an sRGB image with EXIF rotation applied and transparency composited on black.

    Args:
        source: A path, an image, or an array of integers in [0, 255] or floats in [0, 1].
        min_resolution: Allows faster decoding of a JPEG file at a reduced size, down to this.
    """
    if not isinstance(source, os.PathLike | str | Image.Image):
        source = _convert_array_to_image(np.asarray(source))
    with open_image(source) as image:
        if min_resolution and image is not source:
            image.draft(None, (min_resolution, min_resolution))
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            upright = _scale_to_8_bits(upright)
        photo = composite_on_black(convert_to_srgb(upright))
        photo.info = {_TAG_KEY: image.info.get(_TAG_KEY), _ORIENTATION_KEY: orientation}
        return photo


def read_stored_pixels(source: ImageLike) -> Image.Image:
    """Returns an upright RGB or RGBA image in its own color space, with its `icc_profile`.

    An image in another mode, such as CMYK or 16-bit gray, is that of `read_photo`.
    """
    if isinstance(source, os.PathLike | str | Image.Image):
        with open_image(source) as image:
            if image.mode in ("RGB", "RGBA", "P"):
                upright = ImageOps.exif_transpose(image)
                pixels = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
                profile = image.info.get("icc_profile")
                pixels.info = {"icc_profile": profile} if is_rgb_profile(profile) else {}
                return pixels
    pixels = read_photo(source)
    pixels.info = {}
    return pixels


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Returns an 8-bit image as RGB or RGBA in sRGB, or `image` itself if it is already sRGB.

    Never apply it to class ids, which it would change. Call it inside `open_image`, which reports
    the `ValueError` of an invalid profile.
    """
    icc_profile = image.info.get("icc_profile")
    if not icc_profile or not (transform := build_srgb_transform(icc_profile, image.mode)):
        return image
    source = image.convert("RGBA") if image.has_transparency_data else image
    converted = transform.apply(source.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(source.getchannel("A"))
    converted.info = {key: value for key, value in source.info.items() if key != "icc_profile"}
    return converted


def composite_on_black(image: Image.Image) -> Image.Image:
    """Returns `image` as RGB. Dropping alpha would expose the arbitrary colors under it."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    black = Image.new("RGBA", image.size, "black")
    return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")


def encode_photo_png(
    rgb: UInt8[np.ndarray, "height width 3"], cropped: bool = False, tags: PngTags = None
) -> bytes:
    """Returns an RGB PNG. `cropped` adds the tag that `has_cropped_tag` reads."""
    return _encode_png(Image.fromarray(rgb), cropped, tags)


def encode_mask_png(
    ids: UInt8[np.ndarray, "height width"], cropped: bool = False, tags: PngTags = None
) -> bytes:
    """Returns a palette PNG whose indices are the class ids and whose colors are the classes'."""
    image = Image.fromarray(ids)
    image.putpalette(PALETTE.tobytes())
    return _encode_png(image, cropped, tags)


def encode_image(
    path: Path, pixels: np.ndarray, cropped: bool = False, tags: PngTags = None
) -> bytes:
    """Returns a uint8 RGB or RGBA array, in the format of the path's extension."""
    image = Image.fromarray(pixels)
    image_format = Image.registered_extensions()[path.suffix.lower()]
    if image_format == "JPEG" and image.mode == "RGBA":
        raise UserError(f"{path} is a JPEG, which cannot be transparent; use .png or .webp.")
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=95, pnginfo=_make_png_info(cropped, tags))
    return buffer.getvalue()


def _open_image_file(file: IO[bytes], name: str) -> Image.Image:
    try:
        return Image.open(file, formats=_READABLE_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp":  # The first box of a HEIF container.
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        message = f"{name} is a HEIF file, which requires `pip install pillow-heif`."
        raise InvalidFileError(UNREADABLE, message) from error
    file.seek(0)
    image = HeifImageFile(file)
    if not image.info.get("icc_profile"):
        image.info["icc_profile"] = convert_nclx_to_icc(image.info.get("nclx_profile") or {})
    return image


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Returns 16-bit, 32-bit or float gray as 8-bit gray. Pillow would clip instead of scaling.

    Such files do not record their white level, so it is inferred from the maximum.
    """
    pixels = np.asarray(image)
    low, high = float(pixels.min()), float(pixels.max())
    if low > -0.01 and high < 1.01 and (image.mode == "F" or high == 0):
        pixels = np.round(pixels.clip(0, 1) * 255)
    elif low >= 0 and 2**12 <= high < 2**16:
        pixels = pixels // 256
    elif not (low >= 0 and 2**4 <= high < 2**8):
        raise ValueError(f"values from {low:g} to {high:g}; expected white at 1.0, 255 or 65535")
    scaled = Image.fromarray(pixels.astype(np.uint8))
    scaled.info = {"icc_profile": image.info.get("icc_profile")}
    return scaled


def _convert_array_to_image(pixels: np.ndarray) -> Image.Image:
    is_float = pixels.dtype.kind == "f"
    has_image_shape = pixels.size and (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,)))
    upper_bound = 1.01 if is_float else 256
    if not (has_image_shape and pixels.min() > -0.01 and pixels.max() < upper_bound):
        raise UserError(
            f"The photo is an array of {pixels.dtype} with shape {pixels.shape}; expected "
            "[H, W, 3] floats from 0 to 1, or integers from 0 to 255."
        )
    if is_float:
        pixels = np.round(pixels.clip(0, 1) * 255)
    return Image.fromarray(pixels.astype(np.uint8))


def _encode_png(image: Image.Image, cropped: bool, tags: PngTags) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=_make_png_info(cropped, tags))
    return buffer.getvalue()


def _make_png_info(cropped: bool, tags: PngTags) -> PngImagePlugin.PngInfo:
    info = PngImagePlugin.PngInfo()
    if cropped:
        info.add_text(_TAG_KEY, _CROPPED_TAG)
    for key, text in (tags or {}).items():
        info.add_text(key, text)
    return info
