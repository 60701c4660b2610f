"""Keeps each model of a run that saved faces may refer to, since training replaces the latest."""

import contextlib
import hashlib

import jax
import numpy as np
from etils import epath

from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.model_file import StoredModel, encode_model
from fenerf_jax.io.tensors import MODEL_FILENAME
from fenerf_jax.utils.storage import translate_storage_errors
from fenerf_jax.utils.typing import Params


def compute_fingerprint(params: Params) -> str:
    """Returns a hash of a generator's weights. Saved faces store it, so it must never change."""
    digest = hashlib.sha256()
    for path, weights in jax.tree.leaves_with_path(params):
        if path[-1].key != "grid":  # The grid is large, and the other weights identify a model.
            digest.update(np.ascontiguousarray(weights, "<f4").data)
    return digest.hexdigest()[:16]


def is_run_model(path: epath.Path) -> bool:
    """Returns whether `path` is the model file that a run's training replaces."""
    return path.name == MODEL_FILENAME and (path.parent / "config.json").exists()


def find_archived_model(path: epath.Path, fingerprint: str) -> epath.Path | None:
    """Returns the earlier version of the model file `path` that has `fingerprint`, if any."""
    if not fingerprint.isalnum():  # It comes from a face file.
        return None
    archive_path = _get_archive_path(path, fingerprint)
    return archive_path if archive_path.exists() else None


def archive_model(path: epath.Path, model: StoredModel) -> None:
    """Stores `model`, which was read from the run's model file `path`, unless it is stored."""
    archive_path = _get_archive_path(path, compute_fingerprint(model.params))
    if not archive_path.exists():
        write_atomic(archive_path, encode_model(model))


def try_archive_model(path: epath.Path, model: StoredModel) -> None:
    """Archives a run's model if the run is writable. If not, its next training job does."""
    with contextlib.suppress(OSError), translate_storage_errors():
        if is_run_model(path):
            archive_model(path, model)


def _get_archive_path(path: epath.Path, fingerprint: str) -> epath.Path:
    return path.parent / "models" / f"{fingerprint}.safetensors"
