"""A lazy parallel map for image files. Threads suffice: Pillow and NumPy release the GIL."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_WORKER_COUNT = min(os.cpu_count() or 1, 16)
_MAX_PENDING = 4 * _WORKER_COUNT


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yields `function(item)` in order. Read-ahead is bounded, and so is memory."""
    # `Executor.map` consumes all items at once; its `buffersize` requires Python 3.14.
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(_WORKER_COUNT) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _MAX_PENDING:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
