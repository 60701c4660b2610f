"""Detects the framing of a square photo that has no labels, by template matching.

The templates are the eyes, nose and mouth of the model's mean face. They are searched at every
position and scale, so that a face which is not where alignment puts it is noticed.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from fenerf_jax.data.alignment import Framing
from fenerf_jax.model import Model
from fenerf_jax.visualization import get_preview_yaws

_RESOLUTION = 64  # of a template's whole render
_YAW_COUNT = 5
_TOP, _BOTTOM, _SIDE = 20, 6, 14  # the margins of a render around its template, in pixels
_PADDING = 6
_SCALES = 1.04 ** np.arange(-28, 7)  # the render's width, as a fraction of the photo's
_DETAIL_SIGMAS = (0.8, 4.0)
_MIN_CONTRAST = 0.02
_MIN_CORRELATION = 0.5
_MAX_SHIFT = 0.03  # of the render's width
_SCALE_RANGE = (0.88, 1.06)  # relative to a framing's; real faces match about 4% smaller


def detect_photo_framing(model: Model, photo: Image.Image) -> Framing:
    """Returns "aligned" or "cropped" if the face lies where that framing has it, or "unaligned"."""
    yaws = get_preview_yaws(model, _YAW_COUNT)
    renders = model.render(model.get_mean_face(), yaws, 0.0, _RESOLUTION).rgb
    correlation, scale, shift = _locate_face(photo, list(renders))
    if correlation < _MIN_CORRELATION or shift > _MAX_SHIFT:
        return "unaligned"
    scales: dict[Framing, float] = {"cropped": 1.0, "aligned": model.config.crop}
    low, high = _SCALE_RANGE
    return next((name for name, x in scales.items() if low <= scale / x <= high), "unaligned")


def _locate_face(photo: Image.Image, renders: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """Returns the best match's (correlation, scale, distance from the photo's center)."""
    from scipy import signal  # slow to import

    details = [_extract_detail(rgb.mean(-1))[_TOP:-_BOTTOM, _SIDE:-_SIDE] for rgb in renders]
    templates = np.stack([x / (np.linalg.norm(x) + 1e-9) for x in details])
    gray = photo.convert("L").reduce(max(photo.width // 256, 1))
    matches = []
    for size in np.unique(np.round(_RESOLUTION / _SCALES).astype(int)):
        resized = np.asarray(gray.resize((size, size), Image.Resampling.BILINEAR)) / np.float32(255)
        detail = np.pad(_extract_detail(resized), _PADDING)[None]
        products = signal.fftconvolve(detail, templates[:, ::-1, ::-1], "valid", axes=(1, 2))
        window = np.ones_like(templates[:1])
        energies = signal.fftconvolve(detail**2, window, "valid", axes=(1, 2))
        correlations = products.max(0) / np.sqrt(energies[0].clip(1e-3))
        row, column = np.unravel_index(correlations.argmax(), correlations.shape)
        margin = _PADDING + (size - _RESOLUTION) / 2
        shift = np.hypot(row - _TOP - margin, column - _SIDE - margin) / _RESOLUTION
        matches.append((float(correlations.max()), _RESOLUTION / size, float(shift)))
    return max(matches)


def _extract_detail(gray: np.ndarray) -> np.ndarray:
    """Returns a band-passed image with its local contrast equalized, which discounts lighting."""
    fine_sigma, coarse_sigma = _DETAIL_SIGMAS
    detail = ndimage.gaussian_filter(gray, fine_sigma) - ndimage.gaussian_filter(gray, coarse_sigma)
    return detail / (np.sqrt(ndimage.gaussian_filter(detail**2, coarse_sigma)) + _MIN_CONTRAST)
