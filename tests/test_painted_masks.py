"""Reading painted masks in every framing, size and format, and edits that fail."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import fenerf_jax
from fenerf_jax.class_sets import CLASS_IDS, PALETTE
from fenerf_jax.data.alignment import CropTransform, compute_ffhq_crop, crop_mask
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.editing.mask_difference import find_paint
from fenerf_jax.editing.painted_mask import read_painted_mask
from fenerf_jax.editing.photo_framing import detect_photo_framing
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face, SourceMask
from fenerf_jax.io.masks import read_mask
from fenerf_jax.model import Model
from tests.face_masks import convert_label_order, make_face_mask
from tests.sphere_model import make_sphere_model
from tests.support import run_cli
from tests.test_image_io import round_trip

NOSE, SKIN, HAT = (CLASS_IDS[name] for name in ("nose", "skin", "hat"))
CROP = 0.8
PHOTO_MASK = make_face_mask((500, 400), scale=0.55, roll=0.2, center=0.55 + 0.4j)
PHOTO_CROP = compute_ffhq_crop(find_landmarks(PHOTO_MASK)).rescale(CROP)
FACE = Face(np.zeros(1), np.zeros(1), 0.1, 0.1, "stub")
INVERTED_FACE = dataclasses.replace(FACE, source=SourceMask(PHOTO_MASK, *PHOTO_CROP, 0.1, 0.1))


class StubModel:
    """Renders a procedural face with all its parts, which the pose translates."""

    config = SimpleNamespace(resolution=32, samples=24, crop=CROP)

    def render(self, face, yaw, pitch, resolution, samples):
        center = 0.48 + 0.49j + complex(yaw, pitch) / 4
        return SimpleNamespace(labels=make_face_mask((resolution,) * 2, scale=1.2, center=center))

    def get_mean_face(self):
        return FACE


MODEL = StubModel()
RENDERED = MODEL.render(FACE, FACE.yaw, FACE.pitch, 128, 24).labels


def widen_nose(ids, distance=4):
    is_near = ndimage.maximum_filter(ids == NOSE, (1, 2 * distance + 1))
    return np.where(is_near & (ids == SKIN), np.uint8(NOSE), ids)


def make_layer(ids, original, alpha=255):
    return np.dstack([PALETTE[ids], np.uint8(alpha) * (ids != original)])


def read_paint(mask, face=FACE, **angles):
    """Returns where the labels that `mask` asks for differ from the face's."""
    painted_mask = read_painted_mask(MODEL, face, mask, **angles)
    return painted_mask.labels != painted_mask.before.labels


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@settings(max_examples=15)
@given(
    encoding=st.sampled_from([("PNG", "RGB"), ("PNG", "RGBA"), ("JPEG", "RGB"), ("WEBP", "RGBA")]),
    quality=st.integers(75, 95),
    size=st.sampled_from([128, 200, 256, 333]),
    method=st.sampled_from(["NEAREST", "BILINEAR", "BICUBIC", "LANCZOS"]),
    has_transparent_background=st.booleans(),
)
def test_resaving_adds_and_removes_no_paint(
    encoding, quality, size, method, has_transparent_background
):
    def resave(ids):
        alpha = np.where(has_transparent_background & (ids == 0), 0, 255).astype(np.uint8)
        image = Image.fromarray(np.dstack([PALETTE[ids], alpha])).convert(encoding[1])
        resized = image.resize((size, size), Image.Resampling[method])
        return round_trip(resized, encoding[0], quality=quality)

    painted = widen_nose(RENDERED)
    assert not read_paint(resave(RENDERED)).any()
    assert compute_iou(read_paint(resave(painted)), painted != RENDERED) > 0.8


def test_chroma_bleeding_is_not_paint():
    """Beside a contrasting class, JPEG darkens hair to the color of the lower lip."""
    rows, columns = np.mgrid[:128, :128]
    is_hair = (columns + rows / 8) % 29 < 14.5
    ids = np.where(is_hair, CLASS_IDS["hair"], CLASS_IDS["eye_g"]).astype(np.uint8)
    mask = read_mask(round_trip(Image.fromarray(PALETTE[ids]), "JPEG", quality=75))
    assert not find_paint(mask, ids).count()


@pytest.mark.parametrize("method", ["NEAREST", "BICUBIC"])
def test_enlarged_mask_has_no_paint(method):
    image = Image.fromarray(PALETTE[RENDERED]).resize((512, 512), Image.Resampling[method])
    np.testing.assert_array_equal(read_painted_mask(MODEL, FACE, image).labels, RENDERED)


@pytest.mark.parametrize("scale", [1, 4])
def test_brow_moved_by_one_pixel_is_paint(scale):
    is_brow = CLASS_IDS["l_brow"] == RENDERED
    painted = np.where(is_brow, np.uint8(SKIN), RENDERED)
    painted[np.roll(is_brow, -1, 0)] = CLASS_IDS["l_brow"]
    enlarged = painted.repeat(scale, 0).repeat(scale, 1)
    np.testing.assert_array_equal(read_painted_mask(MODEL, FACE, enlarged).labels, painted)


@given(
    alpha=st.integers(40, 255),
    scale=st.integers(1, 4),
    image_format=st.sampled_from(["PNG", "TIFF"]),
    class_id=st.integers(0, 18),
)
def test_transparent_pixels_are_unchanged(alpha, scale, image_format, class_id):
    painted = RENDERED.copy()
    painted[30:40, 50:70] = class_id
    layer = make_layer(painted, RENDERED, alpha).repeat(scale, 0).repeat(scale, 1)
    for mask in (layer, round_trip(Image.fromarray(layer), image_format)):
        np.testing.assert_array_equal(read_painted_mask(MODEL, FACE, mask).labels, painted)


def test_palette_layer_is_read_as_paint():
    painted = widen_nose(RENDERED)
    layer = round_trip(Image.fromarray(make_layer(painted, RENDERED)).quantize())
    np.testing.assert_array_equal(read_painted_mask(MODEL, FACE, layer).labels, painted)


PHOTO_MASK_FORMS = {
    "full size": lambda ids: ids,
    "BiSeNet order": lambda ids: convert_label_order(ids, "bisenet"),
    "JPEG": lambda ids: round_trip(Image.fromarray(PALETTE[ids]), "JPEG", quality=75),
    "aligned": lambda ids: crop_mask(ids, PHOTO_CROP.rescale(1 / CROP), 300),
    "cropped": lambda ids: crop_mask(ids, PHOTO_CROP, 256),
    "layer": lambda ids: make_layer(ids, PHOTO_MASK),
}


@pytest.mark.parametrize("form", PHOTO_MASK_FORMS.values(), ids=PHOTO_MASK_FORMS)
def test_only_repainted_part_of_photo_mask_counts(form):
    painted = PHOTO_MASK.copy()
    painted[90:115, 260:320] = HAT
    expected = crop_mask(painted, PHOTO_CROP, 128) == HAT
    turned_face = INVERTED_FACE.with_pose(0.5, 0)  # The paint belongs to the photo's pose.
    assert not read_paint(form(PHOTO_MASK), turned_face).any()
    view, before, labels, _ = read_painted_mask(MODEL, turned_face, form(painted))
    assert (view.yaw, view.pitch) == (0.1, 0.1)
    assert compute_iou(labels != before.labels, expected) > 0.9


def test_square_layer_is_read_in_framing_where_it_extends_its_class():
    photo_mask = make_face_mask((256, 256), scale=0.6, center=0.3 + 0.3j)
    crop = CropTransform(0.3 + 0.3j, 0.24 + 0j)
    face = dataclasses.replace(FACE, source=SourceMask(photo_mask, *crop, 0.1, 0.1))
    paint = read_paint(make_layer(widen_nose(photo_mask, 6), photo_mask), face)
    assert paint.any()
    assert not (paint & ~ndimage.maximum_filter(RENDERED == NOSE, 21)).any()
    hat = np.where(np.indices((256, 256)).sum(0) < 60, np.uint8(HAT), photo_mask)
    with pytest.raises(UserError, match="flatten it"):
        read_paint(make_layer(hat, photo_mask), face)


def test_layer_with_yaw_alone_is_refused():
    with pytest.raises(UserError, match="give pitch too"):
        read_paint(make_layer(widen_nose(RENDERED), RENDERED), yaw=0.4)


@pytest.mark.parametrize("face", [FACE, INVERTED_FACE])
@pytest.mark.parametrize(
    "mask",
    [make_face_mask(), RENDERED[:, ::-1], RENDERED[:100], np.roll(RENDERED, (2, 2), (0, 1))],
    ids=["other framing", "mirrored", "cropped", "shifted"],
)
def test_mask_that_fits_no_view_is_refused(face, mask):
    with pytest.raises(UserError, match="fits no view of this face"):
        read_paint(mask, face)


def test_inverted_face_stores_photo_mask(sphere_model, tmp_path):
    face = fenerf_jax.invert(sphere_model, mask=PHOTO_MASK, steps=0).face
    face.save(tmp_path / "face.safetensors")
    loaded = Face.load(tmp_path / "face.safetensors")
    np.testing.assert_equal(tuple(loaded.source), tuple(face.source))
    assert fenerf_jax.edit(sphere_model, loaded, PHOTO_MASK).face is loaded
    other = sphere_model.sample(0)
    assert loaded.with_texture(other).source is loaded.source
    assert loaded.with_shape(other).source is None


def test_cli_reads_side_view_from_its_record(sphere_model_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    face_arguments = (sphere_model_file, "--seed", 0)
    flags = ("--yaw", 0.4, "--show", "labels", "--out", "side.png")
    assert run_cli("render", *face_arguments, *flags) == 0
    with Image.open("side.png") as image:
        image.save("stripped.png")
    for name, angles in (("side", ()), ("side", ("--yaw", 0.4)), ("stripped", ("--yaw", 0.4))):
        assert (
            run_cli("edit", *face_arguments, "--mask", f"{name}.png", *angles, "--out", name) == 0
        )
        report = json.loads((tmp_path / name / "report.json").read_text())
        assert (report["yaw"], report["pitch"], report["painted_pixels"]) == (0.4, 0, 0)


def test_side_view_without_record_or_angles_is_refused():
    side = MODEL.render(FACE, 0.4, 0, 128, 24).labels
    with pytest.raises(UserError, match="--yaw and --pitch"):
        read_paint(side)
    assert not read_paint(side, yaw=0.4).any()


def test_paint_that_model_cannot_draw_is_not_applied(sphere_model):
    face = sphere_model.sample(0)
    labels = sphere_model.render(face, resolution=64).labels
    is_corner = np.indices(labels.shape).sum(0) < 9
    failed = fenerf_jax.edit(sphere_model, face, np.where(is_corner, HAT, labels), steps=20)
    assert failed.face is face
    assert (failed.report["failed"], failed.report["changed"]) == (["hat"], False)
    wider = widen_nose(labels, 2)
    alone, with_hat = (
        fenerf_jax.edit(sphere_model, face, mask, steps=20).face
        for mask in (wider, np.where(is_corner, HAT, wider))
    )
    assert alone == with_hat != face


@pytest.mark.parametrize("quality", [95, 75])
@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("brow_color", [(255, 204, 204), (51, 255, 255)])
def test_jpeg_mask_keeps_its_classes(quality, size, brow_color):
    mask, palette = make_face_mask((size, size)), PALETTE.copy()
    palette[CLASS_IDS["r_brow"]] = brow_color
    ids = read_mask(round_trip(Image.fromarray(palette[mask]), "JPEG", quality=quality)).ids
    np.testing.assert_array_equal(np.unique(ids), np.unique(mask))
    for name in ("l_brow", "r_brow", "u_lip"):
        assert compute_iou(ids == CLASS_IDS[name], mask == CLASS_IDS[name]) > 0.8


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_bgr_mask_is_refused(image_format):
    with pytest.raises(UserError, match="BGR order"):
        read_mask(round_trip(Image.fromarray(PALETTE[RENDERED][..., ::-1]), image_format))


@pytest.mark.parametrize(
    ("placement", "expected_framing"),
    [
        ({}, "aligned"),
        ({"scale": 1 / CROP}, "cropped"),
        ({"scale": 0.6}, "unaligned"),
        ({"center": 0.6 + 0.45j}, "unaligned"),
    ],
)
def test_framing_of_photo_without_labels(placement, expected_framing):
    model = StubModel()
    model.config = SimpleNamespace(crop=CROP, camera=SimpleNamespace(yaw_spread=0.3))
    template = PALETTE[make_face_mask((64, 64), scale=1 / CROP)] / 255
    model.render = lambda *_: SimpleNamespace(rgb=[template])
    gray = PALETTE.mean(-1).astype(np.uint8)[make_face_mask((200, 200), **placement)]
    assert detect_photo_framing(model, Image.fromarray(gray)) == expected_framing


def test_square_unaligned_photo_is_refused_unless_framing_is_given(sphere_model):
    config = dataclasses.replace(sphere_model.config, crop=CROP)
    model = Model(make_sphere_model()._replace(config=config))
    rgb = model.render(model.get_mean_face(), resolution=64).rgb
    photo = np.pad(rgb, ((0, 56), (0, 56), (0, 0)))
    with pytest.raises(UserError, match=r"not clearly an aligned face(?s:.*)--framing"):
        fenerf_jax.invert(model, photo, steps=0, perceptual=False)
    report = fenerf_jax.invert(model, photo, steps=0, perceptual=False, framing="aligned").report
    assert report["framing"] == "aligned"
