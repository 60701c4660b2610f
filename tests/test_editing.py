"""Losses, inversion, mask edits and encoder training."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import fenerf_jax
from fenerf_jax.class_sets import CLASS_IDS, PALETTE, classify_pixels
from fenerf_jax.editing import inversion
from fenerf_jax.editing.targets import read_targets
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import encode_mask_png, encode_photo_png
from fenerf_jax.io.masks import read_mask
from fenerf_jax.io.model_file import write_model
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.losses import compute_class_scores
from fenerf_jax.metrics import compute_miou, compute_psnr
from fenerf_jax.model import Model, View
from fenerf_jax.nets import lpips
from fenerf_jax.parsing.parser import load_parser
from fenerf_jax.visualization import to_uint8
from tests.face_masks import convert_label_order, make_face_mask
from tests.sphere_model import make_sphere_model
from tests.support import read_error_message, read_logged_metrics, run_cli

# Options for inverting a render: nothing needs detecting, and no VGG weights are loaded.
RENDER_INPUT_OPTIONS = {"label_order": "celebamask", "framing": "cropped", "perceptual": False}
RENDER_INPUT_OPTIONS |= {"detail": False}
RESULT_FILES = {"face.safetensors", "reconstruction.png", "mask.png", "report.json"}
TINY_ENCODER_OVERRIDES = {
    "encoder.resolution": 16,
    "encoder.widths": (8,),
    "encoder.width": 8,
    "encoder.head_width": 16,
    "data.size": 16,
    "loss.resolution": 16,
    "loss.backward_share": 0.25,
    "fit.pretrained": "",
    "fit.batch": 4,
    "train.log_every": 1,
}


class InversionStages(NamedTuple):
    """A generated face, and its inversion after each stage."""

    target: Face
    view: View
    initial: inversion.Inversion
    optimized: inversion.Inversion
    tuned: inversion.Inversion


@pytest.fixture(scope="module")
def stages(sphere_model):
    target = sphere_model.sample(1)
    view = sphere_model.render(target)
    inversions = [
        invert_render(sphere_model, view.rgb, view.labels, steps=steps, tune_steps=tune_steps)
        for steps, tune_steps in ((0, 0), (60, 0), (60, 40))
    ]
    return InversionStages(target, view, *inversions)


@pytest.fixture
def tuned_face(stages, tmp_path):
    """The tuned face, after a round trip through its file."""
    stages.tuned.face.save(tmp_path / "face.safetensors")
    return Face.load(tmp_path / "face.safetensors")


def invert_render(model, photo=None, mask=None, **options):
    return fenerf_jax.invert(model, photo, mask, **options, **RENDER_INPUT_OPTIONS)


def lower_hairline(mask):
    is_forehead = (np.roll(mask, 3, 0) == CLASS_IDS["hair"]) & (mask == CLASS_IDS["skin"])
    return np.where(is_forehead, CLASS_IDS["hair"], mask).astype(np.uint8)


def paint_corner_as_hat(mask):
    return np.where(np.indices(mask.shape).sum(0) < 9, CLASS_IDS["hat"], mask)


def count_hair_pixels(mask):
    return (mask == CLASS_IDS["hair"]).sum()


def train_encoders(preset, directory, overrides):
    settings = TINY_ENCODER_OVERRIDES | overrides
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return run_cli("train", "--config", preset, "--workdir", directory, *flags)


def test_lpips_matches_lpips_package(vgg_file):
    """The expected values are from lpips 0.1.4, with the same seeded VGG and its linear weights."""
    images = jnp.float32(np.random.RandomState(1).rand(3, 36, 36, 3))
    extract_features = jax.jit(lpips.extract_features, static_argnums=0)
    features = extract_features(
        get_backend_config("cpu"), inversion.load_lpips_params(vgg_file), images
    )
    distances = lpips.compute_distance([x[:2] for x in features], [x[1:] for x in features])
    np.testing.assert_allclose(distances, [0.13552691, 0.13501935], rtol=1e-5)


def test_miou_averages_over_present_classes():
    assert compute_miou(np.array([1, 1, 2, 2]), np.array([1, 1, 1, 2])) == (2 / 3 + 1 / 2) / 2


@pytest.mark.parametrize("channel_count", [18, 19])
def test_class_scores_follow_background_rule(channel_count):
    rng = np.random.default_rng(0)
    logits = jnp.float32(rng.normal(0, 0.1, (500, channel_count)))
    opacity = jnp.float32(rng.uniform(0.6, 1, 500))
    labels, scores = classify_pixels(logits, opacity), compute_class_scores(logits, opacity)
    assert 0.1 < (labels == 0).mean() < 0.9
    if channel_count == 19:
        np.testing.assert_array_equal(scores.argmax(-1), labels)
        expected = logits[:, 0] + 1 - opacity
    else:
        np.testing.assert_array_equal(scores[:, 0] > 0.5, labels == 0)
        expected = 1 - np.minimum(logits.clip(0).sum(-1), 2.5 * opacity - 1.5)
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("placement", "framing"),
    [
        ({"size": (320, 320)}, "aligned"),
        ({"size": (64, 64), "scale": 1.25}, "cropped"),
        ({"size": (500, 400), "scale": 0.4, "roll": 0.5, "center": 0.6 + 0.4j}, "unaligned"),
    ],
)
@pytest.mark.parametrize("use_parser", [False, True])
def test_read_targets_crops_exactly_once(sphere_model, parser_file, placement, framing, use_parser):
    mask = make_face_mask(**placement)
    photo = np.where(mask[..., None], PALETTE[mask], np.uint8(128))
    input_mask = None if use_parser else convert_label_order(mask, "bisenet")
    parser = load_parser(parser_file) if use_parser else None
    (target,) = read_targets(sphere_model.config, 16, photo, input_mask, parser)
    assert (target.framing, target.face_count) == (framing, 1 if use_parser else None)
    # The stub parser labels blended edges as background. A second crop would give an error of 40.
    error = abs(255 * target.rgb - PALETTE[make_face_mask((64, 64), scale=1.25)]).mean()
    assert error < (12 if use_parser else 9)
    assert not target.rgb[0, 0].any()  # The model has no background.


def test_invert_reports_missing_vgg(sphere_model, monkeypatch):
    monkeypatch.setattr("fenerf_jax.io.pretrained.VGG16", "nobody/nothing")
    with pytest.raises(UserError, match=r"Cannot download.*--vgg FILE"):
        fenerf_jax.invert(sphere_model, PALETTE[make_face_mask()], make_face_mask())


def test_invert_rejects_unaligned_photo_without_labels(sphere_model):
    with pytest.raises(UserError, match="its mask, or a parser"):
        fenerf_jax.invert(sphere_model, np.zeros((40, 60, 3)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("steps", -1), ("tune_steps", -1), ("resolution", 8), ("start", "x"), ("framing", "x")],
)
def test_invert_validates_options_before_reading_inputs(sphere_model, name, value):
    with pytest.raises(UserError, match=f"^{name} is {value!r}; expected"):
        fenerf_jax.invert(sphere_model, "missing.png", **{name: value})


def test_inversion_recovers_image_and_labels(stages):
    initial, optimized = stages.initial.report, stages.optimized.report
    assert initial["psnr"] + 8 < optimized["psnr"]
    assert optimized["miou"] > max(initial["miou"] + 0.1, 0.8)


def test_inversion_reduces_yaw_error(stages):
    initial_error = abs(stages.initial.face.yaw - stages.target.yaw)
    final_error = abs(stages.optimized.face.yaw - stages.target.yaw)
    assert final_error < 0.5 * initial_error


def test_pivotal_tuning_reduces_color_error(sphere_model, stages):
    # The median, because one pixel of the sphere's hard outline can dominate the PSNR.
    optimized_error, tuned_error = (
        np.median(abs(sphere_model.render(face).rgb - stages.view.rgb)[stages.view.labels > 0])
        for face in (stages.optimized.face, stages.tuned.face)
    )
    assert tuned_error < 0.8 * optimized_error


def test_saved_tuned_face_has_reported_psnr(sphere_model, stages, tuned_face):
    psnr = compute_psnr(sphere_model.render(tuned_face).rgb, stages.view.rgb)
    assert psnr == pytest.approx(stages.tuned.report["psnr"], 1e-3)


def test_tuned_face_can_be_meshed(sphere_model, tuned_face):
    assert fenerf_jax.mesh(sphere_model, tuned_face, 48).volume > 0


def test_texture_swap_preserves_tuned_geometry(sphere_model, stages, tuned_face):
    swapped_view = sphere_model.render(tuned_face.with_texture(stages.target))
    np.testing.assert_array_equal(swapped_view.depth, sphere_model.render(tuned_face).depth)


def test_edit_preserves_tuning(sphere_model, tuned_face):
    mask = lower_hairline(sphere_model.render(tuned_face, resolution=64).labels)
    edited_face, report, _ = fenerf_jax.edit(sphere_model, tuned_face, mask)
    assert report["reached"] > 0.85
    assert edited_face.tuning == tuned_face.tuning


def test_photo_inversion_ignores_background(sphere_model):
    view = sphere_model.render(sphere_model.sample(3, 0.5), 0, 0)
    for brightness in (0.0, 1.0):
        photo = view.rgb + brightness * (1 - view.opacity[..., None])
        face, report, _ = invert_render(sphere_model, photo, steps=60)
        assert report["miou"] is None
        assert compute_psnr(sphere_model.render(face).rgb, view.rgb) > 20


def test_invert_detects_that_untagged_render_is_cropped(sphere_model):
    view = sphere_model.render(sphere_model.get_mean_face(), resolution=64)
    model = Model(make_sphere_model()._replace(config=replace(sphere_model.config, crop=0.8)))
    assert len(read_targets(model.config, 16, view.rgb, None)) == 2
    report = fenerf_jax.invert(model, view.rgb, steps=0, perceptual=False).report
    assert report["framing"] == "cropped"


def test_mask_inversion_changes_only_shape(sphere_model):
    mask = sphere_model.render(sphere_model.sample(1)).labels
    face, report, _ = invert_render(sphere_model, mask=mask, steps=60)
    assert report["psnr"] is None
    assert report["miou"] > 0.8
    np.testing.assert_array_equal(face.texture, sphere_model.get_mean_face().texture)


def test_edit_matches_painted_labels_and_preserves_rest(sphere_model):
    face = sphere_model.sample(0)
    before = sphere_model.render(face, 0.3, 0.1, 64)
    assert fenerf_jax.edit(sphere_model, face, before.labels, yaw=0.3, pitch=0.1).face is face
    mask = lower_hairline(before.labels)
    edited_face, report, _ = fenerf_jax.edit(sphere_model, face, mask, yaw=0.3, pitch=0.1)
    after = sphere_model.render(edited_face, 0.3, 0.1, 64)
    assert (after.labels == mask)[mask != before.labels].mean() == report["reached"] > 0.85
    assert compute_psnr(after.rgb[32:], before.rgb[32:]) > 33
    assert edited_face == face.with_shape(edited_face)
    frontal_before, frontal_after = sphere_model.render([face, edited_face], 0, 0.1, 64).labels
    assert count_hair_pixels(frontal_after) > 1.2 * count_hair_pixels(frontal_before)


@pytest.mark.slow
def test_cli_inverts_directory_and_chains_edits(
    sphere_model, sphere_model_file, vgg_file, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sample_flags = ("--count", 2, "--resolution", 64, "--out", "faces")
    assert run_cli("sample", sphere_model_file, *sample_flags) == 0
    invert_flags = ("--steps", 8, "--vgg", vgg_file, "--no-detail", "--out", "inverted")
    for inputs in (["faces"], ["faces/images", "--mask", "faces/masks"]):
        assert run_cli("invert", sphere_model_file, *inputs, *invert_flags) == 0
    assert capsys.readouterr().out.count("done already") == 2
    inverted = Path("inverted/000001")
    assert {x.name for x in inverted.iterdir()} == RESULT_FILES | {"input.png", "views.png"}
    report = json.loads((inverted / "report.json").read_text())
    assert report["framing"] == "cropped"
    assert 0 < report["lpips"] < 1
    view = sphere_model.render(Face.load(inverted / "face.safetensors"), resolution=128)
    np.testing.assert_array_equal(Image.open(inverted / "reconstruction.png"), to_uint8(view.rgb))

    def run_edit(source, output_name, repaint):
        Image.fromarray(PALETTE[repaint(read_mask(source / "mask.png").ids)]).save("painted.png")
        flags = ("--face", source / "face.safetensors", "--mask", "painted.png")
        assert run_cli("edit", sphere_model_file, *flags, "--out", output_name) == 0
        assert {x.name for x in Path(output_name).iterdir()} > RESULT_FILES
        return Path(output_name)

    unchanged = run_edit(inverted, "unchanged", lambda mask: mask)
    face_bytes = (inverted / "face.safetensors").read_bytes()
    assert (unchanged / "face.safetensors").read_bytes() == face_bytes
    first = run_edit(unchanged, "first", lower_hairline)
    second = run_edit(first, "second", lower_hairline)
    counts = [count_hair_pixels(read_mask(x / "mask.png").ids) for x in (unchanged, first, second)]
    assert counts[0] < counts[1] < counts[2]
    assert "The model" not in capsys.readouterr().out
    failed = run_edit(unchanged, "hat", paint_corner_as_hat)
    assert "cannot draw what was painted as hat" in capsys.readouterr().out
    assert (failed / "face.safetensors").read_bytes() == face_bytes
    overwriting_flags = ("--face", unchanged, "--mask", "painted.png", "--out", unchanged)
    status = run_cli("edit", sphere_model_file, *overwriting_flags)
    assert "is an input of this command" in read_error_message(capsys, status)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("photo.png", "--mask", "wide.png"), "differ in shape"),
        (("photo.png", "--start", "encoder"), "no encoders"),
        (
            ("photo.png", "--framing", "aligned", "--vgg", "photo.png"),
            "cannot be read as a .safetensors",
        ),
        (("gone.png",), "no file gone.png"),
        ((), "nothing to invert"),
    ],
)
def test_cli_invert_rejects_bad_input_without_writing(
    sphere_model_file, tmp_path, monkeypatch, capsys, flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.png").write_bytes(encode_photo_png(PALETTE[make_face_mask()]))
    (tmp_path / "wide.png").write_bytes(encode_mask_png(make_face_mask((128, 110))))
    status = run_cli("invert", sphere_model_file, *flags, "--out", "out")
    assert expected_message in read_error_message(capsys, status)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_encoders_train_resume_and_export(sphere_model, sphere_model_file, tmp_path, capsys):
    # The loss aligns its rays with photos 4 times larger than its renders, as real ones are.
    # With 16 px photos the encoders would learn a 5% zoom, which cancels most of their gain.
    resolution = 4 * TINY_ENCODER_OVERRIDES["loss.resolution"]
    flags = ("--count", 64, "--resolution", resolution, "--out", tmp_path / "faces")
    assert run_cli("sample", sphere_model_file, *flags) == 0
    model_path = shutil.copy(sphere_model_file, tmp_path)
    overrides = {
        "model": model_path,
        "data.path": tmp_path / "faces",
        "data.flip": "never",
        "fit.rate": 0.005,
    }
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    for directory, steps in ((uninterrupted, 200), (resumed, 20), (resumed, 200)):
        schedule = {"train.steps": steps, "train.log_every": 20}
        assert train_encoders("laptop_encoder", directory, overrides | schedule) == 0
    assert read_logged_metrics(uninterrupted) == read_logged_metrics(resumed)

    model = fenerf_jax.load(uninterrupted)
    # The generator is frozen, so its saved faces stay valid.
    assert model.fingerprint == sphere_model.fingerprint
    psnr_gains = []
    for face in sphere_model.sample(range(100, 108)):
        view = sphere_model.render(face, resolution=resolution)
        auto_report, mean_report = (
            invert_render(model, view.rgb, view.labels, start=start, steps=0).report
            for start in ("auto", "mean")
        )
        psnr_gains.append(auto_report["psnr"] - mean_report["psnr"])
    assert auto_report["start"] == "encoder"
    assert np.mean(psnr_gains) > 2

    write_model(model_path, make_sphere_model(1))
    status = train_encoders("laptop_encoder", uninterrupted, overrides)
    assert "not the generator that this run began with" in read_error_message(capsys, status)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["celebahq_encoder", "demo_encoder"])
def test_encoder_preset_trains_one_step(preset, sphere_model_file, vgg_file, tmp_path):
    overrides = {
        "model": sphere_model_file,
        "data.path": "",
        "data.synthetic": 4,
        "loss.vgg": vgg_file,
        "train.steps": 1,
    }
    assert train_encoders(preset, tmp_path, overrides) == 0
    (metrics,) = read_logged_metrics(tmp_path)
    assert metrics["skipped"] == 0
    assert (metrics["perceptual"] > 0) == (preset == "celebahq_encoder")
