"""An exported function equals `Model.render`, or the export or the call is rejected."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from fenerf_jax.model import Model
from tests.sphere_model import make_sphere_model
from tests.support import REPOSITORY_ROOT, read_error_message, run_cli


@pytest.fixture(scope="module")
def tuned_face(sphere_model):
    layer = sphere_model.params["field"]["rgb"]
    offsets = {"kernel": np.zeros_like(layer["kernel"]), "bias": np.float32([1, -1, 0.5])}
    return dataclasses.replace(sphere_model.sample(4), tuning={"rgb": offsets})


def test_exported_face_includes_tuning(sphere_model, sphere_model_file, tuned_face, tmp_path):
    tuned_face.save(face_path := tmp_path / "face.safetensors")
    path = tmp_path / "face.jax"
    assert run_cli("export", sphere_model_file, "--face", face_path, "--out", path) == 0
    outputs = jax.export.deserialize(bytearray(path.read_bytes())).call(np.float32([0.3, -0.1]))
    view = sphere_model.render(tuned_face, 0.3, -0.1)
    assert abs(view.rgb - sphere_model.render(sphere_model.sample(4), 0.3, -0.1).rgb).max() > 0.1
    for expected, exported in zip((view.rgb, view.labels, view.depth), outputs, strict=True):
        np.testing.assert_allclose(exported, expected, atol=1e-3)


def test_documented_call_rejects_faces_that_it_cannot_render(
    sphere_model, sphere_model_file, tuned_face, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert run_cli("export", sphere_model_file, "--codes", "face", "--out", "codes.jax") == 0
    page = (REPOSITORY_ROOT / "docs/using.md").read_text()
    (example,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "codes.jax" in x)

    def run_example(face):
        face.save(tmp_path / "mixed.safetensors")
        exec(example, variables := {})
        return variables["rgb"]

    face = sphere_model.sample(4)
    np.testing.assert_allclose(run_example(face), sphere_model.render(face).rgb, atol=1e-3)
    with pytest.raises(ValueError, match="tuning"):
        run_example(tuned_face)
    with pytest.raises(ValueError, match="another model"):
        run_example(Model(make_sphere_model(1)).sample(4))


@pytest.mark.parametrize("name", ["m.onnx", "m.pth", "m"])
def test_unknown_export_format_is_rejected(sphere_model_file, tmp_path, capsys, name):
    with pytest.raises(SystemExit, match="2"):
        run_cli("export", sphere_model_file, "--out", tmp_path / name)
    assert ".safetensors, .jax" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--face", "other.safetensors", "--out", "a.jax"), "different model"),
        (("--face", "other.safetensors", "--out", "a.safetensors"), ".jax name"),
        (("--resolution", 64, "--out", "a.safetensors"), ".jax name"),
        (("--codes", "face", "--truncation", 0.5, "--out", "a.jax"), "only to latents"),
    ],
)
def test_export_that_would_differ_from_render_is_rejected(
    sphere_model_file, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    Model(make_sphere_model(1)).sample(0).save("other.safetensors")
    assert message in read_error_message(capsys, run_cli("export", sphere_model_file, *flags))
    assert len(list(tmp_path.iterdir())) == 1
