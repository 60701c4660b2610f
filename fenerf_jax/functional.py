"""Pure functions of one face, which JAX can transform. `Model` adds validation and batching."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from fenerf_jax.class_sets import classify_pixels
from fenerf_jax.config.schema import CameraConfig, GeneratorConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets import generator
from fenerf_jax.nets.field import Field, FieldValues, compute_color_inputs, evaluate_field
from fenerf_jax.rendering.cameras import cast_rays
from fenerf_jax.rendering.early_termination import march_with_early_termination
from fenerf_jax.rendering.occupancy import compute_occupancy_grid
from fenerf_jax.rendering.options import ViewOptions
from fenerf_jax.rendering.renderer import render_images
from fenerf_jax.utils.typing import Params


class View(NamedTuple):
    """A rendered image with its per-pixel outputs. A batch of views has leading axes.

    Attributes:
        rgb: [H, W, 3] in [0, 1], composited on black.
        labels: [H, W] class ids. 0 is the background.
        depth: [H, W] distance from the camera, or the far limit where a ray has no density.
        opacity: [H, W] in [0, 1].
    """

    rgb: np.ndarray
    labels: np.ndarray
    depth: np.ndarray
    opacity: np.ndarray


def map_latents(
    config: GeneratorConfig, params: Params, z: Float[Array, "2 code"]
) -> tuple[Array, Array]:
    """Returns the FiLM codes (shape, texture) of the latents `z`, packed as in a `Face`."""
    codes = generator.map_latents(config, params, z[None])
    return codes.shape.pack()[0], codes.texture.pack()[0]


def fold_field(
    config: GeneratorConfig, field_params: Params, shape: Array, texture: Array
) -> Field:
    """Returns the field with one face's FiLM codes folded into its weights, as a batch of one.

    The grid's features are left out, because returning them from a jitted call would copy them.
    """
    layers, grid = generator.build_field_from_film(config, field_params, shape[None], texture[None])
    return Field(layers, grid._replace(features=None))


def query_field(
    precision: str, field: Field, points: Float[Array, "N 3"], directions: Float[Array, "N 3"]
) -> FieldValues:
    """Returns one face's density (before the ReLU), logits and colors at `points`."""
    color_inputs = compute_color_inputs(field.grid, points, directions)
    return evaluate_field(field.get_unbatched_layers(), points, color_inputs, precision)


def compute_occupancy(camera: CameraConfig, backend_config: BackendConfig, field: Field) -> Array:
    """Returns one face's occupancy grid, for `render_view`."""
    return compute_occupancy_grid(camera, backend_config, field.get_unbatched_layers())


def render_view(
    config: GeneratorConfig,
    view_options: ViewOptions,
    field_params: Params,
    shape: Array,
    texture: Array,
    pose: Array,
    zoom: Array | float = 1.0,
    occupancy: Array | None = None,
) -> Any:
    """Returns one face's `View`, of JAX arrays. It has no gradient with early termination.

    Args:
        shape: Packed FiLM codes, as in a `Face`. So is `texture`.
        pose: Yaw and pitch, in radians.
        zoom: Divides the tangent of half the field of view.
        occupancy: The face's occupancy grid, which only early termination uses.
    """
    field = generator.build_field_from_film(config, field_params, shape[None], texture[None])
    options, resolution = view_options.render_options, view_options.resolution
    if view_options.early_termination:
        rays = cast_rays(options.camera, resolution, pose, zoom)
        layers = field.get_unbatched_layers()
        output = march_with_early_termination(options, layers, field.grid, rays, occupancy)
    else:
        output = render_images(options, field, pose[None], resolution, zoom=zoom)
    rgb, logits = (x.reshape(resolution, resolution, -1) for x in (output.rgb, output.logits))
    depth, opacity = (x.reshape(resolution, resolution) for x in (output.depth, output.opacity))
    depth = depth + (1 - opacity) * options.camera.far
    return View._make((rgb.clip(0, 1), classify_pixels(logits, opacity), depth, opacity.clip(0, 1)))
