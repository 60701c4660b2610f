"""Changes the color of a class, and keeps its shading and texture."""

from typing import NamedTuple

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail import matting

type Color = tuple[float, float, float]

# What can be recolored, as the classes that each name stands for.
COLOR_REGIONS: dict[str, tuple[str, ...]] = {name: (name,) for name in list(CLASS_IDS)[1:]} | {
    "skin": ("skin", "nose", "l_ear", "r_ear", "neck"),
    "lips": ("u_lip", "l_lip"),
    "eyes": ("l_eye", "r_eye"),
    "brows": ("l_brow", "r_brow"),
}

_MAX_BAND = 0.06  # of the crop's width
_SPILL = 0.005  # how far a color reaches into other classes of the head, likewise
_EDGE_FADE = 0.08  # of the canvas's width: hair may continue beyond it
_BLACK_LEVEL = 0.015  # keeps noise in the shadows from being amplified
_CHROMA_RETENTION = 0.4
_HIGHLIGHT_TINT = 0.45


class Recoloring(NamedTuple):
    """A region's mean color in the photo, and the color that replaces it."""

    source: Color
    target: Color


def select_region(labels: np.ndarray, name: str) -> np.ndarray:
    """Returns the pixels of one of `COLOR_REGIONS`."""
    return np.isin(np.arange(256), [CLASS_IDS[x] for x in COLOR_REGIONS[name]])[labels]


def measure_color(rgb: np.ndarray, labels: np.ndarray, name: str) -> Color:
    """Returns the mean color of the region `name`, which must be visible."""
    colors = rgb[select_region(labels, name)]
    red, green, blue = np.average(colors, 0, _get_pigment_weights(colors, name) + 1e-6).tolist()
    return red, green, blue


def transfer_color(rgb: np.ndarray, recoloring: Recoloring) -> np.ndarray:
    """Returns colors [..., 3] whose mean is about the target, with the same relative shading."""
    source, target = (np.array(x, np.float32) for x in recoloring)
    source_luma, target_luma = (ops.compute_luma(x) + _BLACK_LEVEL for x in (source, target))
    shading = (ops.compute_luma(rgb)[..., None] + _BLACK_LEVEL) / source_luma
    contrast = np.clip((source_luma / target_luma) ** 0.15, 0.8, 1.3)
    gain = shading**contrast
    # A highlight is mostly reflected light, which does not take the pigment's color.
    diffuse_gain = np.minimum(gain, gain**_HIGHLIGHT_TINT)
    shaded = target * diffuse_gain
    shaded = 1 - (1 - shaded.clip(0, 1)) * np.exp(-1.3 * target_luma * (gain - diffuse_gain))
    chroma = rgb - source * shading
    return shaded + _CHROMA_RETENTION * (chroma - ops.compute_luma(chroma)[..., None])


def recolor_canvas(
    canvas: np.ndarray, labels: np.ndarray, matte: np.ndarray, name: str, recoloring: Recoloring
) -> np.ndarray:
    """Returns the uint8 `canvas` with region `name` recolored, inside the head's `matte`."""
    if not (region := select_region(labels, name)).any():
        return canvas
    crop_width = len(canvas) / ops.CANVAS_SCALE
    window = ops.find_window(region, _MAX_BAND * crop_width)
    rgb, region, labels = ops.to_float(canvas[window]), region[window], labels[window]
    thickness = ops.compute_distance(~region).max()
    band = float(np.clip(thickness / 2, 2, _MAX_BAND * crop_width))
    alpha = matting.estimate_alpha(rgb, region, band)
    # A label's outline is more reliable against other classes than against the background.
    spill = max(_SPILL * crop_width, 1)
    distance = ops.compute_distance(region)
    alpha *= np.where(labels > 0, ops.smoothstep(distance, 2 * spill, 0), 1)
    alpha = np.minimum(alpha, ops.to_float(matte[window]))
    if name == "skin":  # Its shadows are as dark as the hair and eyes beside it.
        alpha = np.maximum(alpha, ops.blur_image(region, spill / 2))
    elif name == "hair":
        alpha = np.maximum(alpha, region) * _exclude_skin(
            rgb, labels, recoloring.source, crop_width
        )
    elif _is_eye(name):  # Lashes are as dark as the iris.
        alpha = ops.smoothstep(ops.compute_distance(~region), 0, 1.5 * spill)
    alpha[region] *= _get_pigment_weights(rgb[region], name)
    edge_fade = ops.smoothstep(abs(np.linspace(-0.5, 0.5, len(canvas))), 0.5, 0.5 - _EDGE_FADE)
    alpha *= np.outer(edge_fade[window[0]], edge_fade[window[1]])

    is_affected = alpha > 0
    colors, weights = rgb[is_affected], alpha[is_affected, None]
    # A mixed pixel has only a fraction of the region's own color.
    local_colors = matting.estimate_local_color(rgb, alpha**4)[is_affected]
    own_colors = local_colors + weights**2 * (colors - local_colors)
    recolored = canvas.copy()
    change = transfer_color(own_colors, recoloring) - own_colors
    recolored[window][is_affected] = ops.to_uint8(colors + weights * change)
    return recolored


def _exclude_skin(
    rgb: np.ndarray, labels: np.ndarray, hair: Color, crop_width: float
) -> np.ndarray:
    """Returns 0 where skin shows through the hair, as at a hairline or an ear, and 1 elsewhere."""
    is_skin = select_region(labels, "skin")
    skin = matting.estimate_local_color(rgb, is_skin)
    alpha = matting.unmix_colors(rgb, np.float32(hair), skin, 1.0)
    distance = ops.compute_distance(is_skin) / crop_width
    proximity = ops.smoothstep(distance, _MAX_BAND, _MAX_BAND / 3)
    proximity *= ops.smoothstep(
        abs(skin - np.float32(hair)).sum(-1), 0.3, 0.8
    )  # Fair hair is ambiguous.
    roots = 0.3 + 0.7 * ops.smoothstep(distance, 0, _MAX_BAND / 2)  # An abrupt edge looks painted.
    return roots * (1 - proximity * (1 - ops.blur_image(alpha, 0.8)))


def _is_eye(name: str) -> bool:
    return set(COLOR_REGIONS[name]) <= set(COLOR_REGIONS["eyes"])


def _get_pigment_weights(colors: np.ndarray, name: str) -> np.ndarray:
    """Returns 1 for each of a region's `colors` [N, 3], but 0 for the white of an eye."""
    luma = ops.compute_luma(colors)
    if not _is_eye(name):
        return np.ones_like(luma)
    return ops.smoothstep(luma / (np.percentile(luma, 90) + 1e-6), 0.7, 0.45)
