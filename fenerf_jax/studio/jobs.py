"""Runs jobs in threads, and streams their events as newline-delimited JSON."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from fenerf_jax.errors import UserError
from fenerf_jax.studio.caches import MissingFileError
from fenerf_jax.studio.events import EventCallback, JsonObject

_MAX_CONCURRENT_JOBS = 8
_MAX_ERROR_LENGTH = 1000
_IDLE_SECONDS = 0.5

type Job = Callable[[EventCallback], JsonObject]


class _JobCancelledError(Exception):
    """The job's stream was closed, by the client or by the server's shutdown."""


class JobRunner:
    """Runs the jobs of one event loop."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_JOBS)
        self._queues: set[asyncio.Queue[JsonObject | None]] = set()
        self._last_job_time = time.monotonic()

    async def stream_events(self, job: Job) -> AsyncIterator[str]:
        """Runs `job` in a thread, and yields a JSON line for each event and then for its result.

        The result has the key "done". Closing the iterator cancels the job at its next event.
        """
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        events = asyncio.Queue[JsonObject | None]()

        def emit_event(event: JsonObject) -> None:
            if cancelled.is_set():
                raise _JobCancelledError
            loop.call_soon_threadsafe(events.put_nowait, event)

        self._queues.add(events)
        future = self._executor.submit(
            lambda: emit_event(_catch_errors(job, emit_event) | {"done": True})
        )
        try:
            while (event := await events.get()) is not None:
                yield json.dumps(event) + "\n"
                if "done" in event:
                    break
        finally:
            cancelled.set()
            future.cancel()
            self._last_job_time = time.monotonic()
            self._queues.discard(events)

    def close_streams(self) -> None:
        """Ends every stream without a result, so the page retries. Call it in the event loop."""
        for events in self._queues:
            events.put_nowait(None)

    def wait_until_idle(self) -> None:
        """Blocks until no job has run for _IDLE_SECONDS."""
        while self._queues or time.monotonic() < self._last_job_time + _IDLE_SECONDS:
            time.sleep(_IDLE_SECONDS / 5)


def _catch_errors(job: Job, on_event: EventCallback) -> JsonObject:
    """Returns the job's result, or {"error": message} if it raises."""
    try:
        return job(on_event)
    except _JobCancelledError:
        raise
    except MissingFileError as error:
        return {"error": str(error), "missing_file": error.key}
    except UserError as error:
        return {"error": str(error)[:_MAX_ERROR_LENGTH]}
    except Exception:
        logging.exception("A studio request failed.")
        return {"error": "Internal error; see the traceback in the studio's terminal."}
