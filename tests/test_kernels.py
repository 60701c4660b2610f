import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.parity import compute_relative_error
from fenerf_jax.config.schema import CameraConfig, GeneratorConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.kernels.convolution import convolve
from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.kernels.sine import fast_sine
from fenerf_jax.nets import initializers
from fenerf_jax.nets.generator import build_field_from_z, get_generator_specs
from fenerf_jax.rendering.options import RenderOptions
from fenerf_jax.rendering.renderer import render_images
from tests.support import flatten_tree


@pytest.fixture
def sample_normal():
    """Returns a function that samples arrays. Each test has its own generator."""
    rng = np.random.default_rng(0)
    return lambda *shape: jnp.asarray(rng.standard_normal(shape, np.float32))


def test_sine_and_its_derivative():
    turns = jnp.linspace(-20, 20, 100_001)
    radians = 2 * np.pi * np.asarray(turns, np.float64)
    np.testing.assert_allclose(fast_sine(turns), np.sin(radians), atol=1e-6)
    derivative = jax.grad(lambda x: fast_sine(x).sum())(turns)
    np.testing.assert_allclose(derivative, 2 * np.pi * np.cos(radians), atol=1e-4)


@pytest.mark.parametrize(
    ("resolution", "channels", "stride"),
    [(6, 3, 1), (8, 3, 2), (16, 32, 1)],
    ids=["patches", "strided", "winograd"],
)
def test_convolution_by_matmul_equals_native(resolution, channels, stride, sample_normal):
    x, kernel = (
        sample_normal(2, resolution, resolution, channels),
        sample_normal(3, 3, channels, 5) / channels,
    )

    def compute_derivatives(native):
        def compute_score(x, kernel):
            return jnp.sin(convolve(x, kernel, stride, native)).sum()

        def compute_penalty(kernel):
            return jnp.square(jax.grad(compute_score)(x, kernel)).sum()

        first = jax.grad(compute_score, (0, 1))(x, kernel)
        return convolve(x, kernel, stride, native), *first, jax.grad(compute_penalty)(kernel)

    run = jax.jit(compute_derivatives, static_argnums=0)
    for actual, native in zip(run(False), run(True), strict=True):
        assert compute_relative_error(actual, native) < 2e-5


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_tiny_gradients_survive_16_bit_matmuls(precision, sample_normal):
    x, kernel = sample_normal(8, 16), sample_normal(16, 4)

    def compute_gradients(precision):
        return jax.grad(lambda *a: 1e-12 * jnp.square(matmul(*a, precision)).sum(), (0, 1))(
            x, kernel
        )

    for rounded, exact in zip(
        compute_gradients(precision), compute_gradients("float32"), strict=True
    ):
        assert 0 < compute_relative_error(1e12 * rounded, 1e12 * exact) < 0.02


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs jax 0.12's GPU interpreter")
@pytest.mark.parametrize(
    ("width", "layers", "grid"), [(128, (3, 2), 4), (64, (1, 1), 0)], ids=["deep", "shallow"]
)
def test_hopper_kernel_equals_reference_in_values_and_gradients(width, layers, grid, sample_normal):
    from jax._src.pallas.mosaic_gpu.interpret import params as interpreter

    config = GeneratorConfig(8, 8, 1, width, *layers, 1, 19, grid, 32)
    params = initializers.initialize_params(get_generator_specs(config), [0])
    params["field"]["density"]["kernel"] *= 100
    for name in ("rgb", "label_0"):  # so that a wrong feature would show beside the bias
        params["field"][name]["kernel"] *= 30
    z, poses = sample_normal(2, 2, 8), 0.2 * sample_normal(2, 2)

    def compute_results(fused):
        options = RenderOptions(
            CameraConfig(), BackendConfig("float16", 4096, False, use_fused_kernel=fused), 3, 3
        )

        def compute_loss(params):
            pixels = render_images(options, build_field_from_z(config, params, z), poses, 7)
            return jnp.square(pixels.rgb).mean() + jnp.square(pixels.logits).mean(), pixels

        gradients, pixels = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
        return *pixels, flatten_tree(gradients)

    with interpreter.force_gpu_interpret_mode(interpreter.InterpretGPUParams(detect_races=True)):
        fused = compute_results(True)
    for actual, reference in zip(fused, compute_results(False), strict=True):
        assert compute_relative_error(actual, reference) < 3e-3
