"""Differentiable rendering of a batch of faces."""

import functools

import jax
from jaxtyping import Array, Float

from fenerf_jax.nets.field import Field
from fenerf_jax.rendering.backward import Residuals, compute_render_gradients
from fenerf_jax.rendering.cameras import Rays, cast_rays
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.ray_marching import march_rays
from fenerf_jax.rendering.ray_samplers import RayNoise


def render_images(
    options: RenderOptions,
    field: Field,
    poses: Float[Array, "B 2"],
    resolution: int,
    ray_noise: RayNoise | None = None,
    sampling_offset: Float[Array, " B"] | None = None,
    zoom: Array | float = 1.0,
) -> RenderOutput:
    """Returns images [B, resolution, resolution, ...], differentiable in `field` and `poses`.

    Args:
        poses: Yaw and pitch, in radians.
        ray_noise: [B, resolution**2, ...]. Without it the render is deterministic.
        sampling_offset: Uniform in [0, 1). It selects `options.backward_fraction` of the samples
            to differentiate. Without it the gradient is exact.
        zoom: Divides the tangent of half the field of view.
    """
    rays = jax.vmap(functools.partial(cast_rays, options.camera, resolution, zoom=zoom))(poses)
    output = render_rays(options, field, rays, ray_noise, sampling_offset)
    return jax.tree.map(lambda x: x.reshape(len(x), resolution, resolution, *x.shape[2:]), output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def render_rays(
    options: RenderOptions,
    field: Field,
    rays: Rays,
    ray_noise: RayNoise | None,
    sampling_offset: Array | None,
) -> RenderOutput:
    """Returns outputs [B, R, ...] for any rays. The arguments are those of `render_images`."""
    return march_rays(options, field, rays, ray_noise)[0]


def _render_forward(
    options: RenderOptions,
    field: Field,
    rays: Rays,
    ray_noise: RayNoise | None,
    sampling_offset: Array | None,
) -> tuple[RenderOutput, Residuals]:
    output, samples = march_rays(options, field, rays, ray_noise)
    return output, Residuals(field, rays, samples, sampling_offset)


def _render_backward(
    options: RenderOptions, residuals: Residuals, cotangent: RenderOutput
) -> tuple[Field, Rays, None, None]:
    return *compute_render_gradients(options, residuals, cotangent), None, None


render_rays.defvjp(_render_forward, _render_backward)
