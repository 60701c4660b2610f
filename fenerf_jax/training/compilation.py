"""Compiles each stage's step ahead of time, which also tells whether it will fit in memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from fenerf_jax import distributed, runtime
from fenerf_jax.config.runs import RunConfig
from fenerf_jax.config.stages import Stage
from fenerf_jax.data.examples import Example
from fenerf_jax.errors import UserError
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.training.progress import show_elapsed_time
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.console import print_message

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # By default a CPU device aborts the process if another keeps it waiting for 40 s, which a long
    # step, a busy machine or a laptop's sleep can all cause.
    "cpu": {
        "xla_cpu_collective_call_warn_stuck_seconds": 2**20,
        "xla_cpu_collective_call_terminate_timeout_seconds": 2**20,
    },
    # Autotuning takes minutes for a stage, so cuBLAS and cuDNN choose by their heuristics.
    "gpu": {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
}


def trace_step(
    task: Task, stage: Stage, backend_config: BackendConfig, mesh: Mesh, state: TrainState
) -> jax.stages.Traced:
    """Returns the step over `mesh`, with the state replicated and donated, and the batch sharded.

    The step takes (state, examples, stop_flags), with one flag for each device. It returns the
    next state, and whether any flag was set.

    Args:
        state: Packed. Only its shapes are used.
    """

    def run_step(state: TrainState, examples: Example, stop_flags: Any) -> tuple[TrainState, Any]:
        stop_count = jax.lax.psum(stop_flags.sum(), distributed.BATCH_AXIS)
        return task.train_step(stage, backend_config, state, examples), stop_count > 0

    replicated = distributed.get_replicated_sharding(mesh)
    sharded = distributed.get_batch_sharding(mesh)
    in_specs = replicated.spec, sharded.spec, sharded.spec
    # Without `check_vma`, gradients stay local to each device until the step averages them.
    sharded_step = jax.shard_map(
        run_step, mesh=mesh, in_specs=in_specs, out_specs=replicated.spec, check_vma=False
    )
    size = task.config.data.size
    mask_shape = (distributed.get_padded_batch_size(stage.batch, mesh.size), size, size)
    make_input = functools.partial(jax.ShapeDtypeStruct, sharding=sharded)
    return jax.jit(sharded_step, donate_argnums=0).trace(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), state),
        Example(make_input((*mask_shape, 3), np.uint8), make_input(mask_shape, np.uint8)),
        make_input((mesh.size,), bool),
    )


def compile_step(
    task: Task, stage: Stage, backend_config: BackendConfig, mesh: Mesh, state: TrainState
) -> jax.stages.Compiled:
    """Returns `trace_step`, compiled for the mesh's platform."""
    lowered = trace_step(task, stage, backend_config, mesh, state).lower()
    return lowered.compile(COMPILER_OPTIONS.get(mesh.devices[0].platform))


class StepCompiler:
    """Compiles the stages' steps in order in a thread, so that training waits only for the first.

    Attributes:
        stages: The stages that the run has yet to finish.
        backend_config: The backend settings that they are compiled with.
        steps: The compiled steps that have passed the memory check.
    """

    def __init__(self, task: Task, stages: Sequence[Stage], mesh: Mesh, state: TrainState) -> None:
        self._task, self._mesh, self.stages = task, mesh, stages
        self.backend_config = task.select_backend(mesh.local_devices[0])
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        self._executor = ThreadPoolExecutor(1, "compile")
        self._pending: dict[Stage, Future[jax.stages.Compiled]] = {
            stage: self._executor.submit(
                compile_step, task, stage, self.backend_config, mesh, shapes
            )
            for stage in stages
        }
        self.steps: dict[Stage, jax.stages.Compiled] = {}

    def wait_for_stage(self, stage: Stage) -> None:
        """Blocks until `stage` is in `steps`. Raises as `check_compiled_steps` does."""
        if future := self._pending.get(stage):
            title = f"Compiling the {stage.resolution} px stage"
            show_elapsed_time(title, lambda timeout: not wait([future], timeout).not_done)
            self.check_compiled_steps()

    def check_compiled_steps(self) -> None:
        """Moves the steps that have compiled to `steps`, and prints their schedule and memory.

        Raises:
            UserError: One of them does not fit in memory.
        """
        for stage in [stage for stage, future in self._pending.items() if future.done()]:
            step = self._pending[stage].result()
            required = get_required_memory_gb(step)
            available = get_available_memory_gb(self._task.config, self._mesh)
            if required > available:
                cause = f"needs {required:.3g} GB on each device, which has {available:.3g} GB"
                raise self._make_memory_error(stage, cause)
            if distributed.is_first_host():
                memory = f"{required:.2f} of {available:.1f} GB on each device"
                print_message(f"{self._format_schedule(stage)}, {memory}.")
            self.steps[stage] = step
            del self._pending[stage]
            runtime.release_freed_memory()

    @contextlib.contextmanager
    def translate_memory_errors(self, stage: Stage) -> Iterator[None]:
        """Re-raises XLA's out-of-memory error as a UserError that says what to lower."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise self._make_memory_error(stage, "ran out of memory") from error

    def close(self) -> None:
        """Cancels the stages that have not begun to compile. XLA cannot be interrupted."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _make_memory_error(self, stage: Stage, cause: str) -> UserError:
        hint = self._task.get_memory_hint(stage, self.backend_config, self._mesh.size)
        return UserError(f"The {stage.resolution} px stage {cause}. {hint}")

    def _format_schedule(self, stage: Stage) -> str:
        later_starts = (other.start for other in self.stages if other.start > stage.start)
        end = min(later_starts, default=self._task.config.train.steps)
        padded_size = distributed.get_padded_batch_size(stage.batch, self._mesh.size)
        padding = f" (padded to {padded_size} images)" if padded_size > stage.batch else ""
        return f"Steps {stage.start + 1:,} to {end:,}: {self._task.format_stage(stage)}{padding}"


def get_required_memory_gb(step: jax.stages.Compiled) -> float:
    """Returns the compiler's estimate for each device."""
    sizes: Any = step.memory_analysis()
    io_size = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return float(io_size + sizes.temp_size_in_bytes) / 1e9


def get_available_memory_gb(config: RunConfig, mesh: Mesh) -> float:
    """Returns the limit for each device. CPU devices share their host's memory."""
    devices = mesh.local_devices
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    return config.compute.memory_gb or (limit or psutil.virtual_memory().total / len(devices)) / 1e9
