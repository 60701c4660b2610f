"""The devices and hosts of a job. Only the first host reads and writes the run directory."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fenerf_jax.errors import UserError
from fenerf_jax.utils.chunking import iterate_host_chunks
from fenerf_jax.utils.console import print_message

BATCH_AXIS = "batch"
_SLURM_BINDING_VARIABLES = ("SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND")


def initialize_distributed(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Connects to the other hosts. Arguments that are None are read from the launcher."""
    # The training loop coordinates stopping itself, for SIGTERM and every other cause.
    jax.config.update("jax_enable_preemption_service", False)
    if _count_visible_gpus():
        # A host that finds a program in its cache would never send its part of the autotuning.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}"
    is_explicit = None not in (coordinator, hosts, host)
    is_loopback = is_explicit and str(coordinator).startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            local_device_ids=_select_local_gpus(),
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=coordinator if is_loopback else None,
        )
    except (ValueError, RuntimeError) as error:  # Open MPI 5 without mpi4py is a RuntimeError.
        hint = "Run `pip install mpi4py`, or" if "mpi4py" in str(error) else "Without a launcher,"
        raise UserError(
            f"Cannot join the other hosts ({error}). {hint} give --coordinator, --hosts and --host."
        ) from error
    # Gloo connects in the first collective, with a timeout of 30 s. Run one while the hosts are
    # in step: later they may be minutes apart, preparing data or waiting for a lease.
    _gather_failed_hosts(False)


def _select_local_gpus() -> list[int] | None:
    """Divides a node's GPUs among its Slurm or MPI tasks, to each of which JAX would give one."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not (local_task := _get_local_task()):
        return None
    task_index, task_count = local_task
    if not (gpu_count := _count_visible_gpus()):
        return None
    if gpu_count < task_count:  # The launcher has bound each task to its own GPUs.
        return list(range(gpu_count))
    gpus_per_task, idle_count = divmod(gpu_count, task_count)
    if idle_count and task_index == 0:
        message = f"{idle_count} of this node's {gpu_count} GPUs are idle with {task_count} tasks."
        print_message(message, to_stderr=True)
    return list(range(task_index * gpus_per_task, (task_index + 1) * gpus_per_task))


def _get_local_task() -> tuple[int, int] | None:
    """Returns (index, count) among the tasks that see the same GPUs, or None with no launcher."""
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # first, as in JAX: mpirun may run inside a Slurm job
        return int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in env:
        return None
    binding = " ".join(env.get(name, "") for name in _SLURM_BINDING_VARIABLES)
    if binding.strip() and "none" not in binding:
        return 0, 1
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as "2(x3),1"
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return int(env["SLURM_LOCALID"]), task_counts[int(env["SLURM_NODEID"])]


def _count_visible_gpus() -> int:
    """Asks the CUDA driver, because JAX cannot list devices before `initialize_distributed`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    error_code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if error_code else count.value


def is_first_host() -> bool:
    return jax.process_index() == 0


def make_device_mesh(devices: Any) -> Mesh:
    """Returns a mesh with one axis, ordered by host, as the batch is."""
    return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (BATCH_AXIS,))


def get_padded_batch_size(batch_size: int, device_count: int) -> int:
    """Returns the smallest multiple of `device_count` that holds the batch."""
    return -(-batch_size // device_count) * device_count


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXIS))


def put_on_devices(sharding: NamedSharding, local: Any) -> Any:
    """Returns global arrays, given this host's part of each."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local)


def copy_to_host(replicated: Any) -> Any:
    """Returns NumPy copies, which stay valid after the arrays are donated to the next step."""
    return jax.tree.map(np.array, jax.device_get(replicated))


def map_batches(
    mesh: Mesh,
    function: Callable[[Any, Any], Any],
    params: Any,
    rows: Iterable[Any],
    rows_per_device: int,
) -> Iterator[Any]:
    """Yields `function(params, batch)` for sharded batches. Every host gives and gets all rows."""
    params = put_on_devices(get_replicated_sharding(mesh), params)

    def shard_array(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, get_batch_sharding(mesh), x.__getitem__)

    gather = functools.partial(multihost_utils.process_allgather, tiled=True)
    return iterate_host_chunks(
        lambda batch: _jit_sharded(mesh, function)(params, jax.tree.map(shard_array, batch)),
        rows,
        rows_per_device * mesh.size,
        gather if mesh.is_multi_process else jax.device_get,
    )


@functools.cache
def _jit_sharded(mesh: Mesh, function: Callable[[Any, Any], Any]) -> Any:
    specs = get_replicated_sharding(mesh).spec, get_batch_sharding(mesh).spec
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    )


def broadcast_from_first_host(arrays: Any) -> Any:
    return multihost_utils.broadcast_one_to_all(arrays) if jax.process_count() > 1 else arrays


def _gather_failed_hosts(failed: bool) -> list[int]:
    if jax.process_count() == 1:
        return []
    return np.flatnonzero(multihost_utils.process_allgather(np.array(failed))).tolist()


@contextlib.contextmanager
def propagate_host_errors() -> Iterator[None]:
    """Makes a failure of the block on any host raise on all, so that none waits forever."""
    try:
        yield
    except Exception:
        _gather_failed_hosts(True)
        raise
    if hosts := _gather_failed_hosts(False):
        raise UserError(f"Stopping, because host {hosts[0]} failed; see its output for the cause.")
