"""The released inversion script on this renderer: the baseline for inversion and mask edits."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.face import Face
from fenerf_jax.functional import render_view
from fenerf_jax.losses import compute_pixel_loss
from fenerf_jax.model import Model, View
from fenerf_jax.nets import lpips
from fenerf_jax.nets.generator import build_field_from_film
from fenerf_jax.rendering.options import RenderOptions, ViewOptions
from fenerf_jax.rendering.ray_samplers import sample_ray_noise
from fenerf_jax.rendering.renderer import render_images
from fenerf_jax.utils.typing import Params

STEPS = 1000

_COARSE_SAMPLE_COUNT = 24
_INITIAL_NOISE_STD = 0.03
_PIXEL_WEIGHT = 0.2
_ADAM = optax.adam(optax.exponential_decay(1e-2, 100, 0.75, staircase=True))

_render_view = jax.jit(render_view, static_argnums=(0, 1))


class RecipeTarget(NamedTuple):
    """What the recipe fits."""

    class_fractions: Any  # [res, res, 19]
    rgb: Any = None  # None for an edit, which fits only labels and keeps the texture
    vgg: Any = None
    zoom: Any = 1.0


class _Problem(NamedTuple):
    """The arrays that stay constant during a run."""

    field_params: Params
    initial_codes: dict[str, Any]
    pose: Any
    target: RecipeTarget
    target_features: Any


def render_face(model: Model, face: Face, resolution: int, zoom: float = 1.0) -> View:
    """Returns a render of `face` with the ray samples that the recipe fits."""
    options = _get_view_options(model, resolution)
    inputs = (model.params["field"], face.shape, face.texture, face.pose, zoom)
    return jax.device_get(_render_view(model.config.generator, options, *inputs))


def run_inversion(model: Model, face: Face, target: RecipeTarget) -> Iterator[Face]:
    """Optimizes the codes of `face` at its fixed pose, and yields the face after each step."""
    codes = {"shape": face.shape, "texture": face.texture}
    offsets, features = {"shape": np.zeros_like(face.shape)}, None
    if target.rgb is not None:
        offsets["texture"] = np.zeros_like(face.texture)
        features = lpips.extract_features(
            model.backend_config, target.vgg, jnp.array(target.rgb)[None]
        )
    problem = jax.device_put(_Problem(model.params["field"], codes, face.pose, target, features))
    view_options = _get_view_options(model, len(target.class_fractions))
    run_step = functools.partial(_run_step, model.config.generator, view_options, problem)
    optimizer_state = _ADAM.init(offsets)
    for step in range(STEPS):
        offsets, optimizer_state = run_step(step, offsets, optimizer_state)
        new_codes = {name: codes[name] + np.asarray(offset) for name, offset in offsets.items()}
        yield dataclasses.replace(face, **new_codes)


def _get_view_options(model: Model, resolution: int) -> ViewOptions:
    """Returns options with coarse samples only, all of which are differentiated."""
    options = RenderOptions(model.config.camera, model.backend_config, _COARSE_SAMPLE_COUNT, 0)
    return ViewOptions(options, resolution)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_step(
    config: GeneratorConfig,
    view_options: ViewOptions,
    problem: _Problem,
    step: Any,
    offsets: Any,
    optimizer_state: Any,
) -> tuple[Any, Any]:
    """Returns (offsets, optimizer_state) after one step of Adam, with decaying noise on codes."""
    field_params, initial_codes, pose, target, target_features = problem
    options, resolution = view_options.render_options, view_options.resolution
    noise_key, ray_key = jax.random.split(jax.random.key(step))
    noise_std = _INITIAL_NOISE_STD * (1 - step / STEPS)
    noise = optax.tree.scale(noise_std, optax.tree.random_like(noise_key, offsets))
    ray_noise = sample_ray_noise(options, ray_key, resolution**2, 0.0)
    ray_noise = jax.tree.map(lambda x: x[None], ray_noise)
    target_labels = target.class_fractions[..., -config.label_channels :]

    def compute_loss(offsets: Any) -> Any:
        codes = initial_codes | {
            name: initial_codes[name] + offset + noise[name] for name, offset in offsets.items()
        }
        shape, texture = codes["shape"][None], codes["texture"][None]
        field = build_field_from_film(config, field_params, shape, texture)
        output = render_images(options, field, pose[None], resolution, ray_noise, zoom=target.zoom)
        loss = 4 * jnp.square(output.logits - target_labels).mean()  # on the scale of -1..1
        # Frequencies and phases have one mean squared offset each, hence the factor of 2.
        loss += sum(2 * jnp.square(offset).mean() for offset in offsets.values())
        if target.rgb is not None:
            loss += _PIXEL_WEIGHT * compute_pixel_loss(output.rgb, target.rgb[None])[0]
            features = lpips.extract_features(options.backend_config, target.vgg, output.rgb)
            loss += lpips.compute_distance(features, target_features)[0]
        return loss

    updates, optimizer_state = _ADAM.update(jax.grad(compute_loss)(offsets), optimizer_state)
    return optax.apply_updates(offsets, updates), optimizer_state
