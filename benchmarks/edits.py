"""Compares mask edits with the released recipe, on the faces that `benchmarks.inversion` saved."""

import argparse
import collections
import functools
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks import released_recipe
from benchmarks.inversion import load_or_compute
from fenerf_jax import runtime
from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.editing import face_edit, mask_edit
from fenerf_jax.editing.targets import InversionTarget
from fenerf_jax.evaluation.consistency import get_novel_view_face, reproject_view
from fenerf_jax.face import Face
from fenerf_jax.metrics import compute_psnr
from fenerf_jax.model import Model, View, load
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom
from fenerf_jax.visualization import get_preview_sample_count

RESOLUTION = 128
EDIT_KINDS = ("wider nose", "open mouth", "hairline", "brows", "jaw")

_MIN_PAINTED_PIXELS = 20


def paint_mask(mask: np.ndarray, kind: str) -> np.ndarray:
    """Returns `mask` with the outline that `kind` names moved by 3 to 6 of its 128 pixels."""
    edited, rows = mask.copy(), np.arange(RESOLUTION)[:, None]

    def select_classes(*names: str) -> np.ndarray:
        return np.isin(mask, [CLASS_IDS[name] for name in names])

    skin = select_classes("skin")
    if kind == "wider nose":
        edited[ndimage.maximum_filter(select_classes("nose"), (1, 7)) & skin] = CLASS_IDS["nose"]
    elif kind == "open mouth":
        lower_lip = select_classes("l_lip")
        edited[_dilate_vertically(lower_lip, 4)] = CLASS_IDS["mouth"]
        edited[ndimage.shift(lower_lip, (4, 0), order=0)] = CLASS_IDS["l_lip"]
    elif kind == "hairline":
        forehead = skin & (rows < 0.3 * RESOLUTION)
        edited[_dilate_vertically(select_classes("hair"), 6) & forehead] = CLASS_IDS["hair"]
    elif kind == "brows":
        for brow in ("l_brow", "r_brow"):
            edited[_dilate_vertically(select_classes(brow), -3) & skin] = CLASS_IDS[brow]
    else:
        near_jaw = (ndimage.distance_transform_edt(~skin) <= 4) & (rows > 0.72 * RESOLUTION)
        edited[near_jaw & select_classes("neck", "hair", "cloth", "background")] = CLASS_IDS["skin"]
    return edited


def _dilate_vertically(region: np.ndarray, distance: int) -> np.ndarray:
    """Returns `region` extended down by `distance` rows, or up if that is negative."""
    shifts = range(0, distance + np.sign(distance), np.sign(distance))
    return np.any([ndimage.shift(region, (shift, 0), order=0) for shift in shifts], 0)


def render_face(model: Model, face: Face, recipe: str) -> View:
    """Returns a render of `face` with the ray samples that `recipe` fits."""
    if recipe == "released":
        return released_recipe.render_face(model, face, RESOLUTION)
    return model.render(face, resolution=RESOLUTION, samples=get_preview_sample_count(model))


def edit_face(model: Model, face: Face, target_labels: np.ndarray, recipe: str) -> Face:
    """Returns `face` edited by `recipe` to match `target_labels`."""
    if recipe != "released":
        return face_edit.edit(model, face, target_labels).face
    resolution = model.config.resolution  # The released script fits at the size of training.
    target = InversionTarget(None, target_labels, False, "cropped")
    zoom = compute_pixel_center_zoom(resolution, RESOLUTION)
    recipe_target = released_recipe.RecipeTarget(target.get_class_fractions(resolution), zoom=zoom)
    *_, edited_face = released_recipe.run_inversion(model, face, recipe_target)
    return edited_face


def evaluate_edit(model: Model, face: Face, kind: str, recipe: str) -> dict[str, float] | None:
    """Returns the metrics of one edit, or None if the face lacks the part that `kind` changes."""
    before = render_face(model, face, recipe)
    target_labels = paint_mask(before.labels, kind)
    painted, _, away = mask_edit.compute_edit_regions(target_labels != before.labels)
    if painted.sum() < _MIN_PAINTED_PIXELS:
        return None
    edited_face = edit_face(model, face, target_labels, recipe)
    after = render_face(model, edited_face, recipe)

    # The painted surface should show its new labels from another pose too.
    novel_pose = get_novel_view_face(face).pose
    *coordinates, _ = reproject_view(model.config.camera, after, face.pose, novel_pose)
    pixels = tuple(np.round(x[painted]).astype(int).clip(0, RESOLUTION - 1) for x in coordinates)
    novel_before, novel_after = (
        render_face(model, x.with_pose(*novel_pose), recipe) for x in (face, edited_face)
    )
    return {
        "reached": np.mean(after.labels[painted] == target_labels[painted]),
        "away": compute_psnr(after.rgb[away], before.rgb[away]),
        "turned_before": np.mean(novel_before.labels[pixels] == target_labels[painted]),
        "turned": np.mean(novel_after.labels[pixels] == target_labels[painted]),
    }


def report_recipe(model: Model, recipe: str, directory: Path, face_count: int) -> None:
    """Prints the mean metrics of each kind of edit as Markdown table rows."""
    rows_by_kind: dict[str, list[list[float]]] = collections.defaultdict(list)
    for index in range(face_count):
        face = Face.load(directory / f"encoder_{index}.safetensors")
        kind = EDIT_KINDS[index % len(EDIT_KINDS)]
        compute = functools.partial(evaluate_edit, model, face, kind, recipe)
        if metrics := load_or_compute(directory / f"edit_{recipe}_{index}.json", compute):
            rows_by_kind[kind].append(list(metrics.values()))
    rows_by_kind["all"] = [row for rows in rows_by_kind.values() for row in rows]
    for kind, rows in rows_by_kind.items():
        cells = "{:.0%} | {:.1f} dB | {:.0%} to {:.0%}".format(*np.mean(rows, 0))
        print(f"| {recipe} | {kind} | {len(rows)} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", dest="output_directory", type=Path, default=Path("runs/inversion"))
    parser.add_argument("--count", type=int, default=20, help="faces; each gets one kind of edit")
    parser.add_argument("--recipes", nargs="+", default=["ours", "released"])
    options = parser.parse_args()
    runtime.configure()
    model = load(options.model)
    for recipe in options.recipes:
        report_recipe(model, recipe, options.output_directory, options.count)


if __name__ == "__main__":
    main()
