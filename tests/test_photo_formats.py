"""Photos with ICC profiles, in HEIF, and with more than 8 bits."""

import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.errors import UserError
from fenerf_jax.io.images import convert_to_srgb, read_photo
from tests.face_masks import make_face_mask, write_dataset

SKIN = (224, 160, 130)
_D50 = (0.9642, 1.0, 0.8249)


def _encode_numbers(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _encode_xyz(xyz):
    return b"XYZ \0\0\0\0" + _encode_numbers(*xyz)


def _encode_gamma(gamma):
    return b"para" + bytes(8) + _encode_numbers(gamma)


def make_profile(color_space, tags, device_class=b"mntr", connection_space=b"XYZ "):
    """Returns an ICC profile with `tags`, whose lengths must be multiples of 4."""
    tags = tags | {b"wtpt": _encode_xyz(_D50)}
    offset, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    fields = (offset, 0x02400000, device_class, color_space, connection_space, b"acsp")
    header = struct.pack(">I4xI4s4s4s12x4s28x", *fields) + _encode_numbers(*_D50)
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def make_rgb_profile(primaries, curve):
    tags = dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(_encode_xyz, primaries), strict=True))
    return make_profile(b"RGB ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve))


DISPLAY_P3 = make_rgb_profile(
    [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
    b"para\0\0\0\0\0\3\0\0" + _encode_numbers(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
)
PROPHOTO = make_rgb_profile(
    [(0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)], _encode_gamma(1.8)
)
LINEAR_GRAY = make_profile(b"GRAY", {b"kTRC": _encode_gamma(1)})
P3_SKIN = (214, 163, 135)


def save_image(path, image, **settings):
    if path.suffix.lower() == ".heic":
        pillow_heif.from_pillow(image).save(path, quality=95, **settings)
    else:
        image.save(path, **settings)
    return path


def assert_color(path, expected, tolerance=1):
    assert abs(np.asarray(read_photo(path), int) - expected).max() <= tolerance


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.HEIC"])
@pytest.mark.parametrize(
    ("profile", "stored"),
    [(DISPLAY_P3, P3_SKIN), (PROPHOTO, (181, 150, 117))],
    ids=["P3", "ProPhoto"],
)
def test_wide_gamut_photo_is_converted_to_srgb(tmp_path, name, profile, stored):
    path = save_image(tmp_path / name, Image.new("RGB", (64, 64), stored), icc_profile=profile)
    assert_color(path, SKIN, tolerance=1 if name in ("a.png", "a.tif") else 4)


@pytest.mark.parametrize(("stored", "expected"), [(2, 22), (55, 128), (128, 188)])
def test_gray_profile_is_applied_at_8_and_16_bits(tmp_path, stored, expected):
    for pixels in (np.uint8([[stored, 255]]), np.uint16([[stored, 255]]) * 257):
        path = save_image(tmp_path / "a.png", Image.fromarray(pixels), icc_profile=LINEAR_GRAY)
        assert_color(path, [[expected], [255]])


def test_cmyk_profile_is_applied(tmp_path):
    # An 8-bit lookup table in which full cyan is SKIN in CIELAB, and full black is black.
    lab = np.tile(np.uint8([255, 128, 128]), (2, 2, 2, 2, 1))
    lab[1], lab[..., 1, :] = (183, 128 + 22, 128 + 25), (0, 128, 128)
    table = b"mft1\0\0\0\0\4\3\2\0" + _encode_numbers(*np.eye(3).ravel())
    table += bytes(range(256)) * 4 + lab.tobytes() + bytes(range(256)) * 3
    profile = make_profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    image = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert_color(save_image(tmp_path / "a.tif", image, icc_profile=profile), SKIN, tolerance=3)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_conversion_keeps_alpha_and_is_idempotent(mode):
    image = Image.fromarray(np.uint8([[(*P3_SKIN, 255), (0, 0, 0, 0)]])).convert(mode)
    image.info["icc_profile"] = DISPLAY_P3
    converted = convert_to_srgb(image)
    assert abs(np.asarray(converted, int) - [(*SKIN, 255), (0, 0, 0, 0)]).max() <= 1
    assert convert_to_srgb(converted) is converted


def test_srgb_or_inapplicable_profile_changes_no_pixel(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    for profile in (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        LINEAR_GRAY,
    ):
        assert_color(save_image(tmp_path / "a.png", image, icc_profile=profile), image, tolerance=0)


def test_invalid_profile_is_rejected(tmp_path):
    path = save_image(tmp_path / "a.png", Image.new("RGB", (8, 8)), icc_profile=DISPLAY_P3[:100])
    with pytest.raises(UserError, match=r"a\.png.*invalid ICC profile"):
        read_photo(path)


def test_heic_is_listed_and_rotated_once(tmp_path):
    write_dataset(tmp_path, [make_face_mask()])
    (tmp_path / "images" / "0.png").unlink()
    image = Image.new("RGB", (96, 64))
    image.paste("white", (0, 0, 48, 64))
    (exif := Image.Exif())[0x0112] = 6
    path = save_image(tmp_path / "images" / "0.HEIC", image, exif=exif.tobytes())
    assert list_pairs(tmp_path).pairs[0].photo == "images/0.HEIC"
    assert_color(path, image.transpose(Image.Transpose.ROTATE_270), tolerance=8)


@pytest.mark.parametrize(("primaries", "stored"), [(1, SKIN), (9, (202, 165, 135)), (12, P3_SKIN)])
def test_heic_with_nclx_primaries_is_converted_unless_hdr(tmp_path, primaries, stored):
    path, image = tmp_path / "a.heic", Image.new("RGB", (64, 64), stored)
    save_image(path, image, color_primaries=primaries, transfer_characteristics=13)
    assert_color(path, SKIN, tolerance=4)
    save_image(path, image, color_primaries=primaries, transfer_characteristics=16)
    with pytest.raises(UserError, match="HDR"):
        read_photo(path)


def test_truncated_heic_and_missing_decoder_are_reported(tmp_path, monkeypatch):
    content = io.BytesIO()
    pillow_heif.from_pillow(Image.effect_noise((64, 64), 50).convert("RGB")).save(content)
    (path := tmp_path / "a.heic").write_bytes(content.getvalue()[:-500])
    with pytest.raises(UserError, match=r"a\.heic cannot be read.*save it as PNG"):
        read_photo(path)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        read_photo(path)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("u2", 255)]
)
def test_deep_tiff_is_scaled_by_its_white_level(tmp_path, dtype, white):
    gray = np.arange(0, 240).reshape(15, 16)
    path = save_image(tmp_path / "a.tif", Image.fromarray((gray * white / 255).astype(dtype)))
    assert_color(path, gray[..., None], tolerance=0)


@pytest.mark.parametrize("values", [(-1, 1), (0, 3), (0, 4000), (0, 1e6), (0, np.nan)])
def test_float_tiff_with_unknown_white_level_is_rejected(tmp_path, values):
    with pytest.raises(UserError, match=r"expected white at 1\.0"):
        read_photo(save_image(tmp_path / "a.tif", Image.fromarray(np.float32([values]))))
