"""The Grain input pipeline. A batch depends only on the seed and the step."""

import grain
import numpy as np

from fenerf_jax.class_sets import MIRRORED_IDS
from fenerf_jax.config.runs import RunConfig
from fenerf_jax.data.dataset import Records
from fenerf_jax.data.examples import Example

# One reader thread is enough: more would only contend.
_READ_OPTIONS = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)


def make_batch_iterator(
    config: RunConfig,
    records: Records,
    steps_done: int,
    host_index: int = 0,
    host_count: int = 1,
    device_count: int = 1,
) -> grain.DatasetIterator[Example]:
    """Returns this host's shard of the batch of each step after `steps_done`. Close it when done.

    Args:
        host_index: Selects one of `host_count` equal contiguous shards.
        device_count: The number of devices on all hosts. The global batch is padded at its end
            to a multiple of it: position `p` holds the example of position `p % batch`.
    """

    def sample_flip(index: int, rng: np.random.Generator) -> tuple[int, bool]:
        return index, config.data.flip != "never" and rng.random() >= 0.5

    # Grain derives each transformation's seed from its depth: a new one here changes the order.
    indices = grain.MapDataset.range(len(records)).seed(config.seed).shuffle().repeat()
    samples = indices.random_map(sample_flip)

    def load_shard(step: int) -> Example:
        batch_size = config.stages.get_stage(step).batch
        start = config.stages.sum_before_step(step, lambda stage: stage.batch)
        padded = np.arange(batch_size + -batch_size % device_count) % batch_size
        positions = start + np.split(padded, host_count)[host_index]
        record_indices, flips = np.array([samples[i] for i in positions.tolist()]).T
        batch = records.read_batch(record_indices, flips)
        if config.data.flip == "keep_labels":
            rows = np.flatnonzero(flips)
            batch.mask[rows] = MIRRORED_IDS.take(batch.mask[rows])  # Undoes the stored swap.
        return batch

    steps = grain.MapDataset.range(steps_done, 2**31)
    return iter(steps.map(load_shard).to_iter_dataset(_READ_OPTIONS))
