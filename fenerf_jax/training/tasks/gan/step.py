"""One pure step of both discriminators and the generator, on one device's shard of the batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from fenerf_jax.data.examples import Example, preprocess_examples
from fenerf_jax.nets.generator import build_field_from_z, sample_latents
from fenerf_jax.rendering.cameras import sample_pose
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.rendering.ray_samplers import RayNoise, sample_ray_noise
from fenerf_jax.rendering.renderer import render_images
from fenerf_jax.training.divergence import compute_ray_penetration, is_density_collapsed
from fenerf_jax.training.optimizers import create_gan_optimizer
from fenerf_jax.training.packing import PackedParams
from fenerf_jax.training.sharding import get_local_keys
from fenerf_jax.training.tasks.gan import feature_loss
from fenerf_jax.training.tasks.gan.diff_augment import apply_diff_augment
from fenerf_jax.training.tasks.gan.gradients import (
    compute_discriminator_gradients,
    compute_generator_objective,
    make_discriminator_inputs,
    map_discriminators,
)
from fenerf_jax.training.tasks.gan.step_config import (
    DISCRIMINATOR_NAMES,
    StepConfig,
    get_density_noise_std,
    get_ema_decay,
)
from fenerf_jax.training.train_state import GanState, Metrics, NetworkState
from fenerf_jax.utils.typing import Params

METRIC_NAMES = (
    "generator/loss",
    "generator/grad_norm",
    "opacity",
    "solidity",
    *(
        f"{name}/{metric}"
        for name in DISCRIMINATOR_NAMES
        for metric in ("loss", "r1", "real_score", "fake_score", "pose_error", "grad_norm")
    ),
)

# Each use of the images gets independent augmentations.
_REAL_STREAM, _FAKE_STREAM, _GENERATOR_STREAM = range(3)


class GeneratorInputs(NamedTuple):
    """The random inputs of a batch of fakes."""

    z: Array
    pose: Array
    ray_noise: RayNoise
    sampling_offset: Array


def train_step(step_config: StepConfig, state: GanState, examples: Example) -> GanState:
    """Renders fakes once, updates the discriminators, and then the generator against them."""
    config, stage, step = step_config.config, step_config.stage, state.step
    keys = get_local_keys(state.key, step, stage.batch)
    inputs = sample_generator_inputs(step_config, step, keys)

    def prepare_images(stream: int, rgb: Array, labels: Array) -> dict[str, Array]:
        augmented = apply_diff_augment(config.recipe.augment, keys, stream, rgb, labels)
        return make_discriminator_inputs(*augmented)

    def render_generator_images(params: PackedParams) -> tuple[dict[str, Array], RenderOutput]:
        fake = render_fakes(step_config, params.unpack(), inputs)
        return prepare_images(_GENERATOR_STREAM, fake.rgb, fake.logits), fake

    images, pull_back, fake = jax.vjp(render_generator_images, state.generator.params, has_aux=True)

    label_channels = config.generator.label_channels
    real = preprocess_examples(config.data, label_channels, stage.resolution, examples)
    real_images = prepare_images(_REAL_STREAM, *real)
    fake_images = prepare_images(_FAKE_STREAM, fake.rgb, fake.logits)
    discriminators, metrics = _update_discriminators(
        step_config, state, real_images, fake_images, inputs.pose
    )

    discriminator_params = {name: network.params for name, network in discriminators.items()}
    metrics["generator/loss"], image_gradients = compute_generator_objective(
        step_config, step, discriminator_params, images, inputs.pose
    )
    if stage.feature_weight:
        gradients = image_gradients["image"]
        feature_gradients = feature_loss.compute_image_gradients(
            step_config, discriminator_params["feature"], _get_rgb(images), gradients[..., -3:]
        )
        image_gradients["image"] = gradients.at[..., -3:].add(feature_gradients)
    generator, metrics["generator/grad_norm"] = state.generator.apply_gradients(
        _create_optimizer(step_config, "generator", step), *pull_back(image_gradients)
    )
    ema_rate = 1 - get_ema_decay(config.recipe, step)
    ema_params = optax.incremental_update(generator.params, state.ema_params, ema_rate)

    return state.commit_step_if_finite(
        {"generator": generator, "ema_params": ema_params, "discriminators": discriminators},
        metrics | _compute_density_metrics(step_config, fake),
        is_density_collapsed,
    )


def sample_generator_inputs(step_config: StepConfig, step: Array, keys: Array) -> GeneratorInputs:
    """Returns one fake's inputs for each key, so that they do not depend on the device."""
    config, ray_count = step_config.config, step_config.stage.resolution**2
    noise_std = get_density_noise_std(config.recipe, step)

    def sample_inputs(key: Array) -> GeneratorInputs:
        z_key, pose_key, ray_key, offset_key = jax.random.split(key, 4)
        return GeneratorInputs(
            sample_latents(config.generator, z_key),
            sample_pose(config.camera, pose_key),
            sample_ray_noise(step_config.render_options, ray_key, ray_count, noise_std),
            jax.random.uniform(offset_key),
        )

    return jax.vmap(sample_inputs)(keys)


def render_fakes(step_config: StepConfig, params: Params, inputs: GeneratorInputs) -> RenderOutput:
    """Returns the generator's images at the stage's resolution."""
    return render_images(
        step_config.render_options,
        build_field_from_z(step_config.config.generator, params, inputs.z),
        inputs.pose,
        step_config.stage.resolution,
        inputs.ray_noise,
        inputs.sampling_offset,
    )


def _update_discriminators(
    step_config: StepConfig,
    state: GanState,
    real_images: dict[str, Array],
    fake_images: dict[str, Array],
    pose: Array,
) -> tuple[dict[str, NetworkState], Metrics]:
    """Returns all discriminators, and metrics. One with no weight is unchanged and logs zeros."""
    discriminators = dict(state.discriminators)
    results = map_discriminators(
        step_config,
        functools.partial(compute_discriminator_gradients, step_config, state.step, pose=pose),
        {name: network.params for name, network in discriminators.items()},
        real_images,
        fake_images,
    )
    if step_config.stage.feature_weight:
        results["feature"] = feature_loss.compute_head_gradients(
            step_config,
            discriminators["feature"].params,
            *map(_get_rgb, (real_images, fake_images)),
        )
    metrics = dict.fromkeys(state.metrics, jnp.float32(0))
    for name, (gradients, network_metrics) in results.items():
        discriminators[name], network_metrics["grad_norm"] = discriminators[name].apply_gradients(
            _create_optimizer(step_config, name, state.step), gradients
        )
        metrics |= {f"{name}/{metric}": value for metric, value in network_metrics.items()}
    return discriminators, metrics


def _get_rgb(images: dict[str, Array]) -> Array:
    """Returns the colors in `make_discriminator_inputs`, in -1..1."""
    return images["image"][..., -3:]


def _create_optimizer(
    step_config: StepConfig, network_name: str, step: Array
) -> optax.GradientTransformation:
    learning_rate = step_config.get_learning_rate(network_name, step)
    return create_gan_optimizer(step_config.config.recipe, learning_rate)


def _compute_density_metrics(step_config: StepConfig, fake: RenderOutput) -> Metrics:
    values = {
        "opacity": fake.opacity,
        "solidity": fake.solidity,
        "ray_penetration": compute_ray_penetration(step_config.render_options, fake),
    }
    return {name: step_config.compute_mean(x) for name, x in values.items()}
