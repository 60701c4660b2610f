"""Building blocks of the networks, initialized as in the released code."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.nets.initializers import normal, uniform

LEAKY_RELU_SLOPE = 0.2


class Layer(NamedTuple):
    kernel: Array
    bias: Array


def leaky_relu(x: Array) -> Array:
    return nn.leaky_relu(x, LEAKY_RELU_SLOPE)


def make_coordinate_grid(resolution: int) -> Float[np.ndarray, "res res 2"]:
    """Returns each pixel's row and column, from -1 to 1."""
    coordinates = np.linspace(-1, 1, resolution, dtype=np.float32)
    return np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), -1)


def resize_images(
    x: Float[Array, "B old old channels"], resolution: int
) -> Float[Array, "B new new channels"]:
    """Returns `x` average-pooled if the factor is an integer, and resized bilinearly otherwise."""
    factor, remainder = divmod(x.shape[1], resolution)
    if remainder:
        return jax.image.resize(x, (len(x), resolution, resolution, x.shape[-1]), "bilinear")
    return x.reshape(len(x), resolution, factor, resolution, factor, -1).mean((2, 4))


class LayerParams(nn.Module):
    """Owns a kernel and a bias, and returns them so that callers can fold or split them.

    Both are U(±1 / sqrt(fan_in)), unless the kernel is given a uniform `bound` or a
    `kaiming_scale`, which multiplies the std of a Kaiming normal.
    """

    shape: tuple[int, ...]
    bound: float = 0.0
    kaiming_scale: float = 0.0

    @nn.compact
    def __call__(self) -> Layer:
        default_bound = math.prod(self.shape[:-1]) ** -0.5
        kernel_init = uniform(self.bound or default_bound)
        if self.kaiming_scale:
            gain = math.sqrt(2 / (1 + LEAKY_RELU_SLOPE**2))
            kernel_init = normal(self.kaiming_scale * default_bound * gain)
        kernel = self.param("kernel", kernel_init, self.shape)
        return Layer(kernel, self.param("bias", uniform(default_bound), self.shape[-1:]))
