"""The face parser's network, which predicts class logits for the pixels of a photo."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.config.schema import ParserConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets.fpn import Conv, FeaturePyramid
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.nets.layers import make_coordinate_grid, resize_images
from fenerf_jax.utils.typing import Params


class ParserNetwork(nn.Module):
    """A feature pyramid with a segmentation head on its finest level and its stem."""

    config: ParserConfig
    backend_config: BackendConfig = BackendConfig()

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"]) -> Float[Array, "B half half K"]:
        """Returns logits at half the resolution of `rgb`."""
        # Left and right eyes look alike, so pixel coordinates are an input too.
        coarsest_resolution = rgb.shape[1] >> (len(self.config.widths) + 1)
        coordinates = jnp.asarray(make_coordinate_grid(coarsest_resolution))
        pyramid = FeaturePyramid(self.config, self.backend_config, name="pyramid")
        stem, levels = pyramid(rgb, coordinates)
        conv = functools.partial(Conv, self.backend_config, self.config.head_width)
        x = resize_images(conv(size=1, name="coarse")(levels[0]), stem.shape[1])
        x = nn.relu(x + conv(size=1, scale=0.3, name="fine")(stem))
        return Conv(self.backend_config, len(CLASS_NAMES), size=1, scale=0.2, name="out")(x)


def get_parser_specs(config: ParserConfig) -> Params:
    """Returns the `ParamSpec`s of `ParserNetwork`."""
    return get_param_specs(ParserNetwork(config), (1, config.resolution, config.resolution, 3))


def compute_parser_logits(
    config: ParserConfig,
    backend_config: BackendConfig,
    params: Params,
    rgb: Float[Array, "B res res 3"],
) -> Float[Array, "B half half K"]:
    """Returns the class logits of images in [0, 1], at half their resolution."""
    logits = ParserNetwork(config, backend_config).apply({"params": params}, rgb)
    assert not isinstance(logits, tuple)
    return logits
