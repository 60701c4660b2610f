"""Cluster failures and launch scripts. Launchers and buckets are fakes; hosts use loopback."""

import errno
import importlib.metadata
import itertools
import math
import os
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
import tomllib
import warnings

import fsspec
import jax
import numpy as np
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import HttpError
from jax.experimental.compilation_cache import compilation_cache
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from fenerf_jax import distributed
from fenerf_jax.config import serialization
from fenerf_jax.config.loading import load_config
from fenerf_jax.errors import UserError
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.training import compilation, locks, run_directory
from fenerf_jax.training.tasks.gan.task import GanTask
from tests import support

PYTHON_VERSION = (support.REPOSITORY_ROOT / ".python-version").read_text().strip()
HTTP_ERROR = HttpError({"code": 503, "message": "Backend unavailable"})
QUOTA_ERROR = OSError(errno.EDQUOT, "Disk quota exceeded")

LATE_HOST_PROGRAM = """
import sys, time
from fenerf_jax import distributed
host = int(sys.argv[2])
distributed.initialize_distributed(sys.argv[1], 2, host)
with distributed.propagate_host_errors():
    time.sleep(35 if host == 0 else 0)
print("received", distributed.broadcast_from_first_host(host + 7))
"""


def wait_until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_hosts_wait_for_one_that_is_later_than_gloos_timeout():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", LATE_HOST_PROGRAM, address]
    processes = [
        subprocess.Popen(
            [*command, host], cwd=support.REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True
        )
        for host in "01"
    ]
    try:
        for process in processes:
            assert "received 7" in process.communicate(timeout=90)[0]
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()


def make_slurm_env(tasks_per_node, node_index, task_index, **other):
    return {
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": node_index,
        "SLURM_LOCALID": task_index,
    } | other


def make_mpi_env(task_count, task_index):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": task_count, "OMPI_COMM_WORLD_LOCAL_RANK": task_index}


@pytest.fixture
def set_launcher_env(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_LOCAL_DEVICE_IDS", "JAX_COORDINATOR_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_as_text")
    return lambda env: [monkeypatch.setenv(name, str(value)) for name, value in env.items()]


@pytest.mark.parametrize(
    ("env", "gpu_count", "expected"),
    [
        (make_slurm_env("1(x2)", 1, 0), 4, [0, 1, 2, 3]),
        (make_slurm_env("8(x4)", 3, 5), 8, [5]),
        (make_slurm_env("1(x2),2", 2, 1), 4, [2, 3]),
        (make_slurm_env("3", 0, 2), 8, [4, 5]),
        (make_slurm_env("8", 0, 5), 1, [0]),
        (make_slurm_env("2", 0, 1, SLURM_GPUS_PER_TASK=2), 2, [0, 1]),
        (make_slurm_env("2", 0, 1, SLURM_GPUS_PER_TASK=2, SLURM_GPU_BIND="none"), 4, [2, 3]),
        (make_slurm_env("1", 0, 0, JAX_LOCAL_DEVICE_IDS=2), 4, None),
        (make_slurm_env("1", 0, 0), 0, None),
        (make_mpi_env(1, 0), 2, [0, 1]),
        (make_slurm_env("1", 0, 0) | make_mpi_env(2, 1), 4, [2, 3]),
        ({}, 4, None),
    ],
)
def test_join_divides_gpus_among_local_tasks(
    env, gpu_count, expected, set_launcher_env, monkeypatch
):
    set_launcher_env(env)
    received = {}
    monkeypatch.setattr(distributed, "_count_visible_gpus", lambda: gpu_count)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **kwargs: received.update(kwargs))
    distributed.initialize_distributed(None, None, None)
    assert received["local_device_ids"] == expected
    added_flags = ["--xla_gpu_shard_autotuning=false"] if gpu_count else []
    assert os.environ["XLA_FLAGS"].split() == [*added_flags, "--xla_dump_hlo_as_text"]


def test_open_mpi_5_without_mpi4py_names_the_package(set_launcher_env, monkeypatch):
    set_launcher_env(make_mpi_env(1, 0) | {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0})
    monkeypatch.setattr("jax._src.clusters.mpi4py_cluster.find_spec", lambda _: None)
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    with pytest.raises(UserError, match="pip install mpi4py"):
        distributed.initialize_distributed(None, None, None)


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_compilation_cache_entry_is_replaced(kept_fraction, tmp_path):
    def compile_and_run():  # A new function each time, to miss the in-memory cache.
        return jax.jit(lambda x: 2 * x + 1)(np.float32(3))

    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_raise_persistent_cache_errors": False,
    }
    previous = {name: jax.config.values[name] for name in settings}
    try:
        for item in settings.items():
            jax.config.update(*item)
        compilation_cache.reset_cache()
        compile_and_run()
        (entry,) = tmp_path.glob("*-cache")
        truncated_size = int(kept_fraction * entry.stat().st_size)
        os.truncate(entry, truncated_size)
        with warnings.catch_warnings(action="error"):
            assert compile_and_run() == 7
        assert entry.stat().st_size > truncated_size
        jax.config.update("jax_raise_persistent_cache_errors", True)
        assert compile_and_run() == 7
    finally:
        for item in previous.items():
            jax.config.update(*item)
        compilation_cache.reset_cache()


def read_events(path):
    content, offset = path.read_bytes(), 0
    while offset < len(content):  # A record is its length, a CRC, its data and a CRC.
        (length,) = struct.unpack_from("Q", content, offset)
        yield Event.FromString(content[offset + 12 : offset + 12 + length])
        offset += length + 16


def test_tensorboard_events_match_the_metrics_log(finished_run):
    (path,) = finished_run.glob("events.out.tfevents.*")
    events = list(read_events(path))
    assert [e.step for e in events if e.session_log.status == SessionLog.START] == [1]
    values = {(event.step, x.tag): x for event in events for x in event.summary.value}
    for line in support.read_logged_metrics(finished_run):
        step = line.pop("step")
        assert {tag: values[step, tag].simple_value for tag in line} == pytest.approx(line)
    assert values[12, "samples"].image.encoded_image_string.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("target", "name", "error"),
    [
        (EventsWriter, "flush", QUOTA_ERROR),
        (EventsWriter, "write_event", HTTP_ERROR),
        (run_directory, "encode_photo_png", QUOTA_ERROR),
    ],
)
def test_failed_write_stops_with_message_and_checkpoint(
    target, name, error, stopped_run, monkeypatch, capsys
):
    original, log_path = getattr(target, name), stopped_run / "metrics.jsonl"
    initial_size = log_path.stat().st_size

    def fail_once_training_runs(*args):
        if log_path.stat().st_size > initial_size:
            raise error
        return original(*args)

    monkeypatch.setattr(target, name, fail_once_training_runs)
    intervals = {"train.checkpoint_every": 999, "train.milestone_every": 999}
    status = support.run_training(
        stopped_run, intervals | {"train.steps": 500, "train.sample_every": 16}
    )
    output = capsys.readouterr()
    step = max(map(int, support.list_checkpoint_names(stopped_run)))
    assert status == 1
    assert 12 < step < 500
    assert f"Stopped by an error and saved at step {step}." in output.out
    assert f"Cannot write to {stopped_run}" in output.err
    assert str(error) in output.err


@pytest.fixture
def bucket(monkeypatch):
    """Serves gs:// from memory. Each `open` raises the next of `bucket.errors`, if there is one."""

    class FakeBucket(MemoryFileSystem):
        protocol, cachable = ("gs", "gcs"), False
        store, pseudo_dirs, errors = {}, [""], iter(())

        def _open(self, *args, **kwargs):
            if error := next(FakeBucket.errors, None):
                raise error
            return super()._open(*args, **kwargs)

    monkeypatch.setattr(fsspec, "filesystem", lambda _, **options: FakeBucket(**options))
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.delitem(fsspec.config.conf, "gcs", raising=False)
    clear_cache = epath.backend.fsspec_backend._get_filesystem.cache_clear
    clear_cache()
    yield FakeBucket
    clear_cache()


def test_lease_survives_http_errors(bucket):
    directory = epath.Path("gs://bucket/run")
    bucket.errors = iter([HTTP_ERROR] * 2)
    with locks.lock_run_directory(directory) as check_lease:
        errors = [HTTP_ERROR] * 20  # enough for several heartbeats to use up their retries
        bucket.errors = iter(lambda: errors.pop() if errors else None, None)
        wait_until(lambda: not errors)
        (lease,) = bucket.store.values()
        previous = lease.getvalue()
        wait_until(lambda: [x.getvalue() for x in bucket.store.values()] != [previous])
        bucket.errors = iter([HTTP_ERROR] * 2)
        check_lease()
    assert not bucket.store


def test_bucket_outage_is_reported_without_traceback(bucket, capsys):
    bucket.errors = itertools.repeat(HTTP_ERROR)
    status = support.run_cli("train", "--config", "gs://bucket/run/config.json")
    assert "Backend unavailable" in support.read_error_message(capsys, status)


def test_reading_a_config_disables_the_listings_cache_first(bucket):
    path = "gs://bucket/run/config.json"
    bucket().pipe(path, serialization.serialize_config(support.make_tiny_config(), "identity"))
    assert serialization.read_config_values(path)[1] == "identity"
    assert not epath.backend.fsspec_backend.fs(path).dircache.use_listings_cache


@pytest.fixture
def add_program(tmp_path, monkeypatch):
    """Puts a shell script on PATH. It appends its arguments to NAME.log, one call a line."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHON", raising=False)

    def write_program(name, body=""):
        log_path = directory / f"{name}.log"
        (directory / name).write_text(f'#!/bin/bash\necho "${{*@Q}}" >>"{log_path}"\n{body}\n')
        (directory / name).chmod(0o755)
        return lambda: [shlex.split(line) for line in log_path.read_text().splitlines()]

    return write_program


def parse_train_command(arguments, monkeypatch):
    """Returns the config and workdir with which `fenerf` would train, after joining hosts."""
    calls = []
    monkeypatch.setattr(distributed, "initialize_distributed", lambda *args: calls.append(args))
    monkeypatch.setattr("fenerf_jax.training.trainer.train", lambda *args: calls.append(args))
    monkeypatch.chdir(support.REPOSITORY_ROOT)
    assert support.run_cli(*arguments) == 0
    join_arguments, train_arguments = calls
    assert join_arguments == (None, None, None)
    return train_arguments[:2]


def test_slurm_script_issues_a_valid_command(add_program, monkeypatch):
    get_calls = add_program("srun", "exit 3")
    options = ["--config", "configs/celebahq.py", "--workdir", "runs/a b", "--config.seed=5"]
    assert subprocess.run([support.REPOSITORY_ROOT / "scripts/slurm.sh", *options]).returncode == 3
    ((python, script, *arguments),) = get_calls()
    assert (python, script) == (".venv/bin/python", "run_train.py")
    config, workdir = parse_train_command(["train", *arguments], monkeypatch)
    assert (config.seed, workdir) == (5, "runs/a b")


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [8, 16, 32])
def test_paper_preset_keeps_its_global_batch_on_any_device_count(device_count):
    task = GanTask(load_config("celebahq"))
    mesh = jax.sharding.AbstractMesh((device_count,), (distributed.BATCH_AXIS,))
    state, backend = task.pack_state(task.init_state()), get_backend_config("gpu")
    for stage in task.config.stages.get_stages()[:2]:  # one of each batch size
        (_, examples, _), _ = compilation.trace_step(task, stage, backend, mesh, state).args_info
        assert examples.photo.shape[0] == math.ceil(stage.batch / device_count) * device_count


@pytest.mark.slow
def test_padded_batch_trains_like_an_even_one(finished_run, tmp_path, monkeypatch, capsys):
    three_devices = jax.devices()[:3]
    monkeypatch.setattr(jax, "devices", lambda: three_devices)
    assert support.run_training(tmp_path, {"train.steps": 4}) == 0
    assert "batch 8, 6 samples a ray (padded to 9 images)" in capsys.readouterr().out
    expected_lines = support.read_logged_metrics(finished_run)[:2]
    for actual, expected in zip(support.read_logged_metrics(tmp_path), expected_lines, strict=True):
        assert actual == pytest.approx(expected, rel=1e-2, abs=1e-4)


def test_slurm_script_requeues_after_the_tasks_have_saved(add_program, tmp_path):
    save_on_request = "for _ in {1..200}; do [ -e stop ] && break; sleep 0.05; done; touch saved"
    add_program("srun", f"touch started; {save_on_request}")
    get_scancel_calls = add_program("scancel", "touch stop")
    get_scontrol_calls = add_program("scontrol", "test -e saved")
    env = os.environ | {"SLURM_JOB_ID": "42"}
    with subprocess.Popen(
        [support.REPOSITORY_ROOT / "scripts/slurm.sh"], cwd=tmp_path, env=env
    ) as job:
        wait_until((tmp_path / "started").exists)
        job.send_signal(signal.SIGUSR1)
    assert job.returncode == 0
    assert get_scancel_calls() == [["--signal=TERM", "42"]]
    assert get_scontrol_calls() == [["requeue", "42"]]


@pytest.mark.skipif(
    not (support.REPOSITORY_ROOT / ".git").exists(), reason="the script archives a commit"
)
def test_tpu_script_installs_python_and_issues_a_valid_command(add_program, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    add_program(
        "gcloud", f'cd "{home}"; if [ $4 = scp ]; then cp "$5" .; else bash -c "${{@: -1}}"; fi'
    )
    get_fenerf_calls = add_program("fenerf")
    install = 'mkdir -p fenerf-venv/bin; cp "$(command -v fenerf)" fenerf-venv/bin'
    get_uv_calls = add_program("uv", f'if [ "$2" = pip ]; then {install}; fi')
    options = ["--config", "celebahq", "--workdir", "gs://b/a b", "--config.data.path=gs://b/$x"]
    subprocess.run(
        [support.REPOSITORY_ROOT / "scripts/tpu_pod.sh", "pod", "zone", *options], check=True
    )

    venv_call, install_call = (call for call in get_uv_calls() if call != ["--version"])
    assert venv_call[-3:] == ["--python", PYTHON_VERSION, "fenerf-venv"]
    assert install_call[-1] == "./fenerf_jax.tar.gz[tpu,gcs]"
    (arguments,) = get_fenerf_calls()
    config, workdir = parse_train_command(arguments, monkeypatch)
    assert (config.data.path, workdir) == ("gs://b/$x", "gs://b/a b")


def test_accelerator_extras_name_extras_of_jax():
    project = tomllib.loads((support.REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    provided = {f"jax[{x}]" for x in importlib.metadata.metadata("jax").get_all("Provides-Extra")}
    for extra in ("cuda", "cuda12", "tpu"):
        assert set(project["optional-dependencies"][extra]) <= provided
