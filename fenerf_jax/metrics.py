"""Image and segmentation metrics: PSNR and IoU."""

import numpy as np

from fenerf_jax.class_sets import CLASS_NAMES


def compute_psnr(rgb: np.ndarray, target: np.ndarray) -> float:
    """Returns the PSNR in decibels of values in 0..1, capped at 100 for equal images."""
    return float(-10 * np.log10(max(np.square(rgb - target).mean(), 1e-10)))


def compute_confusion_matrix(labels: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns pixel counts [19, 19], indexed by the class in `target`, then that in `labels`."""
    class_count = len(CLASS_NAMES)
    flat_indices = target.ravel().astype(int) * class_count + labels.ravel()
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_class_iou(counts: np.ndarray) -> np.ndarray:
    """Returns each class's IoU from the confusion matrix `counts`; NaN if it is in neither mask."""
    union = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return counts.diagonal() / np.where(union, union, np.nan)


def compute_miou(labels: np.ndarray, target: np.ndarray) -> float:
    """Returns the mean IoU over the classes that are present in either mask."""
    return float(np.nanmean(compute_class_iou(compute_confusion_matrix(labels, target))))
