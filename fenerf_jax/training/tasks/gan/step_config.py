"""The constants of a compiled GAN step, and its schedules."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from fenerf_jax.config.schema import GanRunConfig, RecipeConfig
from fenerf_jax.config.stages import GanStage
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.training.sharding import compute_local_mean

DISCRIMINATOR_NAMES = ("image", "semantic")


@dataclass(frozen=True)
class StepConfig:
    config: GanRunConfig
    stage: GanStage
    backend_config: BackendConfig

    @property
    def render_options(self) -> RenderOptions:
        return RenderOptions.from_sample_count(
            self.config.camera, self.backend_config, self.stage.samples, self.stage.backward_share
        )

    @property
    def micro_batch_size(self) -> int:
        """The most images in a discriminator at once, on one device."""
        default = self.backend_config.micro_batch_pixels // self.stage.resolution**2
        return self.config.compute.micro_batch or max(default, 1)

    @property
    def discriminator_weights(self) -> dict[str, float]:
        """Each discriminator's weight in the generator's loss. One with no weight is left out."""
        weights = zip(DISCRIMINATOR_NAMES, (1.0, self.config.loss.semantic_weight), strict=True)
        return {name: weight for name, weight in weights if weight}

    def compute_mean(self, values: Array) -> Array:
        """Returns this device's term of the mean of per-example `values` over the batch."""
        return compute_local_mean(values, self.stage.batch)

    def get_learning_rate(self, network_name: str, step: Array) -> Array | float:
        """Returns the learning rate of "generator", or of the discriminator of that name."""
        stage = self.stage
        learning_rates = {
            "generator": stage.generator_rate,
            "image": stage.image_rate,
            "semantic": stage.semantic_rate,
            "feature": stage.image_rate,
        }
        return get_learning_rate_decay(self.config.recipe, step) * learning_rates[network_name]


def get_learning_rate_decay(recipe: RecipeConfig, step: Array) -> Array | float:
    """Returns the factor on all learning rates, which falls linearly to `recipe.decay_floor`."""
    if not recipe.decay_steps:
        return 1.0
    progress = _compute_ramp(jnp.maximum(step - recipe.decay_start, 0), recipe.decay_steps)
    return 1 - progress * (1 - recipe.decay_floor)


def get_density_noise_std(recipe: RecipeConfig, step: Array) -> Array:
    """Returns the std of the noise on the raw density, which falls linearly from 1 to 0."""
    return 1 - _compute_ramp(step, recipe.noise_steps)


def get_ema_decay(recipe: RecipeConfig, step: Array) -> Array:
    """Returns the decay of the generator's average, warmed up as in torch_ema."""
    update_count = step + 1
    return jnp.minimum(recipe.average_decay, (1 + update_count) / (10 + update_count))


def get_fade_alpha(config: GanRunConfig, resolution: int, step: Array | int) -> Array | None:
    """Returns the weight of the discriminators' newest block, or None at the first resolution."""
    start = min(s.start for s in config.stages.get_stages() if s.resolution == resolution)
    return _compute_ramp(step - start, config.recipe.fade_steps) if start else None


def _compute_ramp(step: Array | int, length: int) -> Array:
    return jnp.minimum(step / length, 1.0) if length else jnp.float32(1)
