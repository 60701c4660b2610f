"""Measures whether every form of a painted mask gives the same edit, on inverted real photos."""

import argparse
import collections
import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from fenerf_jax import runtime
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.config.choices import DEFAULT_EDIT_STEPS, DEFAULT_INVERSION_STEPS
from fenerf_jax.data.alignment import CropTransform, crop_mask
from fenerf_jax.editing import face_edit, inversion
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.editing.painted_mask import read_painted_mask
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.model import Model, View, load

_SIDE_YAW = 0.4
_NOSE_GROWTH = 3 / 128  # on each side, as a fraction of the width

type Form = Callable[[np.ndarray], Image.Image]  # encodes class ids as an editor would


def widen_nose(ids: np.ndarray) -> np.ndarray:
    """Returns `ids` with the nose extended sideways over the skin."""
    window = (1, 2 * round(_NOSE_GROWTH * len(ids)) + 1)
    is_near_nose = ndimage.maximum_filter(ids == CLASS_IDS["nose"], window)
    return np.where(is_near_nose & (ids == CLASS_IDS["skin"]), np.uint8(CLASS_IDS["nose"]), ids)


def save_colors(
    ids: np.ndarray, size: int = 0, method: str = "NEAREST", quality: int = 0
) -> Image.Image:
    """Returns the class colors, resized if `size` is set, and as a JPEG if `quality` is."""
    image, file = Image.fromarray(PALETTE[ids]), io.BytesIO()
    image = image.resize((size, size), Image.Resampling[method]) if size else image
    image.save(file, "JPEG" if quality else "PNG", quality=quality)
    return Image.open(file)


def make_layer(original: np.ndarray, ids: np.ndarray) -> Image.Image:
    """Returns the pixels of `ids` that differ from `original`, on transparency."""
    return Image.fromarray(np.dstack([PALETTE[ids], np.uint8(255) * (ids != original)]))


def list_forms(model: Model, face: Face) -> Iterator[tuple[str, np.ndarray, Form, dict[str, Any]]]:
    """Yields (name, original ids, form, arguments of `edit`), each clean file before its forms."""
    labels = get_display_view(model, face.yaw, face.pitch).render_face(model, face).labels
    forms: dict[str, Form] = {
        "`mask.png`": save_colors,
        "512 px, nearest": functools.partial(save_colors, size=512),
        "512 px, bicubic": functools.partial(save_colors, size=512, method="BICUBIC"),
        "JPEG 95": functools.partial(save_colors, quality=95),
        "JPEG 75": functools.partial(save_colors, quality=75),
        "512 px, bicubic, JPEG 75": lambda ids: save_colors(ids, 512, "BICUBIC", 75),
        "Transparent layer": functools.partial(make_layer, labels),
    }
    yield from ((name, labels, form, {}) for name, form in forms.items())

    side_view = get_display_view(model, _SIDE_YAW, 0.0)
    side, tags = side_view.render_face(model, face).labels, side_view.encode_tags()

    def save_with_view(ids: np.ndarray) -> Image.Image:
        return Image.open(io.BytesIO(encode_mask_png(ids, tags=tags)))

    yield "Side view, both angles", side, save_colors, {"yaw": _SIDE_YAW, "pitch": 0.0}
    yield "Side view, recorded", side, save_with_view, {}
    yield "Side view, yaw only", side, save_colors, {"yaw": _SIDE_YAW}

    assert face.source
    ids, crop = face.source.ids, CropTransform(face.source.center, face.source.axis)
    yield "Photo's mask", ids, save_colors, {}
    yield "Photo's mask, JPEG 75", ids, forms["JPEG 75"], {}
    yield "Photo's mask, cropped", ids, lambda x: save_colors(crop_mask(x, crop, 512)), {}


def measure_face(model: Model, face: Face, edit_steps: int) -> Iterator[tuple[str, str, float]]:
    """Yields (form, metric, value). Without `edit_steps`, compares only the decoded paint."""
    clean_original = None
    for name, original, form, angles in list_forms(model, face):
        try:
            unpainted = read_painted_mask(model, face, form(original), **angles)
            painted = read_painted_mask(model, face, file := form(widen_nose(original)), **angles)
        except UserError:
            yield name, "refused", 1
            continue
        yield name, "unchanged", (unpainted.labels == unpainted.before.labels).all()
        paint = np.where(painted.labels != painted.before.labels, painted.labels + 1, 0)
        if edit_steps:
            labels = face_edit.edit(model, face, file, steps=edit_steps, **angles).view.labels
        if original is not clean_original:
            clean_original, clean_paint = original, paint
            clean_labels = labels if edit_steps else None
        union = (paint > 0) | (clean_paint > 0)
        yield name, "paint IoU", (paint == clean_paint)[union].mean() if union.any() else 1
        if edit_steps:
            yield name, "equal labels", (labels == clean_labels).mean()


def cache_renders(model: Model) -> None:
    """Makes `model` reuse its renders, since every form of a mask needs the same few."""
    render, views = model.render, {}

    def render_cached(face: Face, *arguments: Any, **options: Any) -> View:
        key = (face.encode(), arguments, *options.items())
        if key not in views:
            views[key] = render(face, *arguments, **options)
        return views[key]

    model.render = render_cached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="a directory with images/ and masks/")
    parser.add_argument("--count", type=int, default=20, help="photos")
    parser.add_argument("--edit-count", type=int, default=20, help="photos that are also edited")
    parser.add_argument("--inversion-steps", type=int, default=DEFAULT_INVERSION_STEPS)
    parser.add_argument("--edit-steps", type=int, default=DEFAULT_EDIT_STEPS)
    options = parser.parse_args()
    runtime.configure()
    model = load(options.model)
    cache_renders(model)
    values = collections.defaultdict(list)
    for index, photo in enumerate(sorted(options.data.glob("images/*"))[: options.count]):
        mask = options.data / "masks" / f"{photo.stem}.png"
        face, *_ = inversion.invert(
            model, photo, mask, steps=options.inversion_steps, perceptual=False, detail=False
        )
        edit_steps = options.edit_steps if index < options.edit_count else 0
        for name, metric, value in measure_face(model, face, edit_steps):
            values[name, metric].append(float(value))
    print("| Form | Metric | Faces | Mean | Minimum |\n| --- | --- | --- | --- | --- |")
    for (name, metric), x in values.items():
        print(f"| {name} | {metric} | {len(x)} | {np.mean(x):.3f} | {min(x):.3f} |")


if __name__ == "__main__":
    main()
