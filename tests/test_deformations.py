"""Named changes, the flow between masks, and mattes. None of them needs a model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.config.choices import NAMED_CHANGES
from fenerf_jax.detail import image_ops as ops
from fenerf_jax.detail import matting
from fenerf_jax.detail.deformation import SUPPORT_RADIUS, estimate_deformation
from fenerf_jax.detail.head_outline import segment_head
from fenerf_jax.detail.inpainting import synthesize_fill
from fenerf_jax.editing.named_edits import NAMED_EDITS
from tests.face_masks import make_face_mask, make_textured_photo

LABELS = make_face_mask((512, 512))


def find_pixels(labels, *names):
    return np.nonzero(np.isin(labels, [CLASS_IDS[name] for name in names]))


def measure_corner_height(labels):
    rows, columns = find_pixels(labels, "u_lip", "l_lip")
    return -rows[abs(columns - 256) > 30].mean()


MEASURES = {
    "smile": measure_corner_height,
    "mouth_open": lambda labels: len(find_pixels(labels, "mouth")[0]),
    "eyes_open": lambda labels: len(find_pixels(labels, "l_eye", "r_eye")[0]),
    "brow_height": lambda labels: -find_pixels(labels, "l_brow", "r_brow")[0].mean(),
    "nose_width": lambda labels: np.ptp(find_pixels(labels, "nose")[1]),
    "jaw_width": lambda labels: np.ptp(find_pixels(labels[380:390], "skin")[1]),
    "hairline": lambda labels: -find_pixels(labels, "skin")[0].min(),
}


def test_command_line_lists_every_change():
    assert set(NAMED_CHANGES) == set(NAMED_EDITS) == set(MEASURES)


@pytest.mark.parametrize("name", NAMED_CHANGES)
def test_change_grows_with_strength_and_is_local(name):
    labels = NAMED_EDITS[name](LABELS, 0.8).labels if name == "mouth_open" else LABELS
    deformations = [NAMED_EDITS[name](labels, strength) for strength in (-1, -0.5, 0.5, 1)]
    values = [MEASURES[name](x.labels) for x in deformations]
    values.insert(2, MEASURES[name](labels))
    assert (np.diff(values) > 0).all()
    assert deformations[-1].flow.any(-1).mean() < 0.4


@settings(max_examples=60)
@given(
    st.sampled_from(NAMED_CHANGES),
    st.floats(-1, 1).filter(bool),
    st.sets(st.sampled_from(list(CLASS_IDS)), max_size=8),
    st.sampled_from([16, 40, 128]),
    st.floats(0.2, 0.8),
)
def test_change_accepts_any_partial_face(name, strength, omitted, size, center):
    labels = make_face_mask((size, size), omitted, center=center * (1 + 1j))
    if deformation := NAMED_EDITS[name](labels, strength):
        assert abs(deformation.flow).max() < size / 4
        assert set(np.unique(deformation.labels)) <= {*np.unique(labels), CLASS_IDS["mouth"]}


@pytest.mark.parametrize("name", ["smile", "nose_width", "brow_height", "hairline", "mouth_open"])
def test_estimated_deformation_reproduces_painted_mask(name):
    target = NAMED_EDITS[name](LABELS, 1).labels
    flow, _, is_new = estimate_deformation(LABELS, target, 512)
    is_painted, is_mouth = target != LABELS, target == CLASS_IDS["mouth"]
    assert (ops.warp_labels(LABELS, flow) == target)[is_painted & ~is_mouth].mean() > 0.85
    assert is_new[is_mouth].all()
    assert not flow[ops.compute_distance(is_painted) > SUPPORT_RADIUS * 512].any()


def test_erased_brow_is_filled_with_the_color_and_grain_of_skin():
    is_brow = CLASS_IDS["l_brow"] == LABELS
    target = np.where(is_brow, np.uint8(CLASS_IDS["skin"]), LABELS)
    is_new = estimate_deformation(LABELS, target, 256).is_new
    photo = make_textured_photo(LABELS)
    fill = synthesize_fill(photo, target, is_new, None)[is_brow]
    skin = photo[CLASS_IDS["skin"] == LABELS]
    assert np.median(fill[:, 3]) == 255
    np.testing.assert_allclose(np.median(fill[:, :3], 0), np.median(skin, 0), atol=3)
    assert 0.6 < fill[fill[:, 3] == 255, 0].std() / skin[:, 0].std() < 1.4


def test_opened_mouth_has_bright_teeth_above_a_dark_cavity():
    _, labels, is_new = NAMED_EDITS["mouth_open"](LABELS, 1)
    fill = synthesize_fill(make_textured_photo(LABELS), labels, is_new, None)
    column = fill[is_new[:, 262], 262, 1]
    assert column[len(column) // 3] > 100
    assert column[len(column) // 2 :].min() < 70


def test_foreground_has_none_of_the_background_color():
    """The mask is 2 pixels too large, and the true outline is soft."""
    radius = np.linalg.norm(ops.make_pixel_grid((512, 512)) - 256, axis=-1)
    alpha = ((101.5 - radius) / 3).clip(0, 1)[..., None]
    photo = ops.to_uint8(alpha * [0.4, 0.1, 0] + (1 - alpha) * [0, 0, 1])
    labels, matte = segment_head(photo, (radius < 102) * np.uint8(CLASS_IDS["hair"]))
    assert radius[labels > 0].max() < 100.5
    assert matting.extract_foreground(photo, matte)[..., 2].max() < 0.25 * 255
