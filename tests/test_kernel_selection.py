"""When the Hopper kernel is chosen, and the start-up check that guards it."""

from unittest import mock

import jax
import pytest

from fenerf_jax.config.schema import ComputeConfig, GeneratorConfig
from fenerf_jax.errors import UserError
from fenerf_jax.nets.field import evaluate_field
from fenerf_jax.rendering import kernel_selection
from fenerf_jax.rendering.kernel_selection import compute_kernel_error, select_field_backend

H100 = mock.Mock(jax.Device, platform="gpu", compute_capability="9.0", device_kind="H100")
A100 = mock.Mock(jax.Device, platform="gpu", compute_capability="8.0", device_kind="A100")


@pytest.fixture
def set_kernel(monkeypatch):
    """Replaces the kernel with the plain field, whose outputs pass through a given function."""

    def set_output_transform(transform):
        def evaluate_fake(*args):
            return transform(evaluate_field(*args, precision="float16"))

        monkeypatch.setattr(kernel_selection, "evaluate_field_fused", evaluate_fake)

    monkeypatch.delenv("FENERF_HOPPER_KERNEL", raising=False)
    set_output_transform(lambda values: values)
    yield set_output_transform
    kernel_selection._check_kernel.cache_clear()


def is_fused(device=H100, generator=GeneratorConfig(), **compute):
    return select_field_backend(device, ComputeConfig(**compute), generator).use_fused_kernel


@pytest.mark.usefixtures("set_kernel")
def test_kernel_is_the_default_on_hopper_and_can_be_disabled(monkeypatch):
    assert is_fused()
    assert not is_fused(kernel="plain")
    monkeypatch.setenv("FENERF_HOPPER_KERNEL", "0")
    assert not is_fused()
    assert is_fused(kernel="hopper")
    monkeypatch.setenv("FENERF_HOPPER_KERNEL", "yes")
    with pytest.raises(UserError, match="FENERF_HOPPER_KERNEL is 'yes'"):
        is_fused()


@pytest.mark.usefixtures("set_kernel")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": A100}, "the device is A100"),
        ({"precision": "float32"}, "compute.precision is float32"),
        ({"generator": GeneratorConfig(width=96)}, "generator.width is 96"),
        ({"generator": GeneratorConfig(width=320)}, "generator.width is 320"),
        ({"generator": GeneratorConfig(grid_channels=53)}, "generator.grid_channels is 53"),
        ({"generator": GeneratorConfig(label_channels=29)}, "generator.label_channels is 29"),
        ({"generator": GeneratorConfig(shape_layers=46)}, "generator.texture_layers is 49"),
    ],
)
def test_unsupported_setting_selects_plain_path_or_raises_if_kernel_is_required(settings, cause):
    assert not is_fused(**settings)
    with pytest.raises(UserError, match=cause):
        is_fused(kernel="hopper", **settings)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda values: values._replace(rgb=values.rgb[:, ::-1]),
        lambda values: values._replace(density=values.density.at[-1].set(float("nan"))),
        lambda values: values._replace(logits=values.logits.at[-8:].set(0)),
        lambda values: 1 / 0,
    ],
    ids=["swapped channels", "NaN", "unwritten rows", "exception"],
)
def test_kernel_that_fails_the_check_is_not_used(set_kernel, corrupt, capsys):
    set_kernel(corrupt)
    assert not is_fused()
    assert "failed its start-up check" in capsys.readouterr().err


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs jax 0.12's GPU interpreter")
def test_kernel_passes_the_check_at_its_limits_of_channels():
    from jax._src.pallas.mosaic_gpu.interpret import params as interpreter

    generator = GeneratorConfig(
        width=64, shape_layers=2, texture_layers=1, label_channels=28, grid_channels=52
    )
    with interpreter.force_gpu_interpret_mode(interpreter.InterpretGPUParams()):
        assert compute_kernel_error(generator) < 2e-3
