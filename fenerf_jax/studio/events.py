"""The JSON that jobs send to the page."""

import base64
import itertools
from collections.abc import Callable
from typing import Any

type JsonObject = dict[str, Any]
type EventCallback = Callable[[JsonObject], None]  # Sends an event; raises on cancellation.


def make_step_callback(
    on_event: EventCallback, step_count: int, stage_index: int = 0, stage_count: int = 1
) -> Callable[[object], None]:
    """Returns a callback that emits the progress after each of a stage's `step_count` steps."""
    completed_counts = itertools.count(1)

    def on_step(_: object) -> None:
        fraction = min(next(completed_counts) / max(step_count, 1), 1)
        on_event({"progress": (stage_index + fraction) / stage_count})

    return on_step


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
