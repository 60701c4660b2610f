"""Datasets on disk: layouts, `fenerf data check`, `fenerf data align` and data sources."""

import json
import os
import unicodedata

import numpy as np
import pytest
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS, CLASS_NAMES, PALETTE
from fenerf_jax.config.schema import CameraConfig, SourceConfig
from fenerf_jax.data.dataset import prepare_dataset
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.errors import UserError
from fenerf_jax.io.images import encode_mask_png
from tests.face_masks import convert_label_order, make_face_mask, write_dataset
from tests.support import read_error_message, run_cli, run_training

MASK = make_face_mask((160, 160))
CROPPED = MASK[16:-16, 16:-16]


def open_source(directory, **settings):
    return open_data_source(SourceConfig(str(directory), **settings), 0.8, CameraConfig())


def run_check(capsys, directory, *flags):
    """Returns the JSON report of `fenerf data check`, after checking its exit status."""
    status = run_cli("data", "check", directory, "--json", *flags)
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["trainable"] else 1)
    return report


def test_text_report_lists_issues_and_every_class(tmp_path, capsys):
    directory = write_dataset(tmp_path / "faces", [MASK] * 3)
    (directory / "masks" / "2.png").unlink()
    assert run_cli("data", "check", directory, "--sheet", tmp_path / "sheet.png") == 0
    output = capsys.readouterr().out
    assert "2 usable pairs" in output
    assert "Unpaired files: 1\n  images/2.png" in output
    assert set(CLASS_NAMES) <= set(output.split())


def test_celebamask_class_files_are_merged_in_class_order(tmp_path):
    (photos := tmp_path / "CelebAMask-HQ" / "CelebA-HQ-img").mkdir(parents=True)
    (masks := photos.with_name("CelebAMask-HQ-mask-anno") / "1").mkdir(parents=True)
    Image.fromarray(PALETTE[MASK]).resize((320, 320)).save(photos / "2001.jpg")
    for class_id in np.unique(MASK)[1:]:
        name = CLASS_NAMES[class_id]
        binary_mask = MASK > 0 if name == "skin" else class_id == MASK  # Skin underlies the others.
        Image.fromarray(binary_mask).convert("RGB").save(masks / f"02001_{name}.png")
    example = open_source(tmp_path)[0]
    np.testing.assert_array_equal(example.mask, CROPPED)
    assert abs(example.photo.astype(int) - PALETTE[CROPPED]).mean() < 6


@pytest.mark.parametrize("subdirectory", ["", "unpacked", "a/b"])
@pytest.mark.parametrize(
    "directories",
    [
        ("images", "masks"),
        ("celebahq_mask_img", "celebahq_mask_mask"),
        ("images1024x1024/00000", "masks/00000"),
        ("thumbnails128x128/00000", "masks"),
    ],
)
def test_layout_is_detected_up_to_two_levels_down(tmp_path, subdirectory, directories):
    write_dataset(tmp_path / subdirectory, [MASK], *directories)
    np.testing.assert_equal(open_source(tmp_path)[0], (PALETTE[CROPPED], CROPPED))


def test_missing_or_ambiguous_dataset_is_rejected(tmp_path):
    with pytest.raises(UserError, match="images/ with masks/"):
        open_source(tmp_path)
    (tmp_path / "ffhq" / "images1024x1024").mkdir(parents=True)
    with pytest.raises(UserError, match="fenerf parse"):
        open_source(tmp_path)
    write_dataset(tmp_path / "mine", [])
    for directory, expected_message in (
        ("", "several"),
        ("mine", "0 photos and 0"),
        ("mine/images", "Did you mean"),
    ):
        with pytest.raises(UserError, match=expected_message):
            open_source(tmp_path / directory)


def test_files_are_paired_by_stem_and_the_rest_are_reported(tmp_path, capsys):
    directory = write_dataset(tmp_path / "my faces é", [MASK] * 7)
    photos, masks = directory / "images", directory / "masks"
    names = {
        "0.JPG": "00000",
        "a b.jpeg": "a b",
        "sub/é.webp": unicodedata.normalize("NFD", "sub/é"),
    }
    for index, (photo, mask) in enumerate(names.items()):
        for parent in (photos, masks):
            (parent / photo).parent.mkdir(exist_ok=True)
        Image.open(photos / f"{index}.png").save(photos / photo)
        (photos / f"{index}.png").unlink()
        (masks / f"{index}.png").rename(masks / f"{mask}.png")
    (masks / "3.png").unlink()
    os.truncate(photos / "4.png", 200)
    for ignored_name in ("._0.jpg", ".DS_Store", "Thumbs.db"):
        (photos / ignored_name).write_bytes(b"?")

    report = run_check(capsys, directory, "--sheet", tmp_path / "sheet.png")
    assert (report["trainable"], report["pairs"], report["strays"]["count"]) == (True, 5, 3)
    assert report["unpaired"] == {"count": 1, "examples": ["images/3.png"]}
    assert "4.png" in report["faults"]["unreadable"]["examples"][0]
    assert (report["label_order"], report["framing"]) == ("celebamask", "aligned")
    class_fractions = np.bincount(CROPPED.ravel(), minlength=19) / CROPPED.size
    np.testing.assert_allclose(report["class_shares"], class_fractions)
    assert Image.open(tmp_path / "sheet.png").size == (8 * 128, 2 * 128)
    for _ in range(2):  # The second call reads the cache.
        assert len(prepare_dataset(open_source(directory), str(tmp_path / "cache"))) == 5
        assert "4.png cannot be read" in capsys.readouterr().out


def _truncate_photos(directory):
    for index in range(6):
        os.truncate(directory / "images" / f"{index}.png", 200)


def _save_mask_as_jpeg(directory):
    Image.fromarray(MASK).save(directory / "masks" / "7.png", "JPEG")


def _replace_mask(mask):
    return lambda directory: (directory / "masks" / "7.png").write_bytes(encode_mask_png(mask))


@pytest.mark.parametrize(
    ("corrupt", "kind", "expected_message"),
    [
        (_truncate_photos, "unreadable", "Over 4 of 8"),
        (_replace_mask(0 * MASK), "all background", "7.png"),
        (_replace_mask(MASK[:120]), "shapes differ", "7.png"),
        (
            _replace_mask(convert_label_order(MASK, "bisenet")),
            "another label order",
            "7.png is in the bisenet",
        ),
        (_save_mask_as_jpeg, "ids saved lossily", "7.png"),
    ],
)
def test_check_and_training_reject_the_same_datasets(
    tmp_path, capsys, corrupt, kind, expected_message
):
    corrupt(directory := write_dataset(tmp_path / "faces", [MASK] * 8))
    report = run_check(capsys, directory)
    assert (report["trainable"], list(report["faults"])) == (False, [kind])
    assert expected_message in report["problems"][0]
    overrides = {"data.path": directory, "data.cache": tmp_path / "cache"}
    status = run_training(tmp_path / "run", overrides, "--dry-run")
    assert expected_message in read_error_message(capsys, status)
    assert not list((tmp_path / "cache").rglob("dataset_info.json"))


@pytest.mark.parametrize("order", ["bisenet", "sofgan"])
def test_other_label_orders_are_converted(tmp_path, capsys, order):
    write_dataset(tmp_path, [convert_label_order(MASK, order)] * 3)
    np.testing.assert_array_equal(open_source(tmp_path)[0].mask, CROPPED)
    assert f"{order} label order" in capsys.readouterr().err


def test_ambiguous_label_order_error_names_the_option(tmp_path, capsys):
    write_dataset(tmp_path, [np.uint8(MASK > 0)] * 3)
    assert "--label-order" in run_check(capsys, tmp_path)["problems"][0]
    with pytest.raises(UserError, match=r"--config\.data\.label_order="):
        open_source(tmp_path)
    assert open_source(tmp_path, label_order="celebamask")[0].mask.max() == CLASS_IDS["skin"]


def test_unaligned_dataset_is_rejected_and_alignment_is_idempotent(tmp_path, capsys):
    placement = {"scale": 0.5, "center": 0.45 + 0.4j}
    unaligned = [make_face_mask((400, 300), roll=roll, **placement) for roll in (-0.4, 0.3)]
    write_dataset(tmp_path / "unaligned", [*unaligned, MASK])
    assert run_check(capsys, tmp_path / "unaligned")["framing"] == "unaligned"
    with pytest.raises(UserError, match="fenerf data align"):
        open_source(tmp_path / "unaligned")
    for before, after in (("unaligned", "once"), ("once", "twice")):
        flags = ("--resolution", 160, "--out", tmp_path / after)
        assert run_cli("data", "align", tmp_path / before, *flags) == 0
    once, twice = open_source(tmp_path / "once"), open_source(tmp_path / "twice")
    np.testing.assert_equal(list(once), list(twice))
    np.testing.assert_array_equal(once[2].mask, CROPPED)
    assert max((example.mask != CROPPED).mean() for example in once) < 0.06


def test_cropped_faces_are_not_cropped_again(tmp_path):
    write_dataset(tmp_path, [CROPPED])
    np.testing.assert_array_equal(open_source(tmp_path)[0].mask, CROPPED)
