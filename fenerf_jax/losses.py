"""Differentiable losses between a render and a photo with its mask."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from fenerf_jax import class_sets
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets import lpips
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.utils.typing import Params

_LABEL_SHARPNESS = 6.0  # the inverse temperature of the softmax over class scores
_CROSS_ENTROPY_WEIGHT = 0.3  # relative to the Dice loss
_OPACITY_SCALE = 2.5  # gives an opaque, fully labeled pixel a background score of 0


class LossWeights(NamedTuple):
    """The weight of each term of the reconstruction loss."""

    perceptual: Any
    pixel: Any
    label: Any
    code: Any


class ReconstructionTarget(NamedTuple):
    """What a batch of renders should match. A field that is None disables its term."""

    rgb: Any  # [B, res, res, 3] in 0..1
    class_fractions: Any  # [B, res, res, 19]
    features: Any  # the LPIPS features of `rgb`


def compute_reconstruction_loss(
    backend_config: BackendConfig,
    vgg: Params | None,
    weights: LossWeights,
    output: RenderOutput,
    target: ReconstructionTarget,
    code_distance: Float[Array, " B"],
) -> tuple[Float[Array, " B"], dict[str, Array]]:
    """Returns each image's loss, and its unweighted terms under the names of `LossWeights`.

    Inversion and encoder training both minimize it. The perceptual and pixel terms are those of
    FENeRF's supplement, section 2.

    Args:
        vgg: The LPIPS weights, needed if `target` has features.
        code_distance: From `latent_space.compute_code_distance`. One view underdetermines a face,
            and this prior keeps its other views plausible.
    """
    terms = dict.fromkeys(LossWeights._fields, jnp.zeros_like(code_distance))
    terms["code"] = code_distance
    if target.rgb is not None:
        terms["pixel"] = compute_pixel_loss(output.rgb, target.rgb)
    if target.class_fractions is not None:
        terms["label"] = compute_label_loss(output.logits, output.opacity, target.class_fractions)
    if target.features is not None:
        assert vgg is not None
        features = lpips.extract_features(backend_config, vgg, output.rgb)
        terms["perceptual"] = lpips.compute_distance(features, target.features)
    weighted_terms = [weight * terms[name] for name, weight in weights._asdict().items()]
    return jnp.stack(weighted_terms).sum(0), terms


def compute_pixel_loss(
    rgb: Float[Array, "B res res 3"], target: Float[Array, "B res res 3"]
) -> Float[Array, " B"]:
    """Returns the mean squared error of images in 0..1, as if they were scaled to -1..1."""
    return 4 * jnp.square(rgb - target).mean((1, 2, 3))


def compute_class_scores(
    logits: Float[Array, "*image K"], opacity: Float[Array, "*image"]
) -> Float[Array, "*image 19"]:
    """Returns a differentiable score for each class: a relaxation of `classify_pixels`.

    The background's score exceeds a threshold exactly where the foreground margin is negative.
    With 19 channels the threshold is the highest other score, so the argmax is the pixel's class.
    With 18 it is a constant, and the argmax can differ on the head's outline.
    """
    foreground_logits = class_sets.get_foreground_logits(logits)
    threshold = (
        foreground_logits.max(-1)
        if class_sets.has_background_channel(logits)
        else class_sets.MIN_FOREGROUND_LOGIT_SUM
    )
    background = threshold - class_sets.compute_foreground_margin(logits, opacity, _OPACITY_SCALE)
    return jnp.concatenate([background[..., None], foreground_logits], -1)


def compute_label_loss(
    logits: Float[Array, "B res res K"],
    opacity: Float[Array, "B res res"],
    class_fractions: Float[Array, "B res res 19"],
) -> Float[Array, " B"]:
    """Returns the Dice loss plus a weighted cross-entropy against `class_fractions`."""
    scores = _LABEL_SHARPNESS * compute_class_scores(logits, opacity)
    dice_loss = compute_dice_loss(jax.nn.softmax(scores), class_fractions)
    cross_entropy = optax.softmax_cross_entropy(scores, class_fractions).mean((1, 2))
    return dice_loss + _CROSS_ENTROPY_WEIGHT * cross_entropy


def compute_dice_loss(
    prediction: Float[Array, "B res res K"], target: Float[Array, "B res res K"]
) -> Float[Array, " B"]:
    """Returns one minus the soft Dice score, averaged over the classes.

    Every class has the same weight, so eyes and lips matter as much as hair.
    """
    squared_error = jnp.square(prediction - target).sum((1, 2))
    normalizer = (jnp.square(prediction) + jnp.square(target)).sum((1, 2)) + 1
    return (squared_error / normalizer).mean(-1)
