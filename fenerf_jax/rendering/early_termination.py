"""Deterministic rendering with early ray termination and empty space skipping. It has no gradient.

The rays of a tile advance together, a few samples at a time. Samples that are hidden or known to be
empty are not evaluated, and only those with positive density go through the color branch.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fenerf_jax.nets.field import (
    FeatureGrid,
    FieldValues,
    ModulatedLayers,
    compute_color_inputs,
    evaluate_color,
    evaluate_trunk,
)
from fenerf_jax.rendering.cameras import Rays
from fenerf_jax.rendering.compositing import (
    RenderOutput,
    composite_samples,
    compute_alpha_weights,
    compute_deltas,
)
from fenerf_jax.rendering.occupancy import is_occupied
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.ray_samplers import (
    make_deterministic_noise,
    sample_pdf,
    sample_stratified,
)
from fenerf_jax.utils.chunking import map_in_chunks, vmap_in_chunks

_MAX_OPTICAL_DEPTH = 6.5  # a transmittance of 0.15%
_RAYS_PER_TILE = 4096
_RAYS_PER_COMPOSITING_CHUNK = 128


class _MarchState(NamedTuple):
    """Arrays are [S, R]: the coarse samples, then the fine ones."""

    depths: Array
    deltas: Array
    is_evaluated: Array
    values: FieldValues  # [S * R, ...], and zero where not evaluated


def march_with_early_termination(
    options: RenderOptions,
    layers: ModulatedLayers,
    grid: FeatureGrid,
    rays: Rays,
    occupancy: Array | None,
) -> RenderOutput:
    """Returns the outputs [R, ...] of one face's rays.

    Args:
        options: With as many fine samples as coarse ones.
        occupancy: From `compute_occupancy_grid`, or None to treat all space as occupied.
    """
    assert options.coarse_sample_count == options.fine_sample_count
    return map_in_chunks(
        lambda directions: _Tile(options, layers, grid, rays.origin, directions, occupancy).march(),
        rays.directions,
        _RAYS_PER_TILE,
    )


@dataclass(frozen=True)
class _Tile:
    options: RenderOptions
    layers: ModulatedLayers
    grid: FeatureGrid
    origin: Float[Array, "3"]
    directions: Float[Array, "R 3"]
    occupancy: Array | None

    @property
    def ray_count(self) -> int:
        return len(self.directions)

    @property
    def samples_per_step(self) -> int:
        return max(size for size in (1, 2, 3, 4) if self.options.coarse_sample_count % size == 0)

    def march(self) -> RenderOutput:
        state = jax.lax.fori_loop(0, 3, self._run_pass, self._init_state())
        values = jax.tree.map(
            lambda x: x.reshape(*state.depths.shape, *x.shape[1:]).swapaxes(0, 1), state.values
        )
        return vmap_in_chunks(
            lambda ray: composite_samples(*ray),
            (state.depths.T, values),
            _RAYS_PER_COMPOSITING_CHUNK,
        )

    def _init_state(self) -> _MarchState:
        """Until the second pass, the fine samples are copies of the coarse ones."""
        options, shape = self.options, (self.options.sample_count, self.ray_count)
        depths = sample_stratified(options.camera, make_deterministic_noise(options).jitter)
        size, label_count = shape[0] * shape[1], len(self.layers.head.bias) - 1
        return _MarchState(
            jnp.broadcast_to(jnp.tile(depths, 2)[:, None], shape),
            jnp.broadcast_to(jnp.tile(compute_deltas(depths), 2)[:, None], shape),
            jnp.zeros(shape, bool),
            FieldValues(jnp.zeros(size), jnp.zeros((size, label_count)), jnp.zeros((size, 3))),
        )

    def _run_pass(self, pass_index: Array, state: _MarchState) -> _MarchState:
        """Pass 0 takes the coarse samples, 1 the fine ones, and 2 any coarse ones now visible."""
        count, step_size = self.options.coarse_sample_count, self.samples_per_step
        depths, deltas = jax.lax.cond(
            pass_index == 1,
            lambda: self._sample_fine_depths(state),
            lambda: (state.depths, state.deltas),
        )
        return jax.lax.fori_loop(
            0,
            count // step_size,
            lambda step, state: self._run_step(pass_index % 2 * count + step * step_size, state),
            state._replace(depths=depths, deltas=deltas),
        )

    def _sample_fine_depths(self, state: _MarchState) -> tuple[Array, Array]:
        """Returns all depths and their deltas."""
        count = self.options.coarse_sample_count
        quantiles = make_deterministic_noise(self.options).fine_quantiles

        def sample_ray(depths: Array, density: Array) -> Array:
            return sample_pdf(depths, compute_alpha_weights(depths, density), quantiles)

        density = state.values.density.reshape(state.depths.shape)
        fine_depths = jax.vmap(sample_ray, 1, 1)(state.depths[:count], density[:count])
        depths = state.depths.at[count:].set(fine_depths)
        return depths, jax.vmap(compute_deltas, 1, 1)(depths)

    def _run_step(self, first_sample: Array, state: _MarchState) -> _MarchState:
        """Evaluates those of the next `samples_per_step` samples of each ray that are visible."""
        depths, is_evaluated = (
            jax.lax.dynamic_slice_in_dim(x, first_sample, self.samples_per_step)
            for x in (state.depths, state.is_evaluated)
        )
        optical_depth = jax.nn.relu(state.values.density.reshape(state.depths.shape)) * state.deltas
        depth_in_front = jnp.where(state.depths[:, None] < depths, optical_depth[:, None], 0).sum(0)
        points = self.origin + depths[..., None] * self.directions
        is_active = ~is_evaluated & (depth_in_front < _MAX_OPTICAL_DEPTH)
        if self.occupancy is not None:
            is_active &= is_occupied(self.options.camera, self.occupancy, points)

        evaluate_chunk = functools.partial(
            self._evaluate_chunk, points.reshape(-1, 3), first_sample * self.ray_count
        )
        # Smaller chunks waste less on padding, and larger ones keep more cores busy.
        chunk_size = max(self.ray_count // 2, 4)
        return state._replace(
            values=_update_active(is_active.ravel(), chunk_size, evaluate_chunk, state.values),
            is_evaluated=jax.lax.dynamic_update_slice_in_dim(
                state.is_evaluated, is_evaluated | is_active, first_sample, 0
            ),
        )

    def _evaluate_chunk(
        self, step_points: Array, offset: Array, indices: Array, values: FieldValues
    ) -> FieldValues:
        """Returns `values` with the field at `step_points[indices]` at `offset + indices`."""
        precision = self.options.backend_config.precision
        points, is_sample = step_points[indices], indices < len(step_points)
        feature, head = evaluate_trunk(self.layers, points, precision)
        view_directions = self.options.get_view_directions(self.directions)

        def evaluate_color_chunk(rows: Array, rgb: Array) -> Array:
            directions = view_directions[indices[rows] % self.ray_count]
            inputs = compute_color_inputs(self.grid, points[rows], directions)
            return rgb.at[rows].set(evaluate_color(self.layers, feature[rows], inputs, precision))

        has_density, chunk_size = is_sample & (head[:, 0] > 0), max(self.ray_count // 8, 1)
        rgb = _update_active(has_density, chunk_size, evaluate_color_chunk, jnp.zeros_like(points))
        scatter_index = jnp.where(is_sample, offset + indices, len(values.density))
        chunk_values = FieldValues(head[:, 0], head[:, 1:], rgb)
        return jax.tree.map(lambda old, new: old.at[scatter_index].set(new), values, chunk_values)


def _update_active(
    is_active: Bool[Array, " N"], chunk_size: int, update: Callable[[Array, Any], Any], state: Any
) -> Any:
    """Applies `update(indices, state)` to chunks of the active indices.

    The last chunk is padded with the index N, which a scatter drops.
    """
    size = len(is_active)
    indices = jnp.nonzero(is_active, size=size + chunk_size, fill_value=size)[0]

    def update_chunk(chunk_index: Array, state: Any) -> Any:
        chunk = jax.lax.dynamic_slice_in_dim(indices, chunk_index * chunk_size, chunk_size)
        return update(chunk, state)

    chunk_count = (is_active.sum() + chunk_size - 1) // chunk_size
    return jax.lax.fori_loop(0, chunk_count, update_chunk, state)
