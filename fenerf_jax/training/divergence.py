"""Detects non-finite gradients, and a collapsed density, which the losses do not show."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fenerf_jax.config.schema import TrainConfig
from fenerf_jax.rendering.compositing import RenderOutput
from fenerf_jax.rendering.options import RenderOptions

_MIN_SOLIDITY = 0.01
_MIN_RAY_PENETRATION = 0.02


class DivergenceCounters(NamedTuple):
    skipped_total: Any  # steps with a non-finite gradient
    skipped_streak: Any  # consecutive ones, up to the latest step
    collapsed_streak: Any  # consecutive finite steps whose density was empty or saturated

    @classmethod
    def create(cls) -> "DivergenceCounters":
        return cls(*(np.zeros((), np.int32) for _ in cls._fields))

    def record_step(self, is_finite: Array, is_collapsed: Array | bool) -> "DivergenceCounters":
        """Returns the counters after a step."""
        collapsed_streak = jnp.where(is_collapsed, self.collapsed_streak + 1, 0)
        return DivergenceCounters(
            skipped_total=self.skipped_total + ~is_finite,
            skipped_streak=jnp.where(is_finite, 0, self.skipped_streak + 1),
            collapsed_streak=jnp.where(is_finite, collapsed_streak, self.collapsed_streak),
        )

    def count_failed_steps(self) -> int:
        """Returns how many of the latest steps were skipped or collapsed."""
        return int(self.skipped_streak) + int(self.collapsed_streak)

    def is_diverging(self) -> bool:
        """Returns whether more than an isolated step has failed."""
        return self.count_failed_steps() > 1

    def get_abort_reason(self, config: TrainConfig) -> str | None:
        """Returns why the run must end, or None if no streak has reached its limit."""
        if self.skipped_streak >= config.skip_patience:
            return (
                f"the gradient was non-finite for {self.skipped_streak} consecutive steps "
                f"(train.skip_patience={config.skip_patience})"
            )
        if self.collapsed_streak >= config.density_patience:
            return (
                f"density was empty or saturated for {self.collapsed_streak} consecutive steps "
                f"(train.density_patience={config.density_patience})"
            )
        return None


def compute_ray_penetration(options: RenderOptions, images: RenderOutput) -> Array:
    """Returns the fraction of each image's rays that pass their first coarse interval."""
    camera = options.camera
    spacing = (camera.far - camera.near) / (options.coarse_sample_count - 1)
    expected_depth = images.depth + (1 - images.opacity) * camera.far
    return (expected_depth > camera.near + spacing).mean((1, 2))


def is_density_collapsed(metrics: dict[str, Array]) -> Array:
    """Returns whether the batch's density is empty everywhere, or saturated everywhere."""
    is_empty = metrics["solidity"] < _MIN_SOLIDITY
    return is_empty | (metrics["ray_penetration"] < _MIN_RAY_PENETRATION)
