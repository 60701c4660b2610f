"""Geometric and color augmentation, which makes a parser robust to misalignment and lighting."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, UInt8

from fenerf_jax.config.runs import AugmentConfig
from fenerf_jax.data.examples import Example
from fenerf_jax.nets.layers import make_coordinate_grid

IGNORE_LABEL = 255  # the label of pixels outside the source photo


def augment_example(
    config: AugmentConfig, resolution: int, example: Example, key: Array
) -> tuple[Float[Array, "res res 3"], UInt8[Array, "res res"]]:
    """Returns (RGB in [0, 1], mask) after a random zoom, roll, shift and color jitter."""
    strength_key, warp_key, color_key = jax.random.split(key, 3)
    # Keep many examples nearly aligned, like the input of the parser's final pass.
    strength = jax.random.uniform(strength_key, minval=-0.2, maxval=1.3).clip(0.1, 1)
    zoom, roll, *shift = strength * jax.random.uniform(warp_key, (4,), minval=-1)
    similarity = config.zoom**zoom * jnp.exp(1j * roll * math.radians(config.roll_degrees))
    rows, columns = jnp.unstack(make_coordinate_grid(resolution) * (1 - 1 / resolution), axis=-1)
    points = (rows + 1j * columns) * similarity + 2 * config.shift * (shift[0] + 1j * shift[1])
    coordinates = [(x + 1) * len(example.mask) / 2 - 0.5 for x in (points.real, points.imag)]

    def warp_channel(channel: Array) -> Array:
        return map_coordinates(channel, coordinates, order=1, mode="nearest")

    rgb = jax.vmap(warp_channel, -1, -1)(example.photo / 255)
    mask = map_coordinates(example.mask, coordinates, order=0, cval=IGNORE_LABEL)
    return _jitter_colors(rgb, config.colour, color_key), mask


def _jitter_colors(
    rgb: Float[Array, "res res 3"], strength: float, key: Array
) -> Float[Array, "res res 3"]:
    """Returns `rgb` with random saturation, contrast, brightness and white balance."""
    jitter = strength * jax.random.uniform(key, (6,), minval=-1)
    saturation, contrast, brightness, channel_gains = jitter[0], jitter[1], jitter[2], jitter[3:]
    gray = rgb.mean(-1, keepdims=True)
    rgb = gray + (rgb - gray) * (1 + 3 * saturation).clip(0)
    rgb = (rgb - 0.5) * (1 + contrast) + 0.5
    return (rgb * (1 + brightness + channel_gains / 3)).clip(0, 1)
