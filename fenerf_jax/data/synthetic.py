"""A synthetic dataset of cartoon heads, with ground-truth depth and pose."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.data import cartoon
from fenerf_jax.data.examples import Example
from fenerf_jax.data.layouts import compute_digest
from fenerf_jax.rendering.cameras import cast_rays

_VERSION = 1  # Increment it when the heads change, to invalidate cached copies.

_cast_rays = jax.jit(cast_rays, static_argnums=(0, 1))


class Portrait(NamedTuple):
    """One view of a head, with its ground truth."""

    photo: np.ndarray  # uint8 [res, res, 3], on black
    mask: np.ndarray  # uint8 [res, res]
    depth: np.ndarray  # [res, res], along the ray; infinite on the background
    pose: np.ndarray  # (yaw, pitch)


def render_portrait(
    camera: CameraConfig,
    size: int,
    shape: cartoon.HeadShape,
    colors: cartoon.HeadColors,
    pose: np.ndarray,
) -> Portrait:
    """Returns a head, ray traced at `size` pixels through the model's camera."""
    # Even rays pass through pixel centers. The odd ones only antialias the photo.
    resolution = 2 * size - 1
    origin, directions = map(np.asarray, _cast_rays(camera, resolution, pose.astype(np.float32)))
    rgb, labels, depth = (
        values.reshape(resolution, resolution, *values.shape[1:])
        for values in cartoon.trace_rays(shape, colors, origin, directions)
    )
    for _ in range(2):  # A separable [1, 2, 1] filter with stride 2.
        padded = np.concatenate([rgb[:1], rgb, rgb[-1:]])
        rgb = ((padded[:-2:2] + 2 * padded[1:-1:2] + padded[2::2]) / 4).swapaxes(0, 1)
    photo = np.round(rgb.clip(0, 1) * 255).astype(np.uint8)
    return Portrait(photo, labels[::2, ::2], depth[::2, ::2], pose)


@dataclass(frozen=True)
class SyntheticHeads:
    """A `DataSource` of heads whose shape, colors and pose are sampled independently."""

    count: int
    size: int
    camera: CameraConfig = CameraConfig()
    seed: int = 0

    @property
    def identity(self) -> str:
        # Runs store this hash of the repr: renaming the class or a field invalidates them.
        return compute_digest(self, _VERSION)

    @property
    def fingerprint(self) -> str:
        return self.identity

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        portrait = self.portrait(range(self.count)[index])  # The range checks the bounds.
        return Example(portrait.photo, portrait.mask)

    def portrait(self, index: int, pose: np.ndarray | None = None) -> Portrait:
        """Returns head `index` at `pose` (yaw, pitch), by default the pose sampled for it."""
        shape_rng, color_rng, pose_rng = np.random.default_rng([self.seed, index]).spawn(3)
        if pose is None:
            pose = pose_rng.normal(0, [self.camera.yaw_spread, self.camera.pitch_spread])
        shape, colors = cartoon.sample_head_shape(shape_rng), cartoon.sample_head_colors(color_rng)
        return render_portrait(self.camera, self.size, shape, colors, pose)
