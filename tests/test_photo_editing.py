"""Faces that keep their photo: reconstruction, edits, new views, paste-back and the commands."""

import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageCms

import fenerf_jax as fenerf
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.data.alignment import CropTransform, crop_image
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.editing.paste_back import encode_pasted_photo
from fenerf_jax.errors import UserError
from fenerf_jax.io.color_profiles import convert_nclx_to_icc
from fenerf_jax.io.images import encode_mask_png, read_photo
from fenerf_jax.io.model_file import encode_model, read_model, read_parser
from fenerf_jax.metrics import compute_psnr
from tests.face_masks import make_face_mask, make_textured_photo
from tests.support import read_error_message, run_cli

MASK = make_face_mask((700, 640), scale=0.46, roll=0.2, center=0.52 + 0.45j)
PHOTO = make_textured_photo(MASK)
RESOLUTION = 256


@pytest.fixture(scope="module")
def face(sphere_model):
    return fenerf.invert(sphere_model, PHOTO, MASK, steps=0, perceptual=False).face


@pytest.fixture(scope="module")
def edited_face(sphere_model, face):
    changes = {"smile": 0.8, "mouth_open": 0.6}
    return fenerf.edit(
        sphere_model, face, changes=changes, colors={"hair": "#a04020"}, steps=2
    ).face


@pytest.fixture
def photo_model_file(sphere_model_file, parser_file, tmp_path):
    path = tmp_path / "photos.safetensors"
    assert run_cli("export", sphere_model_file, "--parser", parser_file, "--out", path) == 0
    return path


def crop_photo(face, photo):
    transform = CropTransform(face.source.center, face.source.axis)
    return crop_image(read_photo(photo), transform, RESOLUTION) / 255


def render_face(model, face, **options):
    return model.render(face, resolution=RESOLUTION, **options)


def find_centroid(labels, name):
    return np.argwhere(labels == CLASS_IDS[name]).mean(0)


def test_unedited_face_reproduces_photo(sphere_model, face):
    view = render_face(sphere_model, face)
    is_head = view.labels > 0
    assert face.detail.resolution == RESOLUTION
    assert compute_psnr(view.rgb[is_head], crop_photo(face, PHOTO)[is_head]) > 40
    assert not view.rgb[view.opacity == 0].any()
    np.testing.assert_array_equal(fenerf.paste_back(sphere_model, face, PHOTO), PHOTO)


def test_detail_can_be_omitted(sphere_model, face):
    field_face = fenerf.invert(sphere_model, PHOTO, MASK, steps=0, perceptual=False, detail=False)[
        0
    ]
    assert field_face == face.without_detail() != face
    expected = sphere_model.render(field_face)
    np.testing.assert_array_equal(sphere_model.render(face, detail=False).rgb, expected.rgb)
    assert face.with_texture(sphere_model.sample(0)).detail is None
    with pytest.raises(UserError, match="no photo's detail"):
        fenerf.paste_back(sphere_model, field_face, PHOTO)


def test_saved_face_keeps_all_edits(sphere_model, edited_face, tmp_path):
    edited_face.save(tmp_path / "face.safetensors")
    loaded = fenerf.Face.load(tmp_path / "face.safetensors")
    assert loaded == edited_face
    np.testing.assert_array_equal(loaded.detail.rgb, edited_face.detail.rgb)


@pytest.mark.parametrize("field", ["labels", "flow", "depth"])
def test_face_with_inconsistent_detail_is_refused(face, tmp_path, field):
    detail = dataclasses.replace(face.detail, **{field: getattr(face.detail, field)[:-1]})
    dataclasses.replace(face, detail=detail).save(tmp_path / "face.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        fenerf.Face.load(tmp_path / "face.safetensors")


def test_edit_fits_the_field_too(face, edited_face):
    assert (edited_face.shape != face.shape).any()
    assert (edited_face.texture != face.texture).any()


def test_pasted_photo_shows_the_edit_and_keeps_other_pixels(sphere_model, face, edited_face):
    pasted = np.asarray(fenerf.paste_back(sphere_model, edited_face, PHOTO))
    expected = ops.crop_canvas(edited_face.detail.rgb) / 255
    assert compute_psnr(crop_photo(face, pasted), expected) > 33
    assert compute_psnr(crop_photo(face, PHOTO), expected) < 20
    is_far = ops.compute_distance(MASK > 0) > 30
    np.testing.assert_array_equal(pasted[is_far], PHOTO[is_far])


def test_paste_back_accepts_a_resized_copy_but_no_other_photo(sphere_model, edited_face):
    half = Image.fromarray(PHOTO).reduce(2)
    expected = np.asarray(fenerf.paste_back(sphere_model, edited_face, PHOTO).reduce(2))
    actual = np.asarray(fenerf.paste_back(sphere_model, edited_face, half))
    assert compute_psnr(actual / 255, expected / 255) > 33
    with pytest.raises(UserError, match="is not the photo"):
        fenerf.paste_back(sphere_model, edited_face, np.roll(PHOTO, 20, 1))


def test_paste_back_keeps_profile_and_alpha(sphere_model, edited_face):
    profile = convert_nclx_to_icc({"color_primaries": 12})
    srgb = ImageCms.createProfile("sRGB")
    wide = ImageCms.profileToProfile(Image.fromarray(PHOTO), srgb, io.BytesIO(profile))
    pixels = np.dstack([wide, np.full(MASK.shape, 255, np.uint8)])
    pixels[:10], pixels[-10:] = (0, 255, 0, 255), (9, 9, 9, 100)  # beyond sRGB, and translucent
    original = Image.fromarray(pixels)
    original.info["icc_profile"] = profile
    content = encode_pasted_photo(fenerf.paste_back(sphere_model, edited_face, original))
    pasted = Image.open(io.BytesIO(content))
    assert pasted.info["icc_profile"] == profile
    is_far = ops.compute_distance(MASK > 0) > 30
    np.testing.assert_array_equal(np.asarray(pasted)[is_far], pixels[is_far])
    expected = fenerf.paste_back(sphere_model, edited_face, PHOTO)
    assert compute_psnr(crop_photo(edited_face, pasted), crop_photo(edited_face, expected)) > 33


def test_chain_of_edits_does_not_blur(sphere_model, face):
    chained = face
    for strength in (0.3, -0.3) * 4:
        chained = fenerf.edit(sphere_model, chained, changes={"nose_width": strength}, steps=0).face
    is_inside = ops.compute_distance(face.detail.labels != CLASS_IDS["nose"]) > 6
    grain, chained_grain = (x.detail.rgb[is_inside].std(0).mean() for x in (face, chained))
    assert chained.detail.flow.any()
    assert chained_grain > 0.93 * grain


def test_hair_color_keeps_texture_and_skin(sphere_model, face):
    def recolor(face, color):
        return fenerf.edit(sphere_model, face, colors={"hair": color}, steps=0).face

    labels, before = face.detail.labels, face.detail.rgb / 255
    after = recolor(face, "#a04020").detail.rgb / 255
    is_hair = ops.compute_distance(labels != CLASS_IDS["hair"]) > 8  # beyond the roots
    np.testing.assert_allclose(255 * after[is_hair].mean(0), (160, 64, 32), atol=8)
    assert np.corrcoef(*(ops.compute_luma(x[is_hair]) for x in (before, after)))[0, 1] > 0.9
    is_skin = labels == CLASS_IDS["skin"]
    assert compute_psnr(after[is_skin], before[is_skin]) > 40
    redyed = recolor(recolor(face, "white"), "#a04020")
    np.testing.assert_array_equal(redyed.detail.rgb / 255, after)


@pytest.mark.parametrize("turn", [0.0, 0.2])
def test_paint_from_any_pose_moves_the_photo(sphere_model, face, turn):
    turned = face.turn(turn)
    before = render_face(sphere_model, turned).labels
    is_forehead = (np.roll(before, 8, 0) == CLASS_IDS["hair"]) & (before == CLASS_IDS["skin"])
    is_forehead[RESOLUTION // 4 :] = False
    mask = np.where(is_forehead, np.uint8(CLASS_IDS["hair"]), before)
    result = fenerf.edit(sphere_model, turned, mask, steps=0)
    assert result.report["reached"] > 0.9
    error = abs(255 * result.view.rgb[is_forehead] - PALETTE[CLASS_IDS["hair"]])
    assert np.median(error) < 10
    lower_half = np.s_[RESOLUTION:]
    np.testing.assert_array_equal(result.face.detail.rgb[lower_half], face.detail.rgb[lower_half])


def test_class_that_cannot_be_drawn_leaves_the_face_unchanged(sphere_model, face):
    mask = render_face(sphere_model, face).labels
    mask[20:50, 100:150] = CLASS_IDS["hat"]
    edited, report, _ = fenerf.edit(
        sphere_model, face, mask, {"mouth_open": -1}, {"eye_g": "red"}, steps=2
    )
    assert edited is face
    assert report["failed"] == ["hat", "mouth_open", "eye_g"]


@pytest.mark.parametrize("turn", [(0.25, 0.0), (-0.25, 0.0), (0.0, 0.2)])
def test_turned_view_follows_the_depth(sphere_model, face, turn):
    """On a plane 0.05 in front of the center, the image moves by 0.05 sin(angle) in the world."""
    plane = np.full_like(face.detail.depth, 0.95)
    detail = dataclasses.replace(face.detail, depth=plane, yaw=0.0, pitch=0.0)
    flat = dataclasses.replace(face, detail=detail, yaw=0.0, pitch=0.0)
    views = render_face(sphere_model, [flat, flat.turn(*turn)])
    before, after = (find_centroid(labels, "nose") for labels in views.labels)
    pixels_per_unit = RESOLUTION / 2 / np.tan(np.radians(6)) / 0.95
    expected = 0.05 * np.sin([turn[1], -turn[0]]) * pixels_per_unit
    np.testing.assert_allclose(after - before, expected, atol=1)


def test_hidden_side_is_mirrored(sphere_model, face):
    """A cylinder is photographed from its +x side, and only that side has a bright stripe."""
    x = np.linspace(-0.21, 0.21, len(face.detail.depth), dtype=np.float32)
    depth = np.tile(1 - np.sqrt((0.08**2 - x**2).clip(0)), (len(x), 1))
    angles = np.arcsin((np.linspace(-0.21, 0.21, 2 * RESOLUTION) / 0.085).clip(-1, 1)) + 0.6
    photo = np.zeros_like(face.detail.photo)
    photo[:, abs(angles - 0.85) < 0.15] = 255
    matte = np.zeros_like(face.detail.matte)
    matte[:, abs(np.linspace(-0.21, 0.21, 2 * RESOLUTION)) < 0.08] = 255
    detail = dataclasses.replace(face.detail, photo=photo, matte=matte, depth=depth, yaw=0.6)
    view = render_face(sphere_model, dataclasses.replace(face, detail=detail), yaw=-0.6)
    assert view.rgb[RESOLUTION // 2, : RESOLUTION // 2].max() > 0.9


def test_mesh_takes_the_photo_as_texture(sphere_model_file, sphere_model, face, tmp_path):
    face.save(face_path := tmp_path / "face.safetensors")
    flags = ("--face", face_path, "--resolution", 48, "--out", tmp_path / "head.glb")
    assert run_cli("mesh", sphere_model_file, *flags) == 0
    textured = trimesh.load_mesh(tmp_path / "head.glb", process=False)
    assert textured.visual.material.baseColorTexture.size == (2 * RESOLUTION,) * 2
    colored = fenerf.mesh(sphere_model, face, 48)
    _, y, z = colored.vertices.T
    colors = np.asarray(colored.visual.vertex_colors)[:, :3]
    top, bottom = (np.median(colors[x & (z > 0)], 0) for x in (y > 0.9 * y.max(), y < 0))
    assert (top.argmax(), bottom.argmax()) == (2, 0)  # blue hair and red skin


def test_field_alone_takes_changes_and_colors(sphere_model):
    face = sphere_model.sample(0).with_pose(0, 0)
    before = sphere_model.render(face, resolution=128)
    requests = {"nose_width": 1, "smile": 1}, {"hair": "#2040e0"}
    _, report, after = fenerf.edit(sphere_model, face, None, *requests, steps=30)
    assert report["failed"] == ["smile"]
    assert (after.labels == CLASS_IDS["nose"]).sum() > (before.labels == CLASS_IDS["nose"]).sum()
    errors = [
        np.linalg.norm(x.rgb[x.labels == CLASS_IDS["hair"]].mean(0) - np.divide([32, 64, 224], 255))
        for x in (before, after)
    ]
    assert errors[1] < 0.8 * errors[0]


def test_half_precision_model_keeps_fingerprint_and_parser(
    photo_model_file, sphere_model, tmp_path
):
    stored = read_model(photo_model_file)
    (path := tmp_path / "half.safetensors").write_bytes(encode_model(stored, half=True))
    assert path.stat().st_size < photo_model_file.stat().st_size
    assert fenerf.load(path).fingerprint == sphere_model.fingerprint
    actual, expected = (
        x.params["out"]["weights"]["kernel"] for x in (read_parser(path), stored.parser)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7)


@pytest.mark.slow
def test_cli_edits_directories_of_photos(photo_model_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    photo = make_textured_photo(make_face_mask((320, 320)))
    for name, pixels in (("a.png", photo), ("b.png", photo[:, ::-1])):
        Image.fromarray(pixels).save(f"photos/{name}")
    assert run_cli("invert", photo_model_file, "photos", "--steps", 0, "--out", "faces") == 0
    for name in ("input.png", "reconstruction.png", "mask.png"):
        assert Image.open(f"faces/a/{name}").size == (RESOLUTION, RESOLUTION)
    flags = ("--face", "faces", "--photo", "photos", "--steps", 0, "--out", "edited")
    for _ in range(2):
        assert (
            run_cli("edit", photo_model_file, *flags, "--change", "smile=1", "--colour", "hair=red")
            == 0
        )
    assert capsys.readouterr().out.count("done already") == 2
    assert json.loads(Path("edited/b/report.json").read_text())["changes"] == {"smile": 1}
    pasted = np.asarray(Image.open("edited/b/photo.png"))
    assert 0.05 < (pasted != photo[:, ::-1]).any(-1).mean() < 0.6

    flags = ("--face", "edited/a", "--yaw", 0, "--relative", "--show", "image", "--out", "own.png")
    assert run_cli("render", photo_model_file, *flags) == 0
    np.testing.assert_array_equal(Image.open("own.png"), Image.open("edited/a/reconstruction.png"))
    assert run_cli("render", photo_model_file, *flags, "--no-detail") == 0
    assert Image.open("own.png").size == (128, 128)
    flags = ("--face", "edited/a", "--frames", 2, "--show", "image", "--out", "turn.gif")
    assert run_cli("video", photo_model_file, *flags) == 0
    assert Image.open("turn.gif").size == (RESOLUTION, RESOLUTION)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--seed", 0), "nothing to edit"),
        (("--change", "smile=1"), "No face was given"),
        (("--seed", 0, "--change", "smile=2"), "smile is 2.0; expected"),
        (("--seed", 0, "--change", "smile=nan"), "smile is nan; expected"),
        (("--seed", 0, "--change", "grin=1"), "no change 'grin'"),
        (("--seed", 0, "--change", "smile=1", "smile=0"), "one name twice"),
        (("--seed", 0, "--color", "hair=a04020"), "expected a color name"),
        (("--seed", 0, "--color", "beard=red"), "no class 'beard'"),
        (("--photo", "mask.png", "--change", "smile=1"), "holds no parser"),
        (("--seed", 0, "--photo", "mask.png", "--change", "smile=1"), "no photo's detail"),
    ],
)
def test_cli_edit_rejects_bad_input_without_writing(
    sphere_model_file, tmp_path, monkeypatch, capsys, flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    Path("mask.png").write_bytes(encode_mask_png(MASK))
    status = run_cli("edit", sphere_model_file, *flags, "--out", "out")
    assert expected_message in read_error_message(capsys, status)
    assert not Path("out").exists()
