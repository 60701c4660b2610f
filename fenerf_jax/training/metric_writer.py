"""Writes metrics.jsonl and the TensorBoard events."""

import json
import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.paths import is_remote

_UPLOAD_INTERVAL_SECONDS = 120  # In a bucket, each flush uploads the whole events file.


class _EventFile:
    """Writes in a thread and re-raises its errors. After one, SummaryWriter blocks forever."""

    def __init__(self, directory: epath.Path, purge_step: int) -> None:
        self._writer = EventsWriter(os.fspath(directory / "events"))
        self._flush_interval = _UPLOAD_INTERVAL_SECONDS if is_remote(directory) else 0
        self._next_flush_time = 0.0
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []
        # TensorBoard discards earlier files' events from this step on.
        self._write(purge_step, [Event(session_log=SessionLog(status=SessionLog.START))])

    def add(self, step: int, events: list[Event]) -> None:
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        self._pending.append(self._executor.submit(self._write, step, events))

    def close(self) -> None:
        self._pending.append(self._executor.submit(self._writer.close))
        self._executor.shutdown()
        for write in self._pending:
            write.result()

    def _write(self, step: int, events: list[Event]) -> None:
        for event in events:
            event.step, event.wall_time = step, time.time()
            self._writer.write_event(event)
        if time.monotonic() >= self._next_flush_time:
            self._writer.flush()
            self._next_flush_time = time.monotonic() + self._flush_interval


class MetricWriter:
    def __init__(self, directory: epath.Path, steps_done: int) -> None:
        """Drops what a killed job logged after `steps_done`, since those steps are run again."""
        self._path = directory / "metrics.jsonl"
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        self._lines = [line for line in lines if _parse_step(line) <= steps_done]
        write_atomic(self._path, b"".join(self._lines))
        self._events = _EventFile(directory, purge_step=steps_done + 1)

    def write_scalars(self, step: int, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        line = json.dumps({"step": step, **finite}).encode() + b"\n"
        if is_remote(self._path):  # An object cannot be appended to.
            self._lines.append(line)
            write_atomic(self._path, b"".join(self._lines))
        else:
            with open(self._path, "ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        self._events.add(step, [Event(summary=summary.scalar(*item)) for item in finite.items()])

    def write_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._events.add(step, [Event(summary=summary.image(name, image, dataformats="HWC"))])

    def close(self) -> None:
        self._events.close()


def _parse_step(line: bytes) -> float:
    """Returns the line's step, or infinity if the line is truncated."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf
