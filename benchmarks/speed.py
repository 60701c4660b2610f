"""Measures each feature's time and memory through the API and the CLI, against PyTorch.

Each measurement runs in its own process with its own cache directory. Benchmarks whose inputs are
not given are skipped; the full-size ones need no inputs.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import jobs
from benchmarks.timing import get_peak_memory, measure_median_seconds, run_in_subprocess

_FIELD_MACS = 671_000  # Multiply-adds per sample at full size.
_DISCRIMINATOR_WIDTHS = {
    128: 64,
    64: 128,
    32: 256,
    16: 400,
    8: 400,
    4: 400,
    2: 400,
}  # By resolution.
# The paper's stages, as (resolution, samples per ray, backward fraction).
_STAGES = ((32, 24, 1 / 6), (64, 48, 1 / 20), (128, 48, 1 / 32))
_COLUMNS = (
    "API, warm",
    "Baseline",
    "Ratio",
    "Matmul fraction",
    "API, cold",
    "Command, cold",
    "Command, warm",
    "Peak",
)


class Benchmark(NamedTuple):
    """One row of the results table.

    Attributes:
        name: The row's title.
        model: The attribute of the input paths that `job` takes as its model, or empty.
        job: Sets up the job, and returns the call to time.
        command: The equivalent `fenerf` command with placeholders for paths, or empty.
        baseline: The arguments of `jobs.make_baseline_job`, or None for no baseline.
        macs: The multiply-adds of one unit without early termination, or 0 if unknown.
        units: The number of steps or frames in one call.
        repeats: The number of warm calls, or 0 to run only cold.
        batch: The batch size that is split over the CPU's cores, or 0 for any.
        required_input: Another attribute of the input paths that the job needs, or empty.
    """

    name: str
    model: str
    job: Callable[..., jobs.TimedCall]
    command: str = ""
    baseline: tuple[Any, ...] | None = None
    macs: float = 0
    units: int = 1
    repeats: int = 1
    batch: int = 1
    required_input: str = ""


def _make_training_benchmark(stage: int, batch: int, baseline_splits: int | None) -> Benchmark:
    resolution, samples, backward_fraction = _STAGES[stage]
    resolutions = [x for x in _DISCRIMINATOR_WIDTHS if 2 < x <= resolution]
    discriminator_macs = sum(
        x**2
        * _DISCRIMINATOR_WIDTHS[x // 2]
        * (9.25 * _DISCRIMINATOR_WIDTHS[x] + 2.25 * _DISCRIMINATOR_WIDTHS[x // 2])
        for x in resolutions
    )
    # Each discriminator costs 6 forward passes for its update, 2 for the generator's, and 6 for R1
    # on every fourth step.
    macs = batch * (
        resolution**2 * samples * _FIELD_MACS * (1 + 3 * backward_fraction)
        + 2 * 9.5 * discriminator_macs
    )
    return Benchmark(
        f"Training step, {resolution} px x {samples}, batch {batch}",
        "",
        partial(jobs.make_training_job, "celebahq", stage, batch),
        baseline=("train", batch, resolution, samples // 2, baseline_splits)
        if baseline_splits
        else None,
        macs=macs,
        units=jobs.R1_CYCLE,
        repeats=3 if baseline_splits else 1,
        batch=batch,
    )


def _make_preset_benchmark(name: str, preset: str, stage: int, model: str, batch: int) -> Benchmark:
    job = partial(jobs.make_training_job, preset, stage, batch)
    return Benchmark(
        name, model, job, units=jobs.R1_CYCLE, repeats=9 if batch > 2 else 1, batch=batch
    )


def _make_render_benchmark(resolution: int, model: str, command: bool = False) -> Benchmark:
    flags = f"--seed 0 --yaw 0 --resolution {resolution} --out {{out}}.png"
    return Benchmark(
        f"Render, {resolution} px x 48, {model}",
        model,
        partial(jobs.make_render_job, resolution, 48),
        f"render {{model}} {flags}" * command,
        ("render", 1, resolution, 24, 1),
        resolution**2 * 48 * _FIELD_MACS,
        repeats=3,
    )


def _make_video_benchmark(model: str) -> Benchmark:
    job, baseline = partial(jobs.make_video_job, 64), ("render", 1, 64, 24, 1)
    return Benchmark(
        f"Video frame, 64 px x 48, {model}", model, job, "", baseline, 64**2 * 48 * _FIELD_MACS, 60
    )


def list_benchmarks(platform: str) -> list[Benchmark]:
    """Returns the benchmarks in table order. Training batches are smaller on a CPU."""
    stages = ((12, 2), (2, 2), (2, None)) if platform == "cpu" else ((40, 1), (24, 2), (24, 8))
    one_face, output_flag = "{model} --seed 0 --out {out}", " --out {out}"
    return [
        *(_make_training_benchmark(stage, *size) for stage, size in enumerate(stages)),
        _make_preset_benchmark("Encoder step, 128 px, batch 2", "celebahq_encoder", 0, "seeded", 2),
        _make_render_benchmark(32, "seeded"),
        _make_render_benchmark(128, "seeded", command=True),
        _make_render_benchmark(32, "solid"),
        _make_render_benchmark(128, "solid"),
        Benchmark(
            "Render, 1,024 px x 6", "seeded", partial(jobs.make_render_job, 1024, 6), repeats=0
        ),
        _make_video_benchmark("seeded"),
        _make_video_benchmark("solid"),
        Benchmark("Mesh, 128 voxels", "solid", jobs.make_mesh_job),
        Benchmark(
            "Inversion step as the baseline's, 64 px x 24",
            "seeded",
            partial(jobs.make_inversion_step_job, 64, True),
            baseline=("invert", 1, 64, 24, 1),
            macs=64**2 * 24 * _FIELD_MACS * 1.3,
            repeats=3,
        ),
        Benchmark(
            "Inversion step, 128 px x 48",
            "seeded",
            partial(jobs.make_inversion_step_job, 128, False),
        ),
        Benchmark(
            "Inversion step, 256 px x 48",
            "seeded",
            partial(jobs.make_inversion_step_job, 256, False),
            repeats=0,
        ),
        Benchmark("Edit, 128 px", "solid", jobs.make_edit_job),
        _make_preset_benchmark("Laptop: training step, 16 px", "laptop", 0, "", 8),
        _make_preset_benchmark("Laptop: training step, 32 px", "laptop", 1, "", 8),
        _make_preset_benchmark("Laptop: encoder step", "laptop_encoder", 0, "laptop", 8),
        Benchmark(
            "Laptop: sheet of 5 views, 128 px",
            "laptop",
            jobs.make_view_grid_job,
            f"render {one_face}.png",
            repeats=3,
        ),
        Benchmark(
            "Laptop: video of 60 frames",
            "laptop",
            partial(jobs.make_video_job, 128),
            f"video {one_face}.mp4",
        ),
        Benchmark("Laptop: mesh", "laptop", jobs.make_mesh_job, f"mesh {one_face}.glb"),
        Benchmark(
            "Laptop: inversion",
            "laptop",
            jobs.make_inversion_job,
            "invert {model} {photo} --mask {mask}" + output_flag,
            required_input="faces",
        ),
        Benchmark(
            "Laptop: edit", "laptop", jobs.make_edit_job, f"edit {one_face} --mask {{model}}.png"
        ),
        Benchmark(
            "Laptop: evaluation, 2,048 faces, ResNet-18",
            "laptop",
            partial(jobs.make_evaluation_job, {"features": "resnet18"}),
            "evaluate {model} --data {faces} --features resnet18",
            batch=0,
            required_input="faces",
        ),
        Benchmark(
            "Parsing, 1 photo",
            "parser",
            partial(jobs.make_parsing_job, "photo"),
            "parse {model} {photo}" + output_flag,
            required_input="faces",
        ),
        Benchmark(
            "Parsing, 200 photos",
            "parser",
            partial(jobs.make_parsing_job, "photos"),
            "parse {model} {photos}" + output_flag,
            required_input="faces",
        ),
        Benchmark("Preparing the faces, 128 px", "faces", jobs.make_preparation_job),
    ]


def measure_benchmark(
    benchmark: Benchmark, implementation: str, paths: argparse.Namespace
) -> dict[str, float]:
    """Returns the cold and warm seconds and the peak GB of "jax" or "baseline" in this process."""
    if implementation == "baseline":
        call, units = jobs.make_baseline_job(*benchmark.baseline or ()), 1
    else:
        from fenerf_jax import runtime

        runtime.configure([benchmark.batch])
        call, units = benchmark.job(getattr(paths, benchmark.model, ""), paths), benchmark.units
    cold = measure_median_seconds(call, 1)
    warm = measure_median_seconds(call, benchmark.repeats) / units if benchmark.repeats else 0
    return {"cold": cold, "warm": warm, "peak": get_peak_memory() / 1e9}


def _write_inputs(paths: argparse.Namespace) -> None:
    from fenerf_jax.data.layouts import list_pairs
    from fenerf_jax.io.images import encode_mask_png
    from fenerf_jax.io.masks import read_mask
    from fenerf_jax.model import load

    jobs.write_seeded_model(Path(paths.seeded), solid=False)
    jobs.write_seeded_model(Path(paths.solid), solid=True)
    if paths.laptop_source:
        load(paths.laptop_source).save(paths.laptop)
    for model in filter(None, (paths.solid, paths.laptop)):
        jobs.write_painted_mask(Path(f"{model}.png"), model)
    if paths.faces:
        listing = list_pairs(paths.faces)
        Path(paths.photos).mkdir()
        for index, pair in enumerate(listing.pairs[:200]):
            Path(paths.photos, f"{index}.jpg").symlink_to(listing.root / pair.photo)
        mask = read_mask(listing.get_mask_paths(listing.pairs[0]))
        Path(paths.mask).write_bytes(encode_mask_png(mask.ids))


def _get_paths(args: argparse.Namespace, scratch: str) -> argparse.Namespace:
    """Returns the paths of the inputs and outputs. An input that was not given is empty."""
    filenames = {model: f"{model}.safetensors" for model in ("seeded", "solid", "laptop")}
    filenames |= {"photos": "photos", "photo": "photos/0.jpg", "mask": "mask.png", "out": "out"}
    paths = {name: os.path.join(scratch, filename) for name, filename in filenames.items()}
    if not args.laptop:
        paths["laptop"] = ""
    return argparse.Namespace(
        **paths, scratch=scratch, laptop_source=args.laptop, parser=args.parser, faces=args.faces
    )


class BenchmarkRunner:
    """Runs each measurement in a subprocess, and prints the results as a Markdown table."""

    def __init__(self, paths: argparse.Namespace, timeout_seconds: float) -> None:
        self.paths = paths
        self.deadline = time.monotonic() + timeout_seconds
        self.baseline_seconds: dict[Any, float] = {}
        self.platform, self.device, self.macs_per_second = self._run_worker("inputs", "setup")

    def print_table(self, name_pattern: str) -> None:
        """Prints a row for each benchmark that matches `name_pattern` and has its inputs."""
        print(f"{self.device}: {2 * self.macs_per_second / 1e9:,.0f} GFLOP/s in a large matmul.\n")
        _print_row(["Job", *_COLUMNS])
        _print_row(["---"] * (1 + len(_COLUMNS)))
        for index, benchmark in enumerate(list_benchmarks(self.platform)):
            inputs = filter(None, (benchmark.model, benchmark.required_input))
            has_inputs = all(getattr(self.paths, name) for name in inputs)
            if has_inputs and re.search(name_pattern, benchmark.name):
                cells = self._measure_cells(index, benchmark)
                _print_row([benchmark.name, *(cells.get(column, "") for column in _COLUMNS)])

    def _measure_cells(self, index: int, benchmark: Benchmark) -> dict[str, str]:
        result = self._run_worker(f"api{index}", "jax", self.platform, str(index))
        cells = {
            "API, warm": _format_seconds(result["warm"]),
            "API, cold": _format_seconds(result["cold"]),
            "Peak": f"{result['peak']:.1f} GB",
        }
        if benchmark.baseline and self.platform != "tpu":  # The baseline has no TPU path.
            if benchmark.baseline not in self.baseline_seconds:
                baseline = self._run_worker("", "baseline", self.platform, str(index))
                self.baseline_seconds[benchmark.baseline] = baseline["warm"]
            reference = self.baseline_seconds[benchmark.baseline]
            cells["Baseline"] = _format_seconds(reference)
            cells["Ratio"] = f"{reference / result['warm']:.1f}x"
        if benchmark.macs:
            cells["Matmul fraction"] = (
                f"{benchmark.macs / result['warm'] / self.macs_per_second:.0%}"
            )
        if benchmark.command:
            for cache_state in ("cold", "warm"):  # The first run fills the compilation cache.
                seconds = self._measure_command(index, benchmark, cache_state)
                cells[f"Command, {cache_state}"] = _format_seconds(seconds)
        return cells

    def _measure_command(self, index: int, benchmark: Benchmark, cache_state: str) -> float:
        placeholders = vars(self.paths) | {
            "model": getattr(self.paths, benchmark.model),
            "out": f"{self.paths.out}{index}_{cache_state}",
        }
        arguments = [argument.format(**placeholders) for argument in benchmark.command.split()]
        command = partial(self._run_python, f"command{index}", "-m", "fenerf_jax", *arguments)
        return measure_median_seconds(command, 1)

    def _run_worker(self, cache_name: str, *worker_arguments: str) -> Any:
        command = ("-m", "benchmarks.speed", *sys.argv[1:], "--scratch", self.paths.scratch)
        return json.loads(self._run_python(cache_name, *command, "--worker", *worker_arguments))

    def _run_python(self, cache_name: str, *arguments: str) -> str:
        # Use a fresh compilation cache, but the user's pretrained weights.
        cache = os.path.join(self.paths.scratch, cache_name)
        hub = os.environ.get("HF_HOME") or str(Path("~/.cache/huggingface").expanduser())
        return run_in_subprocess(
            *arguments, deadline=self.deadline, XDG_CACHE_HOME=cache, HF_HOME=hub
        )


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds else ""


def _run_worker_task(worker_arguments: list[str], paths: argparse.Namespace) -> Any:
    """Returns the result of ["setup"], or of [implementation, platform, benchmark index]."""
    if worker_arguments == ["setup"]:
        import jax

        _write_inputs(paths)
        return jax.default_backend(), jax.devices()[0].device_kind, jobs.measure_matmul_throughput()
    implementation, platform, index = worker_arguments
    return measure_benchmark(list_benchmarks(platform)[int(index)], implementation, paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--laptop", default="", help="a laptop model with its encoders")
    add("--parser", default="", help="a face parser")
    add("--faces", default="", help="a dataset of aligned photos with masks")
    add("--rows", default="", help="a regular expression for the names of the rows to run")
    add("--seconds", type=float, default=10**6, help="timeout of the whole table")
    add("--worker", nargs="+", help=argparse.SUPPRESS)
    add("--scratch", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(_run_worker_task(args.worker, _get_paths(args, args.scratch))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        BenchmarkRunner(_get_paths(args, scratch), args.seconds).print_table(args.rows)


if __name__ == "__main__":
    main()
