"""Class ids as they travel to and from the page: run-length encoded, as "id count id count"."""

import io

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.editing.mask_difference import resize_labels
from fenerf_jax.editing.mask_views import MaskView
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import encode_mask_png
from fenerf_jax.model import Model
from fenerf_jax.studio.requests import Paint

UNPAINTED = 255


def encode_runs(ids: np.ndarray) -> str:
    """Returns the run-length encoding of `ids`, in row-major order."""
    flat = ids.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    pairs = np.stack([flat[starts], np.diff(starts, append=flat.size)], -1)
    return " ".join(map(str, pairs.ravel().tolist()))


def decode_paint(paint: Paint) -> np.ndarray:
    """Returns the paint's ids, [resolution, resolution]."""
    pixel_count = paint.resolution**2
    error = UserError(
        f"paint.runs is invalid; expected (class id, count) pairs for {pixel_count} pixels."
    )
    try:
        ids, counts = np.array(paint.runs.split(), np.uint32).reshape(-1, 2).T
    except (OverflowError, ValueError):
        raise error from None
    if counts.sum() != pixel_count or (ids[ids != UNPAINTED] >= len(CLASS_NAMES)).any():
        raise error
    return ids.astype(np.uint8).repeat(counts).reshape(paint.resolution, -1)


def encode_painted_mask(model: Model, face: Face, view: MaskView, paint: Paint) -> bytes:
    """Returns a PNG of the face's labels from `view` under `paint`, which records the view."""
    labels = view.render_face(model, face).labels
    if paint.runs:
        ids = resize_labels(decode_paint(paint), labels.shape)
        labels = np.where(ids == UNPAINTED, labels, ids)
    return encode_mask_png(labels, cropped=True, tags=view.encode_tags())


def make_painted_mask(model: Model, face: Face, view: MaskView, paint: Paint) -> Image.Image:
    """Returns `encode_painted_mask` as the `mask` argument of `edit`."""
    return Image.open(io.BytesIO(encode_painted_mask(model, face, view, paint)))
