"""Early termination and empty-space skipping match exact evaluation."""

import numpy as np
import pytest
from scipy import spatial

import fenerf_jax as fenerf
from benchmarks.reference import seeded_weights
from fenerf_jax.config.schema import GeneratorConfig, ModelConfig
from fenerf_jax.io import torch_weights
from fenerf_jax.io.model_file import StoredModel
from fenerf_jax.metrics import compute_psnr
from tests.sphere_model import make_sphere_model


@pytest.mark.parametrize("density_gain", [40, 400], ids=["diffuse", "opaque"])
def test_early_termination_exceeds_45_db_at_full_width(density_gain):
    state_dict = seeded_weights.make_generator_weights(0, 16, density_gain)
    weights = torch_weights.convert_generator_params(state_dict)
    config = ModelConfig(GeneratorConfig(label_channels=18, grid_size=16))
    model = fenerf.Model(StoredModel(config, weights))
    assert model.get_view_options().early_termination
    faces = model.sample([0, 1])
    fast, exact = (model.render(faces, resolution=16, exact=x) for x in (False, True))
    assert compute_psnr(fast.rgb, exact.rgb) > 45
    assert (fast.labels == exact.labels).mean() > 0.98
    assert abs(fast.depth - exact.depth).mean() < 3e-4


def test_tiled_render_with_occupancy_matches_exact_render():
    model = fenerf.Model(make_sphere_model(width=128))
    face, poses = model.sample(2), ([0, 0.5], [0, -0.2])
    occupancy = model.compute_occupancy(face)
    assert 0.02 < occupancy.mean() < 0.6
    exact = model.render(face, *poses, 67, exact=True)
    for occupancy_grid in (None, occupancy):
        fast = model.render(face, *poses, 67, occupancy=occupancy_grid)
        assert compute_psnr(fast.rgb, exact.rgb) > 50
        assert (fast.labels == exact.labels).mean() > 0.998


def test_mesh_with_block_skipping_matches_exact_mesh(sphere_model):
    face = sphere_model.sample(1)
    fast, exact = (fenerf.mesh(sphere_model, face, 80, exact=x).vertices for x in (False, True))
    distances, _ = spatial.KDTree(exact).query(fast)
    assert np.quantile(distances, 0.99) < 0.25 * 0.24 / 80  # a quarter of a voxel
