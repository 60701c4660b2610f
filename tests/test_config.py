import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fenerf_jax.cli.main import main
from fenerf_jax.config import validation
from fenerf_jax.config.loading import flatten_config, load_config
from fenerf_jax.config.runs import RUN_CONFIG_CLASSES
from fenerf_jax.config.schema import GanRunConfig, StagesConfig
from fenerf_jax.errors import UserError
from tests import support


def test_paper_presets_match_supplement():
    celebahq, ffhq = load_config("celebahq"), load_config("ffhq")
    sizes = [(s.start, s.resolution, s.batch, s.samples) for s in celebahq.stages.get_stages()]
    assert sizes == [(0, 32, 40, 24), (20_000, 64, 24, 48), (50_000, 128, 24, 48)]
    assert (ffhq.camera.yaw_spread, ffhq.camera.pitch_spread) == (0.4, 0.2)
    assert ffhq.stages == celebahq.stages


def test_load_config_rejects_newer_format_version(tmp_path):
    (file := tmp_path / "config.json").write_text('{"version": 2, "data_identity": "", "new": 1}')
    with pytest.raises(UserError, match="upgrade"):
        load_config(file)


def test_overrides_are_parsed_by_key_type():
    overrides = {
        "data.path": "123",
        "train.minutes": "2",
        "stages.batch": "4",
        "data.soft_labels": "true",
    }
    config = load_config("celebahq", overrides | {"stages.samples": "[6, 8, 10]"})
    assert (config.data.path, config.train.minutes, config.data.soft_labels) == ("123", 2.0, True)
    assert [(s.batch, s.samples) for s in config.stages.get_stages()] == [(4, 6), (4, 8), (4, 10)]


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--config.train.step=5", "Did you mean train.steps?"),
        ("--config.train.steps=many", "train.steps is 'many'"),
        ("--config.train.steps=0", "at least 1"),
        ("--config.loss.r1_weight=1e999", "loss.r1_weight"),
        ("--config.stages.backward_share=0", "at least 0.001"),
        ("--config.stages.batch=(2,2)", "stages.batch has 2 values"),
        ("--config.stages.resolution=24", "powers of two"),
        ("--config.stages.resolution=(16,64,128)", "double"),
        ("--config.stages.samples=7", "even"),
        ("--config.stages.start=(0,9,3)", "increasing"),
        ("--config.discriminator.widths=(8,8)", "widths has 2 values; expected at least 5"),
        ("--config.data.size=48", "data.size"),
        ("--config.camera.near=1.5", "camera.far"),
        ("--config.loss.pose_error=l3", "'l1' or 'squared'"),
        ("--config.stages.batch=0", "stages.batch is 0"),
        ("--config.data.path=no/such/directory", "--config.data.path"),
        ("--steps=5", "--config.KEY=VALUE"),
        ("--config=desktop", "celebahq, celebahq_encoder, demo"),
    ],
)
def test_train_rejects_invalid_flag_before_writing(flag, expected_message, tmp_path, capsys):
    status = main(["train", "--config", "celebahq", "--workdir", str(tmp_path / "run"), flag])
    assert expected_message in support.read_error_message(capsys, status)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [("c.train.stepz = 1", "train.stepz"), ("c.seed = 1 / 0", "ZeroDivisionError")],
)
def test_train_reports_error_in_config_file(line, expected_message, tmp_path, capsys):
    source = (
        "from fenerf_jax.config.loading import preset\ndef get_config():\n c = preset('demo')\n"
    )
    (tmp_path / "mine.py").write_text(f"{source} {line}\n return c\n")
    status = main(["train", "--config", str(tmp_path / "mine.py")])
    assert expected_message in support.read_error_message(capsys, status)


def test_config_round_trips_through_json():
    config = load_config("laptop")
    values = json.loads(json.dumps(dataclasses.asdict(config)))
    assert validation.parse_dataclass(GanRunConfig, values) == config


@given(
    st.sets(st.integers(1, 30), min_size=2, max_size=2),
    st.tuples(*[st.integers(1, 9)] * 3),
    st.integers(0, 40),
)
def test_sum_before_step_matches_per_step_sum(starts, batch, step):
    stages = StagesConfig(start=(0, *sorted(starts)), batch=batch)
    total = stages.sum_before_step(step, lambda stage: stage.batch)
    assert total == sum(stages.get_stage(i).batch for i in range(step))


def test_every_key_is_documented():
    page = (support.REPOSITORY_ROOT / "docs" / "configuration.md").read_text()
    assert not [
        key
        for config_class in RUN_CONFIG_CLASSES.values()
        for key in flatten_config(config_class())
        if f"`{key}`" not in page
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.json", '{\n"version": 1,\n}', "trailing comma|property name"),
        ("config.json", '{\n"version": 1,\n}', "line [23] column"),
        ("CONFIG.JSON", "raise SystemExit", "is not valid JSON"),
        ("config.json", "[" * 10**6, "nested too deeply"),
    ],
    ids=["cause", "line", "upper case", "deep nesting"],
)
def test_malformed_json_config_names_the_cause(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=expected):
        load_config(tmp_path / name)
