"""The hinge losses of the optional feature discriminator, which sees RGB images in -1..1."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.nets.feature_discriminator import FeatureDiscriminator
from fenerf_jax.nets.layers import resize_images
from fenerf_jax.training.packing import PackedParams
from fenerf_jax.training.tasks.gan.step_config import StepConfig
from fenerf_jax.training.train_state import Metrics

METRIC_NAMES = ("feature/loss", "feature/grad_norm")

Images = Float[Array, "B res res 3"]


def compute_head_gradients(
    step_config: StepConfig, params: PackedParams, real: Images, fake: Images
) -> tuple[PackedParams, Metrics]:
    """Returns (gradients, metrics) of the feature discriminator. The backbone's are zero."""
    signs = jnp.repeat(jnp.array([1.0, -1.0]), len(real))[:, None]

    def compute_loss(params: PackedParams) -> Array:
        scores = _compute_scores(step_config, params, jnp.concatenate([real, fake]))
        losses = jnp.stack([jax.nn.relu(1 - signs * x).mean(-1) for x in scores]).mean(0)
        return step_config.compute_mean(losses.reshape(2, -1).sum(0))

    loss, gradients = jax.value_and_grad(compute_loss)(params)
    return gradients, {"loss": loss}


def compute_image_gradients(
    step_config: StepConfig, params: PackedParams, fake: Images, reference: Images
) -> Images:
    """Returns the gradient of the generator's feature loss with respect to `fake`.

    Its norm on each image is `stage.feature_weight` times that of `reference`, the image
    discriminator's gradient. No R1 penalty bounds the unscaled one, which would dominate.
    """

    def compute_loss(images: Array) -> Array:
        scores = _compute_scores(step_config, params, images)
        return -jnp.stack([x.mean(-1) for x in scores]).sum()

    def compute_norms(images: Array) -> Array:
        return jnp.sqrt(jnp.square(images).sum((1, 2, 3), keepdims=True))

    gradients = jax.grad(compute_loss)(fake)
    scale = compute_norms(reference) / (compute_norms(gradients) + 1e-12)
    return step_config.stage.feature_weight * scale * gradients


def _compute_scores(step_config: StepConfig, params: PackedParams, images: Array) -> list[Array]:
    layers = params.unpack()
    layers["backbone"] = jax.lax.stop_gradient(layers["backbone"])
    module = FeatureDiscriminator(step_config.backend_config)
    rgb = resize_images((images + 1) / 2, step_config.config.loss.feature_resolution)
    scores = module.apply({"params": layers}, rgb)
    assert isinstance(scores, list)
    return scores
