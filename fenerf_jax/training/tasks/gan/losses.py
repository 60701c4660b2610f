"""The terms of FENeRF's adversarial losses, each for every image.

L_D = softplus(D(fake)) + softplus(-D(real)) + r1_weight / 2 |grad D(real)|^2 + pose_weight L_pose
L_G = mean over the top k of softplus(-D(fake)) + pose_weight L_pose
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fenerf_jax.config.schema import LossConfig
from fenerf_jax.nets.discriminator import DiscriminatorOutput


def compute_pose_loss(
    config: LossConfig, prediction: Float[Array, "B 2"], target: Float[Array, "B 2"]
) -> Float[Array, " B"]:
    """Returns L_pose: the mean absolute or squared error of yaw and pitch."""
    compute_distance = jnp.abs if config.pose_error == "l1" else jnp.square
    return compute_distance(prediction - target).mean(-1)


def compute_discriminator_loss(
    config: LossConfig,
    real: DiscriminatorOutput,
    fake: DiscriminatorOutput,
    pose: Float[Array, "B 2"],
) -> Float[Array, " B"]:
    """Returns L_D without its R1 term. `pose` is that of the fakes."""
    adversarial = jax.nn.softplus(fake.score) + jax.nn.softplus(-real.score)
    return adversarial + config.pose_weight * compute_pose_loss(config, fake.pose, pose)


def compute_r1_penalty(
    config: LossConfig,
    discriminate: Callable[[Array], DiscriminatorOutput],
    real: Float[Array, "B res res channels"],
) -> Float[Array, " B"]:
    """Returns the R1 term of L_D (Mescheder et al., 2018)."""
    gradient = jax.grad(lambda images: discriminate(images).score.sum())(real)
    return 0.5 * config.r1_weight * jnp.square(gradient).sum((1, 2, 3))


def compute_top_k_mask(
    config: LossConfig, step: Array, scores: Float[Array, " B"]
) -> Bool[Array, " B"]:
    """Returns which of the global batch's scores are in the top k, which shrinks with `step`."""
    fraction = jnp.maximum(0.99 ** (step / config.top_k_interval), config.top_k_floor)
    k = jnp.ceil(fraction * len(scores) * (1 - 1e-6))  # so that float32's 0.6 x 40 is not 25
    # A batch is short, so comparing every pair is cheaper than sorting. Ties go by index.
    is_earlier = jnp.tri(len(scores), k=-1, dtype=bool)
    is_ahead = jnp.where(is_earlier, scores >= scores[:, None], scores > scores[:, None])
    return is_ahead.sum(-1) < k


def compute_generator_loss(
    config: LossConfig,
    fake: DiscriminatorOutput,
    pose: Float[Array, "B 2"],
    top_k_weights: Float[Array, " B"],
) -> Float[Array, " B"]:
    """Returns L_G. `top_k_weights` are 0 outside the top k, and average 1 over the global batch."""
    adversarial = top_k_weights * jax.nn.softplus(-fake.score)
    return adversarial + config.pose_weight * compute_pose_loss(config, fake.pose, pose)
