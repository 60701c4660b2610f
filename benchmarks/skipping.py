"""Measures the PSNR of early termination and empty-space skipping against exact renders."""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np

import fenerf_jax as fenerf
from benchmarks.jobs import write_seeded_model
from fenerf_jax.metrics import compute_psnr


def measure_min_psnr(model: fenerf.Model, face_count: int, resolution: int) -> np.ndarray:
    """Returns the lowest PSNR over the faces, without an occupancy grid and with one."""
    model.backend_config = dataclasses.replace(model.backend_config, early_termination_min_width=0)
    psnrs = []
    for face in model.sample(range(face_count)):
        render = functools.partial(model.render, face, resolution=resolution, samples=48)
        exact = render(exact=True)
        views = render(), render(occupancy=model.compute_occupancy(face))
        psnrs.append([compute_psnr(view.rgb, exact.rgb) for view in views])
    return np.min(psnrs, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="models to measure besides the two seeded ones")
    parser.add_argument("--faces", type=int, default=8)
    parser.add_argument("--resolution", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        seeded_paths = {x: Path(directory, f"{x}.safetensors") for x in ("seeded", "solid")}
        for name, path in seeded_paths.items():
            write_seeded_model(path, solid=name == "solid")
        for name, path in (seeded_paths | {path: path for path in options.models}).items():
            image, video = measure_min_psnr(fenerf.load(path), options.faces, options.resolution)
            print(f"{name}: at least {image:.1f} dB in a render, and {video:.1f} dB in a video")


if __name__ == "__main__":
    main()
