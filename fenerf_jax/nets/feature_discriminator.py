"""A discriminator on the features of a frozen, pretrained ResNet (Kumari et al., 2022)."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets.fpn import Conv, ResNetBackbone
from fenerf_jax.nets.layers import leaky_relu

_BACKBONE_WIDTHS = (64, 128, 256)
_HEAD_WIDTH = 128


class FeatureDiscriminator(nn.Module):
    """Scores patches at each stage of the backbone. Only the heads are meant to be trained."""

    backend_config: BackendConfig = BackendConfig()

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"]) -> list[Float[Array, "B _"]]:
        """Returns each stage's patch scores, for images in [0, 1]."""
        _, *stages = ResNetBackbone(_BACKBONE_WIDTHS, self.backend_config, name="backbone")(rgb)
        conv = functools.partial(Conv, self.backend_config)
        scores = []
        for level, x in enumerate(stages):
            x = x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
            for index in range(2):
                x = leaky_relu(conv(_HEAD_WIDTH, stride=2, name=f"head_{level}_{index}")(x))
            scores.append(conv(1, size=1, name=f"score_{level}")(x).reshape(len(x), -1))
        return scores
