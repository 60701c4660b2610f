"""Maps a function over the leading axis in chunks of one size, which bounds its memory.

Chunks are padded rather than shortened, so the function compiles once.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def map_in_chunks(function: Callable[[Any], Any], inputs: Any, chunk_size: int) -> Any:
    """Returns `function(inputs)` in a traced loop. Rows must not affect each other."""
    row_count = len(jax.tree.leaves(inputs)[0])
    if row_count <= chunk_size:
        return function(inputs)
    chunk_count = -(-row_count // max(chunk_size, 1))
    chunk_size = -(-row_count // chunk_count)  # the least padding for that number of chunks
    padded_count = chunk_count * chunk_size

    def split_chunks(x: Array) -> Array:
        if padded_count > row_count:
            x = jnp.concatenate([x, x[: padded_count - row_count]])
        return x.reshape(chunk_count, chunk_size, *x.shape[1:])

    outputs = jax.lax.map(function, jax.tree.map(split_chunks, inputs))
    return jax.tree.map(lambda y: y.reshape(padded_count, *y.shape[2:])[:row_count], outputs)


def vmap_in_chunks(function: Callable[[Any], Any], inputs: Any, chunk_size: int) -> Any:
    """Returns `vmap(function)(inputs)` in a traced loop."""
    if chunk_size <= 1:
        return jax.lax.map(function, inputs)
    return map_in_chunks(jax.vmap(function), inputs, chunk_size)


def iterate_host_chunks(
    function: Callable[[Any], Any],
    rows: Iterable[Any],
    chunk_size: int,
    copy_to_host: Callable[[Any], Any] = jax.device_get,
) -> Iterator[Any]:
    """Yields `function(chunk)` in host memory and without the padding, in a Python loop.

    Args:
        function: Usually jitted. The next chunk is dispatched before a result is yielded.
        rows: Pytrees of arrays, which are consumed lazily, or one array of rows.
    """

    def remove_padding(row_count: int, outputs: Any) -> Any:
        return jax.tree.map(lambda y: y[:row_count], copy_to_host(outputs))

    def pad_chunk(x: np.ndarray) -> np.ndarray:
        return np.resize(x, (chunk_size, *x.shape[1:]))

    pending = None
    for chunk in _split_rows(rows, chunk_size):
        dispatched = len(jax.tree.leaves(chunk)[0]), function(jax.tree.map(pad_chunk, chunk))
        if pending:
            yield remove_padding(*pending)
        pending = dispatched
    if pending:
        yield remove_padding(*pending)


def map_in_host_chunks(function: Callable[[Any], Any], rows: Iterable[Any], chunk_size: int) -> Any:
    """Returns the concatenated outputs of `iterate_host_chunks`."""
    outputs = iterate_host_chunks(function, rows, chunk_size)
    return jax.tree.map(lambda *chunks: np.concatenate(chunks), *outputs)


def _split_rows(rows: Iterable[Any], chunk_size: int) -> Iterator[Any]:
    if isinstance(rows, np.ndarray):  # An empty array is one chunk, so that outputs have shapes.
        return (rows[start : start + chunk_size] for start in range(0, len(rows) or 1, chunk_size))
    batches = itertools.batched(rows, chunk_size)
    return (jax.tree.map(lambda *leaves: np.stack(leaves), *batch) for batch in batches)
