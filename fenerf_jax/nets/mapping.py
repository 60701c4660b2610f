"""The mapping network: from a latent code to the frequencies and phases of FiLM-SIREN layers."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.nets.layers import LayerParams, leaky_relu


class FilmParams(NamedTuple):
    """A layer computes sin((15 frequency + 30) (x kernel + bias) + phase)."""

    frequency: Float[Array, "*B L W"]
    phase: Float[Array, "*B L W"]

    @classmethod
    def unpack(cls, packed: Any) -> "FilmParams":
        """Returns the inverse of `pack`."""
        return cls(packed[..., 0, :, :], packed[..., 1, :, :])

    def pack(self) -> Float[Array, "*B 2 L W"]:
        """Returns the form in which a face stores a code."""
        return jnp.stack(self, -3)


class MappingNetwork(nn.Module):
    config: GeneratorConfig
    film_layers: int

    @nn.compact
    def __call__(self, z: Float[Array, "B code"]) -> FilmParams:
        def apply_dense(x: Array, width: int, name: str, scale: float = 1.0) -> Array:
            kernel, bias = LayerParams((x.shape[-1], width), kaiming_scale=scale, name=name)()
            return matmul(x, kernel) + bias

        for i in range(self.config.mapping_layers):
            z = leaky_relu(apply_dense(z, self.config.mapping_width, f"hidden_{i}"))
        if power := self.config.mapping_norm:  # Vectors of large norm give distorted faces.
            z = z / (jnp.square(z).mean(-1, keepdims=True) + 1e-8) ** (power / 2)
        self.sow("intermediates", "hidden", z)
        film = apply_dense(z, 2 * self.film_layers * self.config.width, "out", scale=0.25)
        return FilmParams.unpack(film.reshape(len(z), 2, self.film_layers, self.config.width))
