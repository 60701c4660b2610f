"""The generator: two mapping networks and the field that they modulate."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.nets.field import Field, FieldParameters
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.nets.mapping import FilmParams, MappingNetwork
from fenerf_jax.utils.typing import Params


class FilmCodes(NamedTuple):
    shape: FilmParams
    texture: FilmParams


class Generator(nn.Module):
    config: GeneratorConfig

    def setup(self) -> None:
        self.shape_mapping = MappingNetwork(self.config, self.config.shape_layers)
        self.texture_mapping = MappingNetwork(self.config, self.config.texture_layers)
        self.field = FieldParameters(self.config)

    def map(self, z: Float[Array, "B 2 code"]) -> FilmCodes:
        """Returns the FiLM parameters. `z` holds each face's shape code, then its texture code."""
        return FilmCodes(self.shape_mapping(z[:, 0]), self.texture_mapping(z[:, 1]))

    def __call__(self, z: Float[Array, "B 2 code"]) -> Field:
        return self.field(*self.map(z))


def get_generator_specs(config: GeneratorConfig) -> Params:
    """Returns the generator's tree of `ParamSpec`."""
    return get_param_specs(Generator(config), (1, 2, config.code_size))


def build_field_from_z(
    config: GeneratorConfig, params: Params, z: Float[Array, "B 2 code"]
) -> Field:
    """Returns the field of each face in `z`."""
    field = Generator(config).apply({"params": params}, z)
    assert isinstance(field, Field)
    return field


def map_latents(config: GeneratorConfig, params: Params, z: Float[Array, "B 2 code"]) -> FilmCodes:
    """Returns the output of the two mapping networks."""
    codes = Generator(config).apply({"params": params}, z, method="map")
    assert isinstance(codes, FilmCodes)
    return codes


def build_field_from_film(
    config: GeneratorConfig,
    field_params: Params,
    shape: Float[Array, "B 2 _ W"],
    texture: Float[Array, "B 2 _ W"],
) -> Field:
    """Returns the field for packed FiLM parameters, which need not come from any `z`."""
    films = FilmParams.unpack(shape), FilmParams.unpack(texture)
    field = FieldParameters(config).apply({"params": field_params}, *films)
    assert isinstance(field, Field)
    return field


def sample_latents(config: GeneratorConfig, key: Array) -> Float[Array, "2 code"]:
    """Returns one face's shape code and texture code, from N(0, I)."""
    return jax.random.normal(key, (2, config.code_size))
