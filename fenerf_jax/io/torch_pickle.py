"""Reads a file from `torch.save` without PyTorch, and without running any code that it names."""

import collections
import functools
import math
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fenerf_jax.errors import UserError

MAX_BYTES = 2**32

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    "torch.LongStorage": "<i8",
}


class PickleStub:
    """Replaces an unpickled object. It has the object's attributes, but none of its methods."""

    class_name = ""


def read_torch_file(path: Path, classes: Collection[str]) -> Any:
    """Returns the saved value, with its tensors as NumPy arrays.

    Args:
        classes: The qualified names of the classes that may occur. Their instances become
            `PickleStub`s, and any other class or function raises `UserError`.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        return _read_zip_format(path, classes) if is_zip else _read_legacy_format(path, classes)
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path} is truncated, or was not written by torch.save.") from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{path} unpacks to {size:,} bytes; expected at most {MAX_BYTES >> 30} GiB."
        )


def _read_zip_format(path: Path, classes: Collection[str]) -> Any:
    """Reads the format of PyTorch 1.6 and later: one pickle, and an entry for each storage."""
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        (name,) = (x for x in archive.namelist() if x.endswith("/data.pkl"))

        def read_storage(key: str, dtype: str, _: int) -> np.ndarray:
            return np.frombuffer(archive.read(f"{name.removesuffix('.pkl')}/{key}"), dtype)

        with archive.open(name) as file:
            return _RestrictedUnpickler(file, path, classes, read_storage).load()


def _read_legacy_format(path: Path, classes: Collection[str]) -> Any:
    """Reads the format before PyTorch 1.6: five pickles, then the data of their storages."""
    storages: dict[str, np.ndarray] = {}
    remaining_bytes = path.stat().st_size
    _check_size(path, remaining_bytes)

    def allocate_storage(key: str, dtype: str, size: int) -> np.ndarray:
        nonlocal remaining_bytes
        remaining_bytes -= size * np.dtype(dtype).itemsize
        if remaining_bytes < 0:  # The file cannot hold this much data.
            raise EOFError
        return storages.setdefault(key, np.zeros(size, dtype))

    with path.open("rb") as file:
        make_unpickler = functools.partial(_RestrictedUnpickler, file, path, classes)
        pickles = (make_unpickler(allocate_storage).load() for _ in range(5))
        if next(pickles) != _MAGIC_NUMBER:
            raise ValueError(path)
        *_, content, storage_keys = pickles
        for key in storage_keys:
            file.read(8)  # Skip the element count, which the pickle also gives.
            if file.readinto(storages[key].data) != storages[key].nbytes:
                raise EOFError
    return content


def get_named_parameters(module: PickleStub) -> dict[str, np.ndarray]:
    """Returns the parameters by name, in the order of `torch.nn.Module.named_parameters`."""
    visited_ids = set()

    def iterate_parameters(module: PickleStub, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
        if id(module) not in visited_ids:
            visited_ids.add(id(module))
            parameters, children = vars(module)["_parameters"], vars(module)["_modules"]
            yield from ((prefix + name, x) for name, x in parameters.items() if x is not None)
            for name, child in children.items():
                yield from iterate_parameters(child, f"{prefix}{name}.")

    return dict(iterate_parameters(module, ""))


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only a fixed set of safe globals, and stubs for the allowed classes."""

    def __init__(
        self,
        file: IO[bytes],
        path: Path,
        classes: Collection[str],
        get_storage: Callable[[str, str, int], np.ndarray],
    ) -> None:
        super().__init__(file)
        self._path, self._classes = path, classes
        self._get_storage = functools.cache(get_storage)  # Tensors may share a storage.

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on a global, so each one is immutable or created here.
        safe_globals = {
            "collections.OrderedDict": collections.OrderedDict,
            "__builtin__.set": set,
            "builtins.set": set,
            "torch.device": lambda *_: None,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v2": lambda *layout: _rebuild_tensor(*layout[:4]),
            **_STORAGE_DTYPES,
        }
        if (qualified_name := f"{module}.{name}") in safe_globals:
            return safe_globals[qualified_name]
        if qualified_name in self._classes:
            return type("PickleStub", (PickleStub,), {"class_name": qualified_name})
        raise UserError(
            f"{self._path} names {qualified_name[:100]!r}; expected tensors and known classes. "
            "It was not loaded, and none of its code was run."
        )

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        _, dtype, key, _, size, *_ = persistent_id
        if dtype not in _STORAGE_DTYPES.values():
            raise ValueError(dtype)
        return self._get_storage(key, dtype, size)


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    """Returns a strided view of `storage`. `offset` and `strides` count elements."""
    if math.prod(shape) > storage.size:
        raise ValueError(shape)
    # This constructor, unlike `as_strided`, checks that the view lies within its buffer.
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.data, offset * storage.itemsize, byte_strides)
