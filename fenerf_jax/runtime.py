"""Process-wide settings. They must be made before JAX first touches a device."""

import ctypes
import functools
import math
import os
import platform
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import compilation_cache

from fenerf_jax.io.paths import get_cache_directory, resolve_path

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_MIN_COMPILE_TIME_OPTION = "jax_persistent_cache_min_compile_time_secs"
_MAX_CPU_DEVICES = 8  # Each holds a copy of the weights and repeats the optimizer's work.


def configure(batches: Sequence[int] = (1,)) -> None:
    """Sets up the allocator, the compilation cache and the CPU devices.

    JAX settings that the user has made take precedence.

    Args:
        batches: The batch sizes that must divide among the CPU devices. If there are none, each
            core is a device.
    """
    _configure_malloc()
    _replace_corrupt_cache_entries()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        # A render's small programs each compile in under JAX's default 1 s, but they add up.
        if jax.config.values[_MIN_COMPILE_TIME_OPTION] == 1:
            jax.config.update(_MIN_COMPILE_TIME_OPTION, 0.05)
    has_device_flag = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not has_device_flag:
        jax.config.update("jax_num_cpu_devices", _count_cpu_devices(batches))


@functools.cache
def _replace_corrupt_cache_entries() -> None:
    """JAX neither writes entries atomically nor overwrites them, so a truncated one would stay."""
    read_entry = getattr(compilation_cache, "get_executable_and_time", None)
    if read_entry is None:  # JAX has no public hook, and a later release may drop this one.
        return

    def read_or_delete_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_entry(cache_key, *args, **kwargs)
        except Exception as error:  # zlib, zstd and XLA each raise their own type.
            settings = jax.config.values
            if isinstance(error, OSError) or settings["jax_raise_persistent_cache_errors"]:
                raise
            entry = resolve_path(settings["jax_compilation_cache_dir"]) / f"{cache_key}-cache"
            entry.unlink()
            return None, None  # a cache miss, so JAX compiles and writes the entry again

    compilation_cache.get_executable_and_time = read_or_delete_entry


def _count_cpu_devices(batches: Sequence[int]) -> int:
    """Returns a device count. Sharding the batch over cores beats splitting each small op."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    common_divisor = math.gcd(*batches)
    return max(
        n for n in range(1, min(cores or 1, _MAX_CPU_DEVICES) + 1) if common_divisor % n == 0
    )


def release_freed_memory() -> None:
    """Returns freed memory to the system, for when later work needs blocks of other sizes."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _configure_malloc() -> None:
    """Stops glibc from unmapping a step's scratch memory, only to fault it in on the next."""
    if _HAS_GLIBC:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(arena_max, 1)  # A thread's own arena would map each block over 64 MB anew.
