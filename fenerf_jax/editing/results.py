"""Writes the output directory of an inversion or an edit. docs/editing.md lists its files."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fenerf_jax import visualization
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.face import Face
from fenerf_jax.io.images import encode_mask_png, encode_photo_png
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.model import Model

FACE_FILENAME = "face.safetensors"
INPUT_FILENAME = "input.png"
PHOTO_FILENAME = "photo.png"
RESULT_FILENAMES = (FACE_FILENAME, "reconstruction.png", "mask.png", "views.png", "report.json")

_NOVEL_VIEW_COUNT = 5
_DETAIL_TILE_SIZE = 256


def write_result(
    directory: Path,
    guard: OutputGuard,
    model: Model,
    face: Face,
    report: dict[str, Any],
    display_options: visualization.DisplayOptions = visualization.DisplayOptions(),
    extra_files: Mapping[str, Callable[[], bytes]] | None = None,
) -> None:
    """Writes `face`, its renders and `report` to `directory`.

    Args:
        display_options: Applies to reconstruction.png and mask.png.
        extra_files: Functions that return the contents of additional files, by file name.
    """
    # The face goes last, because it marks the directory as complete.
    encoders = {**(extra_files or {}), FACE_FILENAME: face.encode}
    with ThreadPoolExecutor(1) as pool:  # Compression releases the GIL.
        contents = pool.map(lambda encode: encode(), encoders.values())
        files = _encode_renders(model, face, display_options.for_face(face))
        files["report.json"] = json.dumps(report, indent=2).encode() + b"\n"
        files |= zip(encoders, contents, strict=True)
    guard.check(*(directory / name for name in files))
    for name, content in files.items():
        guard.write(directory / name, content)


def _encode_renders(
    model: Model, face: Face, display_options: visualization.DisplayOptions
) -> dict[str, bytes]:
    view = display_options.render_view(model, face, None, None)
    yaws = visualization.get_preview_yaws(model, _NOVEL_VIEW_COUNT)
    tile_size = _DETAIL_TILE_SIZE if face.detail else None
    grid_options = visualization.DisplayOptions(resolution=tile_size)
    view_grid = visualization.render_view_grid(model, face, grid_options, yaws)
    tags = get_display_view(model, face.yaw, face.pitch, display_options).encode_tags()
    return {
        "reconstruction.png": encode_photo_png(visualization.to_uint8(view.rgb), cropped=True),
        "mask.png": encode_mask_png(view.labels, cropped=True, tags=tags),
        "views.png": encode_photo_png(view_grid),
    }
