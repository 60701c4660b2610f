"""Feature statistics and class fractions of the real faces, cached on disk."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from PIL import Image

from fenerf_jax import distributed
from fenerf_jax.class_sets import CLASS_NAMES, compute_class_fractions, remove_background
from fenerf_jax.data.error_collector import ErrorCollector
from fenerf_jax.data.layouts import compute_digest
from fenerf_jax.data.sources import DataSource
from fenerf_jax.errors import UserError
from fenerf_jax.evaluation.features import FeatureExtractor
from fenerf_jax.evaluation.fid import FeatureStatistics, compute_feature_statistics
from fenerf_jax.evaluation.protocol import EvaluationProtocol
from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.paths import get_cache_directory, resolve_path
from fenerf_jax.io.tensors import encode_tensors, read_tensors
from fenerf_jax.utils.console import print_message

_CACHE_VERSION = 1


class ReferenceStatistics(NamedTuple):
    """The statistics of a dataset under one protocol."""

    statistics: FeatureStatistics
    class_fractions: np.ndarray  # [19], averaged over the masks


def get_source_resolution(protocol: EvaluationProtocol) -> int:
    """Returns the resolution at which real faces are read and masked.

    Small ones are masked at twice their size, which gives soft outlines as in training.
    """
    return protocol.size * (2 if protocol.size < 128 else 1)


def check_real_count(count: int) -> None:
    """Raises `UserError` if `count` real faces are too few for a covariance."""
    if count < 2:
        raise UserError(f"The number of real faces is {count}; evaluation needs at least 2.")


def load_reference_statistics(
    source: DataSource, protocol: EvaluationProtocol, extractor: FeatureExtractor
) -> ReferenceStatistics:
    """Returns the statistics of `source` from the cache, computing them first if necessary."""
    count = min(protocol.real_count or len(source), len(source))
    check_real_count(count)
    settings = (count, protocol.size, protocol.jpeg, protocol.background, extractor.name)
    digest = compute_digest(source.fingerprint, (*settings, extractor.digest, _CACHE_VERSION))
    path = resolve_path(get_cache_directory() / "statistics" / f"{digest}.safetensors")
    with contextlib.suppress(UserError):
        return _read_cache(path)
    _write_cache(path, _compute_reference_statistics(source, count, protocol, extractor))
    return _read_cache(path)  # so that results are identical with and without a cache hit


def _compute_reference_statistics(
    source: DataSource, count: int, protocol: EvaluationProtocol, extractor: FeatureExtractor
) -> ReferenceStatistics:
    """Returns the statistics of `count` evenly spaced examples of `source`."""
    error_collector = ErrorCollector(count)
    examples = error_collector.iter_valid(
        lambda index: source[index * len(source) // count], "Real", fail_fast=True
    )
    class_fraction_sum = np.zeros(len(CLASS_NAMES))

    def iterate_images() -> Iterator[np.ndarray]:
        for photo, mask in examples:
            class_fraction_sum[:] += compute_class_fractions(mask)
            image = remove_background(photo, mask) if protocol.background == "black" else photo
            downsampled = Image.fromarray(image).reduce(len(image) // protocol.size)
            yield protocol.apply_compression(np.asarray(downsampled))

    # Local devices only: another host may have had a cache hit, and would not take part.
    mesh = distributed.make_device_mesh(jax.local_devices())
    statistics = compute_feature_statistics(extractor(mesh, protocol.size, iterate_images()))
    if error_collector.errors_by_kind:
        print_message(error_collector.format_skipped(), to_stderr=True)
    return ReferenceStatistics(statistics, class_fraction_sum / statistics.size)


def _write_cache(path: epath.Path, reference: ReferenceStatistics) -> None:
    arrays = reference.statistics._asdict() | {"class_shares": reference.class_fractions}
    header = {"size": arrays.pop("size")}
    write_atomic(path, encode_tensors("statistics", _CACHE_VERSION, header, arrays))


def _read_cache(path: epath.Path) -> ReferenceStatistics:
    header, arrays = read_tensors(path, "statistics", _CACHE_VERSION)
    class_fractions = arrays.pop("class_shares")
    return ReferenceStatistics(FeatureStatistics(header["size"], **arrays), class_fractions)
