"""Rerunning `fenerf parse` and `fenerf data align`, and the listing of skipped files."""

import os

import jax
import numpy as np
import pytest
from PIL import Image

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.config.schema import CameraConfig, SourceConfig
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.io.masks import read_mask
from fenerf_jax.io.model_file import StoredNetwork, read_parser, write_parser
from tests.face_masks import make_face_mask, write_dataset
from tests.support import read_directory_contents, read_error_message, run_cli

MASK = make_face_mask()
BALD_MASK = make_face_mask(omitted_classes=("eye_g", "hair"))


@pytest.fixture
def run_parse(parser_file, tmp_path, capsys):
    """Parses two photos into parsed/. Returns a function that reruns the command."""
    write_dataset(tmp_path / "faces", [MASK] * 2)

    def rerun(*flags):
        return run_cli(
            "parse", parser_file, tmp_path / "faces", "--out", tmp_path / "parsed", *flags
        )

    assert rerun() == 0
    capsys.readouterr()
    return rerun


def test_parse_redoes_only_a_replaced_photo(run_parse, tmp_path, capsys):
    write_dataset(tmp_path / "faces", [BALD_MASK])
    assert run_parse() == 0
    assert "1 already existed" in capsys.readouterr().out
    np.testing.assert_array_equal(read_mask(tmp_path / "parsed" / "0.png").ids, BALD_MASK)


def test_parse_redoes_every_mask_of_another_parser(run_parse, parser_file, capsys):
    network = read_parser(parser_file)
    params = jax.tree.map(lambda weights: weights + 1, network.params)
    parser_file.unlink()
    write_parser(parser_file, StoredNetwork(network.config, params))
    assert run_parse() == 0
    assert "Wrote 2 masks" in capsys.readouterr().out


def test_parse_removes_the_mask_of_a_photo_that_became_invalid(run_parse, tmp_path, capsys):
    (tmp_path / "faces" / "images" / "0.png").write_bytes(b"corrupt")
    assert run_parse() == 0
    assert "0.png cannot be read" in capsys.readouterr().out
    assert os.listdir(tmp_path / "parsed") == ["1.png"]


def test_parse_keeps_an_edited_mask_and_fails_if_its_photo_changes(run_parse, tmp_path, capsys):
    (mask_path := tmp_path / "parsed" / "0.png").write_bytes(encode_mask_png(BALD_MASK))
    assert run_parse() == 0
    assert "0.png is kept" in capsys.readouterr().out
    later_time = mask_path.stat().st_mtime + 10
    os.utime(tmp_path / "faces" / "images" / "0.png", (later_time, later_time))
    assert "older than their photos" in read_error_message(capsys, run_parse())
    np.testing.assert_array_equal(read_mask(mask_path).ids, BALD_MASK)
    assert run_parse("--force") == 0
    np.testing.assert_array_equal(read_mask(mask_path).ids, MASK)


def test_align_redoes_changed_pairs_and_keeps_an_edited_mask(tmp_path, capsys):
    def run_align(resolution):
        flags = ("--resolution", resolution, "--out", tmp_path / "aligned")
        return run_cli("data", "align", tmp_path / "faces", *flags)

    mask_path = tmp_path / "aligned" / "masks" / "0.png"
    for mask, resolution in ((MASK, 64), (BALD_MASK, 128)):
        write_dataset(tmp_path / "faces", [mask])
        assert run_align(resolution) == 0
    np.testing.assert_array_equal(read_mask(mask_path).ids, BALD_MASK)
    mask_path.write_bytes(encode_mask_png(MASK))
    expected_contents = read_directory_contents(tmp_path / "aligned")
    capsys.readouterr()
    assert "not an unmodified output" in read_error_message(capsys, run_align(64))
    assert read_directory_contents(tmp_path / "aligned") == expected_contents


@pytest.mark.parametrize("command", ["parse", "align", "check", "train"])
def test_every_skipped_file_is_listed(parser_file, tmp_path, capsys, command):
    directory = write_dataset(tmp_path / "faces", [MASK])
    skipped_names = [*(f"raw{index}.dng" for index in range(7)), ".hidden.png"]
    for name in (*skipped_names, ".DS_Store", "._0.png", "Thumbs.db"):
        (directory / "images" / name).write_bytes(b"?")
    if command != "parse":
        for index in range(7):
            skipped_names.append(f"unpaired{index}.png")
            Image.fromarray(PALETTE[MASK]).save(directory / "images" / skipped_names[-1])
    arguments = {
        "parse": ("parse", parser_file, directory, "--out", tmp_path / "out"),
        "align": ("data", "align", directory, "--out", tmp_path / "out"),
        "check": ("data", "check", directory),
    }
    if command == "train":
        open_data_source(SourceConfig(str(directory)), 0.8, CameraConfig())
    else:
        assert run_cli(*arguments[command]) == 0
    output = "".join(capsys.readouterr())
    assert [name for name in skipped_names if name not in output] == []
    if command != "check":  # Its report includes every ignored file.
        assert [name for name in ("DS_Store", "._0", "Thumbs") if name in output] == []
