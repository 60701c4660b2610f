"""The one rule for replacing files, which every command and every public writer follows.

An input is never replaced. Another existing file is replaced only if it is an unmodified output of
this package, or with `force`. Outputs are recognized by records in the cache directory, so a lost
record can cause a refusal but never an overwrite.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from etils import epath

from fenerf_jax.errors import UserError
from fenerf_jax.io.atomic import open_atomic, write_atomic
from fenerf_jax.io.paths import get_cache_directory, is_remote, resolve_path

type PathLike = os.PathLike[str] | str


class OutputExistsError(UserError):
    """A file is in the way of an output, and may not be replaced."""


@dataclass(frozen=True)
class OutputGuard:
    """Checks, writes and records the outputs of one job.

    Attributes:
        inputs: The files that the job reads.
        force: Whether files other than `inputs` may be replaced, whatever their origin.
        subject: What the outputs are of, such as a photo's path. A directory or a .safetensors
            file may hold long work, so only an output of the same subject replaces it.
        settings: Any other values that the outputs depend on, for `is_up_to_date`.
    """

    inputs: Sequence[PathLike] = ()
    force: bool = False
    subject: Any = None
    settings: Any = None

    def check(self, *paths: PathLike) -> None:
        """Raises `OutputExistsError` unless each of `paths` may be written."""
        for path in map(resolve_path, paths):
            if not path.exists():
                continue
            if any(_contains(path, resolve_path(source)) for source in self.inputs):
                role = "contains an input" if path.is_dir() else "is an input"
                raise OutputExistsError(f"{path} {role} of this command; choose another output.")
            # Not even `force` deletes a directory of other files.
            if (path.is_dir() or not self.force) and (cause := self._find_conflict(path)):
                hint = "remove it" if path.is_dir() else "add --force (force=True in Python)"
                raise OutputExistsError(
                    f"{path} already exists, and {cause}; choose another output, or {hint}."
                )

    def is_up_to_date(self, path: PathLike) -> bool:
        """Returns whether `path` is an unmodified output of the same inputs and settings."""
        output = resolve_path(path)
        return output.exists() and _read_record(output).get("job") == self._compute_job_digest()

    def write(self, path: PathLike, content: bytes) -> None:
        """Checks `path`, and writes it atomically."""
        self.check(path)
        write_atomic(resolve_path(path), content)
        self.record(path)

    @contextlib.contextmanager
    def open(self, path: PathLike) -> Iterator[BinaryIO]:
        """Yields a temporary local file, which replaces `path` unless the block raises."""
        self.check(path)
        with open_atomic(resolve_path(path)) as file:
            yield file
            self.check(path)  # The block may have taken minutes.
        self.record(path)

    def record(self, path: PathLike) -> None:
        """Marks a file or directory, as it is now, as an output of this job."""
        path = resolve_path(path)
        record = {
            "content": _compute_content_digest(path),
            "subject": _compute_digest(self.subject),
            "job": self._compute_job_digest(),
        }
        with contextlib.suppress(OSError):  # A read-only cache must not fail the command.
            write_atomic(_get_record_path(path), json.dumps(record).encode())

    def _find_conflict(self, path: epath.Path) -> str | None:
        if not (record := _read_record(path)):
            return "is not an unmodified output of fenerf_jax"
        is_other_subject = record.get("subject") != _compute_digest(self.subject)
        if is_other_subject and (path.is_dir() or path.suffix.lower() == ".safetensors"):
            return "was made from other inputs"
        return None

    def _compute_job_digest(self) -> str:
        paths = map(resolve_path, self.inputs)
        versions = [(path, _get_version(path)) for path in paths if path.exists()]
        return _compute_digest([versions, self.subject, self.settings])


def _contains(path: epath.Path, source: epath.Path) -> bool:
    """Returns whether `source` is `path`, or lies under it."""
    if is_remote(path) or is_remote(source) or not source.exists():
        return path == source
    return os.path.samefile(path, source) or source.is_relative_to(path)


def _read_record(path: epath.Path) -> dict[str, str]:
    """Returns the record of `path`, which is empty unless it is an unmodified output."""
    try:
        record: dict[str, str] = json.loads(_get_record_path(path).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if record.get("content") == _compute_content_digest(path) else {}


def _get_record_path(path: epath.Path) -> Path:
    digest = _compute_digest(path)
    return get_cache_directory() / "outputs" / digest[:2] / digest[2:]


def _compute_content_digest(path: epath.Path) -> str:
    """Returns a hash of a file's bytes, or of the names and versions of a directory's files."""
    if path.is_dir():
        return _compute_digest([(x, _get_version(x)) for x in sorted(Path(path).rglob("*"))])
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _get_version(path: Path | epath.Path) -> tuple[int, ...]:
    """Returns the size and modification time."""
    if is_remote(path):
        remote_status = resolve_path(path).stat()
        return remote_status.length, remote_status.mtime
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:32]
