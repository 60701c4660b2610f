"""Metrics of view consistency, disentanglement and geometry. docs/quality.md defines each."""

from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.data.alignment import get_center_crop
from fenerf_jax.data.synthetic import SyntheticHeads
from fenerf_jax.evaluation.sharded_renderer import ShardedRenderer
from fenerf_jax.face import Face
from fenerf_jax.metrics import compute_class_iou, compute_confusion_matrix, compute_psnr
from fenerf_jax.model import View
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.rendering.cameras import cast_rays, project_points
from fenerf_jax.visualization import to_uint8

ConsistencyMetrics = dict[str, float | None]  # None where there is nothing to measure

_YAW_OFFSET = 0.3  # radians between the two views that are compared
_OCCLUSION_TOLERANCE = 0.02  # A surface must be this much nearer than a point to occlude it.
_MAX_FLAT_RELIEF = 0.5  # relative to the ground truth
_REFERENCE_HEAD_COUNT = 64
_MIN_DEPTH_PIXELS = 4
_FACE_CLASS_IDS = [
    CLASS_IDS[name] for name in CLASS_IDS if name not in ("background", "hair", "neck", "cloth")
]

_cast_rays = jax.jit(cast_rays, static_argnums=(0, 1))
_project_points = jax.jit(project_points, static_argnums=(0, 1))


def compute_parser_agreement(parser: Parser, views: Sequence[View]) -> ConsistencyMetrics:
    """Returns the accuracy and mIoU of the rendered labels against the parsed rendered images."""
    images = [Image.fromarray(to_uint8(view.rgb)) for view in views]
    predictions = parser.predict_labels([(image, get_center_crop(image.size)) for image in images])
    counts = np.zeros((len(CLASS_IDS), len(CLASS_IDS)), int)
    for view, prediction in zip(views, predictions, strict=True):
        nearest = np.linspace(0, len(prediction) - 1, len(view.labels)).round().astype(int)
        counts += compute_confusion_matrix(view.labels, prediction[np.ix_(nearest, nearest)])
    return {
        "parser_accuracy": float(np.trace(counts) / np.sum(counts)),
        "parser_miou": float(np.nanmean(compute_class_iou(counts))),
    }


def get_novel_view_face(face: Face) -> Face:
    """Returns `face` with its yaw moved by 0.3 radians in the direction of the front."""
    return face.with_pose(face.yaw - np.copysign(_YAW_OFFSET, face.yaw), face.pitch)


def reproject_view(
    camera: CameraConfig, view: View, pose: np.ndarray, novel_pose: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the (row, column, depth) from `novel_pose` of each pixel of a `view` from `pose`."""
    resolution = len(view.depth)
    origin, directions = jax.device_get(_cast_rays(camera, resolution, pose))
    points = origin + view.depth[..., None] * directions.reshape(resolution, resolution, 3)
    rows, columns, depth = jax.device_get(_project_points(camera, resolution, novel_pose, points))
    return rows, columns, depth


def compute_view_consistency(
    renderer: ShardedRenderer, faces: Sequence[Face], views: Sequence[View]
) -> ConsistencyMetrics:
    """Returns the PSNR and label agreement of `views`, reprojected by depth into novel views.

    Only foreground pixels that are visible in both views count.
    """
    camera = renderer.model.config.camera
    novel_faces = [get_novel_view_face(face) for face in faces]
    novel_views = renderer.render_views(novel_faces)
    psnrs, agreements = [], []
    for face, view, novel_face, novel_view in zip(
        faces, views, novel_faces, novel_views, strict=True
    ):
        *coordinates, depth = reproject_view(camera, view, face.pose, novel_face.pose)
        surface_depth, *channels = (
            ndimage.map_coordinates(image, coordinates, order=1, cval=-np.inf)
            for image in (novel_view.depth, *novel_view.rgb.transpose(2, 0, 1))
        )
        is_visible = (view.labels > 0) & (surface_depth > depth - _OCCLUSION_TOLERANCE)
        if is_visible.any():
            psnrs.append(compute_psnr(np.stack(channels, -1)[is_visible], view.rgb[is_visible]))
            labels = ndimage.map_coordinates(novel_view.labels, coordinates, order=0)
            agreements.append((labels == view.labels)[is_visible].mean())
    return {"view_psnr": _compute_mean(psnrs), "view_label_agreement": _compute_mean(agreements)}


def compute_color_changes(
    renderer: ShardedRenderer, faces: Sequence[Face], views: Sequence[View]
) -> ConsistencyMetrics:
    """Returns the change in mean skin and hair color when each code is swapped for another's."""
    metrics: ConsistencyMetrics = {}
    donors = [*faces[1:], faces[0]]
    for name, swap_code in (("texture", Face.with_texture), ("shape", Face.with_shape)):
        swapped_views = renderer.render_views(map(swap_code, faces, donors))
        changes = [
            abs(_compute_mean_color(before, label) - _compute_mean_color(after, label)).mean()
            for before, after in zip(views, swapped_views, strict=True)
            for label in (CLASS_IDS["skin"], CLASS_IDS["hair"])
            if label in before.labels and label in after.labels
        ]
        metrics[f"colour_change_by_{name}"] = _compute_mean(changes)
    return metrics


def compute_depth_metrics(renderer: ShardedRenderer, faces: Sequence[Face]) -> ConsistencyMetrics:
    """Returns metrics of the frontal depth of `faces` against the synthetic heads' mean depth.

    Only pixels that lie on the face in every synthetic head count.
    """
    heads = SyntheticHeads(_REFERENCE_HEAD_COUNT, renderer.resolution, renderer.model.config.camera)
    portraits = [heads.portrait(index, pose=np.zeros(2)) for index in range(len(heads))]
    region = np.all([np.isin(portrait.mask, _FACE_CLASS_IDS) for portrait in portraits], 0)
    if region.sum() < _MIN_DEPTH_PIXELS:
        return dict.fromkeys(("depth_error", "relief", "flat_share", "hollow_share"))
    views = renderer.render_views(face.with_pose(0, 0) for face in faces)
    depths = _center_depths([view.depth[region] for view in views])
    mean_depth = _center_depths([portrait.depth[region] for portrait in portraits]).mean(0)
    rms_errors = np.sqrt(np.square(depths - mean_depth).mean(1))
    relief = depths @ mean_depth / (mean_depth @ mean_depth)  # the least-squares slope
    return {
        "depth_error": float(rms_errors.mean() / mean_depth.std()),
        "relief": float(relief.mean()),
        "flat_share": float(np.mean((relief >= 0) & (relief < _MAX_FLAT_RELIEF))),
        "hollow_share": float(np.mean(relief < 0)),
    }


def _center_depths(depths: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `depths` stacked, each minus its mean: photos do not determine a head's distance."""
    return np.stack([depth - depth.mean() for depth in depths])


def _compute_mean_color(view: View, label: int) -> np.ndarray:
    return view.rgb[view.labels == label].mean(0)


def _compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) else None
