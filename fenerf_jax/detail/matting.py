"""Refines a coarse region into an alpha matte, by the colors on either side of its outline."""

import numpy as np

from fenerf_jax.detail import image_ops as ops

_PRIOR_WEIGHT = 0.015  # a squared RGB distance, below which colors cannot tell the sides apart
_OUTLIER_DISTANCE = 0.2
_ESTIMATION_STRIDE = 4


def estimate_alpha(rgb: np.ndarray, region: np.ndarray, band: np.ndarray | float) -> np.ndarray:
    """Returns the alpha of `region`, which is refined within `band` pixels of its edge."""
    outside_distance, inside_distance = ops.compute_distance(region), ops.compute_distance(~region)
    foreground = estimate_local_color(rgb, region * (0.01 + (inside_distance > band / 2)))
    background = estimate_background(rgb, ~region * (0.01 + (outside_distance > band / 2)))
    alpha = unmix_colors(rgb, foreground, background, ops.blur_image(region, 1.5))
    certainty = ops.smoothstep((outside_distance + inside_distance) / band, 0.6, 1)
    return alpha + certainty * (region - alpha)


def unmix_colors(
    rgb: np.ndarray, foreground: np.ndarray, background: np.ndarray, prior: np.ndarray | float
) -> np.ndarray:
    """Returns each pixel's position between the two colors, or `prior` where they are alike."""
    axis = foreground - background
    projection = np.einsum("hwc,hwc->hw", rgb - background, axis) + _PRIOR_WEIGHT * prior
    alpha = projection / (np.einsum("hwc,hwc->hw", axis, axis) + _PRIOR_WEIGHT)
    return ((alpha - 0.08) / 0.8).clip(0, 1)  # Texture on either side is not transparency.


def estimate_local_color(rgb: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the smooth color of the pixels with `weights`, continued to all others."""
    sampled = np.s_[::_ESTIMATION_STRIDE, ::_ESTIMATION_STRIDE]
    return ops.resize_image(ops.extrapolate_image(rgb[sampled], weights[sampled], 1.5), rgb.shape)


def estimate_background(rgb: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `estimate_local_color`, without outliers such as loose strands of hair."""
    sampled = np.s_[::_ESTIMATION_STRIDE, ::_ESTIMATION_STRIDE]
    colors, weights = rgb[sampled], weights[sampled]
    inlier_weights = np.ones(weights.shape, np.float32)
    for sigma in (8, 4, 1.5):
        estimate = ops.extrapolate_image(colors, weights * inlier_weights, sigma)
        inlier_weights = 1 / (
            1 + (compute_color_distance(colors, estimate) / _OUTLIER_DISTANCE) ** 4
        )
    return ops.resize_image(estimate, rgb.shape)


def compute_color_distance(rgb: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns the sum of the channels' absolute differences."""
    return abs(rgb - other) @ np.ones(3, np.float32)


def extract_foreground(rgb: np.ndarray, matte: np.ndarray) -> np.ndarray:
    """Returns premultiplied uint8 RGBA, without the background's color in translucent pixels."""
    is_translucent = (matte > 0) & (matte < 255)
    colors, alpha = ops.to_float(rgb[is_translucent]), ops.to_float(matte[is_translucent, None])
    background = estimate_local_color(rgb, matte == 0)[is_translucent] / 255
    foreground = rgb * (matte == 255)[..., None]
    foreground[is_translucent] = ops.to_uint8(np.minimum(colors - (1 - alpha) * background, alpha))
    return np.dstack([foreground, matte])
