"""Named changes of a face, each a deformation that is derived from its mask.

Each function takes upright class ids at any size and a strength from -1 to 1. It returns None if
the mask lacks what it would change. Its flow is exactly zero away from that part.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.deformation import Deformation
from fenerf_jax.errors import UserError, check_range

type NamedEdit = Callable[[np.ndarray, float], Deformation | None]

_MOUTH = ("mouth", "u_lip", "l_lip")
_INVERSION_STEPS = 8


class _Part(NamedTuple):
    """The largest connected region of some classes, and its bounding box."""

    region: np.ndarray
    left: float
    right: float
    top: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    def trace_outlines(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the smoothed upper and lower edge in every column, constant beyond the ends."""
        columns = np.flatnonzero(self.region.any(0))
        region = self.region[:, columns]
        edges = region.argmax(0) - 0.5, len(region) - region[::-1].argmax(0) - 0.5
        return _smooth_curve(columns, edges[0], self), _smooth_curve(columns, edges[1], self)


def change_smile(labels: np.ndarray, strength: float) -> Deformation | None:
    """Draws the mouth's corners up and apart, and the cheeks with them."""
    if not (mouth := _find_part(labels, *_MOUTH)):
        return None
    x, y = _make_coordinates(labels)
    seam = _trace_lip_seam(labels, mouth)
    u, v = (x - mouth.x) / (mouth.width / 2), (y - seam) / mouth.width
    across = ops.smoothstep(abs(u), 2.3, 1.05)
    along = np.where(v < 0, ops.smoothstep(v, -0.95, -0.05), ops.smoothstep(v, 0.7, 0.1))
    weight = strength * mouth.width * across * along
    lift = 0.12 * np.minimum(u**2, 1.15) - 0.012 * ops.smoothstep(v, -0.25, 0)
    return _deform(labels, 0.085 * u.clip(-1.1, 1.1) * weight, -lift * weight)


def change_mouth_opening(labels: np.ndarray, strength: float) -> Deformation | None:
    """Parts the lips and lowers the jaw, or closes an open mouth."""
    if not (mouth := _find_part(labels, *_MOUTH)):
        return None
    x, y = _make_coordinates(labels)
    seam, width = _trace_lip_seam(labels, mouth), mouth.width
    is_inside = mouth.region & (labels == CLASS_IDS["mouth"])
    opening = ndimage.gaussian_filter1d(is_inside.sum(0, np.float32), width / 25)
    if strength < 0 and opening.max() < 0.03 * width:
        return None
    u = (x - mouth.x) / (0.46 * width)
    gap = strength * (0.24 * width * (1 - u**2).clip(0) ** 0.75 if strength > 0 else opening)
    # Existing teeth hang from the upper lip, which therefore stays.
    raised = 0.2 * gap * (opening.max() < 0.03 * width)
    upper_edge, lower_edge = seam - raised, seam + gap - raised
    below = (y - lower_edge) / width
    jaw = 0.6 * np.sign(strength) * abs(gap).max() * ops.smoothstep(abs(u), 2.8, 0.8)
    lowered = gap - raised + (jaw - gap + raised) * ops.smoothstep(below, 0.08, 0.6)
    lowered = lowered * ops.smoothstep(below, 1.9, 0.8)
    lifted = raised * ops.smoothstep((upper_edge - y) / width, 0.45, 0.05)
    flow = _make_flow(labels, 0, np.where(y < np.minimum(seam, lower_edge), lifted, -lowered))
    is_new = (y > upper_edge) & (y < lower_edge) & (gap > 0)
    result = np.where(is_new, np.uint8(CLASS_IDS["mouth"]), ops.warp_labels(labels, flow))
    return Deformation(flow, result, is_new)


def change_eye_opening(labels: np.ndarray, strength: float) -> Deformation | None:
    """Moves the eyelids. Closing ones cover the eye, which keeps its shape."""
    eyes = [eye for name in ("l_eye", "r_eye") if (eye := _find_part(labels, name))]
    x, y = _make_coordinates(labels)
    shift = np.zeros(labels.shape, np.float32)
    for eye in eyes:
        upper, lower = eye.trace_outlines()
        height = (lower - upper) * ops.smoothstep(abs(x - eye.x) / eye.width, 0.75, 0.4)
        upper_shift = (0.3 if strength > 0 else 0.6) * strength * height
        lower_shift = upper_shift / 3
        upper, lower = upper - upper_shift, lower + lower_shift
        inside = upper_shift - (upper_shift + lower_shift) * (y - upper) / (lower - upper + 1e-6)
        if strength < 0:  # Only the lashes' shadow moves with the lids.
            inside = upper_shift * ops.smoothstep((y - upper) / eye.width, 0.04, 0)
        above = upper_shift * ops.smoothstep((upper - y) / eye.width, 0.55, 0.05)
        beneath = -lower_shift * ops.smoothstep((y - lower) / eye.width, 0.5, 0.05)
        shift += np.where(y < upper, above, np.where(y > lower, beneath, inside))
    return _make_deformation(labels, _make_flow(labels, 0, shift)) if eyes else None


def change_brow_height(labels: np.ndarray, strength: float) -> Deformation | None:
    """Raises the brows."""
    brows = [brow for name in ("l_brow", "r_brow") if (brow := _find_part(labels, name))]
    if not brows or not (nose := _find_part(labels, "nose")):
        return None
    x, y = _make_coordinates(labels)
    eyes = [eye for name in ("l_eye", "r_eye") if (eye := _find_part(labels, name))]
    size, weight = 1.25 * nose.width, np.zeros(labels.shape, np.float32)
    for brow in brows:
        eye = min(eyes, key=lambda eye: abs(eye.x - brow.x), default=None)
        lowest = max(eye.y if eye else 0, brow.y + 0.3 * size)
        across = ops.smoothstep(abs(x - brow.x), brow.width / 2 + 0.3 * size, 0.42 * brow.width)
        along = ops.smoothstep(y, brow.top - 0.9 * size, brow.top)
        weight = np.maximum(
            weight, across * along * ops.smoothstep(y, lowest, brow.y + 0.05 * size)
        )
    return _deform(labels, 0, -(0.12 if strength > 0 else 0.08) * strength * size * weight)


def change_nose_width(labels: np.ndarray, strength: float) -> Deformation | None:
    """Widens the nose, most at the nostrils."""
    if not (nose := _find_part(labels, "nose")):
        return None
    x, y = _make_coordinates(labels)
    u, v = (x - nose.x) / (nose.width / 2), (y - nose.top) / nose.height
    weight = ops.smoothstep(abs(u), 2.2, 0.9) * ops.smoothstep(v, 0.1, 0.75)
    weight = weight * ops.smoothstep(v, 1.3, 0.98)
    return _deform(labels, 0.2 * strength * (x - nose.x) * weight, 0)


def change_jaw_width(labels: np.ndarray, strength: float) -> Deformation | None:
    """Widens the face at the height of the mouth, which keeps its own width."""
    mouth, face = _find_part(labels, *_MOUTH), _find_part(labels, "skin", "nose", *_MOUTH)
    if not (mouth and face and face.region[round(mouth.y)].any()):
        return None
    x, y = _make_coordinates(labels)
    left, right = np.flatnonzero(face.region[round(mouth.y)])[[0, -1]]
    width, chin_height = right - left + 1, max(face.bottom - mouth.y, 0.2 * (right - left))
    along = ops.smoothstep(y, mouth.y - 0.5 * width, mouth.y)
    along = along * ops.smoothstep(y, mouth.y + 2.1 * chin_height, mouth.y + 0.6 * chin_height)
    across = np.zeros_like(x)
    for side, edge in ((-1, left), (1, right)):
        outward = side * (x - edge) / width
        cheek_width = max((abs(edge - mouth.x) - 0.4 * mouth.width) / width, 0.2)
        weight = ops.smoothstep(outward, -cheek_width, -0.03) * ops.smoothstep(outward, 0.35, 0.02)
        across += side * weight
    return _deform(labels, 0.055 * strength * width * across * along, 0)


def change_hairline(labels: np.ndarray, strength: float) -> Deformation | None:
    """Raises the hairline, which makes the forehead taller."""
    nose, face = _find_part(labels, "nose"), _find_part(labels, "skin")
    if not (nose and face and _find_part(labels, "hair")):
        return None
    x, y = _make_coordinates(labels)
    brows = [brow for name in ("l_brow", "r_brow") if (brow := _find_part(labels, name))]
    size = 1.25 * nose.width
    brow_top = min((brow.top for brow in brows), default=nose.top - 0.3 * size)
    middle = np.s_[max(round(nose.x - 0.6 * size), 0) : round(nose.x + 0.6 * size) + 1]
    hairline = float(np.median(face.region[:, middle].argmax(0)))
    hairline = min(hairline, brow_top - 0.3 * size)
    head_top = float(np.median((labels[:, middle] > 0).argmax(0)))
    thickness = max(hairline - head_top, 0.1 * size)
    weight = ops.smoothstep(y, brow_top + 0.1 * size, hairline)
    weight = weight * ops.smoothstep(abs(x - nose.x), 1.7 * size, 0.5 * size)
    # The hair stretches or compresses, and the head's outline stays.
    depth = ops.blur_image(ops.compute_distance(labels == 0).clip(0, thickness), thickness / 8)
    weight = (
        weight * ops.smoothstep(depth, 0, thickness) * ops.smoothstep(y, head_top - size, head_top)
    )
    max_hair_change = (0.5 if strength > 0 else 0.9) * thickness
    distance = min(0.22 * size, max_hair_change, 0.42 * (brow_top - hairline))
    return _deform(labels, 0, -strength * distance * weight)


NAMED_EDITS: dict[str, NamedEdit] = {
    "jaw_width": change_jaw_width,
    "hairline": change_hairline,
    "brow_height": change_brow_height,
    "eyes_open": change_eye_opening,
    "nose_width": change_nose_width,
    "smile": change_smile,
    "mouth_open": change_mouth_opening,  # last, so that nothing warps the teeth that it adds
}


def sort_changes(changes: Mapping[str, float]) -> dict[str, float]:
    """Validates `changes`, and returns the nonzero ones in the order in which they apply."""
    for name, strength in changes.items():
        if name not in NAMED_EDITS:
            raise UserError(f"There is no change {name!r}; expected {', '.join(NAMED_EDITS)}.")
        check_range(name, strength, -1, 1)
    return {name: float(changes[name]) for name in NAMED_EDITS if changes.get(name)}


def _find_part(labels: np.ndarray, *names: str) -> _Part | None:
    is_class = np.isin(np.arange(256), [CLASS_IDS[name] for name in names])[labels]
    if not is_class.any():
        return None
    window = ops.find_window(is_class, 0)
    components, _ = ndimage.label(is_class[window], np.ones((3, 3)))
    is_class[window] = components == 1 + np.bincount(components.ravel())[1:].argmax()
    rows, columns = ops.find_window(is_class, 0)
    box = columns.start, columns.stop, rows.start, rows.stop
    return _Part(is_class, *(edge - 0.5 for edge in box))


def _trace_lip_seam(labels: np.ndarray, mouth: _Part) -> np.ndarray:
    """Returns the upper edge of the lower lip in every column."""
    is_lower = mouth.region & (labels == CLASS_IDS["l_lip"])
    columns = np.flatnonzero(is_lower.any(0) & (mouth.region & ~is_lower).any(0))
    if len(columns) < mouth.width / 3:
        return np.mean(mouth.trace_outlines(), 0)
    return _smooth_curve(columns, is_lower[:, columns].argmax(0) - 0.5, mouth)


def _smooth_curve(columns: np.ndarray, rows: np.ndarray, part: _Part) -> np.ndarray:
    curve = np.interp(np.arange(part.region.shape[1]), columns, rows)
    return ndimage.gaussian_filter1d(curve, part.width / 25).astype(np.float32)


def _make_coordinates(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns x [W] and y [H, 1]."""
    height, width = labels.shape
    return np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]


def _make_flow(labels: np.ndarray, x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
    flow = np.empty((*labels.shape, 2), np.float32)
    flow[..., 0], flow[..., 1] = x, y
    return flow


def _make_deformation(labels: np.ndarray, flow: np.ndarray) -> Deformation:
    return Deformation(flow, ops.warp_labels(labels, flow), np.zeros(labels.shape, bool))


def _deform(labels: np.ndarray, x: np.ndarray | float, y: np.ndarray | float) -> Deformation:
    """Returns the deformation that moves each pixel by (x, y), by inverting that motion."""
    motion = _make_flow(labels, x, y)
    flow = -motion
    if (is_moved := (motion[..., 0] != 0) | (motion[..., 1] != 0)).any():
        window = ops.find_window(is_moved, 1)
        for _ in range(_INVERSION_STEPS):  # Damping makes it converge where the motion is steep.
            flow[window] -= 0.7 * (flow[window] + ops.warp_image(motion[window], flow[window]))
    return _make_deformation(labels, flow)
