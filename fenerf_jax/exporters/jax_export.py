"""Exports the renderer and a model's weights as one `jax.export` function, which needs only JAX."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fenerf_jax import functional
from fenerf_jax.config.choices import ExportedCodes
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.model import Model, check_truncation
from fenerf_jax.utils.typing import Params

PLATFORMS = ("cpu", "cuda", "tpu")

type _Outputs = tuple[Array, Array, Array]  # rgb, labels and depth


def serialize_renderer(
    model: Model,
    codes: ExportedCodes = "z",
    resolution: int | None = None,
    samples: int | None = None,
    truncation: float = 1.0,
) -> bytes:
    """Returns a serialized function from (shape, texture, [yaw, pitch]) to (rgb, labels, depth).

    It renders with the model's own weights. For a tuned face, use `serialize_face_renderer`.

    Args:
        codes: Whether shape and texture are the two latents, or the FiLM codes of an untuned face.
        resolution: As in `Model.render`, and so is `samples`.
        truncation: As in `Model.sample`. It applies only to latents.
    """
    if codes not in ("z", "face"):
        raise UserError(f"codes is {codes!r}; expected 'z' or 'face'.")
    check_truncation(truncation)
    if codes == "face" and truncation != 1:
        raise UserError(
            f"truncation is {truncation}, but applies only to latents; omit it, or use codes 'z'."
        )
    config, mean_face = model.config.generator, model.get_mean_face()
    render_codes = _make_renderer(model, model.params["field"], resolution, samples)
    if codes == "face":
        return _serialize(model, render_codes, mean_face.shape.shape, mean_face.texture.shape)

    def render_latents(z_shape: Array, z_texture: Array, pose: Array) -> _Outputs:
        z = jnp.stack([z_shape, z_texture])
        shape, texture = functional.map_latents(config, model.params, z)
        shape = truncation * shape + (1 - truncation) * mean_face.shape
        texture = truncation * texture + (1 - truncation) * mean_face.texture
        return render_codes(shape, texture, pose)

    return _serialize(model, render_latents, (config.code_size,), (config.code_size,))


def serialize_face_renderer(
    model: Model, face: Face, resolution: int | None = None, samples: int | None = None
) -> bytes:
    """Returns a serialized function from [yaw, pitch] to the (rgb, labels, depth) of one face.

    The face's codes and tuning are embedded. `resolution` and `samples` are as in `Model.render`.
    """
    render_codes = _make_renderer(model, model.get_field_params(face), resolution, samples)
    shape, texture = jnp.asarray(face.shape), jnp.asarray(face.texture)
    return _serialize(model, lambda pose: render_codes(shape, texture, pose))


def _make_renderer(
    model: Model, field_params: Params, resolution: int | None, samples: int | None
) -> Callable[[Array, Array, Array], _Outputs]:
    """Returns a function of two FiLM codes and a pose."""
    options = model.get_view_options(resolution, samples, exact=True)
    # Use the default backend settings, because one program serves all platforms.
    render_options = dataclasses.replace(options.render_options, backend_config=BackendConfig())
    options = dataclasses.replace(options, render_options=render_options)
    config = model.config.generator

    def render_codes(shape: Array, texture: Array, pose: Array) -> _Outputs:
        view = functional.render_view(config, options, field_params, shape, texture, pose)
        return view.rgb, view.labels, view.depth

    return render_codes


def _serialize(
    model: Model, function: Callable[..., _Outputs], *code_shapes: tuple[int, ...]
) -> bytes:
    """Returns `function` serialized. Its arguments are arrays of `code_shapes`, then a pose."""
    # Callers compare this name with a face's fingerprint, to reject the codes of another model.
    function.__name__ = f"render_{model.fingerprint}"
    input_specs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (*code_shapes, (2,)))
    exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*input_specs)
    return bytes(exported.serialize())
