"""Trains the generator against its image and semantic discriminators."""

from collections.abc import Sequence

import jax
from etils import epath

from fenerf_jax import visualization
from fenerf_jax.config.schema import GanRunConfig, ModelConfig, PoseConfig
from fenerf_jax.config.stages import GanStage
from fenerf_jax.data.dataset import Records
from fenerf_jax.data.examples import Example
from fenerf_jax.distributed import get_padded_batch_size
from fenerf_jax.evaluation.evaluator import EvaluationReport, Evaluator
from fenerf_jax.io.model_file import StoredModel, StoredNetwork, write_model
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.model import Model
from fenerf_jax.nets.discriminator import get_pose_estimator_specs, resize_input_channels
from fenerf_jax.rendering.kernel_selection import select_field_backend
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.tasks.gan import fine_tuning
from fenerf_jax.training.tasks.gan.initialization import init_gan_state, load_feature_backbone
from fenerf_jax.training.tasks.gan.step import train_step
from fenerf_jax.training.tasks.gan.step_config import StepConfig, get_fade_alpha
from fenerf_jax.training.train_state import GanState
from fenerf_jax.utils.typing import Params

_SAMPLE_SEEDS = range(6)


class GanTask(Task[GanState, GanStage]):
    config: GanRunConfig

    def __init__(self, config: GanRunConfig) -> None:
        self.config, self.camera, self.crop = config, config.camera, config.data.crop
        self.black_background = config.data.background == "black"

    def init_state(self) -> GanState:
        return init_gan_state(self.config)

    def load_initial_weights(self, state: GanState) -> GanState:
        state = load_feature_backbone(self.config, state)
        if not self.config.train.init_from:
            return state
        return fine_tuning.load_initial_weights(self.config, state)

    def get_trainable_params(self, state: GanState) -> dict[str, Params]:
        discriminators = {f"{k} discriminator": x.params for k, x in state.discriminators.items()}
        return {"generator": state.generator.params, **discriminators}

    def get_learning_rate_scale(self, path: Sequence[str]) -> float:
        recipe = self.config.recipe
        if path[0] in ("shape_mapping", "texture_mapping"):
            return recipe.mapping_rate_scale
        if "grid" in path:
            return recipe.grid_rate_scale
        return recipe.density_rate_scale if "density" in path else 1.0

    def pack_state(self, state: GanState) -> GanState:
        """Also gives both discriminators the same shapes, so that they share one program."""
        channels = self.config.generator.label_channels + 3
        return super().pack_state(_resize_image_discriminator(state, channels))

    def unpack_state(self, state: GanState) -> GanState:
        return _resize_image_discriminator(super().unpack_state(state), 3)

    def select_backend(self, device: jax.Device) -> BackendConfig:
        return select_field_backend(device, self.config.compute, self.config.generator)

    def train_step(
        self, stage: GanStage, backend_config: BackendConfig, state: GanState, examples: Example
    ) -> GanState:
        return train_step(StepConfig(self.config, stage, backend_config), state, examples)

    def format_stage(self, stage: GanStage) -> str:
        return f"{super().format_stage(stage)}, {stage.samples} samples a ray"

    def get_memory_hint(
        self, stage: GanStage, backend_config: BackendConfig, device_count: int
    ) -> str:
        local_batch_size = get_padded_batch_size(stage.batch, device_count) // device_count
        micro_batch_size = StepConfig(self.config, stage, backend_config).micro_batch_size
        return (
            f"Lower compute.micro_batch (now {min(micro_batch_size, 2 * local_batch_size)}) or "
            f"compute.chunk (now {backend_config.chunk_size}), or use more devices; "
            "none of these changes the result."
        )

    def to_stored_model(self, state: GanState) -> StoredModel:
        """Returns the averaged generator, with the image discriminator as its pose estimator."""
        config, last_step = self.config, max(int(state.step) - 1, 0)
        stage = config.stages.get_stage(last_step)
        fade_alpha = get_fade_alpha(config, stage.resolution, last_step)
        fade = 1.0 if fade_alpha is None else float(fade_alpha)
        pose_config = PoseConfig(config.discriminator.widths, stage.resolution, fade)
        layers = state.discriminators["image"].params
        pose_params = {name: layers[name] for name in get_pose_estimator_specs(pose_config)}
        model_config = self._make_model_config(stage, int(state.step))
        return StoredModel(model_config, state.ema_params, StoredNetwork(pose_config, pose_params))

    def export_model(self, path: epath.Path, state: GanState) -> None:
        write_model(path, self.to_stored_model(state))

    def render_samples(self, state: GanState, records: Records) -> visualization.ImageArray:
        model = self._make_model(state)
        resolution = min(2 * model.config.resolution, self.config.data.size)
        return visualization.render_sample_grid(model, _SAMPLE_SEEDS, resolution)

    def prepare_evaluation(self) -> None:
        config = self.config
        if config.evaluation.every:
            self._evaluator = Evaluator(config.evaluation, config.data, in_training=True)
            self._evaluator.load_reference(self._make_model_config(config.stages.get_stage(0), 0))

    def should_evaluate(self, step: int) -> bool:
        interval = self.config.evaluation.every
        return interval > 0 and (step % interval == 0 or step == self.config.train.steps)

    def evaluate(self, state: GanState) -> EvaluationReport:
        return self._evaluator(self._make_model(state))

    def _make_model(self, state: GanState) -> Model:
        return Model(self.to_stored_model(state), self.config.compute)

    def _make_model_config(self, stage: GanStage, step: int) -> ModelConfig:
        return ModelConfig(
            generator=self.config.generator,
            camera=self.config.camera,
            resolution=stage.resolution,
            samples=stage.samples,
            crop=self.config.data.crop,
            background=self.config.data.background,
            step=step,
        )


def _resize_image_discriminator(state: GanState, channels: int) -> GanState:
    resized = resize_input_channels(state.discriminators["image"], channels)
    return state.replace(discriminators=state.discriminators | {"image": resized})
