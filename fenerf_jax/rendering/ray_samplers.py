"""Sample depths along a ray: stratified, then hierarchical (NeRF, sections 4 and 5.2)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.rendering.options import RenderOptions

_PDF_PADDING = 2e-5  # added to every bin's weight, as in the released code


class RayNoise(NamedTuple):
    """The random numbers that rendering a ray consumes."""

    jitter: Array  # [..., coarse], uniform in [0, 1): the position within each stratum
    fine_quantiles: Array  # [..., fine], uniform in [0, 1)
    coarse_density_noise: Array  # [..., coarse], added before the fine samples are drawn
    density_noise: Array  # [..., coarse + fine], added before compositing


def sample_ray_noise(
    options: RenderOptions, key: Array, ray_count: int, density_noise_std: Array | float
) -> RayNoise:
    """Returns the random numbers of `ray_count` rays."""
    coarse_count, fine_count = options.coarse_sample_count, options.fine_sample_count
    uniform_key, normal_key = jax.random.split(key)
    uniform = jax.random.uniform(uniform_key, (2, ray_count, max(coarse_count, fine_count)))
    normal_shape = ray_count, coarse_count + options.sample_count
    # The std is 0 for most of a run, and normal samples are expensive.
    normal = jax.lax.cond(
        density_noise_std > 0,
        lambda: density_noise_std * jax.random.normal(normal_key, normal_shape),
        lambda: jnp.zeros(normal_shape),
    )
    return RayNoise(
        uniform[0, :, :coarse_count],
        uniform[1, :, :fine_count],
        normal[:, :coarse_count],
        normal[:, coarse_count:],
    )


def make_deterministic_noise(options: RenderOptions) -> RayNoise:
    """Returns one ray's `RayNoise` with evenly spaced samples and no density noise."""
    coarse_count, fine_count = options.coarse_sample_count, options.fine_sample_count
    return RayNoise(
        jitter=jnp.full(coarse_count, 0.5),
        fine_quantiles=(jnp.arange(fine_count) + 0.5) / fine_count,
        coarse_density_noise=jnp.zeros(coarse_count),
        density_noise=jnp.zeros(options.sample_count),
    )


def sample_stratified(camera: CameraConfig, jitter: Float[Array, " S"]) -> Float[Array, " S"]:
    """Returns evenly spaced depths from near to far, each moved by up to half a step."""
    step = (camera.far - camera.near) / (len(jitter) - 1)
    return camera.near + (jnp.arange(len(jitter)) + jitter - 0.5) * step


def sample_pdf(
    depths: Float[Array, " S"], weights: Float[Array, " S"], quantiles: Float[Array, " fine"]
) -> Float[Array, " fine"]:
    """Returns the inverse CDF at `quantiles` of the inner `weights`, binned between midpoints."""
    bin_edges = (depths[1:] + depths[:-1]) / 2
    pdf = weights[1:-1] + _PDF_PADDING
    pdf = pdf / pdf.sum()
    # Summing the fraction of each bin that lies below the quantile needs no search and no gather.
    fraction_below = ((quantiles[:, None] - (jnp.cumsum(pdf) - pdf)) / pdf).clip(0, 1)
    return bin_edges[0] + (fraction_below * jnp.diff(bin_edges)).sum(-1)
