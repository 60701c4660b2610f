"""One device's shard of the global batch, inside `shard_map`.

A batch that does not divide among the devices is padded with repeats, which have zero weight.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from fenerf_jax.distributed import BATCH_AXIS


def get_local_shard(values: Shaped[Array, " batch"]) -> Shaped[Array, " local"]:
    """Returns this device's part of `values`, which has one value for each example."""
    return values[_get_local_positions(len(values)) % len(values)]


def get_local_keys(key: Array, step: Array, batch_size: int) -> Array:
    """Returns a key for each local example. It does not depend on the number of devices."""
    step_key = jax.random.fold_in(jax.random.wrap_key_data(key), step)
    return get_local_shard(jax.random.split(step_key, batch_size))


def gather_batch(values: Float[Array, " local"], batch_size: int) -> Float[Array, " batch"]:
    """Returns the values of all devices, without the padding."""
    return jax.lax.all_gather(values, BATCH_AXIS, tiled=True)[:batch_size]


def compute_local_mean(values: Shaped[Array, "local *rest"], batch_size: int) -> Float[Array, ""]:
    """Returns this device's term of the mean over the batch: `pmean` of it is that mean."""
    padded_size = len(values) * jax.lax.axis_size(BATCH_AXIS)
    if padded_size == batch_size:
        return values.mean()
    means = values.reshape(len(values), -1).mean(-1)
    is_example = _get_local_positions(batch_size) < batch_size
    return jnp.where(is_example, means, 0).mean() * (padded_size / batch_size)


def _get_local_positions(batch_size: int) -> Array:
    local_size = -(-batch_size // jax.lax.axis_size(BATCH_AXIS))
    return jax.lax.axis_index(BATCH_AXIS) * local_size + jnp.arange(local_size)
