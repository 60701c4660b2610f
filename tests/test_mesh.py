"""Surface extraction, and the bytes of a GLB file."""

import dataclasses
import json
import struct
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from scipy import ndimage

import fenerf_jax as fenerf
from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.exporters import isosurface
from fenerf_jax.exporters.mesh import write_mesh
from fenerf_jax.rendering.cameras import project_points
from tests.sphere_model import make_sphere_model

RESOLUTION = 48
VOXEL_SIZE = 0.24 / (RESOLUTION - 1)


def replace_skin_logit(model, face, kernel, bias):
    """Returns `face` tuned to have only a skin logit, with `kernel` on the first trunk units."""
    layer = model.params["field"]["label_0"]
    offsets = {name: -np.array(weights) for name, weights in layer.items()}
    offsets["kernel"][: len(kernel), CLASS_IDS["skin"] - 1] += kernel
    offsets["bias"][CLASS_IDS["skin"] - 1] += bias
    return dataclasses.replace(face, tuning={"label_0": offsets})


def compute_sphere_distance(points):
    return (0.5 - np.linalg.norm(points, axis=-1)).clip(-1, 1)


def test_unlabeled_surface_leaves_no_hole(sphere_model):
    # As at the new hairline of an edit, the surface is opaque but no class has a positive logit.
    face = replace_skin_logit(sphere_model, sphere_model.sample(1, 0), [-20, -20], 38)
    front = sphere_model.render(face, 0, 0, RESOLUTION)
    assert (front.labels[21:27, 21:27] == 0).all()
    assert (front.opacity[21:27, 21:27] > 0.99).all()

    surface = fenerf.mesh(sphere_model, face, RESOLUTION)
    assert surface.is_watertight
    assert surface.euler_number == 2  # one component, and no tunnel
    labeled = fenerf.mesh(sphere_model, replace_skin_logit(sphere_model, face, [0], 1), RESOLUTION)
    assert surface.volume == pytest.approx(labeled.volume, rel=0.01)
    for yaw, pitch in [(0, 0), (0.4, 0), (-0.3, 0.15), (0, -0.2)]:
        view = sphere_model.render(face, yaw, pitch, RESOLUTION)
        pose, vertices = jnp.float32([yaw, pitch]), jnp.float32(surface.vertices)
        *pixels, depth = project_points(sphere_model.config.camera, RESOLUTION, pose, vertices)
        facing = surface.vertex_normals @ [np.sin(yaw), np.sin(pitch), np.cos(yaw)] > 0.7
        rendered_depth = ndimage.map_coordinates(view.depth, np.array(pixels), order=1)
        assert facing.sum() > 200
        assert abs(rendered_depth - np.asarray(depth))[facing].max() < 1.5 * VOXEL_SIZE


def test_mesh_ends_where_density_ends(sphere_model):
    back, front = fenerf.mesh(sphere_model, sphere_model.sample(1, 0), RESOLUTION).bounds[:, 2]
    assert back == pytest.approx(-front, abs=3 * VOXEL_SIZE)


def test_face_without_foreground_is_rejected(sphere_model):
    face = replace_skin_logit(sphere_model, sphere_model.sample(1), [0], 0)
    with pytest.raises(fenerf.UserError, match="no surface"):
        fenerf.mesh(sphere_model, face, RESOLUTION)


def test_face_that_fills_every_view_is_closed():
    stored = make_sphere_model()
    stored.params["field"]["density"]["bias"][:] = 9000
    model = fenerf.Model(stored)
    surface = fenerf.mesh(model, replace_skin_logit(model, model.sample(1), [0], 1), RESOLUTION)
    assert surface.is_watertight
    assert surface.volume > 0.6 * 0.24**3


@pytest.mark.parametrize("slab_thickness", [1, 5])
def test_slabs_join_without_seams(monkeypatch, slab_thickness):
    def evaluate_gyroid(points):  # It crosses every slab and the border, and has exact zeros.
        return ((np.sin(7 * points) * np.cos(7 * np.roll(points, 1, -1))).sum(-1) / 2).round(1)

    expected = trimesh.Trimesh(*isosurface.extract_isosurface(evaluate_gyroid, 33), process=False)
    monkeypatch.setattr(isosurface, "_SLAB_VOXEL_COUNT", slab_thickness * 33**2)
    surface = trimesh.Trimesh(*isosurface.extract_isosurface(evaluate_gyroid, 33), process=False)
    assert surface.is_volume  # watertight, and wound consistently outward
    assert surface.volume == pytest.approx(expected.volume)
    np.testing.assert_allclose(surface.vertices, expected.vertices, atol=1e-6)


def test_extraction_cost_follows_surface_area():
    point_counts = []

    def evaluate_sphere(points):
        point_counts.append(len(points))
        return compute_sphere_distance(4 * points)

    tracemalloc.start()
    try:
        vertices, _ = isosurface.extract_isosurface(evaluate_sphere, 512)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(np.linalg.norm(vertices, axis=-1), 0.125, atol=5e-4)
    assert sum(point_counts) < 0.03 * 512**3
    assert peak_bytes < 2 * 512**3  # half of one float32 volume


def test_glb_has_matte_material_and_linear_float_colors(tmp_path):
    surface = trimesh.creation.icosphere(3)
    levels = np.arange(len(surface.vertices)) % 256
    surface.visual.vertex_colors = np.uint8(np.stack([levels, 255 - levels, 0 * levels], -1))
    write_mesh(tmp_path / "a.glb", surface)
    content = (tmp_path / "a.glb").read_bytes()

    magic, version, length, json_length, json_type = struct.unpack_from("<4sIII4s", content)
    binary_length, binary_type = struct.unpack_from("<I4s", content, 20 + json_length)
    assert (magic, version, length) == (b"glTF", 2, len(content))
    assert (json_type, binary_type) == (b"JSON", b"BIN\0")
    assert json_length % 4 == binary_length % 4 == 0
    tree, binary = json.loads(content[20 : 20 + json_length]), content[28 + json_length :]
    assert tree["buffers"] == [{"byteLength": len(binary)}]
    (primitive,) = tree["meshes"][0]["primitives"]
    material = tree["materials"][primitive["material"]]
    assert material == {"pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 1}}

    attributes = {}
    for name, index in primitive["attributes"].items():
        accessor = tree["accessors"][index]
        assert (accessor["componentType"], accessor["type"]) == (5126, "VEC3")  # float32
        assert not accessor.get("normalized")
        offset = tree["bufferViews"][accessor["bufferView"]]["byteOffset"]
        assert offset % 4 == 0
        values = np.frombuffer(binary, "<f4", 3 * accessor["count"], offset).reshape(-1, 3)
        np.testing.assert_array_equal(
            [accessor["min"], accessor["max"]], [values.min(0), values.max(0)]
        )
        attributes[name] = values
    assert attributes.keys() == {"POSITION", "NORMAL", "COLOR_0"}
    np.testing.assert_allclose(attributes["POSITION"], surface.vertices, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(attributes["NORMAL"], axis=-1), 1, atol=1e-6)
    red = attributes["COLOR_0"][:256, 0]
    assert (np.diff(red) > 0).all()  # no two sRGB levels merge
    np.testing.assert_allclose(red[[0, 1, 128, 255]], [0, 0.0003035, 0.2158605, 1], atol=1e-6)
