"""The precision, chunk sizes and kernels that each platform uses."""

from dataclasses import dataclass, replace

from fenerf_jax.config.schema import ComputeConfig

_UNLIMITED = 2**31


@dataclass(frozen=True)
class BackendConfig:
    """Settings that change a result only by rounding. The defaults work on every platform.

    Attributes:
        precision: The operand type of the wide matmuls.
        chunk_size: The number of field samples whose activations are in memory at once.
        native_convolution: Whether convolutions are XLA's own, and not matrix products.
        micro_batch_pixels: The number of pixels in a discriminator at once.
        use_fused_kernel: Whether a render's forward pass uses the Hopper kernel.
        early_termination_min_width: The narrowest field that early termination speeds up.
    """

    precision: str = "float32"
    chunk_size: int = 2**14
    native_convolution: bool = True
    micro_batch_pixels: int = _UNLIMITED
    use_fused_kernel: bool = False
    early_termination_min_width: int = _UNLIMITED

    @property
    def convolution_dtype(self) -> str:
        """Gradients of convolutions would underflow in float16, so 16 bits mean bfloat16."""
        return "float32" if self.precision == "float32" else "bfloat16"

    @property
    def forward_chunk_size(self) -> int:
        """The samples at once in a render's forward pass. The kernel stores no activations."""
        return 16 * self.chunk_size if self.use_fused_kernel else self.chunk_size


_PLATFORM_DEFAULTS = {
    "cpu": BackendConfig(
        chunk_size=4096,
        native_convolution=False,
        micro_batch_pixels=2**16,
        early_termination_min_width=128,
    ),
    "gpu": BackendConfig("float16", chunk_size=2**18),
    "tpu": BackendConfig("bfloat16", chunk_size=2**16),
}


def get_backend_config(platform: str, compute: ComputeConfig = ComputeConfig()) -> BackendConfig:
    """Returns the defaults of `platform`, a `jax.default_backend()`, overridden by `compute`."""
    defaults = _PLATFORM_DEFAULTS.get(platform, _PLATFORM_DEFAULTS["gpu"])
    precision = defaults.precision if compute.precision == "auto" else compute.precision
    return replace(defaults, precision=precision, chunk_size=compute.chunk or defaults.chunk_size)
