"""The loss and the jitted step of an inversion.

The optimized variables are a dict of offsets. Latent optimization has "shape" and "texture", each a
`LatentOffset`, and "pose". Pivotal tuning has only "tuning", the offsets to the field's layers.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.editing import optimization
from fenerf_jax.latent_space import (
    LATENT_NAMES,
    LatentStatistics,
    compute_code_distance,
    compute_film_offset,
    make_zero_offset,
)
from fenerf_jax.losses import LossWeights, ReconstructionTarget, compute_reconstruction_loss
from fenerf_jax.nets.generator import build_field_from_film
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.renderer import render_images
from fenerf_jax.utils.typing import Params

Offsets = dict[str, Any]


@dataclass(frozen=True)
class InversionConfig:
    """The static arguments of the step: changing one recompiles it."""

    generator: GeneratorConfig
    options: RenderOptions
    resolution: int


class InversionProblem(NamedTuple):
    """The arrays that stay constant during an inversion."""

    field_params: Params
    latent_statistics: dict[str, LatentStatistics]
    initial_values: dict[str, Any]  # "shape", "texture" and "pose"
    weights: LossWeights
    zoom: Any
    target: ReconstructionTarget  # a batch of one
    vgg: Params | None


def make_zero_offsets(problem: InversionProblem) -> Offsets:
    """Returns the initial variables of latent optimization."""
    offsets = {name: make_zero_offset(problem.latent_statistics[name]) for name in LATENT_NAMES}
    return {**offsets, "pose": 0 * problem.initial_values["pose"]}


def apply_offsets(problem: InversionProblem, offsets: Offsets) -> dict[str, Any]:
    """Returns the initial codes and pose, each plus its offset if `offsets` has one."""
    values = dict(problem.initial_values)
    for name in LATENT_NAMES:
        if name in offsets:
            film_offset = compute_film_offset(problem.latent_statistics[name], offsets[name])
            values[name] = values[name] + film_offset
    return values | {"pose": values["pose"] + offsets.get("pose", 0)}


def compute_inversion_loss(
    config: InversionConfig, problem: InversionProblem, sampling_offset: Array, offsets: Offsets
) -> Array:
    """Returns the scalar reconstruction loss of the face that `offsets` gives."""
    batch = {name: value[None] for name, value in apply_offsets(problem, offsets).items()}
    field_params = problem.field_params | {
        name: jax.tree.map(jnp.add, problem.field_params[name], layer_offset)
        for name, layer_offset in offsets.get("tuning", {}).items()
    }
    field = build_field_from_film(config.generator, field_params, batch["shape"], batch["texture"])
    output = render_images(
        config.options,
        field,
        batch["pose"],
        config.resolution,
        sampling_offset=sampling_offset[None],
        zoom=problem.zoom,
    )
    backend_config = config.options.backend_config
    code_distance = compute_code_distance(problem.latent_statistics, batch)
    loss, _ = compute_reconstruction_loss(
        backend_config, problem.vgg, problem.weights, output, problem.target, code_distance
    )
    return loss[0]


@functools.partial(jax.jit, static_argnums=0)
def run_inversion_step(
    config: InversionConfig,
    problem: InversionProblem,
    learning_rates: Any,
    learning_rate_scale: Array,
    sampling_offset: Array,
    offsets: Offsets,
    optimizer_state: Any,
) -> tuple[Offsets, Any]:
    """Returns (offsets, optimizer_state) after one step of Adam on the inversion loss."""
    compute_loss = functools.partial(compute_inversion_loss, config, problem, sampling_offset)
    return optimization.apply_adam_step(
        compute_loss, learning_rates, learning_rate_scale, offsets, optimizer_state
    )
