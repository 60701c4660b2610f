"""Relative errors against what the authors' code computed, for the tests and for accelerators."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.reference import seeded_weights
from fenerf_jax.config.loading import load_config
from fenerf_jax.distributed import BATCH_AXIS
from fenerf_jax.io import torch_weights
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets.discriminator import Discriminator, resize_input_channels
from fenerf_jax.nets.field import compute_color_inputs, evaluate_field, evaluate_field_fused
from fenerf_jax.nets.generator import Generator, build_field_from_z
from fenerf_jax.rendering.ray_samplers import RayNoise
from fenerf_jax.training.compilation import COMPILER_OPTIONS
from fenerf_jax.training.packing import PackedParams, pack_params
from fenerf_jax.training.tasks.gan import losses
from fenerf_jax.training.tasks.gan.gradients import (
    compute_discriminator_gradients,
    compute_generator_objective,
    make_discriminator_inputs,
)
from fenerf_jax.training.tasks.gan.step import GeneratorInputs, render_fakes
from fenerf_jax.training.tasks.gan.step_config import StepConfig

GOLDEN = dict(np.load(Path(__file__).parent / "reference" / "golden.npz"))
_POSE = torch_weights.convert_pose(GOLDEN["pose"])

Errors = dict[str, float]

_RELEASED_OVERRIDES = {
    "generator.label_channels": 18,
    "loss.pose_error": "squared",
    "loss.pose_weight": 15,
    "loss.r1_every": 1,
    "stages.batch": 2,
}
_NO_GRID_OVERRIDES = {"generator.grid_size": 0, "generator.label_layers": 2}
_DISCRIMINATORS = {"image": (1, 3), "semantic": (2, 21)}  # the seed, and the input channels


def compute_relative_error(actual: Any, reference: Any) -> float:
    return float(np.linalg.norm(np.subtract(actual, reference)) / np.linalg.norm(reference))


def compute_generator_errors(backend_config: BackendConfig, grid: bool) -> Errors:
    prefix, step_config = "grid" if grid else "nogrid", _make_step_config(backend_config, grid)
    config = step_config.config.generator
    params = torch_weights.convert_generator_params(_make_generator_weights(grid))

    @_jit_like_training
    def compute_outputs(params: Any) -> Any:
        z, points, views = (jnp.array(GOLDEN[name]) for name in ("z", "points", "views"))
        layers, feature_grid = build_field_from_z(config, params, z)
        color_inputs = compute_color_inputs(feature_grid, points, views)
        plain = functools.partial(evaluate_field, precision=backend_config.precision)
        evaluate = evaluate_field_fused if backend_config.use_fused_kernel else plain
        codes = Generator(config).apply({"params": params}, z, method="map")
        return (
            codes,
            jax.vmap(evaluate)(layers, points, color_inputs),
            _render_golden_inputs(step_config, params),
        )

    codes, values, pixels = compute_outputs(params)
    field, image = GOLDEN[f"{prefix}/field"], GOLDEN[f"{prefix}/pixels"].transpose(0, 2, 3, 1)
    errors = {
        "field labels": compute_relative_error(values.logits, field[..., :18]),
        "field color": compute_relative_error(values.rgb, field[..., 18:21]),
        "field density": compute_relative_error(values.density, field[..., 21]),
        "pixels labels": compute_relative_error(2 * pixels.logits - 1, image[..., :18]),
        "pixels color": compute_relative_error(2 * pixels.rgb - 1, image[..., 18:]),
    }
    for code, film in codes._asdict().items() if grid else ():
        for part, actual in film._asdict().items():
            reference = GOLDEN[f"grid/{code}_{part}"]
            errors[f"mapping {code} {part}"] = compute_relative_error(
                actual.reshape(2, -1), reference
            )
    return errors


def compute_generator_gradient_errors(backend_config: BackendConfig) -> Errors:
    """Always uses float32: with the seeded density, 16-bit gradients are not comparable."""
    backend_config = dataclasses.replace(
        backend_config, precision="float32", use_fused_kernel=False
    )
    step_config, weights = (
        _make_step_config(backend_config, grid=True),
        _make_generator_weights(True),
    )
    discriminators = {
        name: pack_discriminator(
            torch_weights.convert_discriminator_params(_make_discriminator_weights(name)), 21
        )
        for name in _DISCRIMINATORS
    }

    @jit_on_one_device
    def compute_outputs(params: Any, discriminators: Any) -> Any:
        inputs, pull_back = jax.vjp(
            lambda params: make_discriminator_inputs(
                *_render_golden_inputs(step_config, params)[:2]
            ),
            params,
        )
        loss, gradients = compute_generator_objective(
            step_config, jnp.int32(0), discriminators, inputs, jnp.array(_POSE)
        )
        return loss, *pull_back(gradients)

    value, gradients = compute_outputs(
        torch_weights.convert_generator_params(weights), discriminators
    )
    biases = {
        name: GOLDEN.get(f"grid/grad/{name}", np.zeros(x.shape)) for name, x in weights.items()
    }
    reference = torch_weights.convert_generator_params(biases)["field"]
    return {
        "generator loss": compute_relative_error(value, GOLDEN["grid/generator_loss"]),
        "generator gradient norms": _compute_norm_error(
            gradients, weights, torch_weights.convert_generator_params, "grid/grad_norm"
        ),
        "generator gradient of biases": max(
            compute_relative_error(gradients["field"][name]["bias"], layer["bias"])
            for name, layer in reference.items()
            if name != "grid"
        ),
    }


def compute_rounded_gradient_errors(backend_config: BackendConfig) -> Errors:
    """Compares the render's gradient with the same in float32, evaluate a new model's density."""
    weights = seeded_weights.make_generator_weights(0, grid_size=0, density_gain=0.04)

    def compute_gradient(backend: BackendConfig) -> np.ndarray:
        step_config = _make_step_config(backend, grid=False)

        def compute_loss(params: Any) -> Any:
            pixels = _render_golden_inputs(step_config, params)
            return jnp.square(pixels.rgb).mean() + jnp.square(pixels.logits).mean()

        gradients = _jit_like_training(jax.grad(compute_loss))(
            torch_weights.convert_generator_params(weights)
        )
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])

    exact = dataclasses.replace(backend_config, precision="float32", use_fused_kernel=False)
    return {
        "render gradient": compute_relative_error(
            compute_gradient(backend_config), compute_gradient(exact)
        )
    }


def compute_discriminator_errors(backend_config: BackendConfig, name: str) -> Errors:
    weights, prefix = _make_discriminator_weights(name), f"{name}_d"
    images = np.random.RandomState(3).uniform(-1, 1, (4, 21, 32, 32)).astype(np.float32)
    images = images.transpose(0, 2, 3, 1)[..., -_DISCRIMINATORS[name][1] :]
    # Three steps into a fade of ten.
    fade_overrides = {
        "stages.start": (0, 1, 99),
        "stages.resolution": (16, 32, 32),
        "recipe.fade_steps": 10,
    }
    config = load_config("celebahq", _RELEASED_OVERRIDES | fade_overrides)
    step_config = StepConfig(config, config.stages.get_stage(4), backend_config)

    @jit_on_one_device
    def compute_outputs(params: Any, packed: PackedParams, images: Any) -> Any:
        def discriminate(params: Any, images: Any, fade: float = 0.3) -> Any:
            module = Discriminator(config.discriminator.widths, backend_config)
            return module.apply({"params": params}, images, fade)

        def compute_r1(params: Any) -> Any:
            return losses.compute_r1_penalty(
                config.loss, functools.partial(discriminate, params), images[:2]
            ).mean()

        outputs = {fade: discriminate(params, images, fade) for fade in (1.0, 0.3)}
        padded = jnp.pad(images, ((0, 0), (0, 0), (0, 0), (21 - images.shape[-1], 0)))
        step_results = compute_discriminator_gradients(
            step_config, jnp.int32(4), packed, padded[:2], padded[2:], jnp.array(_POSE)
        )
        return outputs, step_results, jax.grad(compute_r1)(params)

    convert = torch_weights.convert_discriminator_params
    params = convert(weights)
    outputs = jax.device_get(compute_outputs(params, pack_discriminator(params, 21), images))
    discriminator_outputs, (gradients, metrics), r1_gradients = outputs
    gradients = resize_input_channels(gradients.unpack(), images.shape[-1])
    errors = {
        "loss": compute_relative_error(metrics["loss"] + metrics["r1"], GOLDEN[f"{prefix}/loss"]),
        "R1": compute_relative_error(metrics["r1"], GOLDEN[f"{prefix}/r1"]),
        "gradient norms": _compute_norm_error(gradients, weights, convert, f"{prefix}/grad_norm"),
        "R1 gradient norms": _compute_norm_error(
            r1_gradients, weights, convert, f"{prefix}/r1_grad_norm"
        ),
    }
    for fade, (score, pose) in discriminator_outputs.items():
        reference = torch_weights.convert_pose(GOLDEN[f"{prefix}/pose_fade{fade}"])
        errors[f"score evaluate fade {fade}"] = compute_relative_error(
            score, GOLDEN[f"{prefix}/score_fade{fade}"]
        )
        errors[f"pose evaluate fade {fade}"] = compute_relative_error(pose, reference)
    return errors


CHECKS: dict[str, Callable[[BackendConfig], Errors]] = {
    "with the grid": functools.partial(compute_generator_errors, grid=True),
    "without the grid": functools.partial(compute_generator_errors, grid=False),
    "through both discriminators": compute_generator_gradient_errors,
    "image discriminator": functools.partial(compute_discriminator_errors, name="image"),
    "semantic discriminator": functools.partial(compute_discriminator_errors, name="semantic"),
}


@functools.cache
def _make_generator_weights(grid: bool) -> seeded_weights.Weights:
    return seeded_weights.make_generator_weights(0, grid_size=96 if grid else 0)


@functools.cache
def _make_discriminator_weights(name: str) -> seeded_weights.Weights:
    return seeded_weights.make_discriminator_weights(*_DISCRIMINATORS[name])


def _make_step_config(backend_config: BackendConfig, grid: bool) -> StepConfig:
    size = {"stages.resolution": 8, "stages.samples": 24, "stages.backward_share": 1.0}
    config = load_config(
        "celebahq", _RELEASED_OVERRIDES | size | ({} if grid else _NO_GRID_OVERRIDES)
    )
    return StepConfig(config, config.stages.get_stage(0), backend_config)


def _render_golden_inputs(step_config: StepConfig, params: Any) -> Any:
    zeros = np.zeros((2, 64, 36), np.float32)
    ray_noise = RayNoise(GOLDEN["jitter"], GOLDEN["fine"], zeros[..., :12], zeros[..., 12:])
    generator_inputs = GeneratorInputs(GOLDEN["z"], _POSE, ray_noise, np.zeros(2, np.float32))
    return render_fakes(step_config, params, jax.tree.map(jnp.asarray, generator_inputs))


def jit_on_one_device(function: Callable[..., Any]) -> Callable[..., Any]:
    mesh, replicated = (
        jax.sharding.Mesh(jax.devices()[:1], (BATCH_AXIS,)),
        jax.sharding.PartitionSpec(),
    )
    return _jit_like_training(
        jax.shard_map(
            function, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False
        )
    )


def pack_discriminator(params: Any, channels: int) -> PackedParams:
    """Returns the parameters as the training step holds them, for images of `channels`."""
    return pack_params(resize_input_channels(params, channels), lambda _: 1.0)


def _jit_like_training(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles with the options of the training step."""
    return jax.jit(function, compiler_options=COMPILER_OPTIONS.get(jax.default_backend()))


def _compute_norm_error(
    gradients: Any, weights: Any, convert: Callable[[Any], Any], prefix: str
) -> float:
    """Returns the largest relative error in the norm of any one array's gradient."""
    # Arrays filled with their recorded norm carry it through the renaming.
    filled = {k: np.full(x.shape, GOLDEN.get(f"{prefix}/{k}", 0.0)) for k, x in weights.items()}
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(convert(filled)), strict=True)
    return max(
        compute_relative_error(np.linalg.norm(np.asarray(actual, np.float64)), reference.flat[0])
        for actual, reference in pairs
        if reference.flat[0]
    )
