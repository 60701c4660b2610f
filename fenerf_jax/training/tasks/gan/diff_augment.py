"""Differentiable augmentation (Zhao et al., 2020), against overfitting on small data sets.

Real and fake images are augmented alike, so the generator does not learn the augmentations.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Fractions of the image's width, at a strength of 1.
_MAX_SHIFT, _CUTOUT_SIZE = 1 / 8, 1 / 2
_FIRST_STREAM = 16  # keeps these keys apart from those that `jax.random.split` derives


def apply_diff_augment(
    strength: float,
    keys: Array,
    stream: int,
    rgb: Float[Array, "B res res 3"],
    labels: Float[Array, "B res res K"],
) -> tuple[Float[Array, "B res res 3"], Float[Array, "B res res K"]]:
    """Returns `rgb` and `labels` after color jitter, a translation and a cutout.

    Args:
        strength: From 0, which changes nothing, to 1.
        keys: One for each image.
        stream: Each value gives independent augmentations from the same keys.
    """
    if not strength:
        return rgb, labels

    def augment_image(key: Array, rgb: Array, labels: Array) -> tuple[Array, Array]:
        noise = jax.random.uniform(jax.random.fold_in(key, _FIRST_STREAM + stream), (7,), minval=-1)
        image = jnp.concatenate([_jitter_color(rgb, *(strength * noise[:3])), labels], -1)
        image = _translate_image(image, strength * noise[3:5])
        image = _apply_cutout(image, noise[5:], strength * _CUTOUT_SIZE)
        return image[..., :3], image[..., 3:]

    return jax.vmap(augment_image)(keys, rgb, labels)


def _jitter_color(rgb: Array, brightness: Array, saturation: Array, contrast: Array) -> Array:
    gray = rgb.mean(-1, keepdims=True)
    rgb = gray + (rgb - gray) * (1 + saturation)
    return rgb.mean() + (rgb - rgb.mean()) * (1 + contrast / 2) + brightness / 4


def _translate_image(image: Array, shift: Array) -> Array:
    """Returns `image` moved by whole pixels, with zero padding. `shift` is in -1..1."""
    max_shift = round(_MAX_SHIFT * len(image))
    padded = jnp.pad(image, ((max_shift, max_shift), (max_shift, max_shift), (0, 0)))
    row, column = max_shift + jnp.round(shift * max_shift).astype(jnp.int32)
    return jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)


def _apply_cutout(image: Array, center: Array, size: float) -> Array:
    """Returns `image` with zeros in a square. `center` is in -1..1, and `size` is a fraction."""
    in_rows, in_columns = abs(jnp.linspace(-1, 1, len(image)) - center[:, None]) < size
    return jnp.where((in_rows[:, None] & in_columns)[..., None], 0, image)
