"""Runs the discriminators, and differentiates the adversarial losses through them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from fenerf_jax.nets.discriminator import Discriminator
from fenerf_jax.training.packing import PackedParams
from fenerf_jax.training.sharding import gather_batch, get_local_shard
from fenerf_jax.training.tasks.gan import losses
from fenerf_jax.training.tasks.gan.step_config import StepConfig, get_fade_alpha
from fenerf_jax.training.train_state import Metrics
from fenerf_jax.utils.chunking import map_in_chunks


def make_discriminator_inputs(
    rgb: Float[Array, "B res res 3"], labels: Float[Array, "B res res K"]
) -> dict[str, Array]:
    """Returns each discriminator's images, in -1..1, with the labels' channels first.

    The image discriminator gets zeros for labels. The semantic one passes no gradient to `rgb`.
    """
    image = jnp.concatenate([jnp.zeros_like(labels), 2 * rgb - 1], -1)
    semantic = 2 * jnp.concatenate([labels, jax.lax.stop_gradient(rgb)], -1) - 1
    return {"image": image, "semantic": semantic}


def map_discriminators(
    step_config: StepConfig, function: Callable[..., Any], *args: dict[str, Any]
) -> dict[str, Any]:
    """Returns `function(*(arg[name] for arg in args))` for each discriminator that has a weight.

    The calls are a traced loop, so the discriminator is compiled once.
    """
    names = list(step_config.discriminator_weights)
    rows = [[arg[name] for arg in args] for name in names]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)
    results = jax.lax.map(lambda row: function(*row), stacked)
    return {name: jax.tree.map(operator.itemgetter(i), results) for i, name in enumerate(names)}


def compute_discriminator_gradients(
    step_config: StepConfig,
    step: Array,
    params: PackedParams,
    real: Array,
    fake: Array,
    pose: Array,
) -> tuple[PackedParams, Metrics]:
    """Returns (gradients, metrics). Adds lazy R1, scaled by r1_every, when step % r1_every == 0.

    The "loss" metric excludes R1. `pose` is that of the fakes.
    """
    config = step_config.config.loss

    def compute_adversarial_loss(params: PackedParams) -> tuple[Array, Metrics]:
        discriminate = _bind_discriminator(step_config, step, params)
        outputs = _map_micro_batches(step_config, discriminate, jnp.concatenate([real, fake]))
        real_output = jax.tree.map(lambda x: x[: len(real)], outputs)
        fake_output = jax.tree.map(lambda x: x[len(real) :], outputs)
        values = {
            "loss": losses.compute_discriminator_loss(config, real_output, fake_output, pose),
            "real_score": real_output.score,
            "fake_score": fake_output.score,
            "pose_error": losses.compute_pose_loss(config, fake_output.pose, pose),
        }
        metrics = {name: step_config.compute_mean(x) for name, x in values.items()}
        return metrics["loss"], metrics

    def compute_r1_loss(params: PackedParams) -> Array:
        discriminate = _bind_discriminator(step_config, step, params)
        compute_penalty = functools.partial(losses.compute_r1_penalty, config, discriminate)
        penalties = _map_micro_batches(step_config, compute_penalty, real)
        return config.r1_every * step_config.compute_mean(penalties)

    def add_r1_gradients(gradients: PackedParams) -> tuple[PackedParams, Array]:
        r1_loss, r1_gradients = jax.value_and_grad(compute_r1_loss)(params)
        return optax.tree.add(gradients, r1_gradients), r1_loss

    gradients, metrics = jax.grad(compute_adversarial_loss, has_aux=True)(params)
    gradients, metrics["r1"] = jax.lax.cond(
        step % config.r1_every == 0, add_r1_gradients, lambda x: (x, jnp.float32(0)), gradients
    )
    return gradients, metrics


def compute_generator_objective(
    step_config: StepConfig,
    step: Array,
    discriminator_params: dict[str, PackedParams],
    images: dict[str, Array],
    pose: Array,
) -> tuple[Array, dict[str, Array]]:
    """Returns the generator's loss, and its gradient with respect to `images`.

    Args:
        images: `make_discriminator_inputs` of the fakes.
        pose: That of the fakes.
    """
    config = step_config.config.loss

    def compute_loss(images: Array, params: PackedParams, weight: Array) -> Array:
        discriminate = _bind_discriminator(step_config, step, params)
        output = _map_micro_batches(step_config, discriminate, images)
        scores = gather_batch(jax.lax.stop_gradient(output.score), step_config.stage.batch)
        top_k_mask = losses.compute_top_k_mask(config, step, scores)
        top_k_weights = get_local_shard(top_k_mask / top_k_mask.mean())
        loss = losses.compute_generator_loss(config, output, pose, top_k_weights)
        return weight * step_config.compute_mean(loss)

    # Differentiating inside the loop avoids stacking the activations.
    results = map_discriminators(
        step_config,
        jax.value_and_grad(compute_loss),
        images,
        discriminator_params,
        step_config.discriminator_weights,
    )
    gradients = jax.tree.map(jnp.zeros_like, images) | {k: x for k, (_, x) in results.items()}
    return jnp.stack([loss for loss, _ in results.values()]).sum(), gradients


def _bind_discriminator(
    step_config: StepConfig, step: Array, params: PackedParams
) -> Callable[[Array], Any]:
    """Returns a function from images to a `DiscriminatorOutput`."""
    config = step_config.config
    module = Discriminator(config.discriminator.widths, step_config.backend_config)
    fade_alpha = get_fade_alpha(config, step_config.stage.resolution, step)
    return functools.partial(module.apply, {"params": params.unpack()}, fade_alpha=fade_alpha)


def _map_micro_batches(
    step_config: StepConfig, function: Callable[[Array], Any], images: Array
) -> Any:
    """Returns `function(images)`. The backward pass recomputes each micro-batch's activations."""
    if len(images) <= step_config.micro_batch_size:
        return function(images)
    rematerialized = jax.checkpoint(function, prevent_cse=False)
    return map_in_chunks(rematerialized, images, step_config.micro_batch_size)
