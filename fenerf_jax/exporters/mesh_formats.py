"""Writes a mesh with its vertex normals and sRGB vertex colors as PLY, OBJ or binary glTF 2.0."""

from typing import Any, BinaryIO

import numpy as np
import trimesh
from trimesh.exchange import gltf

# glTF's default material is fully metallic.
_MATTE_MATERIAL = {"pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 1.0}}


def write_ply(file: BinaryIO, surface: trimesh.Trimesh) -> None:
    """Writes a binary PLY file."""
    surface.export(file, "ply", vertex_normal=True)


def write_obj(file: BinaryIO, surface: trimesh.Trimesh) -> None:
    """Writes an OBJ file line by line. trimesh's exporter holds several copies of the text."""
    vertices = np.hstack([surface.vertices, _get_srgb(surface)])
    np.savetxt(file, vertices, "v %.8f %.8f %.8f %.6f %.6f %.6f")
    np.savetxt(file, surface.vertex_normals, "vn %.6f %.6f %.6f")
    np.savetxt(file, np.repeat(surface.faces + 1, 2, axis=1), "f %d//%d %d//%d %d//%d")


def write_glb(file: BinaryIO, surface: trimesh.Trimesh) -> None:
    """Writes a GLB file with a matte material, and a texture or float colors in linear space."""
    if isinstance(surface.visual, trimesh.visual.TextureVisuals):
        file.write(gltf.export_glb(trimesh.Scene(surface), include_normals=True))
        return
    srgb = _get_srgb(surface)
    linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    # trimesh writes COLOR_0 in 8 bits, which band in dark regions, but keeps a custom attribute's
    # dtype. So the colors are written as one, and then renamed.
    uncolored = trimesh.Trimesh(
        surface.vertices,
        surface.faces,
        vertex_normals=surface.vertex_normals,
        vertex_attributes={"_COLOR": linear.astype(np.float32)},
        process=False,
    )
    scene = trimesh.Scene(uncolored)
    file.write(gltf.export_glb(scene, include_normals=True, tree_postprocessor=_add_material))


def _add_material(tree: dict[str, Any]) -> None:
    """Gives the only primitive of a glTF document its material and its COLOR_0, in place."""
    (primitive,) = tree["meshes"][0]["primitives"]
    primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_COLOR")
    tree["materials"], primitive["material"] = [_MATTE_MATERIAL], 0


def _get_srgb(surface: trimesh.Trimesh) -> np.ndarray:
    """Returns the vertex colors [V, 3] in [0, 1]."""
    return np.asarray(surface.visual.vertex_colors)[:, :3] / 255  # type: ignore[union-attr]


MESH_WRITERS = {".ply": write_ply, ".obj": write_obj, ".glb": write_glb}
