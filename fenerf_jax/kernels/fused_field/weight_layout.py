"""How the field's inputs, weights and outputs are laid out for the fused kernel.

An input row has `TILE_SIZE` columns: the position three times, then the color branch's inputs.
The first trunk layer and the first color layer each multiply that row by one weight tile.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import GeneratorConfig

TILE_SIZE = 64
OUTPUT_WIDTH = 32  # the density and the labels, then padding, then the color

_POSITION_WIDTH = 9
_MAX_WIDTH = 256  # A layer's accumulator must fit in registers.
_MAX_LAYER_COUNT = 48  # The biases must fit in shared memory.

KernelAndBias = tuple[Array, Array]


class PackedWeights(NamedTuple):
    """One face's weights, or with a leading axis B those of a batch."""

    tiles: Any  # float16 [tiles, TILE_SIZE, W]: every sine layer's rows in order of use, in turns
    biases: Any  # float32 [L, W], in radians
    output_kernels: Any  # float16 [2, W, OUTPUT_WIDTH]: of the trunk and of the color branch


def find_unsupported_setting(config: GeneratorConfig) -> str | None:
    """Returns a description of a setting that does not fit the kernel, or None if all do."""
    if config.width not in range(TILE_SIZE, _MAX_WIDTH + 1, TILE_SIZE):
        return f"generator.width is {config.width}; expected 64, 128, 192 or 256"
    grid_channels = config.grid_channels if config.grid_size else 0
    layer_count = config.shape_layers + config.texture_layers
    # The input row also holds a view direction, and the output row a density and a color.
    for name, value, limit in (
        ("generator.grid_channels", grid_channels, TILE_SIZE - _POSITION_WIDTH - 3),
        ("generator.label_channels", config.label_channels, OUTPUT_WIDTH - 1 - 3),
        ("generator.shape_layers + generator.texture_layers", layer_count, _MAX_LAYER_COUNT),
    ):
        if value > limit:
            return f"{name} is {value}; expected at most {limit}"
    return None


def pack_inputs(
    points: Float[Array, "S 3"], color_inputs: Float[Array, "S extra"]
) -> Float[Array, "S columns"]:
    """Returns the input rows. Rounding a position would shift every phase, so it is split."""
    high, low = _split_float16(points)
    return _pad_to_float16(jnp.concatenate([high, low, high, color_inputs], -1), 1, 0, TILE_SIZE)


def pack_weights(
    trunk: Sequence[KernelAndBias],
    head: KernelAndBias,
    color: Sequence[KernelAndBias],
    rgb: KernelAndBias,
) -> PackedWeights:
    """Returns the layers in the kernel's layout, except for the biases of `head` and `rgb`."""
    width = len(head[0])
    high, low = _split_float16(trunk[0][0])
    kernels = [
        _pad_to_float16(jnp.concatenate([high, high, low]), 0, 0, TILE_SIZE),
        *(kernel for kernel, _ in trunk[1:]),
        _pad_to_float16(color[0][0][:-width], 0, _POSITION_WIDTH, TILE_SIZE),
        *(kernel[-width:] for kernel, _ in color),
    ]
    head_kernel = _pad_to_float16(head[0], 1, 0, OUTPUT_WIDTH)
    rgb_kernel = _pad_to_float16(rgb[0], 1, OUTPUT_WIDTH - 3, OUTPUT_WIDTH)
    return PackedWeights(
        jnp.concatenate([x.astype(jnp.float16) for x in kernels]).reshape(-1, TILE_SIZE, width),
        math.tau * jnp.stack([bias for _, bias in (*trunk, *color)]),
        jnp.stack([head_kernel, rgb_kernel]),
    )


def _split_float16(x: Array) -> tuple[Array, Array]:
    """Returns the float16 part of `x` and the remainder."""
    high = jax.lax.reduce_precision(x, 5, 10)  # XLA would remove a cast to float16 and back.
    return high, x - high


def _pad_to_float16(x: Array, axis: int, offset: int, size: int) -> Array:
    """Returns `x` at `offset` along `axis`, in zeros of length `size`."""
    widths = [(offset, size - offset - n) if i == axis else (0, 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, widths).astype(jnp.float16)
