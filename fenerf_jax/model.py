"""The NumPy API of a trained generator: validation and batching over `functional`."""

import functools
import math
import operator
import os
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from etils import epath
from jaxtyping import Array
from numpy.typing import ArrayLike

from fenerf_jax import functional
from fenerf_jax.config.schema import ComputeConfig
from fenerf_jax.config.serialization import read_config_values
from fenerf_jax.config.validation import validate_value
from fenerf_jax.detail.reprojection import render_detail
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.face import Face
from fenerf_jax.functional import View
from fenerf_jax.io.model_archive import (
    compute_fingerprint,
    find_archived_model,
    is_run_model,
    try_archive_model,
)
from fenerf_jax.io.model_file import StoredModel, encode_model, read_model
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.io.tensors import find_shape_mismatch, resolve_model_path
from fenerf_jax.kernels.backend import BackendConfig, get_backend_config
from fenerf_jax.latent_space import LATENT_NAMES, LatentStatistics, compute_latent_statistics
from fenerf_jax.nets.field import Field
from fenerf_jax.rendering.cameras import FRONT_DIRECTION
from fenerf_jax.rendering.kernel_selection import select_field_backend
from fenerf_jax.rendering.options import RenderOptions, ViewOptions
from fenerf_jax.utils.chunking import map_in_host_chunks
from fenerf_jax.utils.typing import Params

MAX_RESOLUTION = 2048
MAX_SEED = 2**32 - 1
_MAX_QUERY_CHUNK_SIZE = 2**18  # A small query is padded to a whole chunk.

_map_latents = jax.jit(functional.map_latents, static_argnums=0)
_fold_field = jax.jit(functional.fold_field, static_argnums=0)
_query_field = jax.jit(functional.query_field, static_argnums=0)
_compute_occupancy = jax.jit(functional.compute_occupancy, static_argnums=(0, 1))
_render_view = jax.jit(functional.render_view, static_argnums=(0, 1))


class Query(NamedTuple):
    """The field's values at N points.

    Attributes:
        density: [N], after the ReLU.
        rgb: [N, 3] in [0, 1].
        logits: [N, label channels].
    """

    density: np.ndarray
    rgb: np.ndarray
    logits: np.ndarray


class Model:
    """A trained generator, which samples faces, renders them and queries their fields.

    Create one with `load`. Its methods raise `UserError` for invalid arguments.

    Attributes:
        config: The architecture and camera, and the resolution and sample count of training.
        fingerprint: A hash of the generator's weights. Each `Face` stores that of its model.
        params: The generator's weights, on the default device.
        pose_estimator: The network that estimates a photo's pose, or None.
        encoders: The networks that estimate a photo's codes, or None.
        parser: The network that segments a photo, or None.
    """

    def __init__(self, stored: StoredModel, compute: ComputeConfig = ComputeConfig()) -> None:
        self.config = stored.config
        self.compute = compute
        self.fingerprint = compute_fingerprint(stored.params)
        self.params = jax.device_put(stored.params)
        self.pose_estimator = stored.pose
        self.encoders = stored.encoders
        self.parser = stored.parser

    def save(self, path: os.PathLike[str] | str, force: bool = False) -> None:
        """Writes a .safetensors file. Without `force` it replaces only a copy of this generator."""
        networks = self.pose_estimator, self.encoders, self.parser
        stored = StoredModel(self.config, self.params, *networks)
        OutputGuard(force=force, subject=self.fingerprint).write(path, encode_model(stored))

    @functools.cached_property
    def backend_config(self) -> BackendConfig:
        """The kernel and precision settings for the first local device."""
        return select_field_backend(jax.local_devices()[0], self.compute, self.config.generator)

    @functools.cached_property
    def latent_statistics(self) -> dict[str, LatentStatistics]:
        """The statistics of the mapped codes, under "shape" and "texture"."""
        return compute_latent_statistics(self.config.generator, self.params)

    @overload
    def sample(self, seed: int = 0, truncation: float = 1.0) -> Face: ...
    @overload
    def sample(self, seed: Iterable[int], truncation: float = 1.0) -> list[Face]: ...
    def sample(self, seed: Any = 0, truncation: float = 1.0) -> Face | list[Face]:
        """Returns a random face, at a pose from the training distribution.

        Args:
            seed: From 0 to 2**32 - 1. An iterable of seeds gives a list of faces.
            truncation: From 0 to 2. Scales the codes' offset from the mean face, so 1 keeps them.
        """
        if isinstance(seed, Iterable) and not isinstance(seed, str | bytes):
            return [self._sample_face(single_seed, truncation) for single_seed in seed]
        return self._sample_face(seed, truncation)

    def _sample_face(self, seed: Any, truncation: float) -> Face:
        if not hasattr(seed, "__index__") or np.ndim(seed):
            raise UserError(f"seed is {reprlib.repr(seed)}; expected an integer, or several.")
        seed = operator.index(seed)
        check_range("seed", seed, 0, MAX_SEED)
        # RandomState's stream is frozen, so a seed is the same face on every version and device.
        rng, camera = np.random.RandomState(seed), self.config.camera
        face = self._map_face(rng.standard_normal((2, self.config.generator.code_size)), truncation)
        return face.with_pose(rng.normal(0, camera.yaw_spread), rng.normal(0, camera.pitch_spread))

    def map(self, z_shape: ArrayLike, z_texture: ArrayLike, truncation: float = 1.0) -> Any:
        """Returns the `Face` that two latents map to, at the frontal pose.

        Args:
            z_shape: Standard normal, [code_size]. With [batch, code_size] the result is a list.
            z_texture: Likewise. An unbatched latent is broadcast against a batched one.
            truncation: As in `sample`.
        """
        code_size = self.config.generator.code_size
        latents = np.asarray(z_shape), np.asarray(z_texture)
        batch_shapes = {z.shape[:-1] for z in latents} - {()}
        has_valid_shapes = all(z.shape[-1:] == (code_size,) and z.ndim <= 2 for z in latents)
        if len(batch_shapes) > 1 or not has_valid_shapes:
            raise UserError(
                f"z_shape and z_texture have shapes {latents[0].shape} and {latents[1].shape}; "
                f"expected ({code_size},) or (batch, {code_size})."
            )
        z = np.stack(np.broadcast_arrays(*latents), -2)
        if batch_shapes:
            return [self._map_face(pair, truncation) for pair in z]
        return self._map_face(z, truncation)

    def render(
        self,
        face: Face | Sequence[Face],
        yaw: ArrayLike | None = None,
        pitch: ArrayLike | None = None,
        resolution: int | None = None,
        samples: int | None = None,
        lock_view: bool = False,
        zoom: float = 1.0,
        exact: bool = False,
        occupancy: Array | None = None,
        detail: bool = True,
    ) -> View:
        """Returns a deterministic render: colors, labels, depth and opacity.

        `face`, `yaw` and `pitch` are broadcast together, and their shape leads that of each output.

        Args:
            face: One or several faces of this model.
            yaw: In radians; positive moves the camera toward +x. Defaults to the face's yaw.
            pitch: In radians; positive moves the camera up. Defaults to the face's pitch.
            resolution: The image's height and width, from 2 to 2048. Defaults to that of training.
            samples: Coarse plus fine samples per ray, an even number from 6 to 512. Defaults to
                that of training.
            lock_view: Whether colors are those seen from the front, wherever the camera is.
            zoom: The magnification, from 0.1 to 100.
            exact: Whether to evaluate occluded samples too, instead of terminating rays early.
            occupancy: From `compute_occupancy`, for a face of the same shape. Skips empty space.
            detail: Whether a face that has its photo's detail shows it, or the field alone.
        """
        options = self.get_view_options(resolution, samples, lock_view, exact)
        check_range("zoom", zoom, 0.1, 100)
        batch = _broadcast_views(face, yaw, pitch)
        inputs = list(batch)
        for view_face, *pose in inputs:
            check_pose(*pose)
            self.check_face(view_face)

        def dispatch_render(face: Face, yaw: float, pitch: float) -> View:
            pose, camera = (yaw, pitch), self.config.camera
            if detail and face.detail:
                return View(*render_detail(camera, face.detail, pose, options.resolution, zoom))
            params = self.get_field_params(face)
            arrays = face.shape, face.texture, np.array(pose, np.float32), np.float32(zoom)
            return _render_view(self.config.generator, options, params, *arrays, occupancy)

        # One view per call, so that a new batch size does not recompile.
        views = [dispatch_render(*view_inputs) for view_inputs in inputs]
        stacked = (np.stack(outputs) for outputs in zip(*views, strict=True))
        return View(*(x.reshape(*batch.shape, *x.shape[1:]) for x in stacked))

    def query(
        self, face: Face, points: ArrayLike, directions: ArrayLike = FRONT_DIRECTION
    ) -> Query:
        """Returns the density, color and label logits of a face's field at `points`.

        Args:
            face: A face of this model.
            points: [N, 3] in world coordinates. Other leading axes are kept in the outputs.
            directions: Unit viewing directions, in the shape of `points`, or [3] for all of them.
        """
        points, directions = np.asarray(points, np.float32), np.asarray(directions, np.float32)
        if points.shape[-1:] != (3,) or directions.shape not in (points.shape, (3,)):
            raise UserError(
                f"points and directions have shapes {points.shape} and {directions.shape}; "
                "expected [N, 3] for each, or [3] for directions."
            )
        field, precision = self.build_field(face), self.backend_config.precision
        values = map_in_host_chunks(
            lambda chunk: _query_field(precision, field, chunk[:, 0], chunk[:, 1]),
            np.stack(np.broadcast_arrays(points, directions), -2).reshape(-1, 2, 3),
            min(self.backend_config.chunk_size, _MAX_QUERY_CHUNK_SIZE),
        )
        density, logits, rgb = (x.reshape(points.shape[:-1] + x.shape[1:]) for x in values)
        return Query(density.clip(0), rgb, logits)

    def get_mean_face(self) -> Face:
        """Returns the face with the mean of the mapped codes, at the frontal pose."""
        shape, texture = (self.latent_statistics[name].mean for name in LATENT_NAMES)
        return Face(shape, texture, 0.0, 0.0, self.fingerprint)

    def compute_occupancy(self, face: Face) -> Array | None:
        """Returns an occupancy grid, with which `render` is faster for many views of one shape.

        Returns None if the model is too narrow for early termination, and so would not use it.
        """
        if not self.get_view_options().early_termination:
            return None
        return _compute_occupancy(self.config.camera, self.backend_config, self.build_field(face))

    def check_face(self, face: Face) -> None:
        """Raises `UserError` unless `face` has this model's fingerprint and array shapes."""
        if face.model != self.fingerprint:
            raise UserError(
                f"The face belongs to a different model or training step (face.model is "
                f"{face.model!r}; expected {self.fingerprint!r}). "
                "Use the model that made it: `load(run, face=face)` finds it in a run directory."
            )
        config, params = self.config.generator, self.params["field"]
        actual = [face.shape.shape, face.texture.shape]
        expected = [(2, n, config.width) for n in (config.shape_layers, config.texture_layers)]
        if actual != expected:
            raise UserError(
                f"face.shape and face.texture have shapes {actual}; expected {expected}."
            )
        tuned_params = {name: params[name] for name in face.tuning if name in params}
        if mismatch := find_shape_mismatch(face.tuning, tuned_params):
            raise UserError(f"face.tuning does not match the model: {mismatch}.")

    def get_field_params(self, face: Face) -> Params:
        """Returns the field's weights plus the offsets in `face.tuning`. Validates `face`."""
        self.check_face(face)
        params = self.params["field"]
        tuned_params = {name: params[name] for name in face.tuning}
        return params | jax.tree.map(np.add, tuned_params, face.tuning)

    def build_field(self, face: Face) -> Field:
        """Returns the field with the face's codes folded into its weights, as a batch of one."""
        params = self.get_field_params(face)
        layers, grid = _fold_field(self.config.generator, params, face.shape, face.texture)
        return Field(layers, grid._replace(features=params.get("grid")))

    def get_render_options(
        self, samples: int | None = None, lock_view: bool = False
    ) -> RenderOptions:
        """Returns the options of each ray, by default with the sample count of training."""
        samples = self.config.samples if samples is None else operator.index(samples)
        check_samples(samples)
        return RenderOptions.from_sample_count(
            self.config.camera, self.backend_config, samples, lock_view=lock_view
        )

    def get_view_options(
        self,
        resolution: int | None = None,
        samples: int | None = None,
        lock_view: bool = False,
        exact: bool = False,
    ) -> ViewOptions:
        """Returns the options of an image, by default at the resolution of training."""
        resolution = self.config.resolution if resolution is None else operator.index(resolution)
        check_resolution(resolution)
        is_wide = self.config.generator.width >= self.backend_config.early_termination_min_width
        render_options = self.get_render_options(samples, lock_view)
        return ViewOptions(render_options, resolution, early_termination=is_wide and not exact)

    def _map_face(self, z: np.ndarray, truncation: float) -> Face:
        check_truncation(truncation)
        codes = _map_latents(self.config.generator, self.params, np.float32(z))
        shape, texture = jax.device_get(codes)
        face = Face(shape, texture, 0.0, 0.0, self.fingerprint)
        return face if truncation == 1 else self.get_mean_face().interpolate(face, truncation)


def load(
    model: os.PathLike[str] | str,
    *,
    face: Face | None = None,
    precision: str | None = None,
    chunk: int | None = None,
    archive: bool = True,
) -> Model:
    """Returns the model that is stored at a path. Loading runs no code from the file.

    Args:
        model: A .safetensors file or a run directory, local or in a bucket.
        face: Selects the version of a run's model that made this face, instead of the latest.
        precision: As `compute.precision`. Defaults to the run's, or to "auto" for a file.
        chunk: As `compute.chunk`. Defaults to the run's if that is below the platform's.
        archive: Whether to keep a copy of a run's model in its models/ directory, so that faces
            saved from it stay usable when training continues.

    Raises:
        UserError: If the file is missing, damaged, not a model, or of a newer format version.
    """
    path = resolve_model_path(model)
    overrides = {"precision": precision, "chunk": chunk}
    values = _read_run_compute(path) | {key: x for key, x in overrides.items() if x is not None}
    compute = validate_value(ComputeConfig, values, "compute")
    stored = read_model(path)
    is_other_version = face is not None and face.model != compute_fingerprint(stored.params)
    if face and is_other_version and (archive_path := find_archived_model(path, face.model)):
        stored = read_model(archive_path)
    elif archive:
        try_archive_model(path, stored)
    return Model(stored, compute)


def _read_run_compute(path: epath.Path) -> dict[str, Any]:
    """Returns the compute settings of the run whose model is `path` that apply to inference."""
    try:
        values = read_config_values(path.parent / "config.json")[0] if is_run_model(path) else {}
    except UserError:  # It is some other program's config.json.
        return {}
    compute = validate_value(ComputeConfig, values.get("compute", {}), "compute")
    # A chunk that suited the training hardware may be too large for this machine.
    chunk = min(compute.chunk, get_backend_config(jax.default_backend()).chunk_size)
    return {"precision": compute.precision, "chunk": chunk}


def check_resolution(resolution: int) -> None:
    check_range("resolution", resolution, 2, MAX_RESOLUTION)


def check_samples(samples: int) -> None:
    if samples % 2 or not 6 <= samples <= 512:
        raise UserError(f"samples is {samples}; expected an even number from 6 to 512.")


def check_truncation(truncation: float) -> None:
    check_range("truncation", truncation, 0, 2)


def check_pose(yaw: float, pitch: float) -> None:
    for name, angle in (("yaw", yaw), ("pitch", pitch)):
        if not abs(angle) <= math.tau:  # also rejects NaN
            raise UserError(f"{name} is {angle}; expected radians from -2 pi to 2 pi.")


def _broadcast_views(
    face: Face | Sequence[Face], yaw: ArrayLike | None, pitch: ArrayLike | None
) -> np.broadcast:
    """Returns an iterator over (face, yaw, pitch). An angle of None is each face's own."""
    faces = np.array(face, object)
    poses = np.reshape([x.pose for x in faces.flat], (*faces.shape, 2))
    yaw = poses[..., 0] if yaw is None else yaw
    pitch = poses[..., 1] if pitch is None else pitch
    shapes = f"face {faces.shape}, yaw {np.shape(yaw)} and pitch {np.shape(pitch)}"
    try:
        batch = np.broadcast(faces, yaw, pitch)
    except ValueError:
        raise UserError(
            f"Cannot broadcast {shapes}; pass as many angles as faces, or just one of either."
        ) from None
    if not batch.size:
        raise UserError(f"The shapes {shapes} are an empty batch; expected at least one of each.")
    return batch
