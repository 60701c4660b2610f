"""pi-GAN's progressive discriminator, with a score and a pose for each image."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.config.schema import PoseConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.kernels.convolution import convolve
from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.nets.layers import LayerParams, leaky_relu, make_coordinate_grid, resize_images
from fenerf_jax.utils.typing import Params


class DiscriminatorOutput(NamedTuple):
    score: Array  # [B]
    pose: Array  # [B, 2]: yaw and pitch


class PointwiseConv(nn.Module):
    """A 1x1 convolution."""

    width: int
    stride: int
    native: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel, bias = LayerParams((x.shape[-1], self.width), name="weights")()
        kernel = kernel[None, None].astype(x.dtype)
        return convolve(x, kernel, self.stride, self.native) + bias.astype(x.dtype)


class CoordConv(nn.Module):
    """A 3x3 convolution of the input with each pixel's row and column appended."""

    width: int
    stride: int
    native: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (3, 3, x.shape[-1] + 2, self.width)
        kernel, bias = LayerParams(shape, kaiming_scale=1.0, name="weights")()
        image_kernel, coordinate_kernel = jnp.split(kernel, [x.shape[-1]], 2)
        main = convolve(x, image_kernel.astype(x.dtype), self.stride, self.native)
        # The coordinates and the bias add the same to every image: one product with a constant.
        rows = jnp.concatenate([coordinate_kernel.reshape(-1, self.width), bias[None]])
        patches = _make_coordinate_patches(x.shape[1], self.stride)
        if self.native:
            offset = (patches[..., None] * rows).sum(1)  # one kernel, where a matmul takes four
            # cuDNN would take the offset as a side input, which costs a copy for each image.
            main = jax.lax.optimization_barrier(main)
        else:
            offset = matmul(jnp.asarray(patches), rows)
        return main + offset.reshape(main.shape[1:]).astype(x.dtype)


def _make_coordinate_patches(resolution: int, stride: int) -> Float[np.ndarray, "pixels 19"]:
    """Returns the 3x3x2 zero-padded coordinates under each output pixel, and a 1 for the bias."""
    padded = np.pad(make_coordinate_grid(resolution), ((1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 2))[::stride, ::stride]
    return np.pad(patches.reshape(-1, 18), ((0, 0), (0, 1)), constant_values=1)


class DownsampleBlock(nn.Module):
    """A residual block that halves the resolution."""

    width: int
    native: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        main = leaky_relu(CoordConv(self.width, 1, self.native, name="first")(x))
        main = leaky_relu(CoordConv(self.width, 2, self.native, name="second")(main))
        return (main + PointwiseConv(self.width, 2, self.native, name="skip")(x)) / math.sqrt(2)


class Discriminator(nn.Module):
    widths: tuple[int, ...]  # at ..., 8, 4 and 2 px
    backend_config: BackendConfig = BackendConfig()

    @nn.compact
    def __call__(
        self, images: Float[Array, "B res res channels"], fade_alpha: Array | float | None = None
    ) -> DiscriminatorOutput:
        """Returns the score and pose of images in -1..1.

        Args:
            fade_alpha: Blends the first block (at 1) with the input layer of half the resolution
                (at 0). None is the same as 1, and needs no such layer.
        """
        native = self.backend_config.native_convolution
        images = images.astype(self.backend_config.convolution_dtype)

        def get_width(resolution: int) -> int:
            return self.widths[1 - resolution.bit_length()]

        def apply_input_layer(stride: int) -> Array:
            resolution = images.shape[1] // stride
            layer = PointwiseConv(get_width(resolution), stride, native, name=f"input_{resolution}")
            return leaky_relu(layer(images))

        x = apply_input_layer(1)
        while (resolution := x.shape[1]) > 2:
            x = DownsampleBlock(get_width(resolution // 2), native, name=f"block_{resolution}")(x)
            if fade_alpha is not None and resolution == images.shape[1]:
                x = (fade_alpha * x + (1 - fade_alpha) * apply_input_layer(2)).astype(x.dtype)
        kernel, bias = LayerParams((2, 2, x.shape[-1], 3), name="out")()
        out = matmul(x.reshape(len(x), -1).astype(jnp.float32), kernel.reshape(-1, 3)) + bias
        return DiscriminatorOutput(out[:, 0], out[:, 1:])


def resize_input_channels[Tree](tree: Tree, channels: int) -> Tree:
    """Adds or removes leading rows of zeros in the input layers' kernels, in host memory.

    If the added input channels are zero too, outputs are unchanged and those rows get no gradient.

    Args:
        tree: A discriminator's parameters, or any tree that holds them or their optimizer state.
        channels: The number of input channels afterwards.
    """

    def resize_kernel(path: Any, x: np.ndarray) -> np.ndarray:
        if x.ndim != 2 or not path[-3].key.startswith("input_"):
            return x
        return np.pad(x, ((channels, 0), (0, 0)))[-channels:]

    return jax.tree.map_with_path(resize_kernel, tree)


def get_pose_estimator_specs(config: PoseConfig) -> Params:
    """Returns the specs of the image discriminator's layers that `estimate_pose` uses."""
    image_shape = (1, config.resolution, config.resolution, 3)
    fade_alpha_shapes = [()] if config.fade < 1 else []
    return get_param_specs(Discriminator(config.widths), image_shape, *fade_alpha_shapes)


def estimate_pose(
    config: PoseConfig,
    backend_config: BackendConfig,
    params: Params,
    rgb: Float[Array, "B res res 3"],
) -> Float[Array, "B 2"]:
    """Returns the yaw and pitch of images in 0..1, of any resolution."""
    images = 2 * resize_images(rgb, config.resolution) - 1
    fade = config.fade if config.fade < 1 else None
    output = Discriminator(config.widths, backend_config).apply({"params": params}, images, fade)
    assert isinstance(output, DiscriminatorOutput)
    return output.pose
