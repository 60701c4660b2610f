"""`fenerf import`, on checkpoints in the released format."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.parity import GOLDEN, compute_relative_error
from benchmarks.reference import seeded_weights
from fenerf_jax.io import torch_weights
from fenerf_jax.model import load
from fenerf_jax.nets.discriminator import estimate_pose
from fenerf_jax.rendering.ray_samplers import RayNoise
from fenerf_jax.rendering.renderer import render_images
from tests import torch_checkpoints
from tests.support import read_error_message, run_cli
from tests.torch_checkpoints import PickleCall


@pytest.mark.parametrize(("kind", "grid_size"), [("grid", 96), ("nogrid", 0)])
def test_imported_generator_matches_reference(tmp_path, kind, grid_size):
    weights = seeded_weights.make_generator_weights(0, grid_size)
    path = torch_checkpoints.save_generator(tmp_path, weights, "315000_")
    assert run_cli("import", path, "--out", tmp_path / "model.safetensors") == 0
    model = load(tmp_path)
    face, reference = model.map(*GOLDEN["z"][1]), GOLDEN[f"{kind}/field"][1]
    values = model.query(face, GOLDEN["points"][1], GOLDEN["views"][1])
    assert compute_relative_error(values.logits, reference[:, :18]) < 1e-4
    assert compute_relative_error(values.rgb, reference[:, 18:21]) < 1e-4
    assert compute_relative_error(values.density, reference[:, 21].clip(0)) < 1e-4

    jitter, fine = (jnp.array(GOLDEN[name][1:]) for name in ("jitter", "fine"))
    ray_noise = RayNoise(jitter, fine, jnp.zeros((1, 64, 12)), jnp.zeros((1, 64, 24)))
    pose = jnp.array(torch_weights.convert_pose(GOLDEN["pose"][1:]))
    options, field = model.get_render_options(24), model.build_field(face)
    output = render_images(options, field, pose, 8, ray_noise)
    image = 2 * np.dstack([output.logits[0], output.rgb[0]]) - 1
    assert compute_relative_error(image, GOLDEN[f"{kind}/pixels"][1].transpose(1, 2, 0)) < 1e-3

    deterministic = render_images(options, field, pose, 8)
    labels = model.render(face, *pose[0], resolution=8, samples=24).labels
    assert 0.5 < (labels > 0).mean() < 1
    assert (labels == 1 + deterministic.logits[0].argmax(-1))[labels > 0].all()
    assert (model.config.background, model.config.step) == ("black", 315_000)


@pytest.fixture
def generator_path(tmp_path):
    weights = seeded_weights.make_generator_weights(0, grid_size=0)
    return torch_checkpoints.save_generator(tmp_path, weights)


def test_imported_pose_estimator_matches_reference(generator_path, tmp_path):
    class_name = "discriminators.sgdiscriminators.CCSDoubleEncoderDiscriminator"
    weights = seeded_weights.make_discriminator_weights(1, 3)
    discriminator = torch_checkpoints.make_torch_module(weights, class_name, step=100)
    torch_checkpoints.save_torch_file(tmp_path / "discriminator_img.pth", discriminator)
    assert run_cli("import", generator_path, "--out", tmp_path / "model.safetensors") == 0
    model = load(tmp_path)
    images = np.random.RandomState(3).uniform(-1, 1, (4, 21, 32, 32))[:, -3:].transpose(0, 2, 3, 1)
    config, params = model.pose_estimator.config, jax.device_put(model.pose_estimator.params)
    poses = estimate_pose(config, model.backend_config, params, jnp.float32((images + 1) / 2))
    reference = torch_weights.convert_pose(GOLDEN["image_d/pose_fade1.0"])
    assert compute_relative_error(poses, reference) < 1e-4


def write_function_call(path):
    torch_checkpoints.save_torch_file(path, PickleCall("os.mkdir", (str(path.with_name("ran")),)))


def write_out_of_bounds_tensor(path):
    layout = (np.zeros(4, np.float32).data, 0, (2,), (2**20,), False, {})
    torch_checkpoints.save_torch_file(path, PickleCall("torch._utils._rebuild_tensor_v2", layout))


def write_unknown_architecture(path):
    torch_checkpoints.save_generator(path.parent, {"siren.x": np.zeros(3, np.float32)})


def write_mismatched_ema(path):
    (other_directory := path.parent / "other").mkdir()
    write_unknown_architecture(other_directory / path.name)
    (other_directory / "ema.pth").replace(path.with_name("ema.pth"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (write_function_call, "names 'os.mkdir'"),
        (write_out_of_bounds_tensor, "not written by torch.save"),
        (lambda path: os.truncate(path, 100_000), "truncated"),
        (lambda path: path.with_name("ema.pth").replace(path), "not the authors' generator.pth"),
        (lambda path: path.with_name("ema.pth").unlink(), "--unaveraged"),
        (write_mismatched_ema, "another generator"),
        (write_unknown_architecture, "either released architecture"),
    ],
)
def test_invalid_checkpoint_is_rejected_without_running(
    generator_path, tmp_path, capsys, corrupt, message
):
    corrupt(generator_path)
    status = run_cli("import", generator_path, "--out", tmp_path / "model.safetensors")
    assert message in read_error_message(capsys, status)
    assert not {"ran", "model.safetensors"} & set(os.listdir(tmp_path))
