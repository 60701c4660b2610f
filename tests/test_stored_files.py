"""Files written by release 0.2.0 open, give that release's outputs, and resume.

`stored/expected_outputs.npz` holds what that release computed from them.
"""

import zipfile

import numpy as np
import pytest
from PIL import Image

import fenerf_jax
from fenerf_jax.data.alignment import get_center_crop
from fenerf_jax.face import Face
from fenerf_jax.parsing.parser import load_parser
from tests.support import REPOSITORY_ROOT, list_checkpoint_names, read_logged_metrics, run_cli

STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
EXPECTED = dict(np.load(STORED_DIRECTORY / "expected_outputs.npz"))
RGB_TOLERANCE = 2e-3  # The model's density is steep, which amplifies rounding at the outline.


@pytest.fixture(scope="module")
def model():
    return fenerf_jax.load(STORED_DIRECTORY / "model_version_2.safetensors")


def extract_run(task, directory):
    with zipfile.ZipFile(STORED_DIRECTORY / f"{task}_run.zip") as archive:
        archive.extractall(directory)
    return directory


def test_version_2_model_renders_stored_sample(model):
    view = model.render(model.sample(1))
    assert model.fingerprint == "1369b6b0585483e5"
    np.testing.assert_allclose(view.rgb, EXPECTED["sample_rgb"], atol=RGB_TOLERANCE)
    np.testing.assert_array_equal(view.labels, EXPECTED["sample_labels"])


def test_version_2_model_estimates_stored_pose_and_codes(model):
    inversion = fenerf_jax.invert(
        model,
        EXPECTED["sample_rgb"],
        EXPECTED["sample_labels"],
        steps=0,
        perceptual=False,
        label_order="celebamask",
        framing="cropped",
    )
    assert inversion.report["start"] == "encoder"
    np.testing.assert_allclose(inversion.face.pose, EXPECTED["estimated_pose"], atol=1e-5)
    np.testing.assert_allclose(inversion.face.shape, EXPECTED["encoded_shape"], atol=1e-5)
    np.testing.assert_allclose(inversion.face.texture, EXPECTED["encoded_texture"], atol=1e-5)


def test_tuned_face_renders_stored_image(model):
    face = Face.load(STORED_DIRECTORY / "tuned_face.safetensors")
    assert face.tuning
    np.testing.assert_allclose(model.render(face).rgb, EXPECTED["tuned_rgb"], atol=RGB_TOLERANCE)


def test_encoder_run_opens_as_model(model, tmp_path):
    run_model = fenerf_jax.load(extract_run("encoder", tmp_path))
    assert run_model.fingerprint == model.fingerprint
    np.testing.assert_equal(run_model.encoders.params, model.encoders.params)


def test_parser_run_predicts_stored_mask(tmp_path):
    parser = load_parser(extract_run("parser", tmp_path))
    photo = Image.fromarray(EXPECTED["parser_photo"])
    (mask,) = parser.predict_labels([(photo, get_center_crop(photo.size))])
    np.testing.assert_array_equal(mask, EXPECTED["parser_mask"])


@pytest.mark.slow
@pytest.mark.parametrize(("task", "stored_step"), [("encoder", 3), ("parser", 30)])
def test_run_resumes_from_stored_checkpoint(task, stored_step, tmp_path, monkeypatch, capsys):
    run_directory = extract_run(task, tmp_path / "run")
    monkeypatch.chdir(run_directory)  # The encoder run's config.model is a relative path.
    stored_log, final_step = read_logged_metrics(run_directory), stored_step + 1
    config_path = run_directory / "config.json"
    assert run_cli("train", "--config", config_path, f"--config.train.steps={final_step}") == 0

    output = "".join(capsys.readouterr())
    assert f"Resuming after step {stored_step}." in output
    assert "damaged" not in output
    assert list_checkpoint_names(run_directory) == {str(stored_step), str(final_step)}
    *earlier_log, last_line = read_logged_metrics(run_directory)
    assert earlier_log == stored_log
    assert (last_line["step"], last_line["skipped"]) == (final_step, 0)
