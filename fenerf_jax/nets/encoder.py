"""The paper's two encoders, which predict FiLM frequencies and phases from an image and pose."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import EncodersConfig, GeneratorConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.nets.fpn import Conv, FeaturePyramid
from fenerf_jax.nets.generator import FilmCodes
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.nets.layers import LayerParams, leaky_relu, resize_images
from fenerf_jax.nets.mapping import FilmParams
from fenerf_jax.utils.typing import Params

_POSE_GAIN = 4.0  # scales the angles to the magnitude of the other features
_FINAL_RESOLUTION = 4


class Encoder(nn.Module):
    """Predicts one FiLM code from all levels of a feature pyramid."""

    config: EncodersConfig
    backend_config: BackendConfig
    film_layers: int
    film_width: int

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"], pose: Float[Array, "B 2"]) -> FilmParams:
        config = self.config
        context = _POSE_GAIN * pose[:, None, None]
        _, levels = FeaturePyramid(config, self.backend_config, name="pyramid")(rgb, context)
        conv = functools.partial(Conv, self.backend_config, config.width, stride=2)
        flat_levels = []
        for level, x in enumerate(levels):
            while (resolution := x.shape[1]) > _FINAL_RESOLUTION:
                x = leaky_relu(conv(name=f"head_{level}_{resolution}")(x))
            flat_levels.append(x.reshape(len(x), -1))

        def apply_dense(x: Array, width: int, name: str, scale: float = 1.0) -> Array:
            kernel, bias = LayerParams((x.shape[-1], width), kaiming_scale=scale, name=name)()
            return matmul(x, kernel) + bias

        # On flattened levels, a dense layer is a convolution that spans what remains of the image.
        x = leaky_relu(apply_dense(jnp.concatenate(flat_levels, -1), config.head_width, "gather"))
        x = apply_dense(x, config.head_width, "coefficients", scale=0.05)
        film = apply_dense(x, 2 * self.film_layers * self.film_width, "out")
        return FilmParams.unpack(film.reshape(len(x), 2, self.film_layers, self.film_width))


class Encoders(nn.Module):
    """The shape and texture encoders, which share no weights."""

    config: EncodersConfig
    generator: GeneratorConfig
    backend_config: BackendConfig = BackendConfig()

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"], pose: Float[Array, "B 2"]) -> FilmCodes:
        rgb, generator = resize_images(rgb, self.config.resolution), self.generator
        encoder = functools.partial(
            Encoder, self.config, self.backend_config, film_width=generator.width
        )
        return FilmCodes(
            encoder(generator.shape_layers, name="shape")(rgb, pose),
            encoder(generator.texture_layers, name="texture")(rgb, pose),
        )


def get_encoder_specs(config: EncodersConfig, generator: GeneratorConfig) -> Params:
    """Returns the `ParamSpec`s of `Encoders`."""
    image_shape = (1, config.resolution, config.resolution, 3)
    return get_param_specs(Encoders(config, generator), image_shape, (1, 2))


def encode_images(
    config: EncodersConfig,
    generator: GeneratorConfig,
    backend_config: BackendConfig,
    params: Params,
    rgb: Float[Array, "B res res 3"],
    pose: Float[Array, "B 2"],
) -> FilmCodes:
    """Returns the codes of images in [0, 1], which are resized to `config.resolution`."""
    codes = Encoders(config, generator, backend_config).apply({"params": params}, rgb, pose)
    assert isinstance(codes, FilmCodes)
    return codes
