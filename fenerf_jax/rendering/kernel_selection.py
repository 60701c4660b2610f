"""Chooses between the fused Hopper kernel and its plain twin, for one device and one model."""

import dataclasses
import functools
import itertools
import os
from typing import Any

import jax
import numpy as np

from fenerf_jax.config.schema import ComputeConfig, GeneratorConfig
from fenerf_jax.errors import UserError
from fenerf_jax.kernels.backend import BackendConfig, get_backend_config
from fenerf_jax.kernels.fused_field.weight_layout import find_unsupported_setting
from fenerf_jax.nets.field import ModulatedLayers, evaluate_field, evaluate_field_fused
from fenerf_jax.nets.layers import Layer
from fenerf_jax.utils.console import print_message

_ENVIRONMENT_CHOICES = {"": "auto", "0": "plain", "1": "hopper"}
HOPPER_CHUNK_SIZE = 2**20  # about 20 GB in the backward pass, at full size
_CHECK_SAMPLE_COUNT = 600  # several blocks, the last of them partly filled
_MAX_RELATIVE_ERROR = 1e-2


def select_field_backend(
    device: jax.Device, compute: ComputeConfig, generator: GeneratorConfig
) -> BackendConfig:
    """Returns the backend settings for rendering a `generator` on `device`.

    Raises:
        UserError: The Hopper kernel was requested and cannot be used.
    """
    backend_config, choice = (
        get_backend_config(device.platform, compute),
        _get_kernel_choice(compute),
    )
    if choice == "plain":
        return backend_config
    cause = _find_incompatibility(device, backend_config, generator)
    if cause and choice == "hopper":
        raise UserError(
            f"Cannot use the Hopper kernel: {cause}. "
            "Set compute.kernel to 'auto', and unset FENERF_HOPPER_KERNEL."
        )
    if cause:
        return backend_config
    return dataclasses.replace(
        backend_config, use_fused_kernel=True, chunk_size=compute.chunk or HOPPER_CHUNK_SIZE
    )


def _get_kernel_choice(compute: ComputeConfig) -> str:
    variable = os.environ.get("FENERF_HOPPER_KERNEL", "")
    if variable not in _ENVIRONMENT_CHOICES:
        raise UserError(f"FENERF_HOPPER_KERNEL is {variable!r}; expected 0 or 1.")
    return _ENVIRONMENT_CHOICES[variable] if compute.kernel == "auto" else compute.kernel


def _find_incompatibility(
    device: jax.Device, backend_config: BackendConfig, generator: GeneratorConfig
) -> str | None:
    """Returns why the kernel cannot be used, or None if it can."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the device is {device.device_kind}; expected a Hopper GPU, such as an H100"
    if backend_config.precision != "float16":
        return f"compute.precision is {backend_config.precision}; expected float16"
    return find_unsupported_setting(generator) or _check_kernel(generator)


@functools.cache
def _check_kernel(generator: GeneratorConfig) -> str | None:
    """Returns a description of the failure, or None if the kernel matches its twin."""
    try:
        error = compute_kernel_error(generator)
    except Exception as exception:  # Pallas is experimental, and its compiler raises many types.
        cause = f"it raised {type(exception).__name__}: {str(exception)[:200]!r}"
    else:
        if error < _MAX_RELATIVE_ERROR:
            return None
        cause = f"its relative error is {error:.1e}; expected under {_MAX_RELATIVE_ERROR:.0e}"
    print_message(
        f"The Hopper kernel is off, because it failed its start-up check: {cause}.", to_stderr=True
    )
    return cause


def compute_kernel_error(generator: GeneratorConfig) -> float:
    """Returns the kernel's largest relative error against its twin, on random layers."""
    rng, width = np.random.default_rng(0), generator.width
    extra_width = 3 + (generator.grid_channels if generator.grid_size else 0)

    def sample_normal(std: float, *shape: int) -> Any:
        return np.float32(std) * rng.standard_normal(shape, np.float32)

    def sample_layers(*widths: int) -> tuple[Layer, ...]:
        # At this scale a layer neither amplifies rounding errors nor hides a wrong input.
        return tuple(
            Layer(sample_normal(0.2 * fan_in**-0.5, fan_in, fan_out), sample_normal(0.05, fan_out))
            for fan_in, fan_out in itertools.pairwise(widths)
        )

    layers = ModulatedLayers(
        sample_layers(3, *[width] * generator.shape_layers),
        sample_layers(width, 1 + generator.label_channels)[0],
        sample_layers(extra_width + width, *[width] * generator.texture_layers),
        sample_layers(width, 3)[0],
    )
    inputs = (sample_normal(1.0, _CHECK_SAMPLE_COUNT, n) for n in (3, extra_width))
    evaluate_plain = functools.partial(evaluate_field, precision="float16")
    evaluate_both = jax.jit(lambda *args: (evaluate_field_fused(*args), evaluate_plain(*args)))
    actual, reference = jax.device_get(evaluate_both(layers, *inputs))
    # Relative to the variation between samples, so that a bias cannot mask an error.
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b - b.mean(0))
        for a, b in zip(actual, reference, strict=True)
    ]
    return float(np.max(errors))
