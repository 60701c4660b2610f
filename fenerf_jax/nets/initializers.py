"""Parameter initialization. Modules declare each distribution, and NumPy samples it.

Sampling on the host gives the same weights on every platform, and compiles nothing: with
`jax.random` the compilation would take longer than the first few hundred steps of a small run.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from fenerf_jax.utils.typing import Params

Initializer = Callable[[Any, tuple[int, ...]], Any]  # `Module.param` unboxes the `ParamSpec`.


class ParamSpec(flax.struct.PyTreeNode, nn.meta.AxisMetadata[Any]):
    """A parameter's shape and distribution, as `Module.init` returns them."""

    value: Any
    scale: float = flax.struct.field(pytree_node=False)
    is_normal: bool = flax.struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Any:
        return self

    remove_axis = add_axis


def uniform(bound: float) -> Initializer:
    return lambda _, shape: ParamSpec(jnp.zeros(shape), bound, is_normal=False)


def normal(std: float) -> Initializer:
    return lambda _, shape: ParamSpec(jnp.zeros(shape), std, is_normal=True)


def get_param_specs(module: nn.Module, *input_shapes: tuple[int, ...]) -> Params:
    """Returns the module's parameters, each as a `ParamSpec`."""
    variables = jax.eval_shape(
        lambda: module.init(jax.random.key(0), *map(jnp.zeros, input_shapes))
    )
    return dict(variables["params"])


def initialize_params(param_specs: Params, seed: Sequence[int]) -> Params:
    """Returns NumPy arrays, each of which depends only on `seed` and its own path."""

    def sample_param(path: Any, spec: ParamSpec) -> np.ndarray:
        name = "/".join(part.key for part in path)
        rng, shape = np.random.default_rng([*seed, zlib.crc32(name.encode())]), spec.value.shape
        if spec.is_normal:
            return spec.scale * rng.standard_normal(shape, np.float32)
        return spec.scale * (2 * rng.random(shape, np.float32) - 1)

    return jax.tree.map_with_path(sample_param, param_specs, is_leaf=_is_param_spec)


def _is_param_spec(node: Any) -> bool:
    return isinstance(node, ParamSpec)
