"""Compiles the paper's steps for H100s, with no GPU, and prints time, kernels and memory.

First: pip install --no-deps jax-cuda13-pjrt==VERSION jax-cuda13-plugin==VERSION, at jax's version.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import jax
from jax.experimental import topologies

from benchmarks.profiling import count_kernels
from fenerf_jax import distributed
from fenerf_jax.config.loading import load_config
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.rendering.kernel_selection import HOPPER_CHUNK_SIZE
from fenerf_jax.training import compilation
from fenerf_jax.training.tasks.gan.task import GanTask


def get_h100_devices(count: int) -> list[jax.Device]:
    """Returns compile-only devices."""
    target_config = (Path(__file__).parent / "reference" / "h100.txtpb").read_text()
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=target_config, topology=topology
    ).devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[2], help="indices, from 0")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 8], help="counts")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    task = GanTask(load_config("celebahq"))
    state = task.pack_state(task.init_state())
    backend = dataclasses.replace(
        get_backend_config("gpu"), use_fused_kernel=True, chunk_size=HOPPER_CHUNK_SIZE
    )
    for stage in (task.config.stages.get_stages()[index] for index in options.stages):
        for count in options.devices:
            start_time = time.perf_counter()
            step = compilation.compile_step(
                task, stage, backend, distributed.make_device_mesh(get_h100_devices(count)), state
            )
            seconds, kernels = time.perf_counter() - start_time, count_kernels(step)
            print(
                f"{stage.resolution} px on {count} x H100: compiled in {seconds:.1f} s, "
                f"{kernels.total()} kernels {dict(kernels)}, "
                f"{compilation.get_required_memory_gb(step):.2f} GB on each",
                flush=True,
            )


if __name__ == "__main__":
    main()
