"""Reads the model that a run had at one of its checkpoints."""

import os
from typing import Any

from fenerf_jax.errors import UserError
from fenerf_jax.io.model_file import StoredModel
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.training.checkpoints import CheckpointManager, suppress_orbax_logging
from fenerf_jax.training.run_config import is_run_directory, read_run_config
from fenerf_jax.training.tasks.parser import ParserTask
from fenerf_jax.training.tasks.registry import create_task


def load_model_at_step(run: os.PathLike[str] | str, step: int) -> StoredModel:
    """Returns the model in the checkpoint of `step`, of a generator's or an encoder's run."""
    path = resolve_path(run)
    if not is_run_directory(path):
        raise UserError(f"{path} is not a run directory, so it has no checkpoints.")
    config, _ = read_run_config(path)
    checkpoints = CheckpointManager(path, config.train)
    checkpoints.check_step_exists(step)
    task: Any = create_task(config)
    if isinstance(task, ParserTask):
        raise UserError(f"{path} is a parser's run; expected a generator's or an encoder's.")
    suppress_orbax_logging()
    if (state := checkpoints.restore_latest_valid(task.init_state(), [step])) is None:
        raise UserError(f"The checkpoint of step {step} cannot be read; choose another --step.")
    return task.to_stored_model(task.validate_restored_state(state))
