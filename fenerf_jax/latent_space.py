"""Statistics of a generator's mapped codes, and offsets expressed in those statistics.

A mapped code is an array [2, layers, width]: FiLM frequencies, then phases.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.nets.generator import Generator
from fenerf_jax.utils.typing import Params

LATENT_NAMES = ("shape", "texture")

_SAMPLE_COUNT = 10_000  # as for the mean code of FENeRF's supplement, section 2


class LatentStatistics(NamedTuple):
    """`mean + noise @ axes` has the mean and covariance of mapped codes, for unit normal noise."""

    mean: np.ndarray  # [2, layers, width]
    axes: np.ndarray  # [mapping width, 2, layers, width]
    std: np.ndarray  # [2, 1, 1]: pooled over all frequencies, and over all phases

    def compute_normalized_distance(self, code: jax.Array) -> jax.Array:
        """Returns the mean squared z-score of `code`, which is about 1 for a mapped code."""
        return jnp.square((code - self.mean) / self.std).mean()


class LatentOffset(NamedTuple):
    """An offset to one mapped code, in standard deviations.

    The subspace part moves along the mapping network's axes, where large steps still give
    plausible faces. The residual part is unconstrained, for faces that no latent maps to.
    """

    subspace: Any  # [mapping width]
    residual: Any  # [2, layers, width]


def compute_latent_statistics(
    config: GeneratorConfig, params: Params
) -> dict[str, LatentStatistics]:
    """Returns the statistics of each of `LATENT_NAMES`, estimated from fixed random latents."""
    z = np.random.RandomState(0).standard_normal((_SAMPLE_COUNT, 2, config.code_size))
    activations = _compute_last_activations(config, params, z.astype(np.float32))
    return {
        name: _propagate_statistics(
            np.asarray(activations[name], np.float64),
            jax.device_get(params[f"{name}_mapping"]["out"]),
            config.width,
        )
        for name in LATENT_NAMES
    }


def compute_code_distance(
    latent_statistics: Mapping[str, LatentStatistics], codes: Mapping[str, Array]
) -> Float[Array, " B"]:
    """Returns the sum of the normalized distances of a batch of shape and texture codes."""
    shape_distance, texture_distance = (
        jax.vmap(latent_statistics[name].compute_normalized_distance)(codes[name])
        for name in LATENT_NAMES
    )
    return shape_distance + texture_distance


def make_zero_offset(statistics: LatentStatistics) -> LatentOffset:
    """Returns the offset that leaves a code unchanged."""
    return LatentOffset(np.zeros(len(statistics.axes), np.float32), np.zeros_like(statistics.mean))


def compute_film_offset(statistics: LatentStatistics, latent_offset: LatentOffset) -> Array:
    """Returns the array that `latent_offset` adds to a mapped code."""
    subspace_offset = jnp.tensordot(latent_offset.subspace, statistics.axes, 1, precision="highest")
    return subspace_offset + latent_offset.residual * statistics.std


@functools.partial(jax.jit, static_argnums=0)
def _compute_last_activations(config: GeneratorConfig, params: Params, z: Array) -> Params:
    """Returns the input of each mapping network's output layer."""
    _, state = Generator(config).apply({"params": params}, z, method="map", mutable="intermediates")
    return {name: state["intermediates"][f"{name}_mapping"]["hidden"][0] for name in LATENT_NAMES}


def _propagate_statistics(activations: np.ndarray, layer: Params, width: int) -> LatentStatistics:
    """Returns the statistics of a linear `layer`'s output, from those of its narrower input."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(activations.T)))
    # The symmetric square root, unlike the eigenvectors, is the same on every machine.
    covariance_root = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
    mean = (activations.mean(0) @ layer["kernel"] + layer["bias"]).reshape(2, -1, width)
    axes = (covariance_root @ layer["kernel"]).reshape(-1, *mean.shape)
    std = np.sqrt(np.square(axes).sum(0).mean((1, 2), keepdims=True)) + 1e-8
    return LatentStatistics(*(x.astype(np.float32) for x in (mean, axes, std)))
