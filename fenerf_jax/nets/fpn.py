"""A feature pyramid (Lin et al., 2017) on the first stages of a ResNet-18.

There is no batch normalization, so an output depends on neither the batch nor its sharding.
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.config.schema import PyramidConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.kernels.convolution import convolve, extract_windows
from fenerf_jax.nets.layers import LayerParams

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalize_imagenet(rgb: Float[Array, "*image 3"]) -> Float[Array, "*image 3"]:
    """Returns colors in [0, 1] standardized by ImageNet's mean and standard deviation."""
    return (rgb - _IMAGENET_MEAN) / _IMAGENET_STD


def upsample_nearest(x: Array) -> Array:
    """Returns images [B, H, W, C] at twice the resolution."""
    return x.repeat(2, 1).repeat(2, 2)


class Conv(nn.Module):
    """A convolution with a bias, `width` output channels and a square kernel of `size`."""

    backend_config: BackendConfig
    width: int
    size: int = 3
    stride: int = 1
    scale: float = 1.0  # multiplies the Kaiming initialization

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.width)
        kernel, bias = LayerParams(shape, kaiming_scale=self.scale, name="weights")()
        dtype, native = (
            self.backend_config.convolution_dtype,
            self.backend_config.native_convolution,
        )
        return convolve(x.astype(dtype), kernel.astype(dtype), self.stride, native) + bias


class ResidualBlock(nn.Module):
    """The basic block of a ResNet, without normalization."""

    backend_config: BackendConfig
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(Conv, self.backend_config, self.width)
        residual = nn.relu(conv(stride=self.stride, name="first")(x))
        # A small initial scale keeps activations bounded without normalization.
        residual = conv(scale=0.2, name="second")(residual)
        if self.stride > 1:
            x = conv(size=1, stride=self.stride, name="skip")(x)
        return nn.relu(x + residual)


class ResNetBackbone(nn.Module):
    """The stem of a ResNet-18, and one of its stages for each of `widths`."""

    widths: tuple[int, ...]
    backend_config: BackendConfig = BackendConfig()

    @nn.compact
    def __call__(self, rgb: Array) -> list[Array]:
        """Returns the features of the stem and each stage, at 1/2, 1/4, ... of the resolution."""
        stem = Conv(self.backend_config, self.widths[0], size=7, stride=2, name="stem")
        features = [nn.relu(stem(normalize_imagenet(rgb)))]
        # 3x3 max pooling. Padding with zeros is exact after a ReLU.
        padded = jnp.pad(features[0], ((0, 0), (1, 1), (1, 1), (0, 0)))
        x = functools.reduce(jnp.maximum, extract_windows(padded, 3, 2))
        for stage, width in enumerate(self.widths):
            block = functools.partial(ResidualBlock, self.backend_config, width)
            x = block(stride=2 if stage else 1, name=f"block_{stage}_0")(x)
            x = block(stride=1, name=f"block_{stage}_1")(x)
            features.append(x)
        return features


class FeaturePyramid(nn.Module):
    """A `ResNetBackbone`, and a top-down path with lateral connections to its stages."""

    config: PyramidConfig
    backend_config: BackendConfig

    @nn.compact
    def __call__(
        self, rgb: Float[Array, "B res res 3"], context: Array
    ) -> tuple[Array, list[Array]]:
        """Returns the stem's features, and the pyramid's levels from fine to coarse.

        Args:
            context: Extra input channels of the coarsest level, broadcastable to its [B, H, W].
        """
        backbone = ResNetBackbone(self.config.widths, self.backend_config, name="backbone")
        stem, *stages = backbone(rgb)
        context = jnp.broadcast_to(context, (*stages[-1].shape[:3], context.shape[-1]))
        conv = functools.partial(Conv, self.backend_config, self.config.width)
        x = conv(size=1, name="context")(context)
        levels: list[Array] = []
        for level, features in reversed(list(enumerate(stages))):
            top_down = upsample_nearest(x) if levels else x
            lateral = conv(size=1, scale=0.3, name=f"lateral_{level}")(features)
            x = nn.relu(conv(name=f"level_{level}")(top_down + lateral))
            levels.append(x)
        return stem, levels[::-1]
