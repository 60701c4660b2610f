"""Orbax checkpoints of a state in host memory, each with a format version and checksums."""

import functools
import itertools
import logging
import re
import shutil
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from fenerf_jax.config.schema import TrainConfig
from fenerf_jax.errors import UserError
from fenerf_jax.io.paths import is_remote
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.console import print_message

_VERSION = 1
_OVERHEAD_BYTES = 2**20

# A checkpoint's keys are dotted paths into the state. These fields are stored under other names.
_STORED_FIELD_NAMES = {
    "collapsed_streak": "dead_streak",
    "divergence": "health",
    "ema_params": "average",
    "network": "learner",
    "optimizer_state": "optimiser_state",
    "skipped_streak": "skip_streak",
    "skipped_total": "skipped",
}
_METRICS_PREFIX = "metrics."  # These keys may differ between a checkpoint and the state.

# TensorStore raises ValueError for everything, with an absl status code in the message.
_TENSORSTORE_ACCESS_ERROR = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED"
    "|UNAVAILABLE|UNKNOWN"
)


@functools.cache
def suppress_orbax_logging() -> None:
    """Silences the traceback that Orbax logs for each array of a failed read or write."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    default_hook = sys.unraisablehook

    def ignore_closed_event_loop(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            default_hook(unraisable)

    sys.unraisablehook = ignore_closed_event_loop


class CheckpointManager:
    """The checkpoints of one run, as one host sees them.

    Methods that restore take a `template`: a state with the expected structure and shapes.
    """

    def __init__(self, run_path: epath.Path, config: TrainConfig) -> None:
        self.directory, self._config = run_path / "checkpoints", config
        host = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, oldest first."""
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return sorted(int(path.name) for path in paths if _is_complete_checkpoint(path))

    def save(self, state: TrainState) -> None:
        """Writes a checkpoint, and only then deletes the ones that are no longer kept."""
        arrays = _flatten_state(state)
        metadata = {"version": _VERSION, "crc32": _compute_checksums(arrays)}
        self.directory.mkdir(parents=True, exist_ok=True)
        # One check here is cleaner than a failure in each of Orbax's concurrent writes.
        size = sum(x.nbytes for x in arrays.values()) + _OVERHEAD_BYTES
        if not is_remote(self.directory) and shutil.disk_usage(self.directory).free < size:
            raise OSError(f"No space left for a checkpoint of {size / 1e6:.0f} MB")
        try:
            path = self.directory / str(int(state.step))
            self._checkpointer.save(path, arrays, custom_metadata=metadata, force=is_remote(path))
        finally:
            for incomplete in self.directory.glob("*.orbax-checkpoint-tmp*"):
                incomplete.rmtree()
        for step in self.list_steps()[: -self._config.keep_checkpoints]:
            if step % self._config.milestone_every:
                (self.directory / str(step)).rmtree()

    def restore[State: TrainState](self, step: int, template: State) -> State:
        """Returns the state of `step`. Metrics that it does not store keep the template's value."""
        path = self.directory / str(step)
        metadata: Any = self._checkpointer.metadata(path).custom_metadata
        if metadata["version"] > _VERSION:
            raise UserError(
                f"{path} has format version {metadata['version']}; expected at most {_VERSION}. "
                "Upgrade fenerf_jax."
            )
        arrays, checksums = _flatten_state(template), metadata["crc32"]
        if any(not key.startswith(_METRICS_PREFIX) for key in arrays.keys() ^ checksums.keys()):
            raise ValueError("its keys do not match the run's networks")
        target = {key: arrays.get(key, np.zeros(())) for key in checksums}
        stored = self._checkpointer.restore(path, args=ocp.args.StandardRestore(target))
        restored = {key: stored[key] for key in arrays if key in stored}
        if not _compute_checksums(restored).items() <= checksums.items():
            raise ValueError("its checksums do not match")
        return jax.tree.unflatten(jax.tree.structure(template), (arrays | restored).values())

    def restore_latest_valid[State: TrainState](
        self, template: State, steps: Sequence[int]
    ) -> State | None:
        """Returns the state of the last of `steps` that is not damaged, or None."""
        for step in reversed(steps):
            try:
                return self.restore(step, template)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many types.
                cause = str(error).partition("\n")[0][:120] or type(error).__name__
                if not _indicates_damage(error):
                    raise UserError(
                        f"Cannot read the checkpoint of step {step} in {self.directory} ({cause}). "
                        "Nothing was changed; run the command again when the storage is available."
                    ) from error
                print_message(f"The checkpoint of step {step} is damaged ({cause}).")
        return None

    def check_step_exists(self, step: int) -> None:
        if step not in (steps := self.list_steps()):
            raise UserError(f"{self.directory} has no checkpoint of step {step}; it has {steps}.")

    def resume[State: TrainState](self, template: State, step: int | None = None) -> State | None:
        """Returns the state to continue from, and quarantines any later checkpoints.

        Args:
            step: The checkpoint to use. By default it is the latest valid one.

        Returns:
            None if the run has no checkpoints.
        """
        if step is not None:
            self.check_step_exists(step)
        if not (steps := self.list_steps()):
            return None
        state = self.restore_latest_valid(template, steps if step is None else [step])
        if state is None:
            raise UserError(
                f"No checkpoint in {self.directory} could be restored, and none was changed. "
                "Restore them from a backup, or start a new run with another --workdir."
            )
        for later_step in steps[steps.index(int(state.step)) + 1 :]:
            self._quarantine_checkpoint(later_step)
        return state

    def _quarantine_checkpoint(self, step: int) -> None:
        candidates = (self.directory / f"{step}.set-aside-{n}" for n in itertools.count(1))
        new_path = next(path for path in candidates if not path.exists())
        (self.directory / str(step)).rename(new_path)
        print_message(f"The checkpoint of step {step} is kept as {new_path}.")


def _indicates_damage(error: BaseException) -> bool:
    """Returns whether a failed restore is due to the files' content, and not to access to them."""
    while cause := error.__cause__:
        error = cause
    is_format_error = isinstance(error, FileNotFoundError | LookupError | TypeError | ValueError)
    return is_format_error and not _TENSORSTORE_ACCESS_ERROR.search(str(error))


def _is_complete_checkpoint(path: epath.Path) -> bool:
    # Orbax commits a checkpoint by renaming it on a disk, and by adding a file in a bucket.
    return path.name.isdecimal() and (not is_remote(path) or (path / "commit_success.txt").exists())


def _flatten_state(state: TrainState) -> dict[str, np.ndarray]:
    """Returns the state's arrays under their checkpoint keys, in the order of its leaves."""

    def get_stored_name(entry: Any) -> str:
        if isinstance(entry, jax.tree_util.GetAttrKey):
            return _STORED_FIELD_NAMES.get(entry.name, entry.name)
        return jax.tree_util.keystr((entry,), simple=True)

    leaves = jax.tree.leaves_with_path(state)
    return {".".join(map(get_stored_name, path)): array for path, array in leaves}


def _compute_checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {key: zlib.crc32(np.ascontiguousarray(x).data) for key, x in arrays.items()}
