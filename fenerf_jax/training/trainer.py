"""The entry point of training: every check and preparation before the first step."""

import contextlib
import os
import time

import jax
from clu import parameter_overview
from jax.sharding import Mesh

from fenerf_jax import distributed
from fenerf_jax.config.runs import RunConfig
from fenerf_jax.config.stages import Stage
from fenerf_jax.data.dataset import prepare_dataset
from fenerf_jax.data.sources import open_data_source
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.training.compilation import StepCompiler
from fenerf_jax.training.run_config import check_run_compatible
from fenerf_jax.training.run_directory import RunDirectory
from fenerf_jax.training.stopping import StopController
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.tasks.registry import create_task
from fenerf_jax.training.train_loop import TrainLoop
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.console import print_message


def train(
    config: RunConfig,
    workdir: os.PathLike[str] | str,
    dry_run: bool = False,
    resume_from: int | None = None,
    start_time: float | None = None,
) -> None:
    """Starts or resumes the run in `workdir`. Every host calls it.

    Args:
        dry_run: Make every check, compile every stage, and write nothing to `workdir`.
        resume_from: The step of the checkpoint to resume from. By default it is the latest.
        start_time: The `time.monotonic()` from which `train.minutes` count. By default it is now.
    """
    stop_controller = StopController(config.train.minutes, start_time or time.monotonic())
    mesh, path = distributed.make_device_mesh(jax.devices()), resolve_path(workdir)
    run_directory = None
    with contextlib.ExitStack() as exit_stack:
        with distributed.propagate_host_errors():
            task: Task = create_task(config)
            source = open_data_source(config.data, task.crop, task.camera)
            if distributed.is_first_host() and dry_run:
                check_run_compatible(path, config, source.identity)
            elif distributed.is_first_host():
                run_directory = RunDirectory(
                    path, task, source.identity, exit_stack, stop_controller.request_abort
                )
            state = _restore_or_init_state(task, run_directory, resume_from)
        state = task.pack_state(distributed.broadcast_from_first_host(state))

        with distributed.propagate_host_errors():
            stages = _get_remaining_stages(config, int(state.step))
            compiler = StepCompiler(task, stages, mesh, state)  # It runs while data is prepared.
            exit_stack.callback(compiler.close)
            records = prepare_dataset(source, config.data.cache)
            task.prepare_evaluation()
            if distributed.is_first_host():
                _print_overview(task, compiler.backend_config, mesh, state, len(records))
            for stage in stages if dry_run else stages[:1]:
                compiler.wait_for_stage(stage)
            if run_directory:
                run_directory.initialize(int(state.step), records)
        if dry_run:
            return
        loop = TrainLoop(task, mesh, compiler, run_directory, stop_controller, state)
        del state  # At full size the host's copy is over half a gigabyte.
        loop.run(records)
    if stop_controller.error:  # The logs failed as they were closed.
        raise stop_controller.error


def _restore_or_init_state(
    task: Task, run_directory: RunDirectory | None, resume_from: int | None
) -> TrainState:
    """Returns the first host's initial state. Other hosts get a placeholder of the same shapes."""
    state = task.init_state()
    if not distributed.is_first_host():
        return state
    if run_directory and (restored := run_directory.checkpoints.resume(state, resume_from)):
        return task.validate_restored_state(restored)
    return task.load_initial_weights(state)


def _get_remaining_stages(config: RunConfig, steps_done: int) -> list[Stage]:
    if steps_done >= config.train.steps:
        return []
    first_start = config.stages.get_stage(steps_done).start
    stages = config.stages.get_stages()
    return [stage for stage in stages if first_start <= stage.start < config.train.steps]


def _print_overview(
    task: Task, backend_config: BackendConfig, mesh: Mesh, state: TrainState, example_count: int
) -> None:
    networks = task.get_trainable_params(task.unpack_state(state))
    counts = (f"{name} {parameter_overview.count_parameters(x):,}" for name, x in networks.items())
    kernel = ", with the Hopper kernel" if backend_config.use_fused_kernel else ""
    print_message(
        f"Data: {example_count:,} faces from {task.config.data.path or 'the synthetic heads'}.\n"
        f"Parameters: {', '.join(counts)}.\n"
        f"Devices: {mesh.size} x {mesh.devices[0].device_kind}, on {jax.process_count()} host(s).\n"
        f"Precision: {backend_config.precision}{kernel}."
    )
    if state.step:
        print_message(f"Resuming after step {int(state.step):,}.")
