"""The server's caches. The page holds all durable state, so any entry may be evicted."""

import collections
import contextlib
import secrets
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from fenerf_jax.errors import UserError
from fenerf_jax.studio.requests import UploadedFile

_MAX_STORED_BYTES = 2**29
_MAX_NAME_LENGTH = 200


class MissingFileError(UserError):
    """The file is not in the store. The page reacts by uploading its copy and retrying."""

    def __init__(self, key: str) -> None:
        super().__init__("A file is not in the studio's cache; open it again.")
        self.key = key


class LruCache[Value]:
    """A thread-safe cache that evicts the least recently used entry."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries = collections.OrderedDict[Hashable, Value]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Returns the value of `key`. On a miss, it calls `compute` without holding the lock."""
        if (value := self.get(key)) is None:
            value = compute()
            with self._lock:
                self._entries[key] = value
                if len(self._entries) > self._capacity:
                    self._entries.popitem(last=False)
        return value


class FileStore:
    """Uploaded files, under generated names in a private temporary directory."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(
            prefix="fenerf-studio-", ignore_cleanup_errors=True
        )
        self.directory = Path(self._directory.name).resolve()
        self._paths = collections.OrderedDict[str, Path]()
        self._lock = threading.Lock()

    def add_file(self, key: str, content: bytes) -> None:
        """Stores `content`, and evicts the least recently used files over the size limit."""
        with self._lock:
            if key in self._paths:
                return
            (path := self.directory / secrets.token_hex(16)).write_bytes(content)
            self._paths[key] = path
            while sum(x.stat().st_size for x in self._paths.values()) > _MAX_STORED_BYTES:
                self._paths.popitem(last=False)[1].unlink()

    @contextlib.contextmanager
    def use_files(self, *files: UploadedFile) -> Iterator[list[Path]]:
        """Yields each file's path. In a UserError's message, the paths become the files' names."""
        paths = [self._get_path(file.key) for file in files]
        try:
            yield paths
        except UserError as error:
            message = str(error)
            for path, file in zip(paths, files, strict=True):
                message = message.replace(str(path), file.name[:_MAX_NAME_LENGTH])
            raise UserError(message) from error

    def close(self) -> None:
        """Deletes the directory."""
        self._directory.cleanup()

    def _get_path(self, key: str) -> Path:
        with self._lock:
            if key not in self._paths:
                raise MissingFileError(key)
            self._paths.move_to_end(key)
            return self._paths[key]
