"""Model files of each format version, `fenerf sample` and `fenerf export`."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from fenerf_jax.config.schema import ModelConfig
from fenerf_jax.io.model_file import StoredModel, read_model, write_model
from fenerf_jax.model import load
from fenerf_jax.nets import initializers
from fenerf_jax.nets.generator import get_generator_specs
from fenerf_jax.visualization import to_uint8
from tests.support import (
    REPOSITORY_ROOT,
    flatten_tree,
    make_tiny_config,
    read_directory_contents,
    read_error_message,
    read_logged_metrics,
    run_cli,
)

CONFIG = ModelConfig(make_tiny_config().generator, resolution=8, samples=6)


@pytest.fixture
def model_file(tmp_path):
    params = initializers.initialize_params(get_generator_specs(CONFIG.generator), [0])
    params["field"]["density"]["kernel"] *= 500
    write_model(tmp_path / "model.safetensors", StoredModel(CONFIG, params))
    return tmp_path / "model.safetensors"


def run_sample(model_file, output_directory, *flags):
    return run_cli("sample", model_file, "--count", 2, "--out", output_directory, *flags)


def test_initial_weights_match_released_distributions():
    params = initializers.initialize_params(get_generator_specs(ModelConfig().generator), [0])
    field, mapping, gain = params["field"], params["shape_mapping"], (2 / 1.04 / 256) ** 0.5
    bounds = [abs(x).max() for x in (*field["trunk_0"].values(), *field["trunk_1"].values())]
    np.testing.assert_allclose(bounds, [3**-0.5, 1 / 3, 1 / 16, (6 / 256) ** 0.5 / 25], rtol=0.03)
    normal_weights = field["grid"], mapping["hidden_0"]["kernel"], mapping["out"]["kernel"]
    stds = [x.std() for x in normal_weights]
    np.testing.assert_allclose(stds, [0.1, gain, gain / 4], rtol=0.02)


def test_noncontiguous_weights_round_trip(model_file):
    params = read_model(model_file).params
    params["field"]["trunk_1"]["kernel"] = params["field"]["trunk_1"]["kernel"].T
    write_model(model_file, StoredModel(CONFIG, params))
    config, loaded_params, *_ = read_model(model_file.parent)
    assert config == CONFIG
    np.testing.assert_array_equal(flatten_tree(loaded_params), flatten_tree(params))


def test_sample_writes_consecutive_seeds(model_file, tmp_path):
    assert run_sample(model_file, tmp_path / "out", "--seed", "7", "--resolution", "11") == 0
    model = load(model_file)
    view = model.render(model.sample(8), resolution=11)
    mask = Image.open(tmp_path / "out" / "masks" / "000001.png")
    assert mask.mode == "P"
    np.testing.assert_array_equal(mask, view.labels)
    image = Image.open(tmp_path / "out" / "images" / "000001.png")
    np.testing.assert_array_equal(image, to_uint8(view.rgb))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["images", "masks"]


def test_sample_does_not_overwrite(model_file, tmp_path, capsys):
    assert run_sample(model_file, tmp_path) == 0
    before = read_directory_contents(tmp_path)
    status = run_sample(model_file, tmp_path, "--seed", "1")
    assert "already exists" in read_error_message(capsys, status)
    assert read_directory_contents(tmp_path) == before


def replace_header(path, **changes):
    """Returns the file's bytes with `changes` applied to its header."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["fenerf_jax"]) | changes
    arrays = safetensors.numpy.load_file(path)
    return safetensors.numpy.save(arrays, {"fenerf_jax": json.dumps(header)})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.read_bytes()[:-9], "truncated"),
        (lambda _: safetensors.numpy.save({"x": np.zeros(1)}), "not a fenerf_jax model"),
        (lambda path: replace_header(path, version=4), "version 4; expected at most 3. Upgrade"),
        (lambda path: replace_header(path, config={}), "do not match its config"),
        (lambda path: replace_header(path, config=None), "config"),
        (lambda path: replace_header(path, format="fenerf_jax.face"), "holds a face, not a model"),
    ],
)
def test_invalid_model_file_is_rejected(model_file, tmp_path, corrupt, message, capsys):
    model_file.write_bytes(corrupt(model_file))
    assert message in read_error_message(capsys, run_sample(model_file, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.fixture
def version_1_run(tmp_path):
    """A tiny run of 3 steps from release 0.1.0, with that release's render of seed 3."""
    with zipfile.ZipFile(REPOSITORY_ROOT / "tests" / "stored" / "run_version_1.zip") as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old"


def test_version_1_model_renders_stored_sample(version_1_run, tmp_path):
    assert run_cli("export", version_1_run, "--step", 3, "--out", tmp_path / "new.safetensors") == 0
    old, new = load(version_1_run), load(tmp_path / "new.safetensors")
    assert old.fingerprint == new.fingerprint == "5f03aca051e55523"
    assert (old.pose_estimator, new.pose_estimator.config.resolution) == (None, 4)
    expected = np.load(version_1_run / "seed_3.npy")
    np.testing.assert_allclose(old.render(old.sample(3)).rgb, expected, atol=1e-5)


@pytest.mark.slow
def test_version_1_run_resumes(version_1_run, finished_run):
    config_path = version_1_run / "config.json"
    assert run_cli("train", "--config", config_path, "--config.train.steps=12") == 0
    actual, expected = (read_logged_metrics(run)[-1] for run in (version_1_run, finished_run))
    assert actual == pytest.approx(expected, rel=0.05, abs=1e-3)


@pytest.mark.slow
def test_export_reads_any_kept_checkpoint(finished_run, tmp_path, capsys):
    for step in (6, 12):
        path = tmp_path / f"{step}.safetensors"
        assert run_cli("export", finished_run, "--step", step, "--out", path) == 0
    assert path.read_bytes() == (finished_run / "model.safetensors").read_bytes()
    assert read_model(tmp_path / "6.safetensors").config.step == 6
    status = run_cli("export", finished_run, "--out", tmp_path / "6.safetensors")
    assert "--force" in read_error_message(capsys, status)
    status = run_cli("export", finished_run, "--step", 7, "--out", tmp_path / "7.safetensors")
    assert "it has [6, 9, 12]" in read_error_message(capsys, status)
