"""Inception v3 (Szegedy et al., 2016) up to its 2,048 features, with torchvision's layer names."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.nets.layers import LayerParams

INPUT_RESOLUTION = 299

_1X7, _7X1 = (1, 7), (7, 1)


class Inception(nn.Module):
    """Inception v3 for inference, with batch normalization folded into the weights.

    The methods `block_a` to `block_e` are torchvision's `InceptionA` to `InceptionE`.

    Attributes:
        for_fid: Whether to pool as the 2015 network that defines FID does, unlike torchvision's.
    """

    for_fid: bool

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"]) -> Float[Array, "B 2048"]:
        """Returns the pooled features of images in [0, 1]."""
        x = self.conv("Conv2d_1a_3x3", 2 * rgb - 1, 32, (3, 3), stride=2)
        x = self.conv("Conv2d_2a_3x3", x, 32, (3, 3), padded=False)
        x = _max_pool(self.conv("Conv2d_2b_3x3", x, 64, (3, 3)))
        x = self.conv("Conv2d_3b_1x1", x, 80)
        x = _max_pool(self.conv("Conv2d_4a_3x3", x, 192, (3, 3), padded=False))
        for block, width in (("5b", 32), ("5c", 64), ("5d", 64)):
            x = self.block_a(f"Mixed_{block}", x, width)
        x = self.block_b("Mixed_6a", x)
        for block, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
            x = self.block_c(f"Mixed_{block}", x, width)
        x = self.block_d("Mixed_7a", x)
        x = self.block_e("Mixed_7b", x, self.average_pool(x))
        pooled = nn.max_pool(x, (3, 3), padding="SAME") if self.for_fid else self.average_pool(x)
        return self.block_e("Mixed_7c", x, pooled).mean((1, 2))

    def conv(
        self,
        name: str,
        x: Array,
        width: int,
        size: tuple[int, int] = (1, 1),
        stride: int = 1,
        padded: bool = True,
    ) -> Array:
        kernel, bias = LayerParams((*size, x.shape[-1], width), name=name)()
        padding, layout = "SAME" if padded and stride == 1 else "VALID", ("NHWC", "HWIO", "NHWC")
        output = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=layout, precision="highest"
        )
        return nn.relu(output + bias)

    def conv_stack(self, name: str, x: Array, *layers: tuple) -> Array:
        """Applies `conv` once for each (width, size, stride), as `name`_1, `name`_2 and so on."""
        for number, layer in enumerate(layers, 1):
            x = self.conv(f"{name}_{number}", x, *layer)
        return x

    def average_pool(self, x: Array) -> Array:
        return nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=not self.for_fid)

    def block_a(self, name: str, x: Array, width: int) -> Array:
        return _concatenate(
            self.conv(f"{name}.branch1x1", x, 64),
            self.conv_stack(f"{name}.branch5x5", x, (48,), (64, (5, 5))),
            self.conv_stack(f"{name}.branch3x3dbl", x, (64,), (96, (3, 3)), (96, (3, 3))),
            self.conv(f"{name}.branch_pool", self.average_pool(x), width),
        )

    def block_b(self, name: str, x: Array) -> Array:
        return _concatenate(
            self.conv(f"{name}.branch3x3", x, 384, (3, 3), stride=2),
            self.conv_stack(f"{name}.branch3x3dbl", x, (64,), (96, (3, 3)), (96, (3, 3), 2)),
            _max_pool(x),
        )

    def block_c(self, name: str, x: Array, width: int) -> Array:
        layers = (width,), (width, _7X1), (width, _1X7), (width, _7X1), (192, _1X7)
        return _concatenate(
            self.conv(f"{name}.branch1x1", x, 192),
            self.conv_stack(f"{name}.branch7x7", x, (width,), (width, _1X7), (192, _7X1)),
            self.conv_stack(f"{name}.branch7x7dbl", x, *layers),
            self.conv(f"{name}.branch_pool", self.average_pool(x), 192),
        )

    def block_d(self, name: str, x: Array) -> Array:
        layers = (192,), (192, _1X7), (192, _7X1), (192, (3, 3), 2)
        return _concatenate(
            self.conv_stack(f"{name}.branch3x3", x, (192,), (320, (3, 3), 2)),
            self.conv_stack(f"{name}.branch7x7x3", x, *layers),
            _max_pool(x),
        )

    def block_e(self, name: str, x: Array, pooled: Array) -> Array:
        def apply_parallel_convs(name: str, x: Array) -> Array:
            sizes = {"a": (1, 3), "b": (3, 1)}
            return _concatenate(*(self.conv(name + k, x, 384, size) for k, size in sizes.items()))

        single_3x3 = self.conv_stack(f"{name}.branch3x3", x, (384,))
        double_3x3 = self.conv_stack(f"{name}.branch3x3dbl", x, (448,), (384, (3, 3)))
        return _concatenate(
            self.conv(f"{name}.branch1x1", x, 320),
            apply_parallel_convs(f"{name}.branch3x3_2", single_3x3),
            apply_parallel_convs(f"{name}.branch3x3dbl_3", double_3x3),
            self.conv(f"{name}.branch_pool", pooled, 192),
        )


_max_pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))


def _concatenate(*branches: Array) -> Array:
    return jnp.concatenate(branches, -1)
