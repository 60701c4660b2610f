"""Registers the field to the photo, so that its depth and colors lie under the photo's parts."""

import math

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.label_flow import estimate_registration
from fenerf_jax.face import Face
from fenerf_jax.model import Model, View
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom

FIELD_RESOLUTION = 64  # A face with detail takes little more than its depth from the field.
FIELD_ZOOM = compute_pixel_center_zoom(FIELD_RESOLUTION, math.inf)

# In pixels of the field's render.
_DEPTH_SIGMAS = (1.2, 4.5)
_MIN_OUTLINE_DISTANCE = 1.5  # Rays that graze the head reach the backdrop.

_DEPTH_TRUNCATION = 0.6
_FACE_IDS = [
    CLASS_IDS[name]
    for name in (
        "skin",
        "nose",
        "eye_g",
        "l_eye",
        "r_eye",
        "l_brow",
        "r_brow",
        "mouth",
        "u_lip",
        "l_lip",
    )
]


def render_field(model: Model, face: Face, yaw: float, pitch: float) -> View:
    """Returns the field alone, with its pixels aligned to those of a photo's crop."""
    return model.render(face, yaw, pitch, FIELD_RESOLUTION, zoom=FIELD_ZOOM, detail=False)


def estimate_depth(
    model: Model, face: Face, pose: tuple[float, float], labels: np.ndarray
) -> np.ndarray:
    """Returns the coarse depth of a canvas with `labels`, which shows `face` from `pose`."""
    # One view says little about depth, so a fitted shape has lumps that the mean shape lacks.
    regular_face = model.get_mean_face().interpolate(face, _DEPTH_TRUNCATION)
    canvas = register_field(render_field(model, regular_face, *pose), labels)
    depth, weights = canvas[..., 3:4], canvas[..., 4] ** 4
    # The camera is at a distance of 1 from the center, which is the depth of an empty render.
    fine, coarse = (
        ops.blur_image(1 + ops.extrapolate_image(depth - 1, weights, sigma)[..., 0], sigma)
        for sigma in _DEPTH_SIGMAS
    )
    # Toward the outline a field's depth is steep and uncertain, and would tear the ears and hair.
    is_face = np.isin(ops.resize_labels(labels, fine.shape), _FACE_IDS)
    inner = ops.smoothstep(ops.blur_image(is_face, _DEPTH_SIGMAS[1]), 0.7, 1)
    return coarse + inner * (fine - coarse)


def register_field(view: View, labels: np.ndarray) -> np.ndarray:
    """Returns `view` warped onto a canvas's `labels`, coarsely: RGB, depth and its validity."""
    flow = estimate_registration(view.labels, ops.crop_canvas(labels), len(view.labels))
    is_head = ops.compute_distance(view.labels == 0) > _MIN_OUTLINE_DISTANCE
    channels = np.dstack([view.rgb, view.depth, is_head]).astype(np.float32)
    return ops.pad_to_canvas(ops.warp_image(channels, flow))
