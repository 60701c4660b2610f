"""The renderer's backward pass, which differentiates only a fraction of the samples.

The forward pass keeps each sample's outputs and no activations. This pass selects samples in
proportion to their cotangents, reweights them so that the gradient is unbiased, and evaluates the
field again at those alone.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.nets.field import (
    Field,
    FieldValues,
    ModulatedLayers,
    compute_color_inputs,
    evaluate_field,
)
from fenerf_jax.rendering.cameras import Rays
from fenerf_jax.rendering.compositing import RenderOutput, composite_samples, compute_alpha_weights
from fenerf_jax.rendering.importance_sampling import sample_systematic
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.ray_marching import RaySamples
from fenerf_jax.utils.chunking import map_in_chunks, vmap_in_chunks

_TYPICAL_SIGMOID_SLOPE = 0.2

# The recomputation happens inside a loop, where XLA cannot merge it with the forward pass.
_rematerialize = functools.partial(jax.checkpoint, prevent_cse=False)


class Residuals(NamedTuple):
    """What the forward pass saves."""

    field: Field
    rays: Rays
    samples: RaySamples
    sampling_offset: Array | None


class _SelectedSamples(NamedTuple):
    ray_indices: Array
    depths: Array
    cotangents: FieldValues  # including the importance weights


def compute_render_gradients(
    options: RenderOptions, residuals: Residuals, cotangent: RenderOutput
) -> tuple[Field, Rays]:
    """Returns the cotangents of the field and the rays, given that of the render's output."""
    field, rays, samples, sampling_offset = residuals
    selected = vmap_in_chunks(
        lambda face_inputs: _select_samples(options, *face_inputs),
        (field.layers, samples, cotangent, sampling_offset),
        options.backend_config.forward_chunk_size // samples.depths[0].size,
    )
    _, pull_back = jax.vjp(functools.partial(_evaluate_samples, options, selected), field, rays)
    field_cotangent, rays_cotangent = pull_back(selected.cotangents)
    return field_cotangent, rays_cotangent


def _evaluate_samples(
    options: RenderOptions, selected: _SelectedSamples, field: Field, rays: Rays
) -> FieldValues:
    """Returns the field at the selected samples, in chunks that keep no activations."""
    chunk_size, precision = options.backend_config.chunk_size, options.backend_config.precision

    @_rematerialize
    def evaluate_face(inputs: tuple[ModulatedLayers, Array, Array]) -> FieldValues:
        layers, *sample_inputs = inputs
        evaluate_chunk = _rematerialize(lambda x: evaluate_field(layers, x[0], x[1], precision))
        return map_in_chunks(evaluate_chunk, sample_inputs, chunk_size)

    directions = jnp.take_along_axis(rays.directions, selected.ray_indices[..., None], 1)
    points = rays.origin[:, None] + selected.depths[..., None] * directions
    # Outside the loops, so that the grid's gradient is one scatter into one array.
    color_inputs = compute_color_inputs(field.grid, points, options.get_view_directions(directions))
    faces_per_chunk = chunk_size // points.shape[1]
    return vmap_in_chunks(evaluate_face, (field.layers, points, color_inputs), faces_per_chunk)


def _select_samples(
    options: RenderOptions,
    layers: ModulatedLayers,
    samples: RaySamples,
    cotangent: RenderOutput,
    sampling_offset: Array | None,
) -> _SelectedSamples:
    """Returns the samples of one face to differentiate."""
    rays_per_chunk = options.backend_config.forward_chunk_size // options.sample_count * 2
    density_cotangent, alpha_weights = vmap_in_chunks(
        lambda ray: _pull_back_compositing(*ray), (samples, cotangent), rays_per_chunk
    )
    indices, importance_weights = jnp.arange(alpha_weights.size), jnp.ones(alpha_weights.size)
    if sampling_offset is not None and options.backward_fraction < 1:
        importance = _estimate_importance(layers, cotangent, density_cotangent, alpha_weights)
        count = math.ceil(options.backward_fraction * alpha_weights.size)
        indices, importance_weights = sample_systematic(importance.ravel(), count, sampling_offset)

    ray_indices = indices // options.sample_count
    weights = (importance_weights * alpha_weights.ravel()[indices])[:, None]
    cotangents = FieldValues(
        density=importance_weights * density_cotangent.ravel()[indices],
        logits=weights * cotangent.logits[ray_indices],
        rgb=weights * cotangent.rgb[ray_indices],
    )
    return _SelectedSamples(ray_indices, samples.depths.ravel()[indices], cotangents)


def _pull_back_compositing(samples: RaySamples, cotangent: RenderOutput) -> tuple[Array, Array]:
    """Returns one ray's density cotangents, and the alpha weights that scale all its others."""
    depths, values = samples
    _, pull_back = jax.vjp(
        lambda density: composite_samples(depths, values._replace(density=density)), values.density
    )
    return pull_back(cotangent)[0], compute_alpha_weights(depths, values.density)


def _estimate_importance(
    layers: ModulatedLayers,
    cotangent: RenderOutput,
    density_cotangent: Float[Array, "R S"],
    alpha_weights: Float[Array, "R S"],
) -> Float[Array, "R S"]:
    """Returns the approximate norm of each sample's cotangent on the last hidden layers."""

    def compute_squared_norm(cotangent: Array, kernel: Array) -> Array:
        return jnp.abs((matmul(cotangent, matmul(kernel.T, kernel)) * cotangent).sum(-1))

    ray_term = compute_squared_norm(cotangent.logits, layers.head.kernel[:, 1:])
    ray_term += compute_squared_norm(_TYPICAL_SIGMOID_SLOPE * cotangent.rgb, layers.rgb.kernel)
    density_term = density_cotangent * jnp.linalg.norm(layers.head.kernel[:, 0])
    return jnp.hypot(alpha_weights * jnp.sqrt(ray_term)[:, None], density_term)
