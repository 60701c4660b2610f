"""Training in subprocesses that are signaled, killed, or distributed over two hosts."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

from benchmarks.parity import compute_relative_error
from fenerf_jax import evaluate, load
from fenerf_jax.io.model_file import read_model
from fenerf_jax.training.tasks.gan.initialization import init_gan_state
from tests import support
from tests.support import flatten_tree, list_checkpoint_names, read_logged_metrics

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("FENERF_TEST_KILLS", "3"))
UNBOUNDED_RUN = {
    "train.steps": 10**6,
    "train.checkpoint_every": 10**6,
    "train.milestone_every": 10**6,
}


@pytest.fixture
def launch(finished_run):  # which has filled the compilation cache
    processes = []

    def start_process(directory, overrides=None, *flags, devices=4):
        command = [
            sys.executable,
            "run_train.py",
            *support.make_train_arguments(directory, overrides)[1:],
            *flags,
        ]
        process = subprocess.Popen(
            command,
            cwd=support.REPOSITORY_ROOT,
            env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def count_logged_lines(directory):
    log = directory / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def wait_for_success(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert "Traceback" not in output
    return output


def launch_two_hosts(launch, directory, overrides):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    flags = ("--coordinator", address, "--hosts", "2", "--host")
    return [launch(directory, overrides, *flags, str(host), devices=1) for host in (0, 1)]


def test_killed_run_resumes_bit_identically(launch, tmp_path):
    """FENERF_TEST_KILLS sets the number of kills."""
    steps, rng = 12 + 6 * KILL_COUNT, random.Random(0)
    overrides = {"train.steps": steps, "train.log_every": 1}
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert support.run_training(uninterrupted, overrides) == 0

    def is_saving():
        return any(interrupted.glob("checkpoints/*.orbax-checkpoint-tmp*"))

    # The first kill is at the change of stage, and every other one is in the middle of a save.
    kills_during_save = 0
    for kill, step in enumerate([5, *sorted(rng.sample(range(6, steps - 6), KILL_COUNT - 1))]):
        events = set(interrupted.glob("events*"))
        process = launch(interrupted, overrides)
        wait_until(lambda old=events: set(interrupted.glob("events*")) != old, process)
        wait_until(lambda step=step: count_logged_lines(interrupted) >= step, process)
        if kill % 2:
            wait_until(is_saving, process)
        time.sleep(rng.uniform(0, 0.03) if kill else 0)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        kills_during_save += is_saving()
    assert kills_during_save

    assert support.run_training(interrupted, overrides) == 0
    assert (interrupted / "model.safetensors").read_bytes() == (
        uninterrupted / "model.safetensors"
    ).read_bytes()
    assert read_logged_metrics(interrupted) == read_logged_metrics(uninterrupted)
    assert [line["step"] for line in read_logged_metrics(interrupted)] == list(range(1, steps + 1))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_exits(launch, number, tmp_path):
    process = launch(tmp_path, UNBOUNDED_RUN)
    wait_until(lambda: count_logged_lines(tmp_path), process)
    process.send_signal(number)
    output = wait_for_success(process)
    (step,) = list_checkpoint_names(tmp_path)
    assert f"Stopped by {number.name} and saved at step {step}." in output
    assert read_model(tmp_path)[0].step == int(step)


def test_two_hosts_match_one_host_and_stop_together(launch, finished_run, tmp_path):
    # With a device each, they take over from one host with four, change stage, and hand back.
    assert support.run_training(tmp_path, {"train.steps": 2}) == 0
    first, second = launch_two_hosts(
        launch, tmp_path, UNBOUNDED_RUN | {"train.milestone_every": 12}
    )
    wait_until(lambda: count_logged_lines(tmp_path) >= 7, first)
    second.send_signal(signal.SIGTERM)
    wait_for_success(second)
    assert "Stopped by another host" in wait_for_success(first)
    assert support.run_training(tmp_path, {}, "--resume-from", "12") == 0

    start = flatten_tree(init_gan_state(support.make_tiny_config()).ema_params)
    updates = (flatten_tree(read_model(run)[1]) - start for run in (tmp_path, finished_run))
    assert compute_relative_error(*updates) < 1e-2
    for actual, reference in zip(
        read_logged_metrics(tmp_path), read_logged_metrics(finished_run), strict=True
    ):
        assert actual == pytest.approx(reference, rel=1e-2, abs=1e-4)


def test_two_hosts_evaluate_like_one(launch, stopped_run, resnet_file):
    evaluation = {"every": 13, "features": "resnet18", "weights": resnet_file, "count": 20}
    overrides = {f"evaluation.{key}": value for key, value in evaluation.items()} | {
        "train.steps": 13
    }
    for process in launch_two_hosts(launch, stopped_run, overrides):
        wait_for_success(process)
    del evaluation["every"]
    single_host = evaluate(
        load(stopped_run), support.TINY_OVERRIDES["data.synthetic"], **evaluation
    )
    assert read_logged_metrics(stopped_run)[-1]["score/frechet"] == pytest.approx(
        single_host["frechet"], rel=1e-3
    )
    stored = json.loads((stopped_run / "scores" / "000013.json").read_text())
    assert stored["protocol"] == single_host["protocol"]


def test_error_on_one_host_stops_both(launch, stopped_run):
    outputs = []
    for process in launch_two_hosts(launch, stopped_run, {"seed": 1}):
        outputs.append(process.communicate(timeout=120)[0])
        assert process.returncode == 1
    assert "different model's run" in outputs[0]
    assert "because host 0" in outputs[1]
