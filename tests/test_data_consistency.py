"""Masks that do not belong to their photos are rejected by checking, training and alignment."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from fenerf_jax.class_sets import CLASS_NAMES, MIRRORED_IDS
from fenerf_jax.config.schema import CameraConfig, SourceConfig
from fenerf_jax.data.dataset import prepare_dataset
from fenerf_jax.data.smoothing import check_smoothing
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.data.synthetic import SyntheticHeads
from fenerf_jax.data.validation import validate_dataset
from fenerf_jax.errors import UserError
from fenerf_jax.io.masks import Mask
from tests.support import read_error_message, run_cli

PAIR_COUNT = 12


def render_pairs(resolution):
    heads = SyntheticHeads(PAIR_COUNT, resolution)
    return [tuple(map(Image.fromarray, heads[index])) for index in range(PAIR_COUNT)]


@pytest.fixture(scope="module")
def pairs():
    return render_pairs(64)


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=image.getexif())


def write_pairs(directory, pairs, photo_suffix=".png"):
    for index, (photo, mask) in enumerate(pairs):
        save_image(photo, directory / "images" / f"{index}{photo_suffix}")
        save_image(mask, directory / "masks" / f"{index}.png")
    return directory


def open_source(directory):
    return open_data_source(SourceConfig(str(directory), size=64), 1.0, CameraConfig())


def add_exif_rotation(image):
    tagged = image.copy()
    tagged.getexif()[0x0112] = 6
    return tagged


def smooth_masks(resolution):
    size = (resolution, resolution)
    return lambda pairs: [
        (photo, mask.resize((512, 512), Image.NEAREST).resize(size, Image.BILINEAR))
        for photo, mask in pairs
    ]


def mirror_masks(label_map):
    return lambda pairs: [
        (photo, Image.fromarray(np.uint8(label_map)[np.fliplr(mask)])) for photo, mask in pairs
    ]


def rotate_every_third_photo(rotate):
    return lambda pairs: [
        (photo if index % 3 else rotate(photo), mask) for index, (photo, mask) in enumerate(pairs)
    ]


def shuffle_masks(pairs):
    return [(photo, pairs[index - 1][1]) for index, (photo, _) in enumerate(pairs)]


def assert_rejected_by_every_command(directory, capsys, expected_pattern):
    assert run_cli("data", "check", directory, "--json", "--crop", 1) == 1
    assert re.search(expected_pattern, json.loads(capsys.readouterr().out)["problems"][0])
    status = run_cli("data", "align", directory, "--resolution", 16, "--out", directory / "out")
    assert re.search(expected_pattern, read_error_message(capsys, status))
    assert not (directory / "out" / "masks").exists()
    with pytest.raises(UserError, match=expected_pattern):
        prepare_dataset(open_source(directory), str(directory / "cache"))


CORRUPTIONS = {
    "smoothed to 256": (smooth_masks(256), "smoothed class ids"),
    "smoothed to 448": (smooth_masks(448), "smoothed class ids"),
    "one smoothed": (lambda pairs: [*pairs, *smooth_masks(256)(pairs[:1])], "12.png has smoothed"),
    "EXIF rotation": (rotate_every_third_photo(add_exif_rotation), "EXIF rotation"),
    "rotated pixels": (rotate_every_third_photo(lambda photo: photo.rotate(90)), "are rotated"),
    "shuffled": (shuffle_masks, "do not match.*another photo"),
    "mirrored": (mirror_masks(np.arange(19)), "do not match.*mirrored"),
    "mirrored with labels": (mirror_masks(MIRRORED_IDS), "do not match.*mirrored"),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_mismatched_masks_are_rejected_with_their_cause(pairs, tmp_path, capsys, name):
    corrupt, expected_pattern = CORRUPTIONS[name]
    write_pairs(tmp_path, corrupt(pairs))
    assert_rejected_by_every_command(tmp_path, capsys, expected_pattern)


def test_missing_part_files_are_rejected_by_name(pairs, tmp_path, capsys):
    for index, (photo, mask) in enumerate(pairs * 2):
        save_image(photo, tmp_path / "CelebA-HQ-img" / f"{index}.png")
        for class_id in np.unique(mask)[1:]:
            if not (index % 2 and CLASS_NAMES[class_id] in ("skin", "hair", "u_lip")):
                name = f"CelebAMask-HQ-mask-anno/0/{index:05d}_{CLASS_NAMES[class_id]}.png"
                save_image(Image.fromarray(np.asarray(mask) == class_id), tmp_path / name)
    assert_rejected_by_every_command(tmp_path, capsys, r"\(skin, u_lip, hair.*are missing")


def test_float_tiff_photos_are_prepared_at_their_brightness(pairs, tmp_path):
    grays = [np.asarray(photo.convert("L")) for photo, _ in pairs]
    photos = [Image.fromarray(np.float32(gray) / 255) for gray in grays]
    write_pairs(tmp_path, zip(photos, (mask for _, mask in pairs), strict=True), ".tif")
    np.testing.assert_array_equal(open_source(tmp_path)[1].photo[..., 0], grays[1])


@pytest.mark.parametrize("resolution", [8, 16, 32])
def test_low_resolution_heads_are_accepted(tmp_path, resolution):
    report, _ = validate_dataset(write_pairs(tmp_path, render_pairs(resolution)), "celebamask", 1)
    assert (report.problems, report.pairs) == ([], PAIR_COUNT)


def test_consistent_rotation_and_swapped_side_labels_are_accepted(pairs, tmp_path):
    stored_pairs = [
        (add_exif_rotation(photo.rotate(90)), Image.fromarray(np.uint8(MIRRORED_IDS)[mask]))
        for photo, mask in pairs
    ]
    assert validate_dataset(write_pairs(tmp_path, stored_pairs), crop=1)[0].problems == []


def test_noisy_ids_are_not_taken_for_smoothing():
    ids = np.random.default_rng(0).integers(19, size=(64, 64), dtype=np.uint8)
    assert check_smoothing(Mask(ids, "noise")) is None


def test_pass_is_cached_until_a_file_changes(pairs, tmp_path, monkeypatch):
    open_source(write_pairs(tmp_path, pairs))
    with monkeypatch.context() as patch:
        patch.setattr("fenerf_jax.data.image_folder.read_photo", lambda *_: pytest.fail("decoded"))
        open_source(tmp_path)
    with pytest.raises(UserError, match="do not match"):
        open_source(write_pairs(tmp_path, shuffle_masks(pairs)))
