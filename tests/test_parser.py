"""Parser training, augmentation, face detection and `fenerf parse`."""

import jax
import numpy as np
import pytest
import safetensors.numpy
import skimage.data
from PIL import Image

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.config.runs import AugmentConfig
from fenerf_jax.data.alignment import CropTransform
from fenerf_jax.data.augment import IGNORE_LABEL, augment_example
from fenerf_jax.data.examples import Example
from fenerf_jax.io.masks import read_mask
from fenerf_jax.parsing.detection import detect_face_candidates
from fenerf_jax.parsing.parser import load_parser
from tests.face_masks import make_face_mask, write_dataset
from tests.support import (
    make_train_arguments,
    read_directory_contents,
    read_error_message,
    read_logged_metrics,
    run_cli,
    run_training,
)

MASK = make_face_mask()
TINY_PARSER_OVERRIDES = {
    "parser.resolution": 16,
    "parser.widths": (8, 8),
    "parser.width": 8,
    "parser.head_width": 8,
    "data.size": 16,
    "data.path": "",
    "data.synthetic": 16,
    "fit.pretrained": "",
    "fit.rate": 0.02,
    "fit.warmup_steps": 2,
    "train.log_every": 10,
}


def train_parser(directory, overrides):
    overrides = TINY_PARSER_OVERRIDES | overrides
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return run_cli("train", "--config", "parser", "--workdir", directory, *flags)


@pytest.mark.slow
def test_parser_learns_and_resumes_exactly(tmp_path, capsys):
    for name, step_limits in (("single", [80]), ("resumed", [30, 80])):
        for steps in step_limits:
            assert train_parser(tmp_path / name, {"train.steps": steps}) == 0
    first, *_, last = read_logged_metrics(tmp_path / "single")
    assert last["accuracy"] > max(first["accuracy"] + 0.1, 0.7)
    expected = (tmp_path / "single" / "model.safetensors").read_bytes()
    assert (tmp_path / "resumed" / "model.safetensors").read_bytes() == expected
    assert load_parser(tmp_path / "single").config.widths == (8, 8)
    status = run_training(tmp_path / "single")
    assert "the run of a parser" in read_error_message(capsys, status)
    status = run_cli("render", tmp_path / "single", "--seed", 0, "--out", tmp_path / "a.png")
    assert "holds a parser, not a model" in read_error_message(capsys, status)


def test_missing_or_invalid_pretrained_weights_are_reported(tmp_path, capsys):
    safetensors.numpy.save_file({"conv1.weight": np.zeros(1)}, tmp_path / "x.safetensors")
    for source, expected_message in (
        ("nobody/nothing", "pretrained=FILE"),
        (tmp_path / "x.safetensors", "ResNet-18"),
    ):
        status = train_parser(tmp_path / "run", {"fit.pretrained": source})
        assert expected_message in read_error_message(capsys, status)


@pytest.mark.parametrize("seed", range(4))
def test_augmentation_applies_the_same_warp_to_photo_and_mask(seed):
    example = Example(jax.numpy.array(PALETTE[MASK]), jax.numpy.array(MASK))
    augmented = augment_example(AugmentConfig(colour=0), 96, example, jax.random.key(seed))
    rgb, mask = map(np.asarray, augmented)
    inside = mask != IGNORE_LABEL
    assert abs(255 * rgb[inside] - PALETTE[mask[inside]]).mean() < 4
    assert (mask != make_face_mask((96, 96))).mean() > 0.02


@pytest.mark.parametrize("roll", [0, 30])
def test_detector_finds_a_real_face(roll):
    photo = Image.fromarray(skimage.data.astronaut()).rotate(roll, center=(225, 120))
    candidates = detect_face_candidates(photo)
    matches = [crop for crop in candidates if abs(crop.center * 512 - (225 + 118j)) < 20]
    assert 50 < abs(matches[0].axis) * 512 < 110


def test_parse_labels_the_largest_unaligned_face(parser_file, tmp_path, capsys, monkeypatch):
    small = make_face_mask((600, 400), scale=0.2, center=0.12 + 0.2j)
    # Omit the cloth: it extends beyond the aligned square, and only that is labeled.
    large = make_face_mask((600, 400), ("eye_g", "cloth"), scale=0.4, roll=0.4, center=0.72 + 0.33j)
    Image.fromarray(PALETTE[small | large]).save(tmp_path / "two.png")
    candidates = [
        CropTransform(0.13 + 0.2j, 0.11 + 0j),
        CropTransform(0.7 + 0.35j, 0.17 + 0j),
        CropTransform(0.4 + 0.5j, 0.05 + 0j),
    ]
    monkeypatch.setattr("fenerf_jax.parsing.parser.detect_face_candidates", lambda _: candidates)
    assert run_cli("parse", parser_file, tmp_path / "two.png", "--out", tmp_path / "out") == 0
    assert "has 2 faces; the largest" in capsys.readouterr().out
    assert (read_mask(tmp_path / "out" / "two.png").ids != large).mean() < 0.02


def test_parse_rejects_photo_without_face_and_output_over_input(parser_file, tmp_path, capsys):
    Image.new("RGB", (200, 150), "gray").save(tmp_path / "wall.png")
    status = run_cli("parse", parser_file, tmp_path / "wall.png", "--out", tmp_path / "out")
    assert "No face was found" in read_error_message(capsys, status)
    status = run_cli("parse", parser_file, tmp_path / "wall.png", "--out", tmp_path)
    assert "would replace" in read_error_message(capsys, status)


@pytest.mark.slow
def test_parse_resumes_on_ffhq_and_its_masks_are_trainable(parser_file, tmp_path, capsys):
    ffhq = tmp_path / "ffhq"
    write_dataset(ffhq, [MASK] * 5, "thumbnails128x128/00000", "../ground_truth")
    (ffhq / "thumbnails128x128" / "00000" / "5.png").write_bytes(b"corrupt")
    assert run_cli("parse", parser_file, ffhq, "--out", ffhq / "masks") == 0
    assert "5.png cannot be read" in capsys.readouterr().out
    masks = read_directory_contents(ffhq / "masks")
    np.testing.assert_array_equal(read_mask(ffhq / "masks" / "00000" / "3.png").ids, MASK)
    (ffhq / "masks" / "00000" / "3.png").unlink()
    assert run_cli("parse", parser_file, ffhq, "--out", ffhq / "masks") == 0
    assert "4 already existed" in capsys.readouterr().out
    assert read_directory_contents(ffhq / "masks") == masks
    overrides = {"data.path": ffhq, "train.steps": 2}
    assert run_cli(*make_train_arguments(tmp_path / "run", overrides, "ffhq")) == 0
    assert "Data: 5 faces" in capsys.readouterr().out
