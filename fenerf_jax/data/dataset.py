"""The dataset cache: a TFDS builder prepares examples once, and `Records` memory-maps them."""

import contextlib
import fcntl
import io
import itertools
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from fenerf_jax.class_sets import MIRRORED_IDS
from fenerf_jax.data.error_collector import ErrorCollector
from fenerf_jax.data.examples import Example
from fenerf_jax.data.sources import DataSource
from fenerf_jax.errors import UserError
from fenerf_jax.io.paths import get_cache_directory, is_remote, resolve_path
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.storage import make_path

_MAX_SPLIT_BYTES = 2**26
_RECORDS_FILE = "records.raw"
_SKIPPED_FILE = "skipped.txt"


class Records:
    """Prepared examples, memory-mapped from a file of fixed-size uncompressed records.

    Each example is followed by its mirror image. A batch is then one copy per field, without the
    GIL; decompressing, decoding or mirroring while reading each cost more than that copy.
    """

    def __init__(self, path: epath.Path, count: int, resolution: int) -> None:
        shape = (resolution, resolution)
        dtype = np.dtype([("photo", np.uint8, (*shape, 3)), ("mask", np.uint8, shape)])
        expected_size = 2 * count * dtype.itemsize
        actual_size = path.stat().length if path.exists() else 0
        if actual_size != expected_size:
            raise UserError(
                f"{path} has {actual_size} bytes; expected {expected_size}. "
                f"Delete {path.parent} to prepare the data again."
            )
        with open(path, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._array = np.frombuffer(self._mapping, dtype)

    def __len__(self) -> int:
        return len(self._array) // 2

    def read_batch(self, indices: np.ndarray, flips: np.ndarray | bool = False) -> Example:
        """Returns a writable copy of the examples at `indices`, stacked.

        Where `flips` is true, the example is mirrored and its left and right labels are swapped.
        """
        rows, record_size = 2 * indices + flips, self._array.itemsize
        # Request uncached records all at once. Page faults would read them one after another.
        for offset in (rows * record_size).tolist():
            misalignment = offset % mmap.PAGESIZE
            self._mapping.madvise(
                mmap.MADV_WILLNEED, offset - misalignment, record_size + misalignment
            )
        batch = Example(*(self._array[name][rows] for name in Example._fields))
        # Unmap the pages, so that resident memory stays flat. They remain in the page cache.
        self._mapping.madvise(mmap.MADV_DONTNEED)
        return batch


class _RawExampleWriter(tfds.core.ExampleWriter):
    """Appends every shard, in order, to the one file that `Records` maps."""

    def __init__(self, info: tfds.core.DatasetInfo) -> None:
        super().__init__(info.file_format)
        self._features = info.features

    def write(self, path: epath.PathLike, examples: Iterable[tuple[int, bytes]]) -> None:
        with open(make_path(path).with_name(_RECORDS_FILE), "ab") as file:
            for _, serialized in examples:
                photo, mask = Example(**self._features.deserialize_example_np(serialized))
                mirrored = photo[:, ::-1], MIRRORED_IDS.take(mask[:, ::-1])
                file.writelines(map(np.ascontiguousarray, (photo, mask, *mirrored)))


class FenerfFaces(tfds.core.GeneratorBasedBuilder):
    """Builds the cache of a source. The class name and VERSION are part of the cache's path."""

    VERSION = tfds.core.Version("3.0.0")

    def __init__(self, source: DataSource, data_dir: os.PathLike[str]) -> None:
        self.source, self.error_collector = source, ErrorCollector(len(source))
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        def make_feature(*channels: int) -> tfds.features.Tensor:
            shape = (self.source.size, self.source.size, *channels)
            return tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")

        features = tfds.features.FeaturesDict({"photo": make_feature(3), "mask": make_feature()})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _example_writer(self) -> tfds.core.ExampleWriter:
        return _RawExampleWriter(self.info)

    def _get_split_lengths(self) -> dict[str, int | None]:
        """Returns each split's number of examples. The last is None, and takes the remainder.

        Splits are small because TFDS buffers each in memory, and imports TensorFlow above 1 GB.
        No split may be empty, even if the maximum number of unreadable pairs is skipped.
        """
        length = max(_MAX_SPLIT_BYTES // (4 * self.source.size**2), 1)
        starts = range(0, len(self.source) - self.error_collector.max_unreadable, length)
        return {f"part{start:07d}": None if start == starts[-1] else length for start in starts}

    def _split_generators(self, dl_manager: object) -> dict[str, Any]:
        read_example = self.source.__getitem__
        examples = self.error_collector.iter_valid(read_example, "Preparing", fail_fast=True)
        lengths = self._get_split_lengths()
        return {name: self._generate_examples(examples, length) for name, length in lengths.items()}

    def _generate_examples(
        self, examples: Iterator[Example], length: int | None
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(example._asdict() for example in itertools.islice(examples, length))


def prepare_dataset(source: DataSource, cache: str = "") -> Records:
    """Returns the source's examples, preparing them unless its fingerprint is already cached.

    Args:
        cache: A local directory, or "" for the user's cache directory.
    """
    if is_remote(cache):
        raise UserError(
            f"data.cache is {cache}; expected a local directory, since it is memory-mapped."
        )
    tfds.disable_progress_bar()
    directory = resolve_path(cache or get_cache_directory() / "datasets") / source.fingerprint
    skipped_path = directory / _SKIPPED_FILE
    # Of the hosts that share a disk, the first to get the lock prepares the data for all.
    with _lock_directory(directory), contextlib.redirect_stdout(io.StringIO()):
        builder = FenerfFaces(source, directory)
        download_config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download_config)
        if builder.error_collector.errors_by_kind:
            skipped_path.write_text(builder.error_collector.format_skipped())
    if skipped_path.exists():
        print_message(skipped_path.read_text())
    count = builder.info.splits.total_num_examples
    return Records(builder.data_path / _RECORDS_FILE, count, source.size)


def get_preview_examples(records: Records, count: int) -> Example:
    """Returns a batch of `count` evenly spaced examples, the same on every call."""
    return records.read_batch(np.linspace(0, len(records) - 1, count, dtype=int))


@contextlib.contextmanager
def _lock_directory(directory: epath.Path) -> Iterator[None]:
    """Creates `directory`, and blocks until this process holds its exclusive lock."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / ".lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
