"""Atomic writes, which leave either the complete new file or the old one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fenerf_jax.io.paths import is_remote
from fenerf_jax.utils.storage import make_path


@contextlib.contextmanager
def open_atomic(path: os.PathLike[str] | str) -> Iterator[BinaryIO]:
    """Yields a temporary local file, which replaces `path` unless the block raises."""
    final_path = Path(path).expanduser()
    final_path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, so that processes which write one path do not share a file.
    temporary_path = final_path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(final_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: os.PathLike[str] | str, content: bytes) -> None:
    """Writes `content` to a local file or to an object in a bucket."""
    if is_remote(path):
        make_path(path).write_bytes(content)  # An object appears only once it is complete.
        return
    with open_atomic(path) as file:
        file.write(content)
