"""The base of the tasks that minimize a per-example loss over one network."""

import abc
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from fenerf_jax.config.runs import EncoderRunConfig, ParserRunConfig
from fenerf_jax.config.stages import Stage
from fenerf_jax.data.examples import Example
from fenerf_jax.errors import UserError
from fenerf_jax.io.pretrained import load_resnet_backbone
from fenerf_jax.io.tensors import get_param_shapes
from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.nets.initializers import initialize_params
from fenerf_jax.training.optimizers import create_supervised_optimizer
from fenerf_jax.training.packing import PackedParams
from fenerf_jax.training.sharding import compute_local_mean, get_local_keys
from fenerf_jax.training.tasks.base import Task
from fenerf_jax.training.train_state import Metrics, NetworkState, SupervisedState
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.typing import Params


class SupervisedTask(Task[SupervisedState, Stage]):
    config: ParserRunConfig | EncoderRunConfig
    metric_names: Sequence[str]  # the keys of the metrics from `compute_loss`

    @abc.abstractmethod
    def get_param_specs(self) -> Params:
        """Returns the network's tree of `ParamSpec`."""

    @abc.abstractmethod
    def get_fpn_params(self, params: Params) -> list[Params]:
        """Returns the subtrees that are feature pyramids, whose backbones may be pretrained."""

    @abc.abstractmethod
    def read_params(self, source: str) -> Params:
        """Returns the network in a file that `export_model` wrote."""

    @abc.abstractmethod
    def compute_loss(
        self,
        backend_config: BackendConfig,
        frozen: Params,
        params: Params,
        examples: Example,
        keys: Array,
    ) -> tuple[Array, Metrics]:
        """Returns the loss and the metrics of each example."""

    def init_state(self) -> SupervisedState:
        params = initialize_params(self.get_param_specs(), (self.config.seed, 0))
        return SupervisedState.create(
            self.config.seed,
            ("loss", "grad_norm", *self.metric_names),
            network=NetworkState.create(create_supervised_optimizer(self.config.fit), params),
            frozen={},
        )

    def load_initial_weights(self, state: SupervisedState) -> SupervisedState:
        params = jax.tree.map(np.copy, state.network.params)
        if source := self.config.train.init_from:
            expected_shapes, params = get_param_shapes(params), self.read_params(source)
            if get_param_shapes(params) != expected_shapes:
                raise UserError(
                    f"train.init_from is {source}, whose network has other shapes; "
                    "use the network settings of its run."
                )
        elif source := self.config.fit.pretrained:
            hint = "name one with --config.fit.pretrained=FILE, or set that to '' for none"
            for pyramid in self.get_fpn_params(params):
                pyramid["backbone"] = load_resnet_backbone(source, pyramid["backbone"], hint)
        if source:
            print_message(f"Starting from {source}.")
        return state.replace(network=state.network._replace(params=params))

    def get_trainable_params(self, state: SupervisedState) -> dict[str, Params]:
        return {self.config.task: state.network.params}

    def get_learning_rate_scale(self, path: Sequence[str]) -> float:
        fit = self.config.fit
        return fit.pretrained_rate_scale if fit.pretrained and "backbone" in path else 1.0

    def train_step(
        self, stage: Stage, backend_config: BackendConfig, state: SupervisedState, examples: Example
    ) -> SupervisedState:
        keys = get_local_keys(state.key, state.step, stage.batch)

        def compute_mean_loss(packed_params: PackedParams) -> tuple[Array, Metrics]:
            params = packed_params.unpack()
            loss, metrics = self.compute_loss(backend_config, state.frozen, params, examples, keys)
            metrics |= {"loss": loss}
            means = {name: compute_local_mean(x, stage.batch) for name, x in metrics.items()}
            return means["loss"], means

        gradients, metrics = jax.grad(compute_mean_loss, has_aux=True)(state.network.params)
        optimizer = create_supervised_optimizer(self.config.fit)
        network, metrics["grad_norm"] = state.network.apply_gradients(optimizer, gradients)
        return state.commit_step_if_finite({"network": network}, metrics)

    def get_memory_hint(
        self, stage: Stage, backend_config: BackendConfig, device_count: int
    ) -> str:
        return f"Lower fit.batch (now {stage.batch}), or use more devices."
