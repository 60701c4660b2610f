import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.parity import compute_relative_error
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets import initializers
from fenerf_jax.nets.feature_grid import interpolate_grid
from fenerf_jax.nets.generator import build_field_from_z, get_generator_specs
from fenerf_jax.rendering import importance_sampling
from fenerf_jax.rendering.cameras import cast_rays
from fenerf_jax.rendering.compositing import compute_alpha_weights
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.ray_marching import march_rays
from fenerf_jax.rendering.ray_samplers import sample_pdf, sample_stratified
from fenerf_jax.rendering.renderer import render_images
from tests.support import flatten_tree, make_tiny_config

CONFIG = make_tiny_config().generator
OPTIONS = RenderOptions(CameraConfig(), BackendConfig("float32", 4096, False), 4, 4)
RESOLUTION = 5
PARAMS = initializers.initialize_params(get_generator_specs(CONFIG), [0])
PARAMS["field"]["density"]["kernel"] *= 500  # so that rays turn opaque on their way
Z = np.random.default_rng(0).standard_normal((3, 2, CONFIG.code_size), np.float32)
POSES = jnp.array([[0.3, 0.1], [-0.2, 0.0], [0.0, -0.2]])

seeds = st.integers(0, 2**32 - 1)


def render_faces(params, poses=POSES, z=Z, sampling_offset=None, options=OPTIONS):
    return render_images(
        options,
        build_field_from_z(CONFIG, params, jnp.asarray(z)),
        poses,
        RESOLUTION,
        sampling_offset=sampling_offset,
    )


def compute_test_loss(pixels):
    """Depends on every output, and differently at every pixel."""
    rng = np.random.default_rng(1)
    return sum((x.ravel() * rng.standard_normal(x.size, np.float32)).sum() for x in pixels)


@functools.cache
def compute_autodiff_gradients():
    def plain(params, poses):
        rays = jax.vmap(lambda pose: cast_rays(OPTIONS.camera, RESOLUTION, pose))(poses)
        return compute_test_loss(
            march_rays(OPTIONS, build_field_from_z(CONFIG, params, jnp.asarray(Z)), rays, None)[0]
        )

    return jax.jit(jax.grad(plain, (0, 1)))(PARAMS, POSES)


def test_camera_axes():
    origin, directions = cast_rays(CameraConfig(), 3, jnp.zeros(2))
    np.testing.assert_allclose(origin, [0, 0, 1])
    half_width = np.tan(np.radians(6))
    np.testing.assert_allclose(
        directions[0] / -directions[0, 2], [-half_width, half_width, -1], rtol=1e-5
    )
    origin, directions = cast_rays(CameraConfig(), 3, jnp.array([0.4, 0.2]))
    assert (origin > 0).all()
    np.testing.assert_allclose(directions[4], -origin, atol=1e-6)


@given(seeds)
def test_weights_equal_sorted_compositing_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    depths, density = np.float32(rng.integers(20, size=12) / 100), np.float32(rng.normal(0, 40, 12))
    order = np.argsort(depths, kind="stable")
    alpha = 1 - np.exp(
        -np.append(np.diff(depths[order]), np.float64(1e10)) * density[order].clip(0)
    )
    expected = alpha * np.cumprod(np.append(np.float64(1), 1 - alpha[:-1]))
    weights = jax.jit(compute_alpha_weights)(depths, density)
    np.testing.assert_allclose(np.asarray(weights)[order], expected, atol=1e-5)


@pytest.mark.parametrize("count", [12, 24, 48])
def test_weights_are_unchanged_by_compiler_optimizations(count):
    def weights(density):
        return compute_alpha_weights(
            sample_stratified(CameraConfig(), jnp.full(count, 0.5)), density
        )

    density = jnp.array(np.random.default_rng(0).normal(10, 20, (512, count)), np.float32)
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    compiled = jax.jit(jax.vmap(weights), compiler_options=options)
    np.testing.assert_allclose(compiled(density), jax.vmap(weights)(density), atol=1e-5)


@given(seeds)
def test_fine_depths_invert_the_cdf(seed):
    depths, weights, quantiles = np.random.default_rng(seed).random((3, 9), np.float32)
    depths.sort()
    cdf = np.append(np.float64(0), np.cumsum(weights[1:-1] + 2e-5))
    expected = np.interp(quantiles, cdf / cdf[-1], (depths[1:] + depths[:-1]) / 2)
    np.testing.assert_allclose(jax.jit(sample_pdf)(depths, weights, quantiles), expected, atol=1e-4)


def test_grid_reproduces_a_linear_function_and_is_zero_outside():
    grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(-1, 1, 5)] * 3, indexing="ij"), -1)
    inside = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (50, 3)))
    np.testing.assert_allclose(interpolate_grid(grid, inside), inside, atol=1e-6)
    assert not interpolate_grid(grid, jnp.array([[1.5, 0, 0], [0, -9, 0]])).any()


def test_labels_and_depth_ignore_the_texture_code():
    other = Z.copy()
    other[:, 1] = -Z[:, 1]
    before, after = (jax.jit(render_faces)(PARAMS, z=z) for z in (Z, other))
    for name in ("logits", "depth", "opacity"):
        np.testing.assert_array_equal(getattr(before, name), getattr(after, name))
    assert abs(before.rgb - after.rgb).max() > 1e-3


@pytest.mark.parametrize(
    "chunk_size", [28, 400, 4096], ids=["uneven rays", "uneven faces", "at once"]
)
def test_full_backward_fraction_is_exact_for_any_chunk_size(chunk_size):
    options = dataclasses.replace(
        OPTIONS, backend_config=BackendConfig("float32", chunk_size, False)
    )
    gradient = jax.grad(
        lambda *a: compute_test_loss(
            render_faces(*a, sampling_offset=jnp.zeros(3), options=options)
        ),
        (0, 1),
    )
    for actual, plain in zip(
        jax.jit(gradient)(PARAMS, POSES), compute_autodiff_gradients(), strict=True
    ):
        assert compute_relative_error(flatten_tree(actual), flatten_tree(plain)) < 1e-3


def test_sampled_backward_pass_is_unbiased():
    options = dataclasses.replace(OPTIONS, backward_fraction=0.1)
    gradient = jax.jit(
        jax.grad(
            lambda p, sampling_offset: compute_test_loss(
                render_faces(p, sampling_offset=sampling_offset, options=options)
            )
        )
    )
    # The offset is its only random input, so a uniform sweep gives the expectation.
    estimates = [
        gradient(PARAMS, np.full(3, sampling_offset, np.float32))
        for sampling_offset in (np.arange(2000) + 0.5) / 2000
    ]
    exact = compute_autodiff_gradients()[0]
    assert compute_relative_error(flatten_tree(estimates[0]), flatten_tree(exact)) > 0.1
    mean = jax.tree.map(lambda *x: np.mean(x, 0), *jax.device_get(estimates))
    for name in exact["field"]:
        assert (
            compute_relative_error(
                flatten_tree(mean["field"][name]), flatten_tree(exact["field"][name])
            )
            < 0.02
        ), name
    assert compute_relative_error(flatten_tree(mean), flatten_tree(exact)) < 0.01


@given(seeds, st.sampled_from([0.0, 0.5, 0.95, 1.0]), st.sampled_from([1e-12, 1.0, 1e8]))
def test_systematic_sampling_gives_expected_weights_of_one(seed, zero_fraction, scale):
    rng = np.random.default_rng(seed)
    importance = np.float32(scale * rng.lognormal(0, 3, 64) * (rng.random(64) >= zero_fraction))
    index, weight = map(np.asarray, sweep_sampling_offsets(importance))
    expected = np.bincount(index.ravel(), weight.ravel(), 64) / len(index)
    np.testing.assert_allclose(expected, importance > 0, atol=1e-4)
    selected = np.sort(np.where(weight > 0, index, -1 - np.arange(8)))
    assert (np.diff(selected) > 0).all()


@jax.jit
def sweep_sampling_offsets(importance):
    return jax.vmap(
        lambda sampling_offset: importance_sampling.sample_systematic(
            importance, 8, sampling_offset
        )
    )(jnp.arange(2**16) / 2**16)
