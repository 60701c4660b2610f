"""The static options of a render."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.rendering.cameras import FRONT_DIRECTION


@dataclass(frozen=True)
class RenderOptions:
    """How each ray is sampled, evaluated and differentiated.

    Attributes:
        coarse_sample_count: Stratified samples on a ray.
        fine_sample_count: Samples drawn from the coarse weights. 0 skips the second pass.
        backward_fraction: The fraction of samples that are differentiated. 1 is exact.
        lock_view: Whether colors are those seen from the front, wherever the camera is.
    """

    camera: CameraConfig
    backend_config: BackendConfig
    coarse_sample_count: int
    fine_sample_count: int
    backward_fraction: float = 1.0
    lock_view: bool = False

    @classmethod
    def from_sample_count(
        cls,
        camera: CameraConfig,
        backend_config: BackendConfig,
        sample_count: int,
        backward_fraction: float = 1.0,
        lock_view: bool = False,
    ) -> "RenderOptions":
        """Returns options with half of `sample_count` coarse and half fine, as in the paper."""
        half = sample_count // 2
        return cls(camera, backend_config, half, half, backward_fraction, lock_view)

    @property
    def sample_count(self) -> int:
        return self.coarse_sample_count + self.fine_sample_count

    def get_view_directions(self, directions: Float[Array, "*S 3"]) -> Float[Array, "*S 3"]:
        """Returns `directions`, or the front direction in their shape if `lock_view` is set."""
        if self.lock_view:
            return jnp.broadcast_to(jnp.array(FRONT_DIRECTION), directions.shape)
        return directions


@dataclass(frozen=True)
class ViewOptions:
    """How a deterministic image of one face is rendered.

    Attributes:
        early_termination: Whether hidden samples are skipped. The image then has no gradient.
    """

    render_options: RenderOptions
    resolution: int
    early_termination: bool = False
