"""The Fréchet distance (Heusel et al., 2017) and the kernel distance (Bińkowski et al., 2018)."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

MAX_KID_SAMPLES = 10_000  # KID uses only the first samples of each set, which bounds memory.
_BLOCK_SIZE = 512  # rows in one matrix product


class FeatureStatistics(NamedTuple):
    """A summary of a set of feature vectors. The field names are keys of cached files."""

    size: int  # the number of vectors
    mean: np.ndarray
    covariance: np.ndarray
    rows: np.ndarray  # the first `MAX_KID_SAMPLES` vectors


def compute_feature_statistics(batches: Iterable[np.ndarray]) -> FeatureStatistics:
    """Returns the statistics of a stream of feature batches [B, F], accumulated in float64."""
    count, feature_sum, outer_product_sum = 0, np.zeros(1), np.zeros(1)
    first_blocks: list[np.ndarray] = []
    for block in _merge_batches(batches):
        if count < MAX_KID_SAMPLES:
            first_blocks.append(block[: MAX_KID_SAMPLES - count])
        features = block.astype(np.float64)
        count += len(features)
        feature_sum = feature_sum + features.sum(0)
        outer_product_sum = outer_product_sum + features.T @ features
    mean = feature_sum / count
    covariance = (outer_product_sum - count * np.outer(mean, mean)) / (count - 1)
    return FeatureStatistics(count, mean, covariance, np.concatenate(first_blocks))


def compute_frechet_distance(a: FeatureStatistics, b: FeatureStatistics) -> float:
    """Returns |mean_a - mean_b|^2 + trace(C_a + C_b - 2 sqrt(C_a C_b)), for covariances C."""
    # C_a C_b has the eigenvalues of a symmetric matrix, which stay real even at deficient rank.
    eigenvalues, eigenvectors = np.linalg.eigh(a.covariance.astype(np.float64))
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ b.covariance @ root).clip(0)).sum()
    trace_term = eigenvalues.sum() + b.covariance.trace(dtype=np.float64) - 2 * cross_trace
    return float(np.square(a.mean - b.mean).sum() + trace_term)


def compute_kernel_distance(a: FeatureStatistics, b: FeatureStatistics) -> float:
    """Returns the unbiased squared MMD under the kernel (x . y / F + 1)^3, for F features.

    It uses all pairs, which is the limit of the customary mean over random subsets.
    """
    cross_mean = _sum_kernel_over_pairs(a.rows, b.rows) / (len(a.rows) * len(b.rows))
    return _compute_within_set_mean(a.rows) + _compute_within_set_mean(b.rows) - 2 * cross_mean


def _compute_within_set_mean(x: np.ndarray) -> float:
    """Returns the mean of the kernel over all pairs of distinct rows of `x`."""
    diagonal_sum = _sum_kernel(np.square(x).sum(1), x.shape[1])
    return (_sum_kernel_over_pairs(x, x) - diagonal_sum) / (len(x) * (len(x) - 1))


def _sum_kernel_over_pairs(x: np.ndarray, y: np.ndarray) -> float:
    starts = range(0, len(x), _BLOCK_SIZE)
    return sum(_sum_kernel(x[start : start + _BLOCK_SIZE] @ y.T, x.shape[1]) for start in starts)


def _sum_kernel(dot_products: np.ndarray, feature_count: int) -> float:
    base = dot_products.astype(np.float64) / feature_count + 1
    return float(np.vdot(base * base, base))


def _merge_batches(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields blocks of about `_BLOCK_SIZE` rows, since each costs a pass over the covariance."""
    pending: list[np.ndarray] = []
    for batch in batches:
        pending.append(batch)
        if sum(map(len, pending)) >= _BLOCK_SIZE:
            yield np.concatenate(pending)
            pending = []
    if pending:
        yield np.concatenate(pending)
