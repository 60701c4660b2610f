"""Measures the input pipeline's throughput and peak memory at 128 px, for two dataset sizes."""

import argparse
import contextlib
import functools
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from benchmarks.timing import get_peak_memory, run_in_subprocess
from fenerf_jax.config.loading import load_config
from fenerf_jax.data.dataset import prepare_dataset
from fenerf_jax.data.examples import Example
from fenerf_jax.data.pipeline import make_batch_iterator
from fenerf_jax.data.synthetic import SyntheticHeads

_STEPS = 400


@dataclass(frozen=True)
class NoisyHeads:
    """A `DataSource` that repeats 32 heads, with noise so that they compress like photos."""

    count: int
    size: int = 128
    identity: str = "noisy"
    fingerprint: str = "noisy"

    @functools.cached_property
    def _heads(self) -> list[Example]:
        heads, rng = SyntheticHeads(32, self.size), np.random.default_rng(0)
        noise = rng.integers(32, size=(self.size, self.size, 3), dtype=np.uint8)
        return [Example(heads[i].photo ^ noise, heads[i].mask) for i in range(len(heads))]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self._heads[index % len(self._heads)]


def measure_pipeline(count: int, cache: str) -> str:
    """Returns a line of results for `count` examples, which are prepared unless cached."""
    config, records = load_config("celebahq"), prepare_dataset(NoisyHeads(count), cache)
    with contextlib.closing(make_batch_iterator(config, records, 0)) as batches:
        next(batches)  # Excludes the startup time.
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        example_count = sum(len(next(batches).photo) for _ in range(_STEPS))
        throughput = example_count / (time.perf_counter() - start_time)
        cpu_seconds = (time.process_time() - cpu_start_time) / example_count
    return (
        f"{count:,} examples: {throughput:,.0f} per second, "
        f"{cpu_seconds * 1e6:.0f} µs of CPU time each, peak memory {get_peak_memory() / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("COUNT", "CACHE"))
    if only := parser.parse_args().only:
        count, cache = only
        print(measure_pipeline(int(count), cache))
        return
    for count in (5000, 50_000):
        with tempfile.TemporaryDirectory() as cache:
            command = ("-m", "benchmarks.input_pipeline", "--only", str(count), cache)
            print("With preparation,", run_in_subprocess(*command))
            print("Prepared,", run_in_subprocess(*command), flush=True)


if __name__ == "__main__":
    main()
