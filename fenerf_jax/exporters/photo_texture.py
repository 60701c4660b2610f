"""Projects a face's photo onto the surface of its field."""

import jax
import numpy as np
import trimesh
from PIL import Image
from scipy import ndimage, spatial

from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail.label_flow import estimate_registration
from fenerf_jax.face import Face
from fenerf_jax.model import Model
from fenerf_jax.rendering.cameras import project_points

_MAX_OCCLUSION_DEPTH = 0.03  # behind the rendered depth, for a vertex to count as visible
_MIN_REGISTRATION_RESOLUTION = 64

_project_points = jax.jit(project_points, static_argnums=(0, 1))


def project_photo(
    model: Model, face: Face, surface: trimesh.Trimesh, resolution: int
) -> trimesh.visual.TextureVisuals:
    """Returns the photo of `face` as a matte texture for `surface`, a mesh of `resolution`."""
    assert face.detail
    detail, resolution = face.detail, min(max(resolution, _MIN_REGISTRATION_RESOLUTION), 128)
    pose, vertices = np.float32([detail.yaw, detail.pitch]), np.float32(surface.vertices)
    view = model.render(face, detail.yaw, detail.pitch, resolution, detail=False)
    *pixels, distances = jax.device_get(
        _project_points(model.config.camera, resolution, pose, vertices)
    )
    # The field's parts lie slightly beside the photo's.
    flow = estimate_registration(ops.crop_canvas(detail.labels), view.labels, resolution)
    shift_x, shift_y, depth = (
        ndimage.map_coordinates(x, pixels, order=1, mode="nearest")
        for x in (flow[..., 0], flow[..., 1], view.depth)
    )
    points = np.stack([pixels[1] + shift_x, pixels[0] + shift_y], -1) / (resolution - 1)
    uv = 0.5 + (points - 0.5) * [1, -1] / ops.CANVAS_SCALE

    # The back of the head takes the color of the nearest visible vertex, not that of the face.
    occlusion = distances - depth
    visible = np.flatnonzero(occlusion <= max(_MAX_OCCLUSION_DEPTH, occlusion.min()))
    _, nearest = spatial.KDTree(vertices[visible], compact_nodes=False).query(vertices, eps=0.1)
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=Image.fromarray(_extend_head(detail.foreground)),
        metallicFactor=0.0,
        roughnessFactor=1.0,
    )
    return trimesh.visual.TextureVisuals(uv[visible[nearest]].clip(0, 1), material)


def _extend_head(foreground: np.ndarray) -> np.ndarray:
    """Returns the head's colors continued beyond its outline, which the mesh may cross."""
    rgb, alpha = np.split(ops.to_float(foreground), [3], -1)
    backdrop = ops.extrapolate_image(rgb, alpha[..., 0] == 1, len(rgb) / 256)
    return ops.to_uint8(rgb + (1 - alpha) * backdrop)
