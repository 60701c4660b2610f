"""Checks this machine's precision against golden.npz, then times and profiles the paper's stages.

It ends within 5 minutes, and exits with 0 only if it is complete and every error is in its limit.
"""

import argparse
import collections
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import jobs
from benchmarks.timing import measure_median_seconds

_TIMEOUT_SECONDS = 295
# The resolution, samples and batch of each stage, and the baseline's number of micro-batches.
_STAGES = ((32, 24, 40, 1), (64, 48, 24, 2), (128, 48, 24, 8))


def check_precision(simulated_platform: str | None = None) -> bool:
    """Prints each error beside its limit. Returns whether all are within their limits."""
    import jax

    from benchmarks import parity
    from fenerf_jax.config.schema import ComputeConfig, GeneratorConfig
    from fenerf_jax.kernels.backend import get_backend_config
    from fenerf_jax.rendering.kernel_selection import select_field_backend
    from tests.tolerances import get_tolerance

    if simulated_platform:  # A CPU's native convolution is far too slow in 16 bits.
        backend = dataclasses.replace(
            get_backend_config(simulated_platform), native_convolution=False
        )
    else:
        backend = select_field_backend(jax.devices()[0], ComputeConfig(), GeneratorConfig())
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {backend}")
    checks, passed = dict(parity.CHECKS), True
    if backend.precision != "float32":
        checks["against float32"] = parity.compute_rounded_gradient_errors
    with ThreadPoolExecutor() as pool:  # The time goes into compiling.
        results = pool.map(lambda check: check(backend), checks.values())
    for title, errors in zip(checks, results, strict=True):
        for name, error in errors.items():
            limit = get_tolerance(name, backend.precision)
            passed &= error < limit
            status = "ok" if error < limit else "FAILED"
            print(f"{title + ', ' + name:<60}{error:9.1e} of {limit:.0e}  {status}")
    return passed


def time_baseline() -> list[float]:
    """Returns the seconds of the baseline's step in each stage, or nothing without CUDA."""
    import torch

    seconds = []
    for resolution, samples, batch, split in _STAGES if torch.cuda.is_available() else ():
        run_step = jobs.make_baseline_job("train", batch, resolution, samples // 2, split)
        run_step()
        seconds.append(measure_median_seconds(run_step, 3))
    return seconds


def report_stage(index: int, job: jobs.TrainingJob, baseline_seconds: list[float]) -> None:
    """Prints the stage's step time beside the baseline's, and its kernels' time by library."""
    from benchmarks.profiling import classify_kernel, profile_kernels

    job()
    seconds = measure_median_seconds(job, 7) / jobs.R1_CYCLE
    resolution, samples, batch, _ = _STAGES[index]
    line = f"Training step, {resolution} px x {samples}, batch {batch}: {1000 * seconds:.1f} ms"
    if baseline_seconds:
        reference = baseline_seconds[index]
        line += f"; baseline {1000 * reference:.0f} ms; {reference / seconds:.1f}x"
    print(line)
    by_library = collections.defaultdict(list)
    for name, kernel_seconds in profile_kernels(job):
        by_library[classify_kernel(name)].append(kernel_seconds)
    for library, times in sorted(by_library.items()):
        milliseconds, launches = 1000 * sum(times) / jobs.R1_CYCLE, len(times) / jobs.R1_CYCLE
        print(f"  {library:<14}{milliseconds:6.1f} ms in {launches:.0f} launches")


def check_jax(baseline_seconds: list[float]) -> bool:
    """Reports compile time, precision and each stage. Returns whether the precision passed."""
    stages = [jobs.TrainingJob("celebahq", i, stage[2]) for i, stage in enumerate(_STAGES)]
    print(f"The first stage compiles in {measure_median_seconds(stages[0].compile_step, 1):.1f} s.")
    with ThreadPoolExecutor() as pool:
        compilations = [pool.submit(job.compile_step) for job in stages[1:]]
        passed = check_precision()
    for compilation in compilations:
        compilation.result()
    for index, job in enumerate(stages):
        report_stage(index, job, baseline_seconds)
    return passed


def run_parts() -> int:
    """Runs each framework in its own process, so that each has all of the device's memory."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-u", "-m", "benchmarks.accelerator_check", "--part"]
        env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        exit_codes = [
            subprocess.run(
                [*command, part, f"{directory}/baseline.json"],
                timeout=deadline - time.monotonic(),
                env=env,
                check=False,
            ).returncode
            for part in ("baseline", "jax")
        ]
    return int(any(exit_codes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision-only", action="store_true")
    parser.add_argument("--simulate", choices=("gpu", "tpu"), help="check its rounding here")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.precision_only or options.simulate:
        return int(not check_precision(options.simulate))
    if not options.part:
        try:
            return run_parts()
        except subprocess.TimeoutExpired:
            sys.exit("Timed out. `--precision-only` and `benchmarks.speed` have no timeout.")
    part, baseline_path = options.part[0], Path(options.part[1])
    if part == "baseline":
        baseline_path.write_text(json.dumps(time_baseline()))
        return 0
    baseline_seconds = json.loads(baseline_path.read_text()) if baseline_path.exists() else []
    return int(not check_jax(baseline_seconds))


if __name__ == "__main__":
    sys.exit(main())
