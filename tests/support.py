"""A model small enough to compile in seconds, and ways to run it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np

from fenerf_jax.cli.main import main
from fenerf_jax.config.loading import PRESET_DIRECTORY, load_config, preset
from fenerf_jax.nets.inception import Inception
from fenerf_jax.nets.initializers import get_param_specs

REPOSITORY_ROOT = Path(__file__).parents[1]

TINY_OVERRIDES = {
    "generator.code_size": 8,
    "generator.mapping_width": 8,
    "generator.mapping_layers": 1,
    "generator.width": 16,
    "generator.shape_layers": 2,
    "generator.texture_layers": 1,
    "generator.grid_size": 4,
    "generator.grid_channels": 2,
    "discriminator.widths": (4, 8, 8),
    "data.path": "",
    "data.synthetic": 10,
    "data.size": 8,
    "loss.top_k_interval": 1,
    "loss.r1_every": 2,
    "recipe.noise_steps": 4,
    "recipe.fade_steps": 3,
    "stages.start": (0, 5),
    "stages.resolution": (4, 8),
    "stages.batch": (8, 4),
    "stages.samples": 6,
    "stages.backward_share": 0.5,
    "stages.generator_rate": 1e-4,
    "stages.image_rate": 1e-3,
    "stages.semantic_rate": 1e-3,
    "train.steps": 12,
    "train.log_every": 2,
    "train.checkpoint_every": 3,
    "train.keep_checkpoints": 2,
    "train.milestone_every": 6,
}


def make_tiny_config(overrides=None):
    return load_config("celebahq", TINY_OVERRIDES | (overrides or {}))


def list_presets(task):
    return [
        path.stem for path in sorted(PRESET_DIRECTORY.glob("*.py")) if preset(path).task == task
    ]


def run_cli(*arguments):
    return main([str(word) for word in arguments])


def make_train_arguments(directory, overrides=None, preset="celebahq"):
    settings = [
        f"--config.{key}={value}" for key, value in (TINY_OVERRIDES | (overrides or {})).items()
    ]
    return ["train", "--config", preset, "--workdir", str(directory), *settings]


def run_training(directory, overrides=None, *flags):
    return main([*make_train_arguments(directory, overrides), *flags])


def copy_run(source, target):
    return Path(shutil.copytree(source, target))


def read_logged_metrics(directory):
    """Returns the lines of metrics.jsonl, without their timings."""
    lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines]


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_checkpoint_names(directory):
    return {path.name for path in (directory / "checkpoints").iterdir()}


def flatten_tree(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def read_error_message(capsys, status):
    """Returns a failed command's message, and checks that it is short and has no traceback."""
    error = capsys.readouterr().err
    assert status == 1
    assert "Traceback" not in error
    message = error[error.index("fenerf: ") :]
    assert len(message.splitlines()) <= 2
    return message


def make_vgg_weights():
    rng, weights, in_channels = np.random.RandomState(0), {}, 3
    widths = (64, 64, 128, 128, 256, 256, 256, *[512] * 6)
    for index, width in zip((0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), widths, strict=True):
        kernel = rng.uniform(-1, 1, (width, in_channels, 3, 3)) * (6 / (9 * in_channels)) ** 0.5
        weights[f"features.{index}.weight"] = kernel.astype(np.float32)
        weights[f"features.{index}.bias"] = rng.uniform(-0.1, 0.1, width).astype(np.float32)
        in_channels = width
    return weights


def make_inception_weights(classes):
    rng, weights = np.random.RandomState(0), {"fc.bias": np.zeros(classes)}
    layers = get_param_specs(Inception(True), (1, 75, 75, 3))
    for name, layer in sorted(layers.items()):
        height, width, in_channels, out = layer["kernel"].value.shape
        kernel = rng.uniform(-1, 1, (out, in_channels, height, width))
        weights[f"{name}.conv.weight"] = kernel * (6 / kernel[0].size) ** 0.5
        for part, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{name}.bn.{part}"] = mean + rng.uniform(-0.1, 0.1, out)
    return {name: x.astype(np.float32) for name, x in weights.items()}


def make_resnet_weights():
    rng, weights = np.random.RandomState(0), {}

    def add_conv_and_norm(conv, norm, out, in_channels, size):
        kernel = (
            rng.uniform(-1, 1, (out, in_channels, size, size)) * (3 / in_channels) ** 0.5 / size
        )
        weights[f"{conv}.weight"] = kernel.astype(np.float32)
        for part, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{part}"] = np.full(out, value, np.float32)

    add_conv_and_norm("conv1", "bn1", 64, 3, 7)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for name, in_channels in (
            (f"layer{stage}.0", max(width // 2, 64)),
            (f"layer{stage}.1", width),
        ):
            add_conv_and_norm(f"{name}.conv1", f"{name}.bn1", width, in_channels, 3)
            add_conv_and_norm(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            if in_channels != width:
                add_conv_and_norm(
                    f"{name}.downsample.0", f"{name}.downsample.1", width, in_channels, 1
                )
    return weights
