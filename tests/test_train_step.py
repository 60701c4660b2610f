"""The GAN's training step: its recipe, and its invariance to how the work is divided."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.parity import compute_relative_error
from fenerf_jax import distributed
from fenerf_jax.config.loading import load_config
from fenerf_jax.config.schema import LossConfig, RecipeConfig
from fenerf_jax.data.examples import Example
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.nets.discriminator import DiscriminatorOutput
from fenerf_jax.training import compilation
from fenerf_jax.training.optimizers import create_gan_optimizer
from fenerf_jax.training.tasks.gan import losses, step_config
from fenerf_jax.training.tasks.gan.diff_augment import apply_diff_augment
from fenerf_jax.training.tasks.gan.gradients import make_discriminator_inputs
from fenerf_jax.training.tasks.gan.initialization import init_gan_state
from fenerf_jax.training.tasks.gan.task import GanTask
from tests.support import flatten_tree, make_tiny_config

LATE_STEP = 100  # Top-k has reached its floor, and R1 is due.


@functools.cache
def make_step_function(device_count=4, micro_batch=0, chunk=0):
    """Returns a function from one host state to the next, on a fixed batch of 4."""
    config = make_tiny_config({"compute.micro_batch": micro_batch, "compute.chunk": chunk})
    task, mesh = GanTask(config), distributed.make_device_mesh(jax.devices()[:device_count])
    stage, backend_config = (
        config.stages.get_stage(LATE_STEP),
        get_backend_config("cpu", config.compute),
    )
    step = compilation.compile_step(
        task, stage, backend_config, mesh, task.pack_state(task.init_state())
    )
    rng = np.random.default_rng(0)
    photos = rng.integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    masks = rng.integers(19, size=(4, 8, 8), dtype=np.uint8)
    rows = np.arange(distributed.get_padded_batch_size(4, device_count)) % 4
    inputs = Example(photos[rows], masks[rows]), np.zeros(device_count, bool)
    inputs = distributed.put_on_devices(distributed.get_batch_sharding(mesh), inputs)

    def run_step(state):
        sharding = distributed.get_replicated_sharding(mesh)
        state = distributed.put_on_devices(sharding, task.pack_state(state))
        return task.unpack_state(distributed.copy_to_host(step(state, *inputs)[0]))

    return run_step


def run_step(state):
    return make_step_function()(state)


def make_state(step=LATE_STEP):
    state = init_gan_state(make_tiny_config()).replace(step=np.array(step, np.int32))
    state.generator.params["field"]["density"]["kernel"] *= 500
    return state


def list_networks(state):
    return [state.generator, *state.discriminators.values()]


@pytest.mark.parametrize(
    "settings",
    [(1,), (1, 3, 40), (3,)],
    ids=["one device", "micro-batches and chunks", "padded batch"],
)
def test_update_matches_four_devices(settings):
    states = make_state(), make_step_function(*settings)(make_state()), run_step(make_state())
    for initial, *updated in zip(*map(list_networks, states), strict=True):
        # Adam's first update is only the gradient's sign. Its state holds the magnitude.
        squared_gradients = (flatten_tree(x.optimizer_state[1].nu) for x in updated)
        assert compute_relative_error(*squared_gradients) < 1e-3
        updates = (flatten_tree(x.params) - flatten_tree(initial.params) for x in updated)
        assert compute_relative_error(*updates) < 1e-2
    actual, expected = (flatten_tree(state.metrics) for state in states[1:])
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)


def test_r1_runs_only_at_its_interval():
    due, not_due = run_step(make_state()), run_step(make_state(LATE_STEP + 1))
    assert due.metrics["image/r1"].total > 0 == not_due.metrics["image/r1"].total


@pytest.mark.parametrize(("step", "rate"), [(0, 9 / 11), (89, 0.09), (10**6, 0.001)])
def test_ema_closes_a_known_fraction_of_its_gap(step, rate):
    """The rates are torch_ema's, with its warm-up and a decay of 0.999."""
    state = make_state(step)
    state = state.replace(ema_params=jax.tree.map(lambda x: x + 1, state.generator.params))
    updated = run_step(state)
    gap_before, gap_after = (
        flatten_tree(x.ema_params) - flatten_tree(updated.generator.params)
        for x in (state, updated)
    )
    np.testing.assert_allclose(gap_after, (1 - rate) * gap_before, atol=1e-6)


def test_non_finite_step_is_skipped_and_counted():
    state = make_state()
    state.discriminators["semantic"].params["out"]["kernel"][:] = 1e38
    updated = run_step(run_step(state))
    assert (updated.step, *updated.divergence[:2]) == (LATE_STEP + 2, 2, 2)
    without_counters = updated.replace(step=state.step, divergence=state.divergence)
    np.testing.assert_array_equal(flatten_tree(without_counters), flatten_tree(state))
    counters = run_step(make_state().replace(divergence=updated.divergence)).divergence
    assert (counters.skipped_total, counters.skipped_streak) == (2, 0)


@pytest.mark.parametrize(("bias", "expected_streak"), [(-1e4, 1), (1e4, 1), (0, 0)])
def test_empty_or_saturated_density_is_detected(bias, expected_streak):
    state = make_state()
    state.generator.params["field"]["density"]["bias"][:] = bias
    assert run_step(state).divergence.collapsed_streak == expected_streak


def test_optimizer_equals_clipped_adam():
    optimizer = create_gan_optimizer(RecipeConfig(), 1e-3)
    adam = optax.chain(optax.clip_by_global_norm(10), optax.adam(1e-3, b1=0, b2=0.9))
    state, adam_state = optimizer.init(jnp.zeros(5)), adam.init(jnp.zeros(5))
    for gradient in np.random.default_rng(0).normal(0, 6, (4, 5)).astype(np.float32):
        actual, state = optimizer.update(gradient, state)
        expected, adam_state = adam.update(gradient, adam_state)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("step", "k"), [(0, 40), (20_000, 37), (200_000, 24)])
def test_top_k_mask_selects_highest_scores(step, k):
    scores = jnp.asarray(np.random.default_rng(0).permutation(40), float)
    mask = losses.compute_top_k_mask(LossConfig(), jnp.int32(step), scores)
    np.testing.assert_array_equal(mask, scores >= 40 - k)
    tied_mask = losses.compute_top_k_mask(LossConfig(), jnp.int32(step), jnp.zeros(40))
    np.testing.assert_array_equal(tied_mask, np.arange(40) < k)


def test_generator_loss_with_l1_pose_error():
    output = DiscriminatorOutput(jnp.zeros(1), jnp.array([[0.3, -0.1]]))
    loss = losses.compute_generator_loss(LossConfig(), output, jnp.zeros((1, 2)), jnp.ones(1))
    np.testing.assert_allclose(loss, np.log(2) + 3 * 0.2, rtol=1e-6)


def test_semantic_discriminator_passes_no_gradient_to_rgb():
    compute_gradients = jax.grad(lambda *x: make_discriminator_inputs(*x)["semantic"].sum(), (0, 1))
    rgb, labels = compute_gradients(jnp.ones((1, 2, 2, 3)), jnp.ones((1, 2, 2, 19)))
    assert not rgb.any()
    assert labels.all()


def test_noise_and_fade_schedules():
    config = load_config("celebahq")
    stds = [step_config.get_density_noise_std(config.recipe, n) for n in (0, 2500, 5000, 9000)]
    assert stds == [1, 0.5, 0, 0]
    alphas = [
        step_config.get_fade_alpha(config, config.stages.get_stage(step).resolution, step)
        for step in (19_999, 20_000, 25_000, 49_999, 50_000)
    ]
    assert alphas == [None, 0, 0.5, 1, 0]


def test_learning_rates_decay_only_if_configured():
    def list_factors(recipe):
        steps = jnp.array([0, 10, 20, 30, 99])
        return [float(step_config.get_learning_rate_decay(recipe, step)) for step in steps]

    assert list_factors(RecipeConfig()) == [1] * 5
    decaying = RecipeConfig(decay_start=10, decay_steps=20, decay_floor=0.2)
    assert list_factors(decaying) == pytest.approx([1, 1, 0.6, 0.2, 0.2])


@functools.cache
def get_full_size_shapes():
    task = GanTask(load_config("celebahq"))
    return jax.eval_shape(lambda x: x, task.pack_state(task.init_state()))


@pytest.mark.parametrize("preset", ["celebahq", "ffhq"])
@pytest.mark.parametrize(
    ("platform", "target", "dtype"), [("gpu", "cuda", "xf16"), ("tpu", "tpu", "xbf16")]
)
def test_last_stage_lowers_for_accelerators(preset, platform, target, dtype):
    task, mesh = GanTask(load_config(preset)), distributed.make_device_mesh(jax.devices())
    stage, backend_config = task.config.stages.get_stages()[-1], get_backend_config(platform)
    traced = compilation.trace_step(task, stage, backend_config, mesh, get_full_size_shapes())
    program = traced.lower(lowering_platforms=(target,)).as_text()
    assert dtype in program
    assert "stablehlo.convolution" in program
    assert "all_reduce" in program


def test_jax_accepts_the_gpu_compiler_options():
    lowered = jax.jit(jnp.negative).lower(1.0)
    assert lowered.compile(compilation.COMPILER_OPTIONS["gpu"])(1.0) == -1


def test_augmentation_keeps_labels_aligned_and_is_differentiable():
    labels = jnp.array(np.random.default_rng(0).integers(1, 3, (6, 16, 16, 1)), float)
    rgb, keys = labels.repeat(3, -1) / 4, jax.random.split(jax.random.key(0), 6)
    new_rgb, new_labels = apply_diff_augment(1.0, keys, 0, rgb, labels)
    assert 0.05 < (new_labels == 0).mean() < 0.5
    for colors, ids in zip(np.array(new_rgb[..., 0]), np.array(new_labels[..., 0]), strict=True):
        assert len({*zip(colors.ravel().round(4), ids.ravel(), strict=True)}) <= 3
    assert (apply_diff_augment(1.0, keys, 1, rgb, labels)[1] != new_labels).any()
    shard_rgb, _ = apply_diff_augment(1.0, keys[4:], 0, rgb[4:], labels[4:])
    np.testing.assert_allclose(shard_rgb, new_rgb[4:], 1e-5)
    assert jax.grad(lambda x: apply_diff_augment(1.0, keys, 0, x, labels)[0].sum())(rgb).any()
