"""The fused forward kernel.

In each thread block, two consumer warpgroups each carry `TILE_SIZE` samples through every layer in
registers, while a producer warpgroup streams the weight tiles through a ring buffer in shared
memory. Activations are lists of `TILE_SIZE`-wide tiles. Each is used once, or it would spill.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from fenerf_jax.kernels.fused_field.weight_layout import (
    OUTPUT_WIDTH,
    TILE_SIZE,
    KernelAndBias,
    PackedWeights,
    pack_inputs,
    pack_weights,
)

_CONSUMER_COUNT = 2
_RING_SIZE = 4
_ROWS_PER_BLOCK = _CONSUMER_COUNT * TILE_SIZE
_TRUNK, _COLOR = 0, 1  # the branches

_load: Any = functools.partial(plgpu.load, optimized=False)


class _SharedMemory(NamedTuple):
    inputs: Any  # [consumers, TILE_SIZE, TILE_SIZE]
    output_kernels: Any
    ring: Any  # [_RING_SIZE, TILE_SIZE, W]
    biases: Any
    constants_loaded: Any  # a barrier for `inputs`, `output_kernels` and `biases`
    slot_filled: Any  # a barrier for each slot of the ring
    slot_released: Any


def evaluate_field(
    trunk: Sequence[KernelAndBias],
    head: KernelAndBias,
    color: Sequence[KernelAndBias],
    rgb: KernelAndBias,
    points: Float[Array, "S 3"],
    color_inputs: Float[Array, "S extra"],
) -> tuple[Float[Array, "S head"], Float[Array, "S 3"]]:
    """Returns the outputs of the layers `head` and `rgb`, computed with float16 operands."""
    operands = pack_inputs(points, color_inputs), pack_weights(trunk, head, color, rgb)
    outputs = _make_batched_launch(len(trunk))(*jax.tree.map(lambda x: x[None], operands))[0]
    return outputs[:, : len(head[1])] + head[1], outputs[:, -3:] + rgb[1]


@functools.cache
def _make_batched_launch(trunk_layer_count: int) -> Callable[[Array, PackedWeights], Array]:
    """Returns `_launch_kernel` with a batching rule that keeps it a single launch."""
    launch: Any = jax.custom_batching.custom_vmap(
        functools.partial(_launch_kernel, trunk_layer_count)
    )

    @launch.def_vmap
    def launch_batched(
        size: int, in_batched: Any, inputs: Array, weights: PackedWeights
    ) -> tuple[Array, bool]:
        def merge_with_faces(x: Array, is_batched: bool) -> Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(-1, *x.shape[2:])

        if any(in_batched[1]):  # A batch of weights is more faces.
            outputs = launch(*jax.tree.map(merge_with_faces, (inputs, weights), tuple(in_batched)))
            return outputs.reshape(size, -1, *outputs.shape[1:]), True
        face_count = inputs.shape[1]  # A batch of inputs alone is more rows.
        outputs = launch(inputs.swapaxes(0, 1).reshape(face_count, -1, TILE_SIZE), weights)
        return outputs.reshape(face_count, size, -1, OUTPUT_WIDTH).swapaxes(0, 1), True

    return launch


@functools.partial(jax.jit, static_argnums=0)  # so that the coarse and fine passes share one trace
def _launch_kernel(trunk_layer_count: int, inputs: Array, weights: PackedWeights) -> Array:
    """Returns outputs [B, S, OUTPUT_WIDTH] for `inputs` [B, S, TILE_SIZE]."""
    face_count, row_count, _ = inputs.shape
    inputs = jnp.pad(inputs, ((0, 0), (0, -row_count % _ROWS_PER_BLOCK), (0, 0)))
    shared_memory = _SharedMemory(
        inputs=_declare_wgmma_operand(_CONSUMER_COUNT, TILE_SIZE, TILE_SIZE),
        output_kernels=_declare_wgmma_operand(*weights.output_kernels.shape[1:]),
        ring=_declare_wgmma_operand(_RING_SIZE, *weights.tiles.shape[2:]),
        biases=plgpu.SMEM(weights.biases.shape[1:], jnp.float32),
        constants_loaded=plgpu.Barrier(num_arrivals=3),
        slot_filled=plgpu.Barrier(num_barriers=_RING_SIZE),
        slot_released=plgpu.Barrier(num_arrivals=_CONSUMER_COUNT, num_barriers=_RING_SIZE),
    )
    outputs = plgpu.kernel(
        functools.partial(_run_block, trunk_layer_count),
        out_type=jax.ShapeDtypeStruct((*inputs.shape[:2], OUTPUT_WIDTH), jnp.float32),
        scratch_types=tuple(shared_memory),
        grid=(face_count, inputs.shape[1] // _ROWS_PER_BLOCK),
        grid_names=("face", "block"),
        num_threads=_CONSUMER_COUNT + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(inputs.reshape(face_count, -1, _CONSUMER_COUNT, TILE_SIZE, TILE_SIZE), *weights)
    return outputs[:, :row_count]


def _declare_wgmma_operand(*shape: int) -> Any:
    columns = min(shape[-1], TILE_SIZE)
    transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.float16, transforms=transforms)


def _run_block(trunk_layer_count: int, inputs: Any, *refs: Any) -> None:
    weights, outputs, shared = PackedWeights(*refs[:3]), refs[3], _SharedMemory(*refs[4:])
    face, block, warpgroup = map(jax.lax.axis_index, ("face", "block", "warpgroup"))

    @pl.when(warpgroup < _CONSUMER_COUNT)
    def run_consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        plgpu.barrier_wait(shared.constants_loaded)
        rows = pl.ds((block * _CONSUMER_COUNT + warpgroup) * TILE_SIZE, TILE_SIZE)
        consumer = _Consumer(shared, shared.inputs.at[warpgroup], outputs.at[face, rows])
        feature = consumer.run_branch(_TRUNK, range(trunk_layer_count), [])
        consumer.run_branch(_COLOR, range(trunk_layer_count, shared.biases.shape[0]), feature)

    @pl.when(warpgroup == _CONSUMER_COUNT)
    def run_producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        for source, destination in (
            (inputs.at[face, block], shared.inputs),
            (weights.output_kernels.at[face], shared.output_kernels),
            (weights.biases.at[face], shared.biases),
        ):
            plgpu.copy_gmem_to_smem(source, destination, shared.constants_loaded)
        _stream_weight_tiles(weights.tiles.at[face], shared)


def _stream_weight_tiles(tiles: Any, shared: _SharedMemory) -> None:
    tile_count = tiles.shape[0]

    # It runs past the last tile, because every arrival on a barrier must be waited for.
    @pl.loop(0, tile_count + _RING_SIZE)
    def stream_tile(index: Any) -> None:
        slot = index % _RING_SIZE

        @pl.when(index >= _RING_SIZE)
        def wait_for_slot() -> None:
            plgpu.barrier_wait(shared.slot_released.at[slot])

        @pl.when(index < tile_count)
        def copy_tile() -> None:
            filled = shared.slot_filled.at[slot]
            plgpu.copy_gmem_to_smem(tiles.at[index], shared.ring.at[slot], filled)


@dataclass(frozen=True)
class _Consumer:
    shared: _SharedMemory
    inputs: Any  # [TILE_SIZE, TILE_SIZE], in shared memory
    outputs: Any  # [TILE_SIZE, OUTPUT_WIDTH], in global memory

    @property
    def width(self) -> int:
        return self.shared.biases.shape[1]

    def run_branch(self, branch: int, layers: range, feature: list[Array]) -> list[Array]:
        """Adds the branch's output to `outputs`. Returns its last hidden activations."""
        tiles_per_layer = self.width // TILE_SIZE

        def get_first_tile(layer: Any) -> Any:
            """The trunk's first layer has one tile, and the color branch's first has one extra."""
            return 1 + branch + (layer - 1) * tiles_per_layer

        def run_hidden_layer(layer: Any, x: list[Array]) -> list[Array]:
            return self._run_sine_layer(layer, get_first_tile(layer), x)

        def project(accumulator: Any) -> Array:
            for index, tile in enumerate(x):
                rows = pl.ds(index * TILE_SIZE, TILE_SIZE)
                plgpu.wgmma(accumulator, tile, self.shared.output_kernels.at[branch, rows])
            return accumulator[...]

        first_tile = get_first_tile(layers.start) - 1 if branch == _COLOR else 0
        x = self._run_sine_layer(layers.start, first_tile, [self.inputs, *feature])
        if len(layers) > 1:
            x = jax.lax.fori_loop(layers.start + 1, layers.stop, run_hidden_layer, x)
        output = pl.run_scoped(project, plgpu.ACC((TILE_SIZE, OUTPUT_WIDTH), jnp.float32))
        if branch == _COLOR:  # The trunk's output waits in memory, since the registers are full.
            output += _load(self.outputs, layout=plgpu.Layout.WGMMA)
        self.outputs[...] = output
        return x

    def _run_sine_layer(self, layer: Any, first_tile: Any, x: Sequence[Any]) -> list[Array]:
        shared = self.shared

        def multiply(accumulator: Any) -> Array:
            for index, tile in enumerate(x):
                slot = (first_tile + index) % _RING_SIZE
                plgpu.barrier_wait(shared.slot_filled.at[slot])
                plgpu.wgmma(accumulator, tile, shared.ring.at[slot])
                plgpu.wgmma_wait(0)  # The other consumer has the tensor cores meanwhile.
                plgpu.barrier_arrive(shared.slot_released.at[slot])
            return accumulator[...]

        turns = pl.run_scoped(multiply, plgpu.ACC((TILE_SIZE, self.width), jnp.float32))
        activations = []
        for start in range(0, self.width, TILE_SIZE):
            bias_ref = shared.biases.at[layer, pl.ds(start, TILE_SIZE)]
            bias = _load(bias_ref, layout=plgpu.Layout.WGMMA.reduce(0))
            bias = jax.lax.broadcast_in_dim(bias, (TILE_SIZE, TILE_SIZE), [1])
            phase = math.tau * turns[:, start : start + TILE_SIZE] + bias
            activations.append(jnp.sin(phase).astype(jnp.float16))
        return activations
