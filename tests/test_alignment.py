"""Label order detection, landmarks and FFHQ alignment."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS, MIRRORED_IDS, PALETTE
from fenerf_jax.data.alignment import (
    CropTransform,
    compute_ffhq_crop,
    crop_image,
    crop_mask,
    detect_framing,
    uncrop_mask,
)
from fenerf_jax.data.label_orders import LABEL_ORDERS, detect_label_order, to_canonical_order
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.data.synthetic import SyntheticHeads
from fenerf_jax.errors import UserError
from fenerf_jax.io.masks import Mask
from tests.face_masks import EYE_POSITIONS, convert_label_order, make_face_mask, transform_point

PLACEMENTS = st.fixed_dictionaries(
    {
        "scale": st.floats(0.3, 0.7),
        "roll": st.floats(-0.55, 0.55),
        "center": st.builds(complex, st.floats(0.35, 0.65), st.floats(0.35, 0.5)),
    }
)
OMITTED_CLASSES = st.sampled_from(
    [("eye_g",), (), ("eye_g", "l_eye", "l_brow"), ("eye_g", "u_lip", "hair")]
)


@pytest.mark.parametrize("order", LABEL_ORDERS)
@given(PLACEMENTS, OMITTED_CLASSES)
def test_label_order_is_detected_from_geometry(order, placement, omitted_classes):
    mask = make_face_mask((256, 216), omitted_classes, **placement)
    converted = Mask(convert_label_order(mask, order), "")
    assert detect_label_order(converted) == order
    np.testing.assert_array_equal(to_canonical_order(converted), mask)


def test_synthetic_heads_use_canonical_label_order():
    orders = {detect_label_order(Mask(head.mask, "")) for head in SyntheticHeads(12, 64)}
    assert orders == {"celebamask"}


def test_ambiguous_label_order_error_names_the_option():
    blob = Mask(np.uint8(make_face_mask() > 0), "blob.png")
    with pytest.raises(UserError, match=r"blob\.png.*--label-order"):
        to_canonical_order(blob)
    np.testing.assert_array_equal(to_canonical_order(blob, "bisenet"), blob.ids)


@given(PLACEMENTS, OMITTED_CLASSES, st.booleans())
def test_alignment_moves_eyes_to_template_positions(placement, omitted_classes, sides_swapped):
    mask = make_face_mask((256, 216), omitted_classes, **placement)
    face = find_landmarks(MIRRORED_IDS[mask] if sides_swapped else mask)
    transform = compute_ffhq_crop(face)
    eyes_in_image = transform_point(EYE_POSITIONS, **placement)
    eyes_in_crop = ((eyes_in_image - transform.center) / transform.axis + (1 + 1j)) / 2
    assert abs(eyes_in_crop - EYE_POSITIONS).max() < 0.02
    assert detect_framing(face, (256, 216), 0.8) == "unaligned"


@pytest.mark.parametrize(
    ("scale", "framing"), [(1, "aligned"), (1.25, "cropped"), (1.7, "unaligned")]
)
@pytest.mark.parametrize("resolution", [32, 512])
def test_framing_is_detected_from_face_scale(resolution, scale, framing):
    face = find_landmarks(make_face_mask((resolution, resolution), scale=scale))
    assert detect_framing(face, (resolution, resolution), 0.8) == framing


@given(PLACEMENTS)
def test_crop_matches_for_photo_and_mask_of_different_sizes(placement):
    center = placement["center"]
    transform = CropTransform(center, transform_point(1 + 0.5j, **placement) - center)
    photo = Image.fromarray(PALETTE[make_face_mask((400, 340), **placement)])
    mask, expected = make_face_mask((300, 255), **placement), make_face_mask((64, 64))
    assert (crop_mask(mask, transform, 64) != expected).mean() < 0.04
    assert abs(crop_image(photo, transform, 64).astype(int) - PALETTE[expected]).mean() < 7
    uncropped = uncrop_mask(make_face_mask((256, 256)), transform, (300, 255))
    # The cloth extends beyond the crop.
    assert (uncropped != mask)[mask != CLASS_IDS["cloth"]].mean() < 0.01
