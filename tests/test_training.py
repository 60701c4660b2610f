"""Whole runs through the get_memory command, including their failure modes."""

import errno
import json
import os
import shutil
import threading
import types

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from PIL import Image

import fenerf_jax as fenerf
from fenerf_jax.cli.main import main
from fenerf_jax.errors import UserError
from fenerf_jax.io.model_file import read_model
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.training import compilation, locks
from fenerf_jax.training.checkpoints import CheckpointManager
from fenerf_jax.training.run_directory import RunDirectory
from fenerf_jax.training.tasks.gan.initialization import init_gan_state, load_feature_backbone
from fenerf_jax.training.train_loop import TrainLoop
from tests import support
from tests.support import (
    list_checkpoint_names,
    read_directory_contents,
    read_error_message,
    read_logged_metrics,
    run_training,
)

pytestmark = pytest.mark.slow


def open_checkpoints(directory):
    return CheckpointManager(epath.Path(directory), support.make_tiny_config().train)


def restore_state(directory, step):
    return open_checkpoints(directory).restore(step, init_gan_state(support.make_tiny_config()))


def rewrite_latest_checkpoint(directory, change):
    state = restore_state(directory, 12)
    change(state)
    shutil.rmtree(directory / "checkpoints" / "12")
    open_checkpoints(directory).save(state)


def have_same_model(a, b):
    return (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()


def test_run_directory_contents(finished_run):
    assert json.loads((finished_run / "config.json").read_text())["generator"]["width"] == 16
    lines = [json.loads(x) for x in (finished_run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10, 12]
    expected = {
        "opacity",
        "generator/grad_norm",
        "image/real_score",
        "semantic/fake_score",
        "skipped",
    }
    assert expected | {"time/images_per_second", "time/data_wait_share"} <= lines[-1].keys()
    assert list_checkpoint_names(finished_run) == {"6", "9", "12"}  # a milestone and the latest two
    assert next(finished_run.glob("events.out.tfevents*")).stat().st_size > 1000
    for name in ("real.png", "000012.png"):
        assert np.ptp(np.asarray(Image.open(finished_run / "samples" / name))) > 0
    config, params, *_ = read_model(finished_run)
    state = restore_state(finished_run, 12)
    assert (config.step, config.resolution) == (12, 8)
    np.testing.assert_array_equal(
        support.flatten_tree(params), support.flatten_tree(state.ema_params)
    )


@pytest.mark.parametrize("preset", sorted(set(support.list_presets("generator")) - {"celebahq"}))
def test_each_preset_trains_at_reduced_size(preset, tmp_path):
    assert main(["data", "synthetic", "--count", "4", "--out", str(tmp_path)]) == 0
    overrides = {
        "data.path": tmp_path,
        "train.steps": 2,
        "recipe.augment": 0.5 * (preset == "demo"),
        "stages.feature_weight": 0,
    }
    assert main(support.make_train_arguments(tmp_path / "run", overrides, preset)) == 0
    assert read_logged_metrics(tmp_path / "run")[-1]["skipped"] == 0


def test_feature_discriminator_trains_its_heads_and_steers_generator(
    finished_run, resnet_file, tmp_path
):
    overrides = {
        "stages.feature_weight": 1,
        "loss.feature_network": resnet_file,
        "loss.feature_resolution": 32,
        "train.steps": 4,
    }
    assert run_training(tmp_path, overrides) == 0
    first, _ = read_logged_metrics(tmp_path)
    assert (
        first["generator/grad_norm"] != read_logged_metrics(finished_run)[0]["generator/grad_norm"]
    )
    config = support.make_tiny_config(overrides)
    initial = load_feature_backbone(config, init_gan_state(config))
    trained = CheckpointManager(resolve_path(tmp_path), config.train).restore_latest_valid(
        initial, [4]
    )
    after, before = (x.discriminators["feature"].params for x in (trained, initial))
    is_unchanged = {
        name: np.array_equal(*(support.flatten_tree(x[name]) for x in (after, before)))
        for name in before
    }
    assert is_unchanged == {name: name == "backbone" for name in before}


def test_run_resumes_exactly_after_time_limit(finished_run, tmp_path, capsys):
    assert run_training(tmp_path, {"train.minutes": 1e-6}) == 0
    assert "Stopped by train.minutes" in capsys.readouterr().out
    assert list_checkpoint_names(tmp_path) == {"1"}
    assert run_training(tmp_path) == 0
    assert have_same_model(tmp_path, finished_run)
    assert read_logged_metrics(tmp_path) == read_logged_metrics(finished_run)


def test_finished_run_reexports_missing_model(stopped_run, finished_run):
    (stopped_run / "model.safetensors").unlink()
    assert run_training(stopped_run) == 0
    assert have_same_model(stopped_run, finished_run)


@pytest.mark.parametrize("change", [{"generator.width": 8}, {"seed": 1}, {"data.synthetic": 11}])
def test_incompatible_run_directory_is_rejected_unchanged(stopped_run, change, capsys):
    before = read_directory_contents(stopped_run)
    assert f"different model's run: {next(iter(change))}" in read_error_message(
        capsys, run_training(stopped_run, change)
    )
    assert read_directory_contents(stopped_run) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_unknown_directory_is_rejected_unchanged(name, tmp_path, capsys):
    (tmp_path / name).write_text("{}")
    assert name in read_error_message(capsys, run_training(tmp_path))
    assert read_directory_contents(tmp_path) == {tmp_path / name: b"{}"}


def test_dry_run_reports_every_stage_and_writes_nothing(tmp_path, capsys):
    assert run_training(tmp_path / "run", {}, "--dry-run") == 0
    printed = capsys.readouterr().out
    for expected in (
        "10 faces",
        "Parameters: generator",
        "Steps 1 to 5: 4 px",
        "Steps 6 to 12: 8 px",
        "GB",
    ):
        assert expected in printed
    assert not (tmp_path / "run").exists()


def test_later_stage_over_memory_limit_aborts_early(tmp_path, capsys, monkeypatch):
    sizes = []
    get_memory = compilation.get_required_memory_gb
    monkeypatch.setattr(
        compilation,
        "get_required_memory_gb",
        lambda step: sizes.append(get_memory(step)) or sizes[-1],
    )
    assert run_training(tmp_path, {}, "--dry-run") == 0
    # The second stage is far off, so only the check behind the running loop can stop the run.
    overrides = {"stages.start": (0, 10**6), "train.steps": 10**7, "train.log_every": 10**6}
    overrides["compute.memory_gb"] = (sizes[0] + sizes[1]) / 2
    assert "8 px stage needs" in read_error_message(
        capsys, run_training(tmp_path, overrides, "--dry-run")
    )
    assert not (tmp_path / "metrics.jsonl").exists()
    compile_step, is_training = compilation.compile_step, threading.Event()

    def compile_later_stage_after_first_step(task, stage, *args):
        assert stage.start == 0 or is_training.wait(120)
        return compile_step(task, stage, *args)

    run_step = TrainLoop._run_step
    monkeypatch.setattr(compilation, "compile_step", compile_later_stage_after_first_step)
    monkeypatch.setattr(TrainLoop, "_run_step", lambda *args: is_training.set() or run_step(*args))
    message = read_error_message(capsys, run_training(tmp_path, overrides))
    assert "8 px stage needs" in message
    assert "compute.micro_batch" in message
    assert 0 < read_model(tmp_path).config.step < 10**6


def test_out_of_memory_error_names_settings(tmp_path, capsys, monkeypatch):
    def allocate_too_much(*_):
        jax.numpy.zeros(2**50, bool).block_until_ready()

    monkeypatch.setattr(jax.stages.Compiled, "__call__", allocate_too_much)
    assert "ran out of memory. Lower compute.micro_batch" in read_error_message(
        capsys, run_training(tmp_path)
    )


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_bits(path):
    content = bytearray(path.read_bytes())
    content[::97] = bytes(x ^ 1 for x in content[::97])
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt", [truncate_file, flip_bits])
def test_damaged_checkpoint_is_quarantined_and_previous_restored(
    stopped_run, finished_run, corrupt, capsys
):
    latest = stopped_run / "checkpoints" / "12"
    for path in latest.glob("**/d/*"):
        corrupt(path)
    damaged = sorted(read_directory_contents(latest).values())
    assert run_training(stopped_run) == 0
    printed = capsys.readouterr().out
    assert "step 12 is damaged" in printed
    assert "Resuming after step 9" in printed
    assert sorted(read_directory_contents(latest.with_name("12.set-aside-1")).values()) == damaged
    assert have_same_model(stopped_run, finished_run)
    assert read_logged_metrics(stopped_run) == read_logged_metrics(finished_run)


def test_run_without_valid_checkpoint_is_unchanged(stopped_run, capsys):
    for path in stopped_run.glob("checkpoints/**/manifest.ocdbt"):
        path.unlink()
    before = read_directory_contents(stopped_run)
    assert "No checkpoint" in read_error_message(capsys, run_training(stopped_run))
    assert read_directory_contents(stopped_run) == before


@pytest.mark.parametrize(
    "error",
    [TimeoutError("timed out"), PermissionError("denied"), ValueError("UNAVAILABLE: HTTP 503")],
    ids=repr,
)
def test_storage_error_is_not_treated_as_damage(stopped_run, error, capsys, monkeypatch):
    def raise_wrapped_error(*_, **__):
        raise RuntimeError(f"Reading an array failed: {error}") from error

    before = read_directory_contents(stopped_run)
    monkeypatch.setattr(ocp.Checkpointer, "restore", raise_wrapped_error)
    message = read_error_message(capsys, run_training(stopped_run, {"train.steps": 14}))
    assert "Cannot read the checkpoint of step 12" in message
    assert str(error) in message
    assert read_directory_contents(stopped_run) == before


def test_trained_model_without_checkpoints_is_not_restarted(stopped_run, capsys):
    shutil.rmtree(stopped_run / "checkpoints")
    before = read_directory_contents(stopped_run)
    assert "no checkpoint to resume from" in read_error_message(capsys, run_training(stopped_run))
    assert read_directory_contents(stopped_run) == before


def test_saved_faces_stay_usable_after_further_training(stopped_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(stopped_run / "models", ignore_errors=True)
    faces, export_model = {}, RunDirectory.export_model

    def save_face(model):
        faces[model.config.step] = face = model.sample(0)
        face.save(f"{model.config.step}.safetensors")

    def export_and_save_face(run_directory, state):
        export_model(run_directory, state)
        if state.step == 15:  # while the job runs
            save_face(fenerf.load(stopped_run))

    save_face(fenerf.Model(read_model(stopped_run)))  # as a read-only user, or an older release
    monkeypatch.setattr(RunDirectory, "export_model", export_and_save_face)
    assert run_training(stopped_run, {"train.steps": 27}) == 0
    assert list(faces) == [12, 15]
    for step, face in faces.items():
        assert fenerf.load(stopped_run, face=face).config.step == step
        flags = ("--face", f"{step}.safetensors", "--resolution", 8, "--out", "view.png")
        assert support.run_cli("render", stopped_run, *flags) == 0
    assert len(list(stopped_run.glob("models/*"))) == 2
    with pytest.raises(UserError, match="face=face"):
        fenerf.load(stopped_run).render(faces[12])


def test_load_applies_compute_settings(stopped_run):
    config = json.loads((stopped_run / "config.json").read_text())
    config["compute"] |= {"precision": "bfloat16", "chunk": 96}
    (stopped_run / "config.json").write_text(json.dumps(config))
    models = fenerf.load(stopped_run), fenerf.load(stopped_run, precision="float32", chunk=10**5)
    settings = [(x.backend_config.precision, x.backend_config.chunk_size) for x in models]
    assert settings == [("bfloat16", 96), ("float32", 10**5)]
    rounded, exact = (model.render(model.sample(0)).rgb for model in models)
    assert 0 < abs(rounded - exact).max() < 0.1
    with pytest.raises(UserError, match=r"compute\.precision is 'half'"):
        fenerf.load(stopped_run, precision="half")


def raise_no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "failure",
    [
        (shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000)),
        (ocp.StandardCheckpointHandler, "finalize", raise_no_space),
    ],
    ids=["before the save", "at its end"],
)
def test_full_disk_leaves_checkpoints_intact(stopped_run, failure, capsys, monkeypatch):
    before = read_directory_contents(stopped_run / "checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(*failure)
        assert "No space left" in read_error_message(
            capsys, run_training(stopped_run, {"train.steps": 30})
        )
    assert read_directory_contents(stopped_run / "checkpoints") == before
    assert run_training(stopped_run, {"train.steps": 16}) == 0
    assert [line["step"] for line in read_logged_metrics(stopped_run)] == list(range(2, 17, 2))


def test_lock_rejects_second_job(stopped_run, capsys):
    with locks.lock_run_directory(epath.Path(stopped_run)):
        assert "Another job" in read_error_message(capsys, run_training(stopped_run))


def test_lease_rejects_second_job_unless_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(locks, "is_remote", lambda _: True)
    (tmp_path / ".lock").write_text("a job that was killed")
    with locks.lock_run_directory(epath.Path(tmp_path)) as check:
        with (
            pytest.raises(UserError, match="Another job"),
            locks.lock_run_directory(epath.Path(tmp_path)),
        ):
            pass
        check()
    assert not (tmp_path / ".lock").exists()


def empty_density(state):
    state.generator.params["field"]["density"]["bias"][:] = -1e4


def overflow_scores(state):
    state.discriminators["image"].params["out"]["kernel"][:] = 1e38


@pytest.mark.parametrize(
    ("failure", "cause"),
    [(empty_density, "density was empty or saturated"), (overflow_scores, "non-finite")],
)
def test_train_aborts_on_divergence(stopped_run, finished_run, failure, cause, capsys):
    rewrite_latest_checkpoint(stopped_run, failure)
    limits = {"train.steps": 50, "train.density_patience": 4, "train.skip_patience": 4}
    message = read_error_message(capsys, run_training(stopped_run, limits))
    assert cause in message
    assert "--resume-from 12" in message  # the last before the divergence was detected
    assert list_checkpoint_names(stopped_run) == {"6", "9", "12"}
    assert run_training(stopped_run, {}, "--resume-from", "9") == 0
    assert have_same_model(stopped_run, finished_run)


def test_fine_tuning_loads_source_weights(finished_run, tmp_path, capsys):
    start = {"train.init_from": finished_run, "seed": 5, "train.steps": 1}
    assert "generator.width is 8; expected 16" in read_error_message(
        capsys, run_training(tmp_path, start | {"generator.width": 8})
    )
    assert run_training(tmp_path, start) == 0
    actual, reference = (
        support.flatten_tree(read_model(run)[1]) for run in (tmp_path, finished_run)
    )
    assert 0 < abs(actual - reference).max() < 2e-4
    actual, reference = (
        support.flatten_tree(restore_state(run, step).discriminators["image"].params)
        for run, step in ((tmp_path, 1), (finished_run, 12))
    )
    assert 0 < abs(actual - reference).max() < 2e-3


def test_checkpoint_restores_after_metrics_are_added_or_removed(finished_run):
    template = init_gan_state(support.make_tiny_config())
    template.metrics["new"] = template.metrics.pop("opacity")
    state = open_checkpoints(finished_run).restore(9, template)
    assert (state.metrics["new"].count, state.metrics["solidity"].count) == (0, 1)
    assert "opacity" not in state.metrics
    expected = restore_state(finished_run, 9).generator
    np.testing.assert_equal(jax.tree.leaves(state.generator), jax.tree.leaves(expected))


def test_profiler_traces_and_host_does_not_sync_between_logs(stopped_run, monkeypatch):
    events, device_get, run_step = [], jax.device_get, TrainLoop._run_step
    monkeypatch.setattr(jax, "device_get", lambda x: events.append("copy") or device_get(x))
    monkeypatch.setattr(TrainLoop, "_run_step", lambda *x: events.append("step") or run_step(*x))
    long_intervals = dict.fromkeys(
        ("train.log_every", "train.checkpoint_every", "train.milestone_every"), 999
    )
    assert (
        run_training(stopped_run, long_intervals | {"train.steps": 40, "train.profile_at": 14}) == 0
    )
    assert list(stopped_run.glob("profile/**/*.xplane.pb"))
    assert events[:29] == ["step"] * 28 + ["copy"]
