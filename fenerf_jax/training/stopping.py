"""Decides after which step a job ends early. All hosts reach the same decision."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import jax
from jaxtyping import Array

TIME_LIMIT = "train.minutes"

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopController:
    """Collects this host's reasons to stop: a signal, the time limit or an error.

    Attributes:
        error: Set by `request_abort`. The loop raises it after saving a checkpoint.
    """

    def __init__(self, minutes: float, start_time: float) -> None:
        """`minutes` count from `start_time`, a `time.monotonic()`. 0 sets no limit."""
        self._deadline = start_time + 60 * minutes if minutes else float("inf")
        self._signal_name: str | None = None
        self._pending_flags: collections.deque[Array] = collections.deque()
        self.error: Exception | None = None

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """A second Ctrl-C exits at once. A second SIGTERM does not, since schedulers repeat it."""

        def record_signal(number: int, _: object) -> None:
            self._signal_name = signal.Signals(number).name
            if number == signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)

        signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, record_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def request_abort(self, error: Exception) -> None:
        """Makes all hosts stop and save. Only the first error is kept."""
        self.error = self.error or error

    @property
    def reason(self) -> str | None:
        """Why this host requests a stop, or None if it does not."""
        if self.error:
            return "an error"
        return self._signal_name or (TIME_LIMIT if time.monotonic() > self._deadline else None)

    def should_stop(self, stop_flag: Array) -> bool:
        """Queues the latest step's all-reduced `stop_flag`, and blocks on the previous one.

        So the devices always have a step queued, and the host is at most one step ahead of them.
        """
        self._pending_flags.append(stop_flag)
        previous_flag = self._pending_flags.popleft() if len(self._pending_flags) > 1 else None
        if jax.process_count() > 1:
            return bool(previous_flag)
        jax.block_until_ready(previous_flag)
        return self.reason is not None
