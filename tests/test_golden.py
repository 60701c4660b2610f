"""The default CPU path, at full size, against the outputs of the authors' code."""

import dataclasses

import pytest

from benchmarks import parity
from fenerf_jax.kernels.backend import get_backend_config
from tests.tolerances import get_tolerance


def select_failures(errors, precision):
    assert errors
    return {name: x for name, x in errors.items() if not x < get_tolerance(name, precision)}


@pytest.mark.parametrize("check", parity.CHECKS)
def test_outputs_match_released_code(check):
    assert not select_failures(parity.CHECKS[check](get_backend_config("cpu")), "float32")


@pytest.mark.slow
def test_native_convolutions_match_released_code():
    backend_config = dataclasses.replace(get_backend_config("cpu"), native_convolution=True)
    errors = parity.compute_discriminator_errors(backend_config, "semantic")
    assert not select_failures(errors, "float32")


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_accelerator_rounding_is_within_tolerance(platform):
    backend_config = dataclasses.replace(get_backend_config(platform), native_convolution=False)
    errors = parity.compute_generator_errors(backend_config, grid=False)
    errors |= parity.compute_rounded_gradient_errors(backend_config)
    assert not select_failures(errors, backend_config.precision)
    assert errors["field density"] > 1e-4  # so the operands really were rounded
