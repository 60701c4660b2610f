"""Estimates eye and mouth landmarks from a mask, by fitting a template to its class centroids.

Points are complex numbers x + iy, with y down, in units of the image's width.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS, CLASS_NAMES, MIRRORED_IDS

# (mean centroid over 500 aligned CelebAMask-HQ faces, weight). Stable parts weigh more.
_TEMPLATE = {
    "r_eye": (0.380 + 0.479j, 4.0),
    "l_eye": (0.620 + 0.479j, 4.0),
    "r_brow": (0.374 + 0.415j, 1.0),
    "l_brow": (0.626 + 0.415j, 1.0),
    "r_lens": (0.367 + 0.495j, 1.0),
    "l_lens": (0.633 + 0.495j, 1.0),
    "nose": (0.5 + 0.578j, 1.0),
    "u_lip": (0.5 + 0.728j, 1.5),
    "l_lip": (0.5 + 0.770j, 1.5),
}
_TEMPLATE_MOUTH = 0.5 + 0.753j
_MOUTH_CLASSES = ("mouth", "u_lip", "l_lip")

# Loose bounds on the area of each class that is present, as a fraction of the aligned square.
_AREA_BOUNDS = {
    "skin": (0.06, 2),
    "nose": (0.005, 0.06),
    "eye_g": (0.012, 0.25),
    "mouth": (0, 0.06),
    **dict.fromkeys(("l_eye", "r_eye", "l_brow", "r_brow", "u_lip", "l_lip"), (0, 0.03)),
}
_MIN_FITTED_PARTS = 4
_MAX_RESIDUAL = 0.085
_WORKING_RESOLUTION = 256


class Landmarks(NamedTuple):
    """Left and right are the viewer's, for an upright face; class names use the subject's."""

    left_eye: complex
    right_eye: complex
    mouth: complex


class _TemplateFit(NamedTuple):
    """A similarity transform from the template to `centroids`."""

    centroids: dict[str, complex]
    scale_rotation: complex
    translation: complex
    max_residual: float  # in units of the aligned square's width

    def map_to_image(self, point: complex) -> complex:
        return self.scale_rotation * point + self.translation


def find_landmarks(mask: np.ndarray) -> Landmarks | None:
    """Returns the landmarks, or None if `mask` is not a face. Infers occluded parts."""
    ids = downsample_mask(mask)
    areas = dict(zip(CLASS_NAMES, count_class_pixels(ids) / ids.shape[1] ** 2, strict=False))
    if not (areas["skin"] and areas["nose"]):
        return None
    centroids = _compute_centroids(ids)
    # Some datasets, and the released models, swap the left and right classes.
    mirrored = {_get_mirrored_name(name): point for name, point in centroids.items()}
    fits = filter(None, map(_fit_template, (centroids, mirrored)))
    fit = min(fits, key=lambda candidate: candidate.max_residual, default=None)
    if fit is None or fit.max_residual > _MAX_RESIDUAL or not _are_areas_in_bounds(areas, fit):
        return None
    left_eye, right_eye = (
        fit.centroids.get(name, fit.map_to_image(_TEMPLATE[name][0])) for name in ("r_eye", "l_eye")
    )
    mouth = fit.map_to_image(_TEMPLATE_MOUTH)
    if visible := [name for name in _MOUTH_CLASSES if name in fit.centroids]:
        points = [fit.centroids[name] for name in visible]
        mouth = np.average(points, weights=[areas[name] for name in visible])
    return Landmarks(complex(left_eye), complex(right_eye), complex(mouth))


def downsample_mask(ids: np.ndarray) -> np.ndarray:
    """Returns `ids` at no more than the working resolution, which bounds the cost of analysis."""
    if (scale := _WORKING_RESOLUTION / max(ids.shape)) >= 1:
        return ids
    size = (max(round(scale * ids.shape[1]), 1), max(round(scale * ids.shape[0]), 1))
    return np.asarray(Image.fromarray(ids).resize(size, Image.Resampling.NEAREST))


def count_class_pixels(ids: np.ndarray) -> np.ndarray:
    """Returns the number of pixels of each class."""
    return np.bincount(ids.ravel(), minlength=len(CLASS_NAMES))


def _get_mirrored_name(name: str) -> str:
    return CLASS_NAMES[MIRRORED_IDS[CLASS_IDS[name]]] if name in CLASS_IDS else name


def _compute_centroids(ids: np.ndarray) -> dict[str, complex]:
    """Returns the centroids of the mouth and of each template part that is visible."""
    rows, columns = np.nonzero((ids >= CLASS_IDS["nose"]) & (ids <= CLASS_IDS["l_lip"]))
    labels, points = ids[rows, columns], (columns + 0.5 + 1j * (rows + 0.5)) / ids.shape[1]
    centroids = {}
    for name in (*_TEMPLATE, "mouth"):
        if name in CLASS_IDS and len(class_points := points[labels == CLASS_IDS[name]]):
            centroids[name] = _compute_robust_mean(class_points)
    if len(glasses := points[labels == CLASS_IDS["eye_g"]]) > 1:
        centroids |= _compute_lens_centroids(glasses, centroids["nose"])
    return centroids


def _compute_robust_mean(points: np.ndarray) -> complex:
    """Returns the mean without outliers, such as mislabeled pixels or a second face."""
    distances = abs(points - np.median(points.real) - 1j * np.median(points.imag))
    return points[distances <= 4 * np.median(distances)].mean()


def _compute_lens_centroids(glasses: np.ndarray, nose: complex) -> dict[str, complex]:
    """Splits the points of the glasses across their principal axis. The nose determines sides."""
    offsets = glasses - glasses.mean()
    principal_axis = np.sqrt(np.square(offsets).mean())
    is_left = (offsets * principal_axis.conjugate()).real > 0
    if not is_left.any():
        return {}
    right_lens, left_lens = glasses[~is_left].mean(), glasses[is_left].mean()
    is_upright = ((nose - glasses.mean()) * (left_lens - right_lens).conjugate()).imag > 0
    if not is_upright:
        right_lens, left_lens = left_lens, right_lens
    return {"r_lens": right_lens, "l_lens": left_lens}


def _fit_template(centroids: dict[str, complex]) -> _TemplateFit | None:
    """Returns the weighted least-squares fit, or None if too few parts are visible."""
    names = [name for name in _TEMPLATE if name in centroids]
    if len(names) < _MIN_FITTED_PARTS:
        return None
    template, weights = map(np.array, zip(*(_TEMPLATE[name] for name in names), strict=True))
    observed = np.array([centroids[name] for name in names])
    scale_rotation, translation = np.polyfit(template, observed, 1, w=np.sqrt(weights))
    residuals = abs(scale_rotation * template + translation - observed)
    max_residual = residuals.max() / (abs(scale_rotation) + 1e-9)
    return _TemplateFit(centroids, scale_rotation, translation, max_residual)


def _are_areas_in_bounds(areas: dict[str, float], fit: _TemplateFit) -> bool:
    square_area = abs(fit.scale_rotation) ** 2 + 1e-12
    return all(
        low < areas[name] / square_area < high
        for name, (low, high) in _AREA_BOUNDS.items()
        if areas[name]
    )
