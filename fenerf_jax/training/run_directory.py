"""Everything that a run writes. Checkpoints are written in a thread while training continues."""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from etils import epath

from fenerf_jax import visualization
from fenerf_jax.class_sets import PALETTE, remove_background
from fenerf_jax.data.dataset import Records, get_preview_examples
from fenerf_jax.errors import UserError
from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.images import encode_photo_png
from fenerf_jax.io.model_archive import archive_model
from fenerf_jax.io.model_file import read_model
from fenerf_jax.io.tensors import MODEL_FILENAME
from fenerf_jax.training.checkpoints import CheckpointManager
from fenerf_jax.training.locks import lock_run_directory
from fenerf_jax.training.metric_writer import MetricWriter
from fenerf_jax.training.run_config import check_run_compatible, write_run_config
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.storage import translate_storage_errors


class RunDirectory:
    """A locked run directory. Only the first host has one, and states are in host memory.

    Args:
        exit_stack: Releases the lock, the writer thread and the logs when it closes.
        request_abort: Receives a failure to write logs, scores or samples. Unlike other write
            errors these are not raised, so that the run can still save a checkpoint.
    """

    def __init__(
        self,
        path: epath.Path,
        task: Task,
        data_identity: str,
        exit_stack: contextlib.ExitStack,
        request_abort: Callable[[UserError], None],
    ) -> None:
        self.path, self._task, self._data_identity = path, task, data_identity
        self._exit_stack, self._request_abort = exit_stack, request_abort
        # Check before creating even the lock file, and again once no other job can write.
        check_run_compatible(path, task.config, data_identity)
        path.mkdir(parents=True, exist_ok=True)
        self._check_lock = exit_stack.enter_context(lock_run_directory(path))
        for change in check_run_compatible(path, task.config, data_identity):
            print_message(f"Changed since the last job: {change}.")
        self.checkpoints = CheckpointManager(path, task.config.train)
        self._model_path = path / MODEL_FILENAME
        if self._model_path.exists() and not self.checkpoints.list_steps():
            raise UserError(
                f"{path} holds a trained model but no checkpoint to resume from. Nothing was "
                f"changed; choose another --workdir, with --config.train.init_from={path} to "
                "continue from that model."
            )
        self._executor = exit_stack.enter_context(ThreadPoolExecutor(1))
        self._pending_save: Future[None] | None = None

    def initialize(self, steps_done: int, records: Records) -> None:
        """Writes the config and the real samples, and opens the logs after `steps_done`."""
        self._records = records
        with self._guard_write():
            write_run_config(self.path, self._task.config, self._data_identity)
            self._archive_previous_model()
            (self.path / "samples").mkdir(exist_ok=True)
            self._metric_writer = MetricWriter(self.path, steps_done)
            self._exit_stack.callback(self._close_metric_writer)
            self._write_sample_image("real", self._make_real_grid())

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._pending_save and self._pending_save.done():
            self.wait_until_saved()  # Raises the error of a failed save.
        with self._guard_write(self._request_abort):
            self._metric_writer.write_scalars(step, metrics)

    def write_evaluation_report(self, step: int, report: dict[str, object]) -> None:
        with self._guard_write(self._request_abort):
            (self.path / "scores").mkdir(exist_ok=True)
            content = json.dumps(report, indent=2).encode() + b"\n"
            write_atomic(self.path / "scores" / f"{step:06d}.json", content)

    def write_samples(self, state: TrainState) -> None:
        step, image = int(state.step), self._task.render_samples(state, self._records)
        with self._guard_write(self._request_abort):
            self._write_sample_image(f"{step:06d}", image)
            self._metric_writer.write_image(step, "samples", image)

    def export_model(self, state: TrainState) -> None:
        with self._guard_write():
            self._task.export_model(self._model_path, state)

    def save_checkpoint(self, state: TrainState) -> None:
        """Starts writing a checkpoint and the model file, once the previous ones are written."""
        self.wait_until_saved()
        self._pending_save = self._executor.submit(self._write_checkpoint, state)

    def wait_until_saved(self) -> None:
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def _archive_previous_model(self) -> None:
        """Keeps the last job's generator, which saved faces may refer to."""
        if self._task.config.task == "generator":
            with contextlib.suppress(UserError):  # There is none, or it is damaged.
                archive_model(self._model_path, read_model(self._model_path))

    def _write_checkpoint(self, state: TrainState) -> None:
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(state)):
            raise UserError(
                f"The weights at step {state.step} are not finite, and were not saved. "
                "Run again with lower learning rates to resume from the last checkpoint."
            )
        with self._guard_write():
            self.checkpoints.save(state)
        self.export_model(state)

    def _write_sample_image(self, stem: str, image: visualization.ImageArray) -> None:
        write_atomic(self.path / "samples" / f"{stem}.png", encode_photo_png(image))

    def _close_metric_writer(self) -> None:
        with self._translate_write_errors(self._request_abort):
            self._metric_writer.close()

    def _guard_write(
        self, on_error: Callable[[UserError], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Checks that this job still holds the lock, and translates the block's write errors."""
        self._check_lock()
        return self._translate_write_errors(on_error)

    @contextlib.contextmanager
    def _translate_write_errors(
        self, on_error: Callable[[UserError], None] | None
    ) -> Iterator[None]:
        """Passes a failed write to `on_error` as a UserError, or raises that if there is none."""
        try:
            with translate_storage_errors():
                yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            cause = str(error).partition(" [")[0] if isinstance(error, ValueError) else error
            user_error = UserError(
                f"Cannot write to {self.path}: {cause}. Earlier checkpoints are intact; free some "
                "space or fix the permissions, and run the same command to resume."
            )
            if on_error is None:
                raise user_error from error
            on_error(user_error)

    def _make_real_grid(self) -> visualization.ImageArray:
        """Returns training photos beside their masks, as the task sees them."""
        photos, masks = get_preview_examples(self._records, 24)
        photos = remove_background(photos, masks) if self._task.black_background else photos
        tiles = [tile for pair in zip(photos, PALETTE[masks], strict=True) for tile in pair]
        return visualization.make_image_grid([tiles[i : i + 8] for i in range(0, len(tiles), 8)])
