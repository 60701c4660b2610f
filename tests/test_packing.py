"""The packed form of the state on the devices."""

import jax
import numpy as np
import pytest

from fenerf_jax.training import packing
from fenerf_jax.training.tasks.gan.task import GanTask
from tests.support import make_tiny_config


@pytest.mark.parametrize("max_packed_size", [100, 2**22])
def test_unpacking_restores_the_state(max_packed_size, monkeypatch):
    monkeypatch.setattr(packing, "_MAX_PACKED_SIZE", max_packed_size)
    task, rng = GanTask(make_tiny_config()), np.random.default_rng(0)
    state = jax.tree.map(lambda x: rng.random(x.shape, np.float32), task.init_state())
    restored = task.unpack_state(task.pack_state(state))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    np.testing.assert_equal(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_each_learning_rate_scale_has_one_buffer():
    scales = {"recipe.mapping_rate_scale": 0.1, "recipe.density_rate_scale": 15}
    task = GanTask(make_tiny_config(scales))
    layouts = task.pack_state(task.init_state()).generator.params.layouts
    paths = {layout.learning_rate_scale: layout.paths for layout in layouts}
    assert len(layouts) == 3
    assert paths[15] == (("field", "density", "bias"), ("field", "density", "kernel"))
    assert {path[0] for path in paths[0.1]} == {"shape_mapping", "texture_mapping"}
    assert {path[0] for path in paths[1]} == {"field"}
