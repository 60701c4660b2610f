"""Benchmark utilities: timing, peak memory, and subprocess isolation."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """Returns the median wall time of `repeats` calls of `function`."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def get_peak_memory() -> int:
    """Returns the peak bytes in use on JAX's accelerator, or else the process's peak RSS."""
    device_stats = sys.modules["jax"].devices()[0].memory_stats() if "jax" in sys.modules else None
    if device_stats and device_stats.get("peak_bytes_in_use"):
        return device_stats["peak_bytes_in_use"]
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def run_in_subprocess(*arguments: str, deadline: float | None = None, **env: str) -> str:
    """Runs Python and returns its last line of output. `deadline` is a `time.monotonic()`."""
    process = subprocess.run(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=None if deadline is None else max(deadline - time.monotonic(), 0),
        env={**os.environ, **env, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    return process.stdout.strip().rpartition("\n")[2]
