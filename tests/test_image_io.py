"""Reading masks and photos in every supported encoding."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.errors import UserError
from fenerf_jax.io.images import encode_mask_png, encode_photo_png, read_photo
from fenerf_jax.io.masks import read_mask
from tests.face_masks import make_face_mask

MASK = make_face_mask((256, 256))
COLORED = Image.fromarray(PALETTE[MASK])
_ALTERNATIVE_PALETTE = PALETTE.copy()
_ALTERNATIVE_PALETTE[CLASS_IDS["r_brow"]] = 51, 255, 255
_UNKNOWN_PALETTE = np.uint8([[0, 0, 0], *[[128, 0, 128], [64, 128, 0]] * 9])


def make_palette_image(indices, colors):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colors).tobytes())
    return image


def shuffle_palette(mask, colors, rng):
    order = rng.permutation(len(colors))
    return make_palette_image(np.argsort(order)[mask], colors[order])


def make_transparent_image(mask, rng):
    rgb = np.where(mask[..., None], PALETTE[mask], rng.integers(256, size=3, dtype=np.uint8))
    return Image.fromarray(np.dstack([rgb, np.uint8(255) * (mask > 0)]))


ENCODINGS = {
    "gray": lambda mask, _: Image.fromarray(mask),
    "gray with alpha": lambda mask, _: Image.fromarray(mask).convert("LA"),
    "16 bits": lambda mask, _: Image.fromarray(mask.astype(np.uint16)),
    "16 bits, scaled": lambda mask, _: Image.fromarray(mask.astype(np.uint16) * 257),
    "equal channels": lambda mask, _: Image.fromarray(mask).convert("RGB"),
    "equal channels with alpha": lambda mask, _: Image.fromarray(mask).convert("RGBA"),
    "colors": lambda mask, _: Image.fromarray(PALETTE[mask]),
    "alternative brow color": lambda mask, _: Image.fromarray(_ALTERNATIVE_PALETTE[mask]),
    "colors on transparent": make_transparent_image,
    "palette": lambda mask, _: make_palette_image(mask, PALETTE),
    "foreign palette": lambda mask, rng: make_palette_image(mask, rng.integers(256, size=(19, 3))),
    "reordered palette": lambda mask, rng: shuffle_palette(mask, PALETTE, rng),
    "reordered gray palette": lambda mask, rng: shuffle_palette(mask, np.indices((19, 3))[0], rng),
    "quantized": lambda mask, _: Image.fromarray(PALETTE[mask]).quantize(),
}


def round_trip(image, image_format="PNG", **settings):
    """Returns `image` after saving and reopening it."""
    file = io.BytesIO()
    image.save(file, image_format, **settings)
    return Image.open(file)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    st.integers(0, 2**32 - 1),
    st.sets(st.integers(0, 18), min_size=2),
    st.sampled_from(["PNG", "TIFF"]),
)
def test_every_encoding_decodes_to_the_same_ids(encoding, seed, classes, image_format):
    rng = np.random.default_rng(seed)
    mask = rng.choice(np.uint8(sorted(classes)), rng.integers(6, 20, 2))
    image = round_trip(ENCODINGS[encoding](mask, rng), image_format)
    np.testing.assert_array_equal(read_mask(image).ids, mask)


def test_read_mask_accepts_wrong_extension_and_arrays(tmp_path):
    path = tmp_path / "mask.jpg"
    path.write_bytes(encode_mask_png(MASK))
    for source in (path, str(path), MASK.astype(int), PALETTE[MASK]):
        np.testing.assert_array_equal(read_mask(source).ids, MASK)


@pytest.mark.parametrize(
    "image",
    [
        round_trip(COLORED, "JPEG", quality=75),
        round_trip(COLORED, "WEBP"),
        round_trip(COLORED.filter(ImageFilter.GaussianBlur(1))),
        round_trip(COLORED.filter(ImageFilter.GaussianBlur(1)), "GIF"),
    ],
    ids=["JPEG", "WebP", "soft edges", "soft edges in a palette"],
)
def test_blended_colors_resolve_to_a_neighboring_class(image):
    assert (read_mask(image).ids != MASK).mean() < 0.01


@pytest.mark.parametrize(
    ("pixels", "image_format", "expected_message"),
    [
        (MASK, "JPEG", "class ids as JPEG"),
        (np.dstack([MASK] * 3), "JPEG", "class ids as JPEG"),
        (np.uint8(MASK > 0) * 255, "PNG", "black and white"),
        (MASK > 0, "PNG", "black and white"),
        (np.asarray(COLORED.convert("L")), "PNG", "not made of class ids"),
        (_UNKNOWN_PALETTE[MASK], "PNG", "not a class color"),
        (np.where(MASK[..., None] == 2, np.uint8(130), PALETTE[MASK]), "PNG", r"\(130, 130, 130\)"),
        (np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), "PNG", "color"),
        (0 * MASK, "PNG", "all background"),
    ],
)
def test_invalid_mask_error_names_file_and_cause(tmp_path, pixels, image_format, expected_message):
    Image.fromarray(pixels).save(tmp_path / "mine.png", image_format)
    with pytest.raises(UserError, match=f"mine.png.*{expected_message}"):
        read_mask(tmp_path / "mine.png")


def save_with_exif_rotation(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return round_trip(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def test_read_photo_converts_mode_and_applies_exif_rotation():
    gray = np.asarray(COLORED.convert("L"))
    for image, expected in [
        (round_trip(COLORED.convert("CMYK"), "JPEG", quality=100), PALETTE[MASK]),
        (round_trip(make_transparent_image(MASK, np.random.default_rng(0))), PALETTE[MASK]),
        (save_with_exif_rotation(COLORED), PALETTE[MASK]),
        (PALETTE[MASK] / 255, PALETTE[MASK]),
        (round_trip(Image.fromarray(gray)), gray[..., None]),
        (round_trip(Image.fromarray(gray.astype(np.uint16) * 257)), gray[..., None]),
    ]:
        assert abs(np.asarray(read_photo(image), int) - expected).max() <= 2
    rotated_mask = save_with_exif_rotation(make_palette_image(MASK, PALETTE))
    np.testing.assert_array_equal(read_mask(rotated_mask).ids, MASK)


@pytest.mark.parametrize("resolution", [9000, 60_000])
def test_oversized_photo_is_rejected_before_decoding(tmp_path, resolution):
    content = bytearray(encode_photo_png(PALETTE[MASK]))
    # Overwrite the size and the checksum in the IHDR chunk.
    content[16:24] = struct.pack(">II", resolution, resolution)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(UserError, match="over 64,000,000 pixels"):
        read_photo(tmp_path / "huge.png")
