"""The state of a new GAN run."""

import jax
import numpy as np

from fenerf_jax.config.schema import GanRunConfig
from fenerf_jax.io.pretrained import load_resnet_backbone
from fenerf_jax.nets.discriminator import Discriminator
from fenerf_jax.nets.feature_discriminator import FeatureDiscriminator
from fenerf_jax.nets.generator import get_generator_specs
from fenerf_jax.nets.initializers import get_param_specs, initialize_params
from fenerf_jax.training.optimizers import create_gan_optimizer
from fenerf_jax.training.tasks.gan import feature_loss
from fenerf_jax.training.tasks.gan.step import METRIC_NAMES
from fenerf_jax.training.train_state import GanState, NetworkState
from fenerf_jax.utils.typing import Params


def init_gan_state(config: GanRunConfig) -> GanState:
    """Returns the state before the first step, in host memory."""

    def init_network(stream: int, param_specs: Params) -> NetworkState:
        params = initialize_params(param_specs, (config.seed, stream))
        return NetworkState.create(create_gan_optimizer(config.recipe, 0.0), params)

    generator = init_network(0, get_generator_specs(config.generator))
    semantic_channels = config.generator.label_channels + 3
    discriminators = {
        "image": init_network(1, _get_discriminator_specs(config, 3)),
        "semantic": init_network(2, _get_discriminator_specs(config, semantic_channels)),
    }
    if any(config.stages.feature_weight):
        specs = get_param_specs(FeatureDiscriminator(), (1, 32, 32, 3))
        discriminators["feature"] = init_network(3, specs)
    return GanState.create(
        config.seed,
        METRIC_NAMES + (feature_loss.METRIC_NAMES if "feature" in discriminators else ()),
        generator=generator,
        ema_params=jax.tree.map(np.copy, generator.params),
        discriminators=discriminators,
    )


def load_feature_backbone(config: GanRunConfig, state: GanState) -> GanState:
    """Returns `state` with the pretrained weights of its feature discriminator, if it has one."""
    if not (network := state.discriminators.get("feature")):
        return state
    hint = "name one with --config.loss.feature_network=FILE"
    backbone = load_resnet_backbone(config.loss.feature_network, network.params["backbone"], hint)
    network = network._replace(params=network.params | {"backbone": backbone})
    return state.replace(discriminators=state.discriminators | {"feature": network})


def _get_discriminator_specs(config: GanRunConfig, channels: int) -> Params:
    """Returns the specs of the layers of every stage."""
    module = Discriminator(config.discriminator.widths)
    param_specs: Params = {}
    for resolution in set(config.stages.resolution):
        param_specs |= get_param_specs(module, (1, resolution, resolution, channels))
    return param_specs
