"""The rule for replacing files, through the commands and the Python writers."""

import json
import shutil

import pytest
from PIL import Image

import fenerf_jax as fenerf
from fenerf_jax.io.atomic import open_atomic
from fenerf_jax.io.outputs import OutputExistsError, OutputGuard
from tests.sphere_model import make_sphere_model
from tests.support import read_directory_contents, read_error_message, run_cli

SMALL = ("--resolution", 16)
INVERT_FLAGS = ("--steps", 0, "--no-perceptual", "--label-order", "celebamask")


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch, sphere_model_file):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sphere_model_file, "model.safetensors")


def run_on_model(command, *arguments):
    return run_cli(command, "model.safetensors", *arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ("render", "--seed", 0, *SMALL, "--out", "out.png"),
        ("render", "--seed", 0, *SMALL, "--out", "out.jpg"),
        ("video", "--seed", 0, *SMALL, "--frames", 2, "--out", "out.gif"),
        ("mesh", "--seed", 0, *SMALL, "--out", "out.ply"),
        ("mix", "--shape", 0, "--texture", 1, "--out", "out.safetensors"),
        ("export", "--out", "out.safetensors"),
    ],
    ids=lambda arguments: f"{arguments[0]} {arguments[-1]}",
)
def test_command_replaces_only_its_unmodified_output(arguments, tmp_path, capsys):
    path = tmp_path / arguments[-1]
    path.write_bytes(b"a user's file")
    assert "--force" in read_error_message(capsys, run_on_model(*arguments))
    assert path.read_bytes() == b"a user's file"
    assert run_on_model(*arguments, "--force") == 0
    assert run_on_model(*arguments) == 0
    modified = path.read_bytes() + b"paint"
    path.write_bytes(modified)
    assert "unmodified" in read_error_message(capsys, run_on_model(*arguments))
    assert path.read_bytes() == modified


def test_copy_of_an_output_is_not_replaced(tmp_path):
    OutputGuard().write("first.png", b"content")
    shutil.copy("first.png", "kept.png")
    with pytest.raises(OutputExistsError):
        OutputGuard().write("kept.png", b"other content")


def test_directory_of_pairs_is_replaced_only_if_unmodified(tmp_path, capsys):
    for count in (3, 2):
        assert run_on_model("sample", "--count", count, "--out", "faces") == 0
        assert len(list(tmp_path.glob("faces/images/*"))) == count
    (tmp_path / "faces/masks/mine.png").write_bytes(b"paint")
    before = read_directory_contents(tmp_path)
    status = run_on_model("sample", "--count", 2, "--out", "faces")
    assert "masks already exists" in read_error_message(capsys, status)
    assert read_directory_contents(tmp_path) == before


def test_input_is_never_replaced(tmp_path, capsys):
    assert run_cli("data", "synthetic", "--count", 2, "--resolution", 64, "--out", "heads") == 0
    assert run_on_model("sample", "--count", 1, "--resolution", 64, "--out", "faces") == 0
    pair = ("faces/images/000000.png", "--mask", "faces/masks/000000.png")
    assert run_on_model("invert", *pair, *INVERT_FLAGS, "--out", "own") == 0
    (tmp_path / "link.safetensors").symlink_to("model.safetensors")
    before = read_directory_contents(tmp_path)
    for arguments in (
        ("invert", "own/input.png", "--mask", "own/mask.png", *INVERT_FLAGS, "--out", "own"),
        ("edit", "--seed", 0, "--mask", "own/mask.png", "--out", "own"),
        ("mix", "--shape", "own", "--texture", 1, "--out", "own/face.safetensors"),
        ("export", "--out", "link.safetensors"),
    ):
        assert "is an input" in read_error_message(capsys, run_on_model(*arguments, "--force"))
    status = run_cli("data", "check", "heads", "--sheet", "heads/masks/000001.png", "--force")
    assert "is an input" in read_error_message(capsys, status)
    assert read_directory_contents(tmp_path) == before


def test_python_writers_follow_the_rule(sphere_model, tmp_path):
    face = sphere_model.sample(0)
    writers = {
        "face.safetensors": face.save,
        "copy.safetensors": sphere_model.save,
        "clip.gif": lambda path, **kwargs: fenerf.write_video(
            sphere_model, face, path, frames=1, **kwargs
        ),
    }
    for name, write in writers.items():
        (tmp_path / name).write_bytes(b"a user's file")
        with pytest.raises(fenerf.UserError, match="force=True"):
            write(name)
        write(name, force=True)
        write(name)
    with pytest.raises(fenerf.UserError, match="other inputs"):
        fenerf.Model(make_sphere_model(1)).save("copy.safetensors")
    assert fenerf.load("copy.safetensors").fingerprint == face.model


def test_batch_inversion_redoes_changed_inputs_and_keeps_painted_masks(tmp_path, capsys):
    assert run_on_model("sample", "--count", 3, "--resolution", 64, "--out", "faces") == 0

    def invert_directory(*flags):
        status = run_on_model("invert", "faces", *INVERT_FLAGS, *flags, "--out", "out")
        return status, capsys.readouterr().out

    status, output = invert_directory()
    assert (status, output.count("PSNR"), output.count("at 16 px")) == (0, 3, 3)
    assert invert_directory()[1].count("done already") == 3
    previous_input = (tmp_path / "out/000001/input.png").read_bytes()
    for kind in ("images", "masks"):
        shutil.copy(f"faces/{kind}/000000.png", f"faces/{kind}/000001.png")
    assert invert_directory()[1].count("done already") == 2
    assert (tmp_path / "out/000001/input.png").read_bytes() != previous_input

    Image.new("P", (8, 8), 13).save("out/000002/mask.png")
    painted = read_directory_contents(tmp_path / "out/000002")
    status, output = invert_directory("--framing", "cropped")
    assert (status, output.count("PSNR"), output.count("000002: skipped")) == (1, 2, 1)
    assert read_directory_contents(tmp_path / "out/000002") == painted
    assert json.loads((tmp_path / "out/000000/report.json").read_text())["framing"] == "cropped"


def test_concurrent_atomic_writes_both_succeed(tmp_path):
    path = tmp_path / "shared" / "weights.bin"
    with open_atomic(path) as first, open_atomic(path) as second:
        first.write(b"a" * 10**5)
        second.write(b"b" * 10**6)
    assert read_directory_contents(path.parent) == {path: b"a" * 10**5}
