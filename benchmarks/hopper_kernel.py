"""The Hopper kernel beside its twin: timed on a GPU, or else compiled for an H100 without one.

To compile, install JAX's CUDA plugin as `benchmarks.h100_memory` says. MOSAIC_GPU_DUMP_PTXAS=1
prints the kernel's registers and spills.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from benchmarks.h100_memory import get_h100_devices
from benchmarks.reference import seeded_weights
from benchmarks.timing import measure_median_seconds
from fenerf_jax.config.schema import CameraConfig, GeneratorConfig
from fenerf_jax.io import torch_weights
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.nets.generator import build_field_from_z
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.renderer import render_images


def render_image(use_fused_kernel: bool, params: Any, z: Any, pose: Any) -> Any:
    backend_config = dataclasses.replace(
        get_backend_config("gpu"), use_fused_kernel=use_fused_kernel
    )
    options = RenderOptions.from_sample_count(CameraConfig(), backend_config, 48)
    field = build_field_from_z(GeneratorConfig(label_channels=18), params, z)
    return render_images(options, field, pose, 128)


def main() -> None:
    z = np.random.default_rng(0).standard_normal((1, 2, 256), np.float32)
    params = torch_weights.convert_generator_params(seeded_weights.make_generator_weights(0))
    inputs = params, z, np.zeros((1, 2), np.float32)
    jobs = {x: jax.jit(functools.partial(render_image, x == "fused")) for x in ("plain", "fused")}
    if jax.default_backend() == "gpu":
        inputs = jax.device_put(inputs)
        psnr = compute_psnr(*(np.asarray(job(*inputs).rgb) for job in jobs.values()))
        print(f"PSNR between the two: {psnr:.1f} dB")
        for name, job in jobs.items():
            seconds = measure_median_seconds(lambda f=job: jax.block_until_ready(f(*inputs)), 20)
            print(f"{name}: {1000 * seconds:.2f} ms on {jax.devices()[0].device_kind}")
        return
    h100 = jax.sharding.SingleDeviceSharding(get_h100_devices(1)[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=h100), inputs)
    for name, job in jobs.items():
        temp_size = job.lower(*shapes).compile().memory_analysis().temp_size_in_bytes
        print(f"{name}: compiled, with {temp_size / 1e6:.0f} MB of temporary memory")


if __name__ == "__main__":
    main()
