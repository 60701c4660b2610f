"""The initial face of an inversion (FENeRF's supplement, section 2).

Its codes are the mean or the encoders' prediction, and its pose is the discriminator's estimate.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image

from fenerf_jax.class_sets import remove_background
from fenerf_jax.editing.targets import InversionTarget, render_target_view
from fenerf_jax.face import Face
from fenerf_jax.metrics import compute_miou
from fenerf_jax.model import Model
from fenerf_jax.nets.discriminator import estimate_pose
from fenerf_jax.nets.encoder import encode_images

_MAX_POSE_STDS = 3  # Pose estimates are clipped to this many stds of the training poses.

_estimate_pose = jax.jit(estimate_pose, static_argnums=(0, 1))
_encode_images = jax.jit(encode_images, static_argnums=(0, 1, 2))


def initialize_face(model: Model, target: InversionTarget, use_encoders: bool) -> Face:
    """Returns the initial face for `target`: the frontal mean face if it has no photo."""
    mean_face, rgb = model.get_mean_face(), target.rgb
    if rgb is None:
        return mean_face
    foreground = rgb
    if target.has_background:
        # The encoders were trained with backgrounds but the discriminator was not, so a frontal
        # render supplies a mask for the pose estimate.
        frontal_face = _predict_codes(model, mean_face, rgb) if use_encoders else mean_face
        labels = model.render(frontal_face).labels
        nearest = np.arange(len(rgb)) * len(labels) // len(rgb)
        foreground = remove_background(rgb, labels[np.ix_(nearest, nearest)])
    face = _predict_pose(model, mean_face, foreground)
    return _predict_codes(model, face, rgb) if use_encoders else face


def select_initialization(
    model: Model, targets: Sequence[InversionTarget], use_encoders: bool, resolution: int
) -> tuple[Face, InversionTarget]:
    """Returns (initial face, target) for the candidate target that its face matches best."""
    candidates = [(initialize_face(model, target, use_encoders), target) for target in targets]
    if len(candidates) == 1:
        return candidates[0]
    scores = [_compute_similarity(model, face, target, resolution) for face, target in candidates]
    return candidates[np.argmax(scores)]


def _predict_codes(model: Model, face: Face, rgb: np.ndarray) -> Face:
    """Returns `face` with the encoders' codes for `rgb` at its pose, if the model has encoders."""
    if not (encoders := model.encoders):
        return face
    configs = (encoders.config, model.config.generator, model.backend_config)
    image = _resize_image(rgb, encoders.config.resolution)
    films = _encode_images(*configs, encoders.params, image[None], face.pose[None])
    shape, texture = (np.stack(film, 1)[0] for film in jax.device_get(films))
    return dataclasses.replace(face, shape=shape, texture=texture)


def _predict_pose(model: Model, face: Face, rgb: np.ndarray) -> Face:
    """Returns `face` at the estimated pose of `rgb`, if the model has a pose estimator."""
    if not (estimator := model.pose_estimator):
        return face
    image = _resize_image(rgb, estimator.config.resolution)
    poses = _estimate_pose(estimator.config, model.backend_config, estimator.params, image[None])
    camera = model.config.camera
    max_pose = _MAX_POSE_STDS * np.array([camera.yaw_spread, camera.pitch_spread])
    return face.with_pose(*np.clip(poses[0], -max_pose, max_pose))


def _resize_image(rgb: np.ndarray, resolution: int) -> np.ndarray:
    """Returns `rgb` resized on the host, so that a new photo size causes no recompilation."""
    method = Image.Resampling.BILINEAR if len(rgb) % resolution else Image.Resampling.BOX
    size = (resolution, resolution)
    channels = [Image.fromarray(channel).resize(size, method) for channel in rgb.transpose(2, 0, 1)]
    return np.dstack([np.asarray(channel) for channel in channels])


def _compute_similarity(
    model: Model, face: Face, target: InversionTarget, resolution: int
) -> float:
    """Returns the edge correlation of `face` with the target's photo, or else its mask's mIoU."""
    view = render_target_view(model, face, target, resolution)
    if (target_rgb := target.get_rgb(resolution)) is not None:
        return _compute_edge_correlation(view.rgb, target_rgb)
    class_fractions = target.get_class_fractions(resolution)
    return 0.0 if class_fractions is None else compute_miou(view.labels, class_fractions.argmax(-1))


def _compute_edge_correlation(rgb: np.ndarray, target: np.ndarray) -> float:
    """Returns the cosine similarity of two images' gradients around the eyes, nose and mouth."""
    resolution = len(rgb)
    center = slice(resolution // 4, -resolution // 8), slice(resolution // 4, -resolution // 4)
    edges, target_edges = (np.ravel(np.gradient(x.mean(-1)[center])) for x in (rgb, target))
    norms = np.linalg.norm(edges) * np.linalg.norm(target_edges)
    return float(edges @ target_edges / (norms + 1e-12))
