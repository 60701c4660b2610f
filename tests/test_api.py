"""Faces, renders and queries through the public API."""

import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fenerf_jax as fenerf
from fenerf_jax.nets.generator import map_latents
from fenerf_jax.rendering.cameras import cast_rays, project_points
from fenerf_jax.visualization import DisplayOptions
from tests.sphere_model import make_sphere_model
from tests.support import REPOSITORY_ROOT


def unproject_depth(model, view, pose):
    """Returns the point in world coordinates at each pixel's depth."""
    origin, directions = cast_rays(model.config.camera, len(view.depth), jnp.float32(pose))
    return np.asarray(origin + view.depth.reshape(-1, 1) * directions)


def sample_other_model():
    return fenerf.Model(make_sphere_model(1)).sample(0)


def test_seed_gives_same_face_at_every_resolution(sphere_model):
    small, large = (sphere_model.render(sphere_model.sample(3), resolution=x) for x in (16, 31))
    np.testing.assert_allclose(small.rgb, large.rgb[::2, ::2], atol=2e-3)
    assert sphere_model.sample(3) == sphere_model.sample(3) != sphere_model.sample(4)
    z = np.random.RandomState(3).standard_normal((2, 8))
    assert sphere_model.map(*z) == sphere_model.sample(3).with_pose(0, 0)


def test_batches_equal_single_calls(sphere_model):
    faces, yaws = sphere_model.sample(range(3)), [0.1, 0.2, -0.3]
    views = sphere_model.render(faces, yaws)
    assert (views.rgb.shape, views.labels.shape) == ((3, 16, 16, 3), (3, 16, 16))
    np.testing.assert_equal([x[2] for x in views], list(sphere_model.render(faces[2], -0.3)))
    np.testing.assert_equal(sphere_model.render(faces[0], yaws).depth[0], views.depth[0])
    z = np.random.default_rng(0).standard_normal((3, 8))
    assert sphere_model.map(z, z[0])[1] == sphere_model.map(z[1], z[0])


def test_new_faces_poses_and_points_do_not_recompile(sphere_model, caplog):
    def call_api(seed, angle, count):
        faces = sphere_model.sample(range(seed, seed + count), truncation=0.5)
        sphere_model.render(faces, angle, zoom=1 + angle)
        sphere_model.query(faces[0], np.zeros((count, 3)))

    call_api(0, 0.1, 1)
    with jax.log_compiles():
        call_api(5, 1, 3)
    assert "Compiling" not in caplog.text


def test_truncation_interpolates_toward_mean_code(sphere_model):
    z = jnp.array(np.random.default_rng(1).standard_normal((4000, 2, 8)), np.float32)
    codes = map_latents(sphere_model.config.generator, sphere_model.params, z).shape.pack()
    statistics = sphere_model.latent_statistics["shape"]
    np.testing.assert_allclose(codes.mean(0), sphere_model.sample(5, truncation=0).shape, atol=0.01)
    np.testing.assert_allclose(codes.std(0), np.linalg.norm(statistics.axes, axis=0), rtol=0.1)
    midpoint = (sphere_model.sample(5).texture + sphere_model.get_mean_face().texture) / 2
    np.testing.assert_allclose(sphere_model.sample(5, 0.5).texture, midpoint, atol=1e-6)


def test_reprojected_labels_agree_between_views(sphere_model):
    face, poses = sphere_model.sample(1), ([0.0, 0.0], [0.4, 0.2])
    source, target = (sphere_model.render(face, *pose, resolution=64, samples=96) for pose in poses)
    camera, points = sphere_model.config.camera, unproject_depth(sphere_model, source, poses[0])
    row, column, depth = project_points(camera, 64, jnp.float32(poses[1]), jnp.array(points))
    pixels = tuple(np.round(x).astype(int).clip(0, 63) for x in (row, column))
    visible = (source.labels.ravel() > 0) & (abs(target.depth[pixels] - depth) < 0.004)
    assert visible.sum() > 0.7 * (source.labels > 0).sum()
    assert len(np.unique(source.labels.ravel()[visible])) == 3
    assert (target.labels[pixels] == source.labels.ravel())[visible].mean() > 0.96


def test_query_matches_rendered_surface(sphere_model):
    face = sphere_model.sample(1)
    view = sphere_model.render(face, 0, 0, resolution=64)
    points = unproject_depth(sphere_model, view, [0, 0])[view.labels.ravel() > 0]
    assert (sphere_model.query(face, 0.8 * points).density > 0).mean() > 0.9
    assert (sphere_model.query(face, 1.1 * points).density == 0).mean() > 0.9
    directions = np.tile([0, 0, -1], (4 * len(points), 1))
    values = sphere_model.query(face, np.tile(points, (4, 1)), directions)
    assert len(values.rgb) > sphere_model.backend_config.chunk_size
    assert abs(values.rgb[-len(points) :] - view.rgb[view.labels > 0]).mean() < 0.03


@pytest.mark.parametrize("chunk_count", [0, 1, 2])
def test_query_handles_empty_input_and_whole_chunks(sphere_model, chunk_count):
    face, chunk_size = sphere_model.sample(1), sphere_model.backend_config.chunk_size
    point_count = chunk_count * chunk_size
    points = np.random.default_rng(0).uniform(-0.1, 0.1, (point_count + 1, 3))
    actual, expected = sphere_model.query(face, points[:-1]), sphere_model.query(face, points)
    assert [x.shape for x in actual] == [(point_count,), (point_count, 3), (point_count, 18)]
    np.testing.assert_equal(list(actual), [x[:-1] for x in expected])


def test_lock_view_changes_only_colors(sphere_model):
    face = sphere_model.sample(0)
    free, locked = (sphere_model.render(face, 0.6, lock_view=x) for x in (False, True))
    np.testing.assert_allclose(free.depth, locked.depth, atol=1e-5)
    assert abs(free.rgb - locked.rgb).max() > 1e-4


def test_with_texture_keeps_depth_and_changes_colors(sphere_model):
    a, b = sphere_model.sample([0, 1])
    mixed = a.with_texture(b)
    assert mixed == b.with_shape(a).with_pose(a.yaw, a.pitch)
    np.testing.assert_array_equal(sphere_model.render(mixed).depth, sphere_model.render(a).depth)
    assert abs(sphere_model.render(mixed).rgb - sphere_model.render(a).rgb).max() > 0.05


@given(st.integers(0, 2**32 - 1), st.floats(0, 1), st.sampled_from(["shape", "texture", "both"]))
def test_interpolated_face_round_trips(sphere_model, tmp_path_factory, seed, amount, part):
    a, b = sphere_model.sample([seed, 0])
    assert (a.interpolate(b, 0, part), a.interpolate(b, 1)) == (a, b)
    path = tmp_path_factory.getbasetemp() / "blend.safetensors"
    blend = a.interpolate(b, amount, part)
    blend.save(path)
    assert fenerf.Face.load(path) == blend


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.render(sample_other_model()), "different model"),
        (lambda m: m.sample(0).with_shape(sample_other_model()), "different models"),
        (lambda m: m.render(replace(m.sample(0), shape=np.zeros(3))), r"face\.shape .*\(3,\)"),
        (lambda m: m.render(replace(m.sample(0), tuning={"x": np.zeros(3)})), "'x' is unexpected"),
        (lambda m: m.render([]), "empty batch"),
        (lambda m: m.render(m.sample(0), samples=7), "samples is 7"),
        (lambda m: m.render(m.sample(0), resolution=4096), "2048"),
        (lambda m: m.render(m.sample(0), yaw=30), "radians"),
        (lambda m: m.render(m.sample(0), yaw=float("nan")), "radians"),
        (lambda m: m.render(m.sample([0, 1]), yaw=[0, 0, 0]), r"face \(2,\), yaw \(3,\)"),
        (lambda m: m.sample(-1), "seed"),
        (lambda m: m.map(np.zeros(9), np.zeros(8)), r"expected \(8,\)"),
        (lambda m: m.query(m.sample(0), np.zeros((4, 2))), r"\[N, 3\]"),
        (lambda m: fenerf.mesh(m, m.sample(0), resolution=513), "resolution is 513"),
        (lambda m: DisplayOptions(resolution=0), "resolution is 0"),
        (lambda m: DisplayOptions(samples=0), "samples is 0"),
    ],
)
def test_invalid_argument_raises_user_error(sphere_model, call, message):
    with pytest.raises(fenerf.UserError, match=message):
        call(sphere_model)


@pytest.mark.parametrize(
    ("filename", "arguments", "message"),
    [
        ("a.avi", {}, "suffix '.avi'"),
        ("a.gif", {"fps": 51}, "fps is 51"),
        ("a.mp4", {"frames": 0}, "frames is 0"),
        ("a.mp4", {"part": "hair"}, "part is 'hair'"),
        ("a.mp4", {"path": "spiral"}, "path is 'spiral'"),
    ],
)
def test_write_video_validates_before_rendering(
    sphere_model, tmp_path, monkeypatch, filename, arguments, message
):
    monkeypatch.delattr(fenerf.Model, "compute_occupancy")
    monkeypatch.delattr(fenerf.Model, "render")
    with pytest.raises(fenerf.UserError, match=message):
        fenerf.write_video(sphere_model, sphere_model.sample(0), tmp_path / filename, **arguments)


def test_public_names_resolve():
    assert len(fenerf.__all__) == 12
    assert [getattr(fenerf, name).__name__ for name in fenerf.__all__] == fenerf.__all__


def test_cli_import_defers_slow_dependencies():
    code = "import sys, fenerf_jax.cli.main; print({'jax', 'numpy', 'tqdm'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, text=True)
    assert output == "set()\n"


@pytest.mark.parametrize("seed", ["3", 1.5, None, [[1]], ["3"]], ids=repr)
def test_sample_rejects_non_integer_seed(sphere_model, seed):
    with pytest.raises(fenerf.UserError, match="expected an integer"):
        sphere_model.sample(seed)
