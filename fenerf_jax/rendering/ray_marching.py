"""The forward pass: one ray's coarse and fine samples, mapped over rays and faces."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.nets.field import (
    FeatureGrid,
    Field,
    FieldValues,
    ModulatedLayers,
    compute_color_inputs,
    evaluate_field,
    evaluate_field_fused,
)
from fenerf_jax.rendering.cameras import Rays
from fenerf_jax.rendering.compositing import RenderOutput, composite_samples, compute_alpha_weights
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.ray_samplers import (
    RayNoise,
    make_deterministic_noise,
    sample_pdf,
    sample_stratified,
)
from fenerf_jax.utils.chunking import vmap_in_chunks


class RaySamples(NamedTuple):
    """The coarse samples of a ray, then its fine ones. The densities include their noise."""

    depths: Array
    values: FieldValues


def march_ray(
    options: RenderOptions,
    layers: ModulatedLayers,
    grid: FeatureGrid,
    origin: Float[Array, "3"],
    direction: Float[Array, "3"],
    ray_noise: RayNoise | None,
) -> tuple[RenderOutput, RaySamples]:
    """Returns one ray's outputs and its samples. Without `ray_noise` it is deterministic."""
    backend_config = options.backend_config
    ray_noise = ray_noise or make_deterministic_noise(options)
    view_direction = options.get_view_directions(direction)

    def evaluate_depths(depths: Array) -> RaySamples:
        points = origin + depths[:, None] * direction
        inputs = compute_color_inputs(grid, points, jnp.broadcast_to(view_direction, points.shape))
        if backend_config.use_fused_kernel:
            return RaySamples(depths, evaluate_field_fused(layers, points, inputs))
        return RaySamples(depths, evaluate_field(layers, points, inputs, backend_config.precision))

    samples = evaluate_depths(sample_stratified(options.camera, ray_noise.jitter))
    if options.fine_sample_count:
        coarse_density = samples.values.density + ray_noise.coarse_density_noise
        weights = compute_alpha_weights(samples.depths, coarse_density)
        fine_depths = sample_pdf(samples.depths, weights, ray_noise.fine_quantiles)
        fine_samples = evaluate_depths(jax.lax.stop_gradient(fine_depths))
        samples = jax.tree.map(lambda *parts: jnp.concatenate(parts), samples, fine_samples)
    values = samples.values._replace(density=samples.values.density + ray_noise.density_noise)
    return composite_samples(samples.depths, values), RaySamples(samples.depths, values)


def march_rays(
    options: RenderOptions, field: Field, rays: Rays, ray_noise: RayNoise | None
) -> tuple[RenderOutput, RaySamples]:
    """Returns `march_ray` of every ray of every face, as [B, R, ...]."""
    rays_per_chunk = options.backend_config.forward_chunk_size // options.coarse_sample_count

    def march_face(
        inputs: tuple[ModulatedLayers, Rays, RayNoise | None],
    ) -> tuple[RenderOutput, RaySamples]:
        layers, (origin, directions), ray_noise = inputs
        return vmap_in_chunks(
            lambda ray: march_ray(options, layers, field.grid, origin, *ray),
            (directions, ray_noise),
            rays_per_chunk,
        )

    faces_per_chunk = rays_per_chunk // rays.directions.shape[1]
    return vmap_in_chunks(march_face, (field.layers, rays, ray_noise), faces_per_chunk)
