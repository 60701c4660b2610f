"""Extracts a face's surface as a triangle mesh with vertex colors."""

import functools
import os
from pathlib import Path
from typing import get_args

import jax
import numpy as np
import trimesh
from scipy import ndimage, spatial

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.config.choices import MeshColors
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.exporters.depth_fusion import fuse_views, get_view_poses
from fenerf_jax.exporters.isosurface import extract_isosurface
from fenerf_jax.exporters.mesh_formats import MESH_WRITERS
from fenerf_jax.exporters.photo_texture import project_photo
from fenerf_jax.face import Face
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.model import Model, View
from fenerf_jax.rendering.cameras import get_scene_half_extent, project_points
from fenerf_jax.utils.chunking import map_in_host_chunks
from fenerf_jax.visualization import get_preview_sample_count, to_uint8

MAX_RESOLUTION = 512

_MIN_COMPONENT_FRACTION = 0.05  # of the largest connected component's triangles
_DEPTH_TOLERANCE = 0.02  # between a render's expected depth and the surface
_MIN_VISIBLE_WEIGHT = 0.05
_PROJECTION_CHUNK_SIZE = 2**14

_project_points = jax.jit(project_points, static_argnums=(0, 1))


def mesh(
    model: Model,
    face: Face,
    resolution: int = 128,
    colours: MeshColors = "texture",
    exact: bool = False,
    detail: bool = True,
    textured: bool = False,
) -> trimesh.Trimesh:
    """Returns a face's surface as a watertight mesh with vertex colors, without the background.

    The mesh is in world coordinates: +y is up, and the face looks along +z. The surface is fused
    from the depth maps of five renders at training poses.

    Args:
        model: The model that made `face`.
        face: The face to extract. Its pose is ignored.
        resolution: Voxels along each axis, from 8 to 512.
        colours: Whether vertices take the rendered colors or those of their classes.
        exact: Whether to evaluate every voxel and ray sample, instead of only near the surface.
        detail: Whether a face that has its photo's detail takes the photo's colors.
        textured: Whether that photo is a texture, which is sharper than vertex colors.

    Raises:
        UserError: If an argument is invalid, or the face is all empty space or background.
    """
    check_range("resolution", resolution, 8, MAX_RESOLUTION)
    if colours not in get_args(MeshColors):
        raise UserError(f"colours is {colours!r}; expected 'texture' or 'labels'.")
    camera, sample_count = model.config.camera, get_preview_sample_count(model)
    views = [
        model.render(face, yaw, pitch, resolution, sample_count, exact=exact, detail=False)
        for yaw, pitch in get_view_poses(camera)
    ]
    vertices, triangles = extract_isosurface(fuse_views(model, face, views), resolution, exact)
    if not len(triangles):
        raise UserError(
            f"The face has no surface at resolution {resolution}: it is all empty space or "
            "background. Use another face, or a model that has trained for longer."
        )
    surface = trimesh.Trimesh(get_scene_half_extent(camera) * vertices, triangles, process=False)
    _remove_small_components(surface)
    if detail and face.detail and colours == "texture":
        texture = project_photo(model, face, surface, resolution)
        if textured:
            surface.visual = texture
            return surface
        vertex_colors = trimesh.visual.uv_to_interpolated_color(
            texture.uv, texture.material.baseColorTexture
        )
    else:
        rgb, labels = _compute_vertex_attributes(camera, views, surface)
        vertex_colors = to_uint8(rgb) if colours == "texture" else PALETTE[labels]
    surface.visual = trimesh.visual.ColorVisuals(surface, vertex_colors=vertex_colors)
    return surface


def write_mesh(
    path: os.PathLike[str] | str, surface: trimesh.Trimesh, guard: OutputGuard = OutputGuard()
) -> None:
    """Writes `surface` with its vertex normals and colors. `path` ends in .ply, .obj or .glb."""
    if not (write := MESH_WRITERS.get(Path(path).suffix.lower())):
        raise UserError(f"path is {path}; expected a file that ends in {', '.join(MESH_WRITERS)}.")
    if (
        isinstance(surface.visual, trimesh.visual.TextureVisuals)
        and write is not MESH_WRITERS[".glb"]
    ):
        raise UserError(f"path is {path}, but only .glb holds a texture; omit `textured`.")
    with guard.open(path) as file:
        write(file, surface)


def _remove_small_components(surface: trimesh.Trimesh) -> None:
    """Removes floaters from `surface` in place."""
    vertex_ids = trimesh.graph.connected_component_labels(surface.edges, len(surface.vertices))
    component_ids = vertex_ids[surface.faces[:, 0]]
    sizes = np.bincount(component_ids)
    surface.update_faces(sizes[component_ids] >= _MIN_COMPONENT_FRACTION * sizes.max())
    surface.remove_unreferenced_vertices()


def _compute_vertex_attributes(
    camera: CameraConfig, views: list[View], surface: trimesh.Trimesh
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each vertex's color and class, from the front, left and right renders.

    Querying the field at the vertices instead would be noisy.
    """
    poses = get_view_poses(camera)
    samples = [_sample_view(camera, views[index], poses[index], surface) for index in range(3)]
    view_rgb, view_labels, weights = zip(*samples, strict=True)
    total_weight = np.sum(weights, 0)
    rgb = np.einsum("vn,vnc->nc", weights, view_rgb) / (total_weight[:, None] + 1e-20)
    labels = np.choose(np.argmax(weights, 0), view_labels)

    # An occluded vertex copies the nearest visible one.
    points = np.array(surface.vertices, np.float32)
    visible = np.flatnonzero(total_weight >= min(_MIN_VISIBLE_WEIGHT, total_weight.max()))
    _, nearest = spatial.KDTree(points[visible], compact_nodes=False).query(points, eps=0.1)
    return rgb[visible[nearest]], labels[visible[nearest]]


def _sample_view(
    camera: CameraConfig, view: View, pose: np.ndarray, surface: trimesh.Trimesh
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the color, class and visibility weight of each vertex in the render from `pose`."""
    yaw = pose[0]
    project = functools.partial(_project_points, camera, len(view.depth), pose)
    points = np.array(surface.vertices, np.float32)
    *pixels, vertex_depth = map_in_host_chunks(project, points, _PROJECTION_CHUNK_SIZE)

    channels = view.depth, *view.rgb.transpose(2, 0, 1)
    view_depth, *rgb = (ndimage.map_coordinates(x, pixels, order=1) for x in channels)
    labels = ndimage.map_coordinates(view.labels, pixels, order=0)
    cosine = (surface.vertex_normals @ [np.sin(yaw), 0, np.cos(yaw)]).clip(0)
    depth_weight = np.exp(-np.square((view_depth - vertex_depth) / _DEPTH_TOLERANCE))
    return np.stack(rgb, -1), labels, cosine**2 * depth_weight * (labels > 0)
