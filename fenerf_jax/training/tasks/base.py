"""The interface between the training loop and what it trains."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from fenerf_jax.config.runs import RunConfig
from fenerf_jax.config.schema import CameraConfig
from fenerf_jax.config.stages import Stage
from fenerf_jax.data.dataset import Records
from fenerf_jax.data.examples import Example
from fenerf_jax.kernels.backend import BackendConfig, get_backend_config
from fenerf_jax.training import packing
from fenerf_jax.training.train_state import TrainState
from fenerf_jax.utils.typing import Params
from fenerf_jax.visualization import ImageArray


class Task[State: TrainState, TaskStage: Stage](abc.ABC):
    """States are unpacked and in host memory, except in `train_step`.

    Attributes:
        crop: The central fraction of an aligned photo that is trained on.
        black_background: Whether photos are masked to black.
        camera: The camera of the synthetic heads.
    """

    config: RunConfig
    crop: float = 1.0
    black_background: bool = False
    camera: CameraConfig = CameraConfig()

    # The state

    @abc.abstractmethod
    def init_state(self) -> State:
        """Returns the state before the first step. It is the same on every host."""

    @abc.abstractmethod
    def load_initial_weights(self, state: State) -> State:
        """Returns `state` with the pretrained weights that a new run starts from, if any."""

    def validate_restored_state(self, state: State) -> State:
        """Returns `state`, or raises UserError if this task cannot resume from it."""
        return state

    @abc.abstractmethod
    def get_trainable_params(self, state: State) -> dict[str, Params]:
        """Returns each trained network's parameters, by its display name."""

    @abc.abstractmethod
    def get_learning_rate_scale(self, path: Sequence[str]) -> float:
        """Returns the factor on the learning rate of the parameter at `path`."""

    def pack_state(self, state: State) -> State:
        """Returns `state` in the form that `train_step` takes."""
        networks = self.get_trainable_params(state).values()
        return packing.pack_state(state, networks, self.get_learning_rate_scale)

    def unpack_state(self, state: State) -> State:
        """Returns the inverse of `pack_state`."""
        return packing.unpack_state(state)

    # The step

    def select_backend(self, device: jax.Device) -> BackendConfig:
        """Returns the backend settings of the step on `device`."""
        return get_backend_config(device.platform, self.config.compute)

    @abc.abstractmethod
    def train_step(
        self, stage: TaskStage, backend_config: BackendConfig, state: State, examples: Example
    ) -> State:
        """Returns the next state. It is pure, and `examples` is one device's shard."""

    def format_stage(self, stage: TaskStage) -> str:
        return f"{stage.resolution} px, batch {stage.batch}"

    @abc.abstractmethod
    def get_memory_hint(
        self, stage: TaskStage, backend_config: BackendConfig, device_count: int
    ) -> str:
        """Returns advice on what to change if the step does not fit in memory."""

    # The outputs

    @abc.abstractmethod
    def export_model(self, path: epath.Path, state: State) -> None:
        """Writes the file that users load."""

    @abc.abstractmethod
    def render_samples(self, state: State, records: Records) -> ImageArray:
        """Returns an image grid that shows the progress of training."""

    def prepare_evaluation(self) -> None:  # noqa: B027
        """Loads what `evaluate` needs, so that a missing input fails before the first step."""

    def should_evaluate(self, step: int) -> bool:
        return False

    def evaluate(self, state: State) -> dict[str, Any]:
        """Returns a report, whose float values are logged. Every host must call it."""
        raise NotImplementedError
