"""Estimates the smooth flow that warps one mask into another (Horn and Schunck, 1981)."""

import numpy as np
from scipy.sparse import linalg

from fenerf_jax.detail import image_ops as ops

_SMOOTHNESS = 0.05
_TEAR_SMOOTHNESS = 0.002  # a factor on it inside new content, across which outlines separate
_REGISTRATION_SIZE = 128
_GAUSS_NEWTON_STEPS = 4
_CONJUGATE_GRADIENT_STEPS = 20
_MAX_UPDATE = 1.0  # in a level's pixels, beyond which the linearization is invalid


def estimate_label_flow(
    source: np.ndarray,
    target: np.ndarray,
    is_new: np.ndarray,
    cell_sizes: tuple[float, ...],
    decay_length: float,
) -> np.ndarray:
    """Returns a flow that warps the class ids `source` into `target`. Lengths are in their pixels.

    Args:
        is_new: The pixels of `target` that correspond to none of `source`.
        cell_sizes: The pixel size of each pyramid level, from coarse to fine.
        decay_length: The distance from an outline over which its displacement fades.
    """
    class_ids = np.intersect1d(np.unique(source), np.unique(target))
    flow = np.zeros((2, 2, 2), np.float32)
    for cell_size in cell_sizes:
        shape = tuple(max(round(length / cell_size), 3) for length in source.shape)
        pixel_size = (np.divide(source.shape, shape)[::-1]).astype(np.float32)
        old, new = (_compute_features(labels, class_ids, shape) for labels in (source, target))
        validity = 1 - ops.resize_image(is_new.astype(np.float32), shape)
        level_flow = ops.resize_image(flow, shape) / pixel_size
        for _ in range(_GAUSS_NEWTON_STEPS if len(class_ids) else 0):
            level_flow = _refine_flow(level_flow, old, new, validity, decay_length / cell_size)
        flow = level_flow * pixel_size
    return ops.resize_image(flow, source.shape)


def estimate_registration(source: np.ndarray, target: np.ndarray, resolution: int) -> np.ndarray:
    """Returns the flow, at `resolution`, between two segmentations of one crop at any sizes."""
    source, target = (ops.resize_labels(x, _REGISTRATION_SIZE) for x in (source, target))
    is_new = np.zeros(target.shape, bool)
    flow = estimate_label_flow(source, target, is_new, (8, 4, 2), _REGISTRATION_SIZE / 4)
    return ops.resize_image(flow, resolution) * (resolution / _REGISTRATION_SIZE)


def _compute_features(
    labels: np.ndarray, class_ids: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns each class's blurred coverage [K, *shape]."""
    masks = (ops.resize_image((labels == x).astype(np.float32), shape) for x in class_ids)
    return np.array([ops.blur_image(mask, 0.9) for mask in masks])


def _refine_flow(
    flow: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    validity: np.ndarray,
    decay_length: float,
) -> np.ndarray:
    """Returns `flow` after one Gauss-Newton step on the squared error plus a membrane energy."""
    points = ops.make_pixel_grid(flow.shape) + flow
    warped = np.array([ops.sample_image(channel, points) for channel in source])
    gradient_y, gradient_x = np.gradient((warped + target) / 2, axis=(1, 2))
    jacobian = np.array([gradient_x, gradient_y]) * validity
    normal_matrix = np.einsum("akhw,bkhw->abhw", jacobian, jacobian)
    stiffness = _SMOOTHNESS * (_TEAR_SMOOTHNESS + validity**4)
    vertical = np.minimum(stiffness[1:], stiffness[:-1])
    horizontal = np.minimum(stiffness[:, 1:], stiffness[:, :-1])

    def apply_prior(x: np.ndarray) -> np.ndarray:
        result = stiffness / decay_length**2 * x
        row_forces, column_forces = vertical * np.diff(x, axis=1), horizontal * np.diff(x, axis=2)
        result[:, 1:] += row_forces
        result[:, :-1] -= row_forces
        result[:, :, 1:] += column_forces
        result[:, :, :-1] -= column_forces
        return result

    def apply_hessian(vector: np.ndarray) -> np.ndarray:
        x = vector.reshape(2, *validity.shape)
        return (apply_prior(x) + normal_matrix[0] * x[0] + normal_matrix[1] * x[1]).ravel()

    gradient = np.einsum("akhw,khw->ahw", jacobian, (warped - target) * validity)
    gradient += apply_prior(flow.transpose(2, 0, 1))
    hessian = linalg.LinearOperator((flow.size, flow.size), apply_hessian, dtype=np.float32)
    update, _ = linalg.cg(hessian, -gradient.ravel(), maxiter=_CONJUGATE_GRADIENT_STEPS)
    return flow + update.reshape(gradient.shape).transpose(1, 2, 0).clip(-_MAX_UPDATE, _MAX_UPDATE)
