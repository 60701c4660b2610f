"""The training loop: runs the compiled steps, and logs, evaluates and checkpoints when due."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fenerf_jax import distributed, runtime
from fenerf_jax.config.stages import Stage
from fenerf_jax.data.dataset import Records
from fenerf_jax.data.examples import Example
from fenerf_jax.data.pipeline import make_batch_iterator
from fenerf_jax.errors import UserError
from fenerf_jax.io.tensors import MODEL_FILENAME
from fenerf_jax.training.compilation import StepCompiler
from fenerf_jax.training.divergence import DivergenceCounters
from fenerf_jax.training.progress import ProgressBar
from fenerf_jax.training.run_directory import RunDirectory
from fenerf_jax.training.stopping import TIME_LIMIT, StopController
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.console import print_message

_PROFILED_STEP_COUNT = 4


@dataclass
class _Throughput:
    """Counters since the last logged step."""

    start_time: float = field(default_factory=time.monotonic)
    image_count: int = 0
    data_wait_seconds: float = 0.0

    def compute_metrics(self) -> dict[str, float]:
        seconds = time.monotonic() - self.start_time
        return {
            "time/images_per_second": self.image_count / seconds,
            "time/data_wait_share": self.data_wait_seconds / seconds,
        }


class TrainLoop:
    """Runs on every host. `run_directory` is None on all but the first, and `state` is packed."""

    def __init__(
        self,
        task: Task,
        mesh: Mesh,
        compiler: StepCompiler,
        run_directory: RunDirectory | None,
        stop_controller: StopController,
        state: TrainState,
    ) -> None:
        self._task, self._mesh, self._compiler = task, mesh, compiler
        self._run_directory, self._stop_controller = run_directory, stop_controller
        self._train_config = task.config.train
        self._step = int(state.step)
        self._state: TrainState = self._replicate(state)
        self._empty_metrics = jax.tree.map(np.zeros_like, state.metrics)
        self._profiler = contextlib.ExitStack()
        self._throughput = _Throughput()

    def run(self, records: Records) -> None:
        """Trains until `train.steps`, or until any host requests a stop."""
        config, host = self._task.config, (jax.process_index(), jax.process_count())
        batches = make_batch_iterator(config, records, self._step, *host, self._mesh.size)
        progress = ProgressBar(config, self._step)
        with self._stop_controller.handle_signals():
            with contextlib.closing(batches), contextlib.closing(progress), self._profiler:
                stage, is_stopping = None, False
                while self._step < self._train_config.steps and not is_stopping:
                    if stage != config.stages.get_stage(self._step):
                        stage = config.stages.get_stage(self._step)
                        self._begin_stage(stage)
                    assert stage
                    self._check_later_stages()
                    self._toggle_profiler()
                    with self._compiler.translate_memory_errors(stage):
                        is_stopping = self._run_step(stage, batches)
                        self._run_periodic_actions(is_stopping)
                    progress.update(stage, self._step)
            with distributed.propagate_host_errors():
                self._finish()

    def _begin_stage(self, stage: Stage) -> None:
        jax.block_until_ready(self._state)
        with distributed.propagate_host_errors():
            self._compiler.wait_for_stage(stage)
        runtime.release_freed_memory()  # The previous stage's buffers have other sizes.

    def _check_later_stages(self) -> None:
        """Aborts the run if a stage that has just compiled would not fit in memory."""
        try:
            self._compiler.check_compiled_steps()
        except UserError as error:
            self._stop_controller.request_abort(error)

    def _toggle_profiler(self) -> None:
        """Starts a trace before step `train.profile_at`, and ends it a few steps later."""
        if not (self._run_directory and self._train_config.profile_at):
            return
        profiled_count = self._step + 1 - self._train_config.profile_at
        if profiled_count in (0, _PROFILED_STEP_COUNT):
            jax.block_until_ready(self._state)
            self._profiler.close()
        if profiled_count == 0:
            self._profiler.enter_context(jax.profiler.trace(self._run_directory.path / "profile"))

    def _run_step(self, stage: Stage, batches: Iterator[Example]) -> bool:
        """Queues one step. Returns whether to stop after it."""
        wait_start_time = time.monotonic()
        examples = next(batches)
        self._throughput.data_wait_seconds += time.monotonic() - wait_start_time
        self._throughput.image_count += stage.batch
        requests_stop = self._stop_controller.reason is not None
        stop_flags = np.full(len(self._mesh.local_devices), requests_stop)
        sharding = distributed.get_batch_sharding(self._mesh)
        inputs = distributed.put_on_devices(sharding, (examples, stop_flags))
        self._state, stop_flag = self._compiler.steps[stage](self._state, *inputs)
        self._step += 1
        return self._stop_controller.should_stop(stop_flag)

    def _run_periodic_actions(self, is_stopping: bool) -> None:
        """Logs, evaluates and checkpoints when due. Only then does it block on the queued steps."""
        config = self._train_config
        should_evaluate = self._task.should_evaluate(self._step) and not is_stopping
        should_log = self._is_due(config.log_every) or should_evaluate
        must_save = is_stopping or self._is_due(config.milestone_every)
        may_save = self._is_due(config.checkpoint_every)
        should_sample = self._is_due(config.sample_every)
        if not (should_log or must_save or may_save or should_sample):
            return
        if is_stopping:  # After a signal there may be only seconds left.
            should_sample = self._stop_controller.reason == TIME_LIMIT

        counters: DivergenceCounters = distributed.copy_to_host(self._state.divergence)
        metrics = self._collect_metrics(counters) if should_log else {}
        report = self._evaluate() if should_evaluate else {}
        with distributed.propagate_host_errors():
            if not (run_directory := self._run_directory):
                return
            # Log first: on resuming, a line without its checkpoint is dropped, but a checkpoint
            # without its line would leave a gap.
            self._write_logs(run_directory, metrics, report)
            self._check_divergence(run_directory, counters)
            # Routine saves of a diverging run would evict the checkpoints from before it diverged.
            if must_save or (may_save and not counters.is_diverging()):
                run_directory.save_checkpoint(self._copy_state_to_host())
            if should_sample:
                run_directory.write_samples(self._copy_state_to_host())

    def _is_due(self, interval: int) -> bool:
        return self._step % interval == 0 or self._step == self._train_config.steps

    def _collect_metrics(self, counters: DivergenceCounters) -> dict[str, float]:
        """Returns the averages since the last logged step, and resets them."""
        averages = distributed.copy_to_host(self._state.metrics)
        with np.errstate(invalid="ignore"):  # They are NaN if every step was skipped.
            metrics = {name: float(average.compute()) for name, average in averages.items()}
        metrics |= self._throughput.compute_metrics() | {"skipped": int(counters.skipped_total)}
        self._state = self._state.replace(metrics=self._replicate(self._empty_metrics))
        self._throughput = _Throughput()
        return metrics

    def _evaluate(self) -> dict[str, Any]:
        report = self._task.evaluate(self._copy_state_to_host())
        self._throughput = _Throughput()  # Evaluation does not count as training time.
        return report

    def _write_logs(
        self, run_directory: RunDirectory, metrics: dict[str, float], report: dict[str, Any]
    ) -> None:
        if report:
            run_directory.write_evaluation_report(self._step, report)
        if metrics:
            scores = {f"score/{name}": x for name, x in report.items() if isinstance(x, float)}
            run_directory.write_metrics(self._step, metrics | scores)

    def _check_divergence(self, run_directory: RunDirectory, counters: DivergenceCounters) -> None:
        """Raises an error that names the last checkpoint from before the run diverged."""
        if not (reason := counters.get_abort_reason(self._train_config)):
            return
        run_directory.wait_until_saved()
        last_good_step = self._step - counters.count_failed_steps()
        steps = [step for step in run_directory.checkpoints.list_steps() if step <= last_good_step]
        hint = "No checkpoint precedes that: start in another --workdir"
        if steps:
            hint = f"Return to step {steps[-1]} with --resume-from {steps[-1]}"
        raise UserError(f"Stopped at step {self._step}: {reason}. {hint} and lower learning rates.")

    def _finish(self) -> None:
        """Waits for the last checkpoint, and then raises any error that stopped the run."""
        if self._run_directory:
            self._finish_writing(self._run_directory)
        if self._stop_controller.error:
            raise self._stop_controller.error

    def _finish_writing(self, run_directory: RunDirectory) -> None:
        run_directory.wait_until_saved()
        if not self._compiler.stages:  # The last job may have been killed before its export.
            run_directory.export_model(self._copy_state_to_host())
        if self._step < self._train_config.steps:
            reason = self._stop_controller.reason or "another host"
            status = f"Stopped by {reason} and saved at step {self._step:,}. Run it again to resume"
        else:
            status = f"Finished at step {self._step:,}"
        path = run_directory.path
        print_message(f"{status}.\nSamples: {path / 'samples'}\nModel: {path / MODEL_FILENAME}")

    def _replicate(self, tree: Any) -> Any:
        return distributed.put_on_devices(distributed.get_replicated_sharding(self._mesh), tree)

    def _copy_state_to_host(self) -> TrainState:
        return self._task.unpack_state(distributed.copy_to_host(self._state))
