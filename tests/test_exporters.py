"""Image grids, videos, meshes and the standalone function, through their commands."""

import subprocess
import sys

import av
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from PIL import Image, ImageSequence

from fenerf_jax import visualization
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.exporters.video import CAMERA_PATHS, interpolate_faces
from fenerf_jax.face import Face
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.io.videos import VideoClip, write_clip
from fenerf_jax.model import Model
from fenerf_jax.rendering.cameras import project_points
from tests.sphere_model import make_sphere_model
from tests.support import read_error_message, run_cli

SMALL_FLAGS = ("--resolution", 31, "--truncation", 1)
OVERSIZED_GRID = ("--resolution", 2048, "--yaw", *[0] * 20)


def read_frames(path):
    if path.suffix == ".mp4":
        with av.open(path) as video:
            return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    return np.array([np.array(x.convert("RGB")) for x in ImageSequence.Iterator(Image.open(path))])


def test_render_writes_grid_of_layers_by_yaws(sphere_model, sphere_model_file, tmp_path):
    path = tmp_path / "new directory" / "grid.png"
    flags = ("--seed", 2, "--yaw", -0.3, 0.2, *SMALL_FLAGS)
    assert run_cli("render", sphere_model_file, *flags, "--out", path) == 0
    grid = np.asarray(Image.open(path))
    view = sphere_model.render(sphere_model.sample(2), 0.2, 0, 31)
    assert grid.shape == (4 * 31, 2 * 31, 3)
    np.testing.assert_array_equal(grid[:31, 31:], visualization.to_uint8(view.rgb))
    np.testing.assert_array_equal(grid[31:62, 31:], PALETTE[view.labels])
    normals = grid[93:, 31:] / 127.5 - 1
    assert min(normals[15, 15, 2], normals[15, 24, 0], normals[6, 15, 1]) > 0.5


@pytest.mark.parametrize(
    ("flags", "fill"),
    [
        (("--background", "transparent"), [0, 0, 0, 0]),
        (("--background", "#102030", "--background-by", "opacity"), [16, 32, 48]),
        (("--threshold", 0.5), [255, 255, 255]),
    ],
)
def test_render_replaces_background(sphere_model, sphere_model_file, tmp_path, flags, fill):
    path, flags = tmp_path / "a.png", ("--seed", 2, "--yaw", 0.2, "--show", "image", *flags)
    assert run_cli("render", sphere_model_file, *flags, *SMALL_FLAGS, "--out", path) == 0
    image = np.asarray(Image.open(path))
    view = sphere_model.render(sphere_model.sample(2), 0.2, 0, 31)
    assert (image[view.opacity < 0.4] == fill).all()
    opaque = view.opacity > 0.95
    np.testing.assert_array_equal(image[opaque][:, :3], visualization.to_uint8(view.rgb)[opaque])


def test_mix_writes_grid_or_face(sphere_model, sphere_model_file, tmp_path):
    path, flags = tmp_path / "mixed.safetensors", ("--shape", 1, "--texture", 2, *SMALL_FLAGS)
    assert run_cli("mix", sphere_model_file, *flags, "--out", path) == 0
    assert Face.load(path) == sphere_model.sample(1).with_texture(sphere_model.sample(2))
    flags = ("--shape", path, 5, "--texture", 2, 3, 4, *SMALL_FLAGS)
    assert run_cli("mix", sphere_model_file, *flags, "--out", tmp_path / "a.png") == 0
    grid = np.asarray(Image.open(tmp_path / "a.png"))
    assert grid.shape == (3 * 31, 4 * 31, 3)
    np.testing.assert_array_equal(grid[31:62, :31], grid[31:62, 31:62])


@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".webp"])
def test_video_frames_match_renders(sphere_model, sphere_model_file, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    flags = ("--seed", 0, 1, "--path", "sweep", "--frames", 4, "--morph", "shape")
    assert run_cli("video", sphere_model_file, *flags, *SMALL_FLAGS, "--out", path) == 0
    frames = read_frames(path)[:, :31, :62]
    view = sphere_model.render(sphere_model.sample(0).with_shape(sphere_model.sample(1)), 0, 0, 31)
    expected = np.hstack([visualization.to_uint8(view.rgb), PALETTE[view.labels]]).astype(int)
    errors = abs(frames - expected).mean((1, 2, 3))
    assert (len(frames), errors.argmin()) == (4, 2)
    assert errors[2] < 10


def test_static_gif_pixels_do_not_flicker(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    write_clip(tmp_path / "a.gif", VideoClip(lambda i: np.hstack([noise[0], noise[i]]), 12, 30))
    frames = read_frames(tmp_path / "a.gif")
    assert (frames[:, :, :32] == frames[0, :, :32]).all()
    delays = [x.info["duration"] for x in ImageSequence.Iterator(Image.open(tmp_path / "a.gif"))]
    assert sum(delays) == 400


def test_failed_video_keeps_existing_file(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"old")
    frames = [np.zeros((8, 8, 3), np.uint8)]
    clip = VideoClip(frames.__getitem__, frame_count=2, fps=30)
    with pytest.raises(IndexError):
        write_clip(tmp_path / "a.mp4", clip, OutputGuard(force=True))
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_camera_paths_and_morphs_loop(sphere_model):
    for path in CAMERA_PATHS.values():
        np.testing.assert_allclose(path(0), path(2 * np.pi), atol=1e-9)
    faces = sphere_model.sample(range(3))
    assert interpolate_faces(faces, 0) == interpolate_faces(faces, 1) == faces[0]
    assert interpolate_faces(faces, 1 / 3, "texture") == faces[0].with_texture(faces[1])


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
def test_mesh_matches_rendered_depth(sphere_model, sphere_model_file, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    flags = ("--seed", 1, "--truncation", 1, "--resolution", 48, "--colours", "labels")
    assert run_cli("mesh", sphere_model_file, *flags, "--out", path) == 0
    scene, pose = trimesh.load_scene(path, process=False), [0.3, -0.1]
    (mesh,) = scene.geometry.values()
    assert mesh.is_watertight
    assert mesh.volume > 0  # so its normals point outward
    view = sphere_model.render(sphere_model.sample(1), *pose, resolution=64, samples=96)
    camera, vertices = sphere_model.config.camera, jnp.float32(mesh.vertices)
    row, column, depth = project_points(camera, 64, jnp.float32(pose), vertices)
    pixels = tuple(np.round(x).astype(int).clip(0, 63) for x in (row, column))
    facing = mesh.vertex_normals @ [np.sin(0.3), -0.1, np.cos(0.3)] > 0.6
    assert facing.sum() > 300
    assert np.percentile(abs(view.depth[pixels] - depth)[facing], 95) < 0.24 / 47  # a voxel
    if suffix == ".glb":  # With a material, trimesh loads the linear colors as an attribute.
        is_blue = mesh.visual.vertex_attributes["color"][:, 2] > 100 / 255
    else:
        is_blue = mesh.visual.vertex_colors[:, 2] > 100
    assert (is_blue == (view.labels[pixels] == CLASS_IDS["hair"]))[facing].mean() > 0.93


STANDALONE_SCRIPT = """
import sys
sys.modules["fenerf_jax"] = sys.modules["flax"] = None
import jax, numpy as np, safetensors.numpy
def run_function(name, *inputs):
    function = jax.export.deserialize(bytearray(open(f"{name}.jax", "rb").read()))
    assert function.platforms == ("cpu", "cuda", "tpu")
    np.savez(name, *function.call(*inputs))
face = safetensors.numpy.load_file("face.safetensors")
run_function("face", face["shape"], face["texture"], face["pose"])
run_function("z", *np.float32(np.random.RandomState(4).standard_normal((2, 8))), face["pose"])
"""


def test_exported_function_matches_api_without_package(sphere_model, sphere_model_file, tmp_path):
    face = sphere_model.sample(4, truncation=0.5)
    face.save(tmp_path / "face.safetensors")
    for name, flags in (("z", ("--truncation", 0.5)), ("face", ("--codes", "face"))):
        assert run_cli("export", sphere_model_file, *flags, "--out", tmp_path / f"{name}.jax") == 0
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    view = sphere_model.render(face)
    for name in ("face", "z"):
        outputs = np.load(tmp_path / f"{name}.npz").values()
        for rendered, exported in zip((view.rgb, view.labels, view.depth), outputs, strict=True):
            np.testing.assert_allclose(rendered, exported, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("render", "--face", "other.safetensors", "--out", "a.png"), "different model"),
        (("render", "--face", "truncated.safetensors", "--out", "a.png"), "is truncated"),
        (("render", "--out", "a.png"), "--seed N"),
        (("render", "--seed", 0, "--background", "puce", "--out", "a.png"), "color is 'puce'"),
        (("render", "--seed", 0, *OVERSIZED_GRID, "--out", "a.png"), "limit"),
        (
            ("video", "--seed", 0, *SMALL_FLAGS, "--background", "transparent", "--out", "a.mp4"),
            ".webp",
        ),
        (("mix", "--shape", 0, "--texture", 1, "--out", "truncated.safetensors"), "--force"),
        (("mix", "--shape", 0, 1, "--texture", 1, "--out", "a.safetensors"), "one face"),
    ],
)
def test_invalid_command_fails_without_writing(
    sphere_model_file, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Model(make_sphere_model(1)).sample(0).save("other.safetensors")
    content = (tmp_path / "other.safetensors").read_bytes()
    (tmp_path / "truncated.safetensors").write_bytes(content[:-4])
    command, *flags = arguments
    assert message in read_error_message(capsys, run_cli(command, sphere_model_file, *flags))
    assert len(list(tmp_path.iterdir())) == 2
