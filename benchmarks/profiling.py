"""Counts a compiled program's kernels, and sums a GPU profile by kernel."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

_LAUNCH = re.compile(r" (fusion|custom-call|copy|sort)\(")
_LIBRARIES = {  # substrings of a kernel's name or of a custom call's target, in order of priority
    "Hopper kernel": ("mosaic",),
    "cuDNN": ("cudnn", "fprop", "dgrad", "wgrad", "convolve", "nchwToNhwc", "nhwcToNchw"),
    "cuBLAS": ("cublas", "nvjet", "gemm", "gemv", "cutlass"),
}


def classify_kernel(name: str) -> str:
    """Returns the library that a kernel belongs to."""
    matches = (library for library, marks in _LIBRARIES.items() if any(x in name for x in marks))
    return next(matches, "XLA")


def count_kernels(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """Returns the number of kernel calls in the program, by library. A loop's body counts once."""
    text = compiled.as_text() or ""
    fused_computations = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", text))
    counts: collections.Counter[str] = collections.Counter()
    for name, body in re.findall(r"^(?:ENTRY )?(%[\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S):
        for line in [] if name in fused_computations else filter(_LAUNCH.search, body.split("\n")):
            counts[classify_kernel("".join(re.findall(r'custom_call_target="(.*?)"', line)))] += 1
    return counts


def profile_kernels(run: Callable[[], object]) -> list[tuple[str, float]]:
    """Returns the name and seconds of each kernel that `run` launches on a GPU."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.pb"))))
    return [
        (event.name, event.duration_ns / 1e9)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
