"""Compares inversion with the released recipe, on photos that the model was not trained on."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import released_recipe
from fenerf_jax import runtime
from fenerf_jax.config.choices import DEFAULT_INVERSION_STEPS
from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.editing import inversion
from fenerf_jax.editing.inversion_init import initialize_face
from fenerf_jax.editing.targets import InversionTarget, read_targets, render_target_view
from fenerf_jax.evaluation.consistency import get_novel_view_face
from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.model import Model, load
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom

Curve = dict[int, dict[str, Any]]  # metrics by step

_EVALUATED_STEPS = (0, 5, 10, 20, 35, 50, 75, 100, 150, 200, 300, 500, 750, 1000)
_PRINTED_STEPS = {0, 50, 100, 200, 1000}
_METRIC_TITLES = {"psnr": "PSNR (dB)", "lpips": "LPIPS", "miou": "mIoU"}
_RECIPE_TITLES = {"encoder": "Encoder start", "mean": "Mean start", "released": "Released recipe"}


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Returns `compute()`, cached as JSON at `path` so that a long benchmark can be resumed."""
    if not path.exists():
        write_atomic(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


def compute_curve(model: Model, target: InversionTarget, recipe: str, face_path: Path) -> Curve:
    """Inverts `target` by `recipe`, saves the final face, and returns the metrics by step."""
    resolution, vgg = model.config.resolution, inversion.load_lpips_params("")
    if recipe == "released":
        zoom = compute_pixel_center_zoom(resolution, target.resolution)
        recipe_target = released_recipe.RecipeTarget(
            target.get_class_fractions(resolution), target.get_rgb(resolution), vgg, zoom
        )
        initial_face = model.get_mean_face()
        trajectory = released_recipe.run_inversion(model, initial_face, recipe_target)
        render_face = functools.partial(released_recipe.render_face, zoom=zoom)
    else:
        initial_face = initialize_face(model, target, use_encoders=recipe == "encoder")
        trajectory = inversion.optimize_latents(
            model, initial_face, target, resolution, vgg, DEFAULT_INVERSION_STEPS
        )
        render_face = functools.partial(render_target_view, target=target)
    faces = [initial_face, *trajectory]
    faces[-1].save(face_path)
    steps = [step for step in _EVALUATED_STEPS if step < len(faces)]
    views = {step: render_face(model, faces[step], resolution=resolution) for step in steps}
    return {step: inversion.compute_metrics(model, views[step], target, vgg) for step in steps}


def compute_mean_curve(model: Model, recipe: str, options: argparse.Namespace) -> Curve:
    """Returns the curve of `recipe`, averaged over the first `options.count` photos."""
    listing, curves = list_pairs(options.faces), []
    for index, pair in enumerate(listing.pairs[: options.count]):
        photo, mask = listing.root / pair.photo, listing.get_mask_paths(pair)
        target = read_targets(model.config, model.config.resolution, photo, mask)[0]
        face_path = options.output_directory / f"{recipe}_{index}.safetensors"
        compute = functools.partial(compute_curve, model, target, recipe, face_path)
        curves.append(load_or_compute(face_path.with_suffix(".json"), compute))
    return {
        int(step): {name: np.mean([x[step][name] for x in curves]) for name in _METRIC_TITLES}
        for step in curves[0]
    }


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    """Saves one plot for each metric, with a line for each recipe."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), _METRIC_TITLES.items(), strict=True):
        for recipe, curve in curves.items():
            values = [metrics[name] for metrics in curve.values()]
            axes.plot(list(curve), values, label=_RECIPE_TITLES[recipe])
        axes.set_xscale("symlog", linthresh=10)
        axes.set(title=title, xlabel="Steps", xlim=(0, 1000))
        axes.set_xticks([0, 10, 50, 200, 1000], ["0", "10", "50", "200", "1,000"])
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def report_curves(model: Model, options: argparse.Namespace) -> None:
    """Prints each recipe's mean metrics as Markdown table rows, and plots them."""
    curves = {}
    for recipe in options.recipes:
        curve = curves[recipe] = compute_mean_curve(model, recipe, options)
        for step in sorted(_PRINTED_STEPS & curve.keys()):
            cells = " | ".join(f"{value:.3f}" for value in curve[step].values())
            print(f"| {_RECIPE_TITLES[recipe]} | {step} | {cells} |", flush=True)
    plot_curves(curves, options.output_directory / "curves.png")


def report_pose_errors(model: Model, options: argparse.Namespace) -> None:
    """Prints the yaw error and novel-view PSNR of inverting generated faces, which are known."""
    yaw_errors, psnrs = [], []
    for seed, yaw in enumerate(np.linspace(-0.5, 0.5, options.count), 1000):
        target = model.sample(seed, truncation=0.7)
        target = target.with_pose(yaw, target.pitch)
        view = model.render(target)
        face, _, _ = inversion.invert(
            model, view.rgb, view.labels, label_order="celebamask", framing="cropped", detail=False
        )
        yaw_errors.append(abs(face.yaw - yaw))
        novel_pose = get_novel_view_face(target).pose
        psnrs.append(compute_psnr(*model.render([face, target], *novel_pose).rgb))
    print(f"Yaw error: mean {np.mean(yaw_errors):.3f} rad, maximum {max(yaw_errors):.3f}")
    print(f"A view 0.3 rad away: mean {np.mean(psnrs):.1f} dB, minimum {min(psnrs):.1f}")


def main() -> None:
    reports = {"curves": report_curves, "poses": report_pose_errors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=reports)
    parser.add_argument("model", help="a model with encoders")
    parser.add_argument("--faces", help="a directory of photos with masks")
    parser.add_argument("--out", dest="output_directory", type=Path, default=Path("runs/inversion"))
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--recipes", nargs="+", choices=_RECIPE_TITLES, default=[*_RECIPE_TITLES])
    options = parser.parse_args()
    runtime.configure()
    reports[options.part](load(options.model), options)


if __name__ == "__main__":
    main()
