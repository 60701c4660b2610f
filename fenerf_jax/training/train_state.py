"""The state that a training step updates and a checkpoint stores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu.metrics import Average
from jaxtyping import Array

from fenerf_jax.distributed import BATCH_AXIS
from fenerf_jax.training.divergence import DivergenceCounters
from fenerf_jax.training.packing import PackedParams
from fenerf_jax.utils.typing import Params

Metrics = dict[str, Array]


class NetworkState(NamedTuple):
    """One trained network."""

    params: Any  # `Params` on the host, and `PackedParams` on the devices
    optimizer_state: Any

    @classmethod
    def create(cls, optimizer: optax.GradientTransformation, params: Params) -> "NetworkState":
        """Returns the state before the first update, in host memory."""
        return cls(params, _make_host_zeros(optimizer.init, params))

    def apply_gradients(
        self, optimizer: optax.GradientTransformation, local_gradients: PackedParams
    ) -> tuple["NetworkState", Array]:
        """Averages gradients over the devices. Returns the updated state and their norm."""
        # The barrier keeps XLA from repeating the packing in each kernel that reads the gradients.
        gradients = jax.lax.optimization_barrier(jax.lax.pmean(local_gradients, BATCH_AXIS))
        updates, optimizer_state = optimizer.update(gradients, self.optimizer_state, self.params)
        params = self.params.add_scaled_updates(updates)
        return NetworkState(params, optimizer_state), optax.tree.norm(gradients)


class TrainState(flax.struct.PyTreeNode):
    """The fields that every task has. Arrays are NumPy's on the host and JAX's in a step.

    Attributes:
        step: The number of completed steps.
        key: The run's raw random key, which never changes.
        metrics: Running averages since the last logged step.
    """

    step: Any
    key: Any
    divergence: DivergenceCounters
    metrics: dict[str, Average]

    @classmethod
    def create(cls, seed: int, metric_names: Sequence[str], **task_fields: Any) -> Self:
        """Returns the state before the first step, in host memory."""
        return cls(
            step=np.zeros((), np.int32),
            key=np.array([0, seed], np.uint32),
            divergence=DivergenceCounters.create(),
            metrics={name: _make_host_zeros(Average.empty) for name in metric_names},
            **task_fields,
        )

    def commit_step_if_finite(
        self,
        updated_fields: dict[str, Any],
        local_metrics: Metrics,
        is_collapsed: Callable[[Metrics], Array | bool] = lambda _: False,
    ) -> Self:
        """Returns the next state. If any metric is not finite, only the counters advance.

        Args:
            updated_fields: New values, by field name.
            local_metrics: This device's terms of the batch means. They include the gradient norms.
            is_collapsed: Tells from the batch's metrics whether the density has collapsed.
        """
        metrics = jax.lax.pmean(local_metrics, BATCH_AXIS)
        is_finite = jnp.isfinite(jnp.stack(list(metrics.values()))).all()
        averages = {
            name: average.merge(Average.from_model_output(metrics[name]))
            for name, average in self.metrics.items()
        }
        new_fields = updated_fields | {"metrics": averages}
        old_fields = {name: getattr(self, name) for name in new_fields}
        return self.replace(
            step=self.step + 1,
            divergence=self.divergence.record_step(is_finite, is_collapsed(metrics)),
            **jax.tree.map(functools.partial(jnp.where, is_finite), new_fields, old_fields),
        )


class GanState(TrainState):
    generator: NetworkState
    ema_params: Any  # the exponential moving average of `generator.params`
    discriminators: dict[str, NetworkState]


class SupervisedState(TrainState):
    network: NetworkState
    frozen: Params  # the networks that the loss needs


def _make_host_zeros(function: Callable[..., Any], *args: Any) -> Any:
    """Returns NumPy zeros in the shape of `function(*args)`, which is not run."""
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(function, *args))
