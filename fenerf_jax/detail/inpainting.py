"""Synthesizes the content that an edit reveals, with the colors and grain of the photo."""

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.teeth import draw_mouth_interior

# Fractions of the crop's width.
_CONTEXT_RADIUS = 0.25
# Finer variation is copied, and coarser variation is extrapolated.
_TEXTURE_SIGMA, _HAIR_TEXTURE_SIGMA = 0.012, 0.05
_FEATHER_SIGMA, _MOUTH_FEATHER_SIGMA = 0.005, 0.002

_MIN_CONTEXT_PIXELS = 16
_MAX_TEXTURE_DEVIATIONS = 4


def synthesize_fill(
    canvas: np.ndarray, labels: np.ndarray, is_new: np.ndarray, field_rgb: np.ndarray | None
) -> np.ndarray:
    """Returns a premultiplied uint8 RGBA layer that covers `is_new` on the uint8 `canvas`.

    A class continues its texture in the photo. One that the photo lacks comes from `field_rgb`.
    """
    crop_width = len(canvas) / ops.CANVAS_SCALE
    layer = np.zeros((*labels.shape, 4), np.uint8)
    window = ops.find_window(is_new, _CONTEXT_RADIUS * crop_width)
    rgb, labels, is_new = ops.to_float(canvas[window]), labels[window], is_new[window]
    is_mouth = (labels[is_new] == CLASS_IDS["mouth"]).any()
    feather = max((_MOUTH_FEATHER_SIGMA if is_mouth else _FEATHER_SIGMA) * crop_width, 0.5)
    alpha = (1.5 * ops.blur_image(is_new, feather)).clip(0, 1)
    is_skin = (labels == CLASS_IDS["skin"]) & (alpha == 0)
    content = rgb.copy()
    for class_id in np.unique(labels[is_new]):
        region = labels == class_id
        is_known = region & (alpha < 0.5)
        if (is_interior := is_known & (ops.compute_distance(~region) > 3 * feather)).any():
            is_known = is_interior  # An outline mixes two classes' colors.
        sigma = _HAIR_TEXTURE_SIGMA if class_id == CLASS_IDS["hair"] else _TEXTURE_SIGMA
        if class_id == CLASS_IDS["mouth"]:
            colors = draw_mouth_interior(rgb, labels) + _synthesize_grain(rgb, is_skin)
        elif is_known.sum() >= _MIN_CONTEXT_PIXELS:
            colors = _continue_texture(rgb, is_known, region & is_new, sigma * crop_width)
        elif field_rgb is not None:
            colors = _match_colors(field_rgb[window], rgb, is_skin) + _synthesize_grain(
                rgb, is_skin
            )
        else:
            continue
        coverage = (1.5 * ops.blur_image(region & is_new, feather)).clip(0, 1)
        content += coverage[..., None] * (colors - content)
    layer[window] = ops.to_uint8(np.dstack([content.clip(0, 1) * alpha[..., None], alpha]))
    return layer


def _continue_texture(
    rgb: np.ndarray, is_known: np.ndarray, is_new: np.ndarray, sigma: float
) -> np.ndarray:
    """Returns the known pixels' smooth color, plus their texture mirrored across their outline."""
    smooth = ops.extrapolate_image(rgb, is_known, sigma)
    texture = rgb - smooth
    limit = _MAX_TEXTURE_DEVIATIONS * np.median(abs(texture[is_known]))  # Edges are not texture.
    texture = texture.clip(-limit, limit) * is_known[..., None]
    offsets = ops.find_nearest_pixels(is_known) - ops.make_pixel_grid(rgb.shape)
    texture = ops.warp_image(texture, 2 * offsets)
    # The mirror image is stretched if the known region is the thinner one.
    known_thickness = 1.5 * ops.compute_distance(~is_known).max()
    scale = min(known_thickness / (ops.compute_distance(is_known)[is_new].max() + 1), 1)
    # Unsmoothed, the offsets would shatter the texture along a jagged outline.
    smoothed = ops.resize_image(ops.blur_image(offsets[::2, ::2], sigma / 3), rgb.shape)
    return smooth + ops.warp_image(texture, (1 + scale) * smoothed)


def _match_colors(field_rgb: np.ndarray, rgb: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Returns `field_rgb` times the gain that gives it the photo's mean at `is_reference`."""
    if not is_reference.any():
        return field_rgb
    return field_rgb * (rgb[is_reference].mean(0) + 0.02) / (field_rgb[is_reference].mean(0) + 0.02)


def _synthesize_grain(rgb: np.ndarray, is_reference: np.ndarray) -> np.ndarray:
    """Returns noise [H, W, 1] that is as strong as the photo's at `is_reference`."""
    luma = ops.compute_luma(rgb)
    residuals = (luma - ops.blur_image(luma, 1))[is_reference]
    std = np.median(abs(residuals)) if residuals.size else 0.0
    return std * np.random.default_rng(0).standard_normal((*luma.shape, 1), np.float32)
