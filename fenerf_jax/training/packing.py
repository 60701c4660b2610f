"""Packs a network's parameters into a few flat buffers while they are on the devices.

An optimizer step then launches a few kernels for each network, not several for each array.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.struct
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from fenerf_jax.utils.typing import Params

ParamPath = tuple[str, ...]
GetLearningRateScale = Callable[[Sequence[str]], float]

_MAX_PACKED_SIZE = 2**22  # A larger array has its own buffer: unpacking would copy it every step.


@dataclass(frozen=True)
class BufferLayout:
    """The arrays in one buffer, in order. They share a learning rate."""

    learning_rate_scale: float
    paths: tuple[ParamPath, ...]
    shapes: tuple[tuple[int, ...], ...]


class PackedParams(flax.struct.PyTreeNode):
    """Parameters, or any tree of their structure, as flat NumPy or JAX buffers."""

    buffers: tuple[Any, ...]
    layouts: tuple[BufferLayout, ...] = flax.struct.field(pytree_node=False)

    def unpack(self) -> Params:
        """Returns the tree of arrays. Its gradient is one concatenation for each buffer."""
        arrays: dict[ParamPath, Any] = {}
        for buffer, layout in zip(self.buffers, self.layouts, strict=True):
            offsets = np.cumsum([math.prod(shape) for shape in layout.shapes])[:-1]
            split = np.split if isinstance(buffer, np.ndarray) else jax.numpy.split
            parts = zip(layout.paths, layout.shapes, split(buffer, offsets), strict=True)
            arrays |= {path: part.reshape(shape) for path, shape, part in parts}
        return dict(unflatten_dict(arrays))

    def add_scaled_updates(self, updates: "PackedParams") -> "PackedParams":
        """Returns the parameters plus `updates`, each buffer's times its learning rate scale."""
        buffers = zip(self.buffers, updates.buffers, self.layouts, strict=True)
        updated = (x + layout.learning_rate_scale * update for x, update, layout in buffers)
        return self.replace(buffers=tuple(updated))


def pack_params(params: Params, get_scale: GetLearningRateScale) -> PackedParams:
    """Returns `params`, which are in host memory, grouped by their learning rate scale."""
    groups: dict[tuple[float, ParamPath], dict[ParamPath, np.ndarray]] = {}
    for path, array in sorted(flatten_dict(params).items()):
        key = get_scale(path), path if array.size > _MAX_PACKED_SIZE else ()
        groups.setdefault(key, {})[path] = array
    return PackedParams(
        tuple(np.concatenate([x.ravel() for x in group.values()]) for group in groups.values()),
        tuple(
            BufferLayout(scale, tuple(group), tuple(x.shape for x in group.values()))
            for (scale, _), group in groups.items()
        ),
    )


def pack_state(state: Any, networks: Iterable[Params], get_scale: GetLearningRateScale) -> Any:
    """Packs each subtree with the structure of a network: parameters, optimizer state and EMA."""
    structures = {jax.tree.structure(params) for params in networks}

    def is_network(node: Any) -> bool:
        return jax.tree.structure(node) in structures

    return jax.tree.map(
        lambda node: pack_params(node, get_scale) if is_network(node) else node,
        state,
        is_leaf=is_network,
    )


def unpack_state(state: Any) -> Any:
    """Returns the inverse of `pack_state`."""

    def is_packed(node: Any) -> bool:
        return isinstance(node, PackedParams)

    return jax.tree.map(
        lambda node: node.unpack() if is_packed(node) else node, state, is_leaf=is_packed
    )
