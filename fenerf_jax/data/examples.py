"""The training example, and its conversion to discriminator inputs."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from fenerf_jax.class_sets import CLASS_NAMES, remove_background
from fenerf_jax.config.schema import DataConfig
from fenerf_jax.nets.layers import resize_images


class Example(NamedTuple):
    """A photo and its class ids, or a batch of them. The cache stores these field names."""

    photo: Any  # uint8 [..., res, res, 3]
    mask: Any  # uint8 [..., res, res]


def preprocess_examples(
    config: DataConfig, label_channels: int, resolution: int, examples: Example
) -> tuple[Float[Array, "B res res 3"], Float[Array, "B res res K"]]:
    """Returns (RGB, one-hot labels) in [0, 1], downsampled to `resolution`.

    Args:
        label_channels: 19, or 18 to drop the background channel.
    """
    photo, mask = examples
    rgb = photo / 255
    if config.background == "black":
        rgb = remove_background(rgb, mask)
    if config.soft_labels:
        labels = resize_images(jax.nn.one_hot(mask, len(CLASS_NAMES)), resolution)
    else:
        stride = photo.shape[1] // resolution
        centers = slice(stride // 2, None, stride)
        labels = jax.nn.one_hot(mask[:, centers, centers], len(CLASS_NAMES))
    return resize_images(rgb, resolution), labels[..., -label_channels:]
