"""models/faces.safetensors, which users' saved faces refer to."""

import numpy as np
import pytest

import fenerf_jax as fenerf
from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.config.loading import load_config
from fenerf_jax.io.images import read_photo
from tests.support import REPOSITORY_ROOT

MODEL_PATH = REPOSITORY_ROOT / "models/faces.safetensors"


@pytest.fixture(scope="module")
def model():
    return fenerf.load(MODEL_PATH)


def test_generator_is_the_released_one(model):
    assert model.fingerprint == "8175d500d4808290"
    assert model.fingerprint in (MODEL_PATH.parent / "README.md").read_text()
    assert MODEL_PATH.stat().st_size < 30e6


def test_presets_describe_its_networks(model):
    assert model.config.generator == load_config("faces").generator
    assert model.encoders.config == load_config("faces_encoder").encoder
    assert model.parser.config == load_config("faces_parser").parser
    assert model.pose_estimator


def test_parser_finds_the_parts_of_a_real_portrait():
    """The README's picture starts with an unedited London portrait."""
    portrait = np.asarray(read_photo(REPOSITORY_ROOT / "docs/images/edits.jpg"))[360:, :360]
    labels = fenerf.load_parser(MODEL_PATH)(portrait)
    names = ("hair", "l_brow", "l_eye", "nose", "u_lip", "l_lip", "neck")
    rows = [np.nonzero(labels == CLASS_IDS[name])[0].mean() for name in names]
    assert rows == sorted(rows)
