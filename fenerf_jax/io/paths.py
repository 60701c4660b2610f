"""Local and remote paths, and the cache directory."""

import os
from pathlib import Path

from etils import epath

from fenerf_jax.utils.storage import make_path


def is_remote(path: os.PathLike[str] | str) -> bool:
    """Returns whether `path` is a URL, such as gs://bucket/run."""
    return "://" in os.fspath(path)


def resolve_path(path: os.PathLike[str] | str) -> epath.Path:
    """Returns a local path made absolute, with ~ expanded, or a remote path unchanged."""
    return make_path(path if is_remote(path) else Path(path).expanduser().resolve())


def get_cache_directory() -> Path:
    """Returns fenerf_jax under $XDG_CACHE_HOME, which defaults to ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fenerf_jax"
