"""The jobs of `benchmarks.speed`. Each function sets one up and returns the call to time.

JAX is imported only inside them, so that the process which merely lists the jobs holds no device.
"""

import dataclasses
import functools
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fenerf_jax as fenerf
from benchmarks.reference import seeded_weights

TimedCall = Callable[[], Any]

R1_CYCLE = 4  # steps, so that a timing includes exactly one lazy R1 step


def write_seeded_model(path: Path, solid: bool) -> None:
    """Writes a model whose density fills the view, or with `solid` one that has a surface."""
    from fenerf_jax.config.schema import GeneratorConfig, ModelConfig, PoseConfig
    from fenerf_jax.io import torch_weights
    from fenerf_jax.io.model_file import StoredModel, StoredNetwork, write_model
    from fenerf_jax.nets import discriminator, initializers

    weights = torch_weights.convert_generator_params(seeded_weights.make_generator_weights(0))
    if solid:
        _add_sphere_density(weights)
    pose = initializers.initialize_params(discriminator.get_pose_estimator_specs(PoseConfig()), [0])
    config = ModelConfig(GeneratorConfig(label_channels=18))
    write_model(path, StoredModel(config, weights, StoredNetwork(PoseConfig(), pose)))


def _add_sphere_density(weights: Any) -> None:
    """Routes cos(2x) of each axis to the density. The sphere fills 3/5 of a view."""
    field, film = weights["field"], weights["shape_mapping"]["out"]
    for part in film.values():
        part[..., np.arange(part.shape[-1]) % seeded_weights.WIDTH < 3] = 0
    for index, gain in enumerate((2, 0.1, 1, 1, 1, 1, 1, 1)):
        layer = field[f"trunk_{index}"]
        layer["kernel"][:, :3] = gain / 30 * np.eye(len(layer["kernel"]), 3)
        layer["bias"][:3] = 0 if index else np.pi / 60
    field["density"]["kernel"][:3], field["density"]["bias"][:] = 30_000, -1.9 * 3000


def write_painted_mask(path: Path, model_file: str) -> None:
    from fenerf_jax.io.images import encode_mask_png
    from fenerf_jax.visualization import DisplayOptions

    model = fenerf.load(model_file)
    mask = DisplayOptions().render_view(model, model.sample(0, 0.7), None, None).labels.copy()
    mask[20:34, 44:84] = 13
    path.write_bytes(encode_mask_png(mask, cropped=True))


def _load_model_and_face(file: str) -> tuple[Any, Any]:
    model = fenerf.load(file)
    return model, model.sample(0, 0.7)


class TrainingJob:
    """Steps of one stage of a preset, from new weights, on random images."""

    def __init__(self, preset: str, stage_index: int, batch: int, model: str = "") -> None:
        import jax

        from fenerf_jax import distributed
        from fenerf_jax.config.loading import load_config
        from fenerf_jax.data.examples import Example
        from fenerf_jax.training.tasks.registry import create_task

        overrides = {"model": model, "fit.batch": batch} if model else {"stages.batch": batch}
        config = load_config(preset, overrides)
        self.task, self.stage = create_task(config), config.stages.get_stages()[stage_index]
        # The baseline uses every core, but only one accelerator.
        devices = jax.devices()[: None if jax.default_backend() == "cpu" else 1]
        self.mesh = distributed.make_device_mesh(devices)
        state = self.task.load_initial_weights(self.task.init_state())
        state = state.replace(step=np.int32(self.stage.start))
        self.state = distributed.put_on_devices(
            distributed.get_replicated_sharding(self.mesh), self.task.pack_state(state)
        )
        rng, masks = np.random.default_rng(0), (batch, config.data.size, config.data.size)
        examples = Example(
            *(rng.integers(n, size=masks + x, dtype=np.uint8) for n, x in ((256, (3,)), (19, ())))
        )
        stop_flags = np.zeros(self.mesh.size, bool)
        self.inputs = distributed.put_on_devices(
            distributed.get_batch_sharding(self.mesh), (examples, stop_flags)
        )
        self.step: Any = None

    def compile_step(self) -> None:
        from fenerf_jax.training.compilation import compile_step

        backend = self.task.select_backend(self.mesh.devices[0])
        self.step = compile_step(self.task, self.stage, backend, self.mesh, self.state)

    def __call__(self) -> None:
        """Compiles and runs one step the first time, and afterwards runs `R1_CYCLE` steps."""
        step_count = R1_CYCLE if self.step else 1
        if not self.step:
            self.compile_step()
        for _ in range(step_count):
            self.state = self.step(self.state, *self.inputs)[0]
        assert not self.state.divergence.skipped_total


def make_training_job(
    preset: str, stage_index: int, batch: int, model: str, _: Namespace
) -> TimedCall:
    return TrainingJob(preset, stage_index, batch, model)


def make_view_grid_job(file: str, _: Namespace) -> TimedCall:
    from fenerf_jax import visualization

    model, face = _load_model_and_face(file)
    display_options = visualization.DisplayOptions(("image", "labels", "depth", "normals"))
    return lambda: visualization.render_view_grid(
        model, face, display_options, visualization.get_preview_yaws(model, 5)
    )


def make_render_job(resolution: int, samples: int, file: str, _: Namespace) -> TimedCall:
    model, face = _load_model_and_face(file)
    return lambda: model.render(face, 0.0, 0.0, resolution, samples)


def make_video_job(resolution: int, file: str, paths: Namespace) -> TimedCall:
    from fenerf_jax.visualization import DisplayOptions

    model, face = _load_model_and_face(file)
    return lambda: fenerf.write_video(
        model, face, f"{paths.out}.mp4", look=DisplayOptions(resolution=resolution)
    )


def make_mesh_job(file: str, _: Namespace) -> TimedCall:
    return functools.partial(fenerf.mesh, *_load_model_and_face(file))


def make_inversion_job(file: str, paths: Namespace) -> TimedCall:
    return functools.partial(
        fenerf.invert, fenerf.load(file), paths.photo, paths.mask, detail=False
    )


def make_inversion_step_job(
    resolution: int, as_baseline: bool, file: str, _: Namespace
) -> TimedCall:
    import jax

    from fenerf_jax.editing import inversion, inversion_loss, optimization
    from fenerf_jax.editing.targets import InversionTarget

    (model, face), rng = _load_model_and_face(file), np.random.default_rng(0)
    ids = None if as_baseline else rng.integers(19, size=(resolution, resolution))
    target = InversionTarget(
        rng.random((resolution, resolution, 3), np.float32), ids, False, "cropped"
    )
    vgg = None if as_baseline else inversion.load_lpips_params("")
    inversion_config, problem = inversion.build_inversion_problem(
        model, face, target, resolution, vgg
    )
    if as_baseline:  # It has the pixel loss alone, and draws no fine samples.
        baseline_options = {
            "coarse_sample_count": 24,
            "fine_sample_count": 0,
            "backward_fraction": optimization.get_backward_fraction(resolution**2 * 24),
        }
        inversion_config = dataclasses.replace(
            inversion_config,
            options=dataclasses.replace(inversion_config.options, **baseline_options),
        )
    step = functools.partial(
        inversion_loss.run_inversion_step, inversion_config, problem, inversion.LEARNING_RATES
    )
    iterates = optimization.run_optimization(step, inversion_loss.make_zero_offsets(problem), 100)
    return lambda: jax.block_until_ready(next(iterates))


def make_edit_job(file: str, paths: Namespace) -> TimedCall:
    return functools.partial(fenerf.edit, *_load_model_and_face(file), f"{file}.png")


def make_evaluation_job(settings: dict[str, Any], file: str, paths: Namespace) -> TimedCall:
    return functools.partial(fenerf.evaluate, fenerf.load(file), paths.faces, **settings)


def make_parsing_job(photos: str, _: str, paths: Namespace) -> TimedCall:
    from fenerf_jax.parsing.batch import parse_directory

    parser, photos_path = fenerf.load_parser(paths.parser), getattr(paths, photos)
    return lambda: parse_directory(parser, photos_path, Path(tempfile.mkdtemp(dir=paths.scratch)))


def make_preparation_job(_: str, paths: Namespace) -> TimedCall:
    from fenerf_jax.config.schema import CameraConfig, SourceConfig
    from fenerf_jax.data.dataset import prepare_dataset
    from fenerf_jax.data.sources import open_data_source

    return lambda: prepare_dataset(open_data_source(SourceConfig(paths.faces), 0.8, CameraConfig()))


def make_baseline_job(job: str, batch: int, resolution: int, coarse: int, split: int) -> TimedCall:
    import torch

    from benchmarks.reference import torch_baseline

    torch_baseline.configure_malloc()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seeded = seeded_weights.make_generator_weights(0, density_gain=0.04 if job == "train" else 40)
    weights = torch_baseline.to_torch(seeded, device)
    run = torch_baseline.JOBS[job](weights, batch, resolution, coarse, split, device)
    return lambda: (run(), device == "cuda" and torch.cuda.synchronize())


def measure_matmul_throughput() -> float:
    """Returns multiply-adds a second in one large matmul, at the default precision."""
    import jax

    from benchmarks.timing import measure_median_seconds
    from fenerf_jax.kernels.backend import get_backend_config

    size = 3072 if jax.default_backend() == "cpu" else 16_384
    precision = get_backend_config(jax.default_backend()).precision
    x = jax.random.normal(jax.random.key(0), (size, size), precision)
    multiply = jax.jit(jax.numpy.matmul)
    return size**3 / measure_median_seconds(lambda: multiply(x, x).block_until_ready(), 9)
