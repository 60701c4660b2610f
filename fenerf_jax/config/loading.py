"""Loads a validated run config from a preset or file and command-line overrides."""

import ast
import dataclasses
import itertools
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fenerf_jax.config import serialization, validation
from fenerf_jax.config.runs import RUN_CONFIG_CLASSES, EncoderRunConfig, ParserRunConfig, RunConfig
from fenerf_jax.config.schema import GanRunConfig, PyramidConfig, StagesConfig
from fenerf_jax.config.stages import GanStage
from fenerf_jax.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_WHEEL_PRESETS = _PACKAGE_DIRECTORY / "presets"  # A wheel installs configs/ here.
PRESET_DIRECTORY = (
    _WHEEL_PRESETS if _WHEEL_PRESETS.is_dir() else _PACKAGE_DIRECTORY.parent / "configs"
)
_MAX_SAMPLES_PER_IMAGE = 2**26


def paper_config(task: str = "generator") -> ConfigDict:
    """Returns the defaults of `task` for a config file to modify. `load_config` validates them."""
    config_class = get_run_config_class({"task": task})
    return ConfigDict(dataclasses.asdict(config_class()), type_safe=False)


def get_run_config_class(values: Mapping[str, Any]) -> type[RunConfig]:
    """Returns the dataclass for `values["task"]`, which defaults to "generator"."""
    task = str(values.get("task", "generator"))
    if task not in RUN_CONFIG_CLASSES:
        expected = " or ".join(map(repr, RUN_CONFIG_CLASSES))
        raise UserError(f"task is {task!r}; expected {expected}.")
    return RUN_CONFIG_CLASSES[task]


def preset(name: str | Path) -> ConfigDict:
    """Returns the result of `get_config()` in the file `name`, or in the preset of that name."""
    path = Path(name) if Path(name).is_file() else PRESET_DIRECTORY / f"{name}.py"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in PRESET_DIRECTORY.glob("*.py")))
        raise UserError(f"No config file or preset is called {name}. The presets are {names}.")
    try:
        return ConfigDict(runpy.run_path(str(path))["get_config"](), type_safe=False)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} must be a Python file whose get_config() returns the settings, "
            f"but it raised {type(error).__name__}: {error}"
        ) from error


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Returns a validated run config.

    Args:
        name: A preset's name, a Python config file, or a run's config.json.
        overrides: Values by dotted key, such as {"train.steps": 100}. A string is parsed as a
            Python literal unless the key's type is str.

    Raises:
        UserError: A key is unknown, a value is invalid, or values conflict.
    """
    if Path(name).suffix.lower() == ".json":
        values, _ = serialization.read_config_values(name)
    else:
        values = preset(name).to_dict()
    config_class = get_run_config_class(values)
    _apply_overrides(values, overrides or {}, flatten_config(config_class()))
    config: RunConfig = validation.parse_dataclass(config_class, values)
    _check_consistency(config)
    return config


def flatten_config(config: RunConfig) -> dict[str, Any]:
    """Returns every setting under its dotted key."""
    flattened = {}
    for name, value in dataclasses.asdict(config).items():
        if isinstance(value, dict):
            flattened.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flattened[name] = value
    return flattened


def _apply_overrides(
    values: dict[str, Any], overrides: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Writes `overrides` into the nested `values`. `defaults` has the valid dotted keys."""
    for key, value in overrides.items():
        if key not in defaults:
            raise validation.make_unknown_key_error(key, defaults)
        if isinstance(value, str) and not isinstance(defaults[key], str):
            value = _parse_literal(value)
        group, _, name = key.rpartition(".")
        group_values = values.setdefault(group, {}) if group else values
        group_values[name] = value


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return text  # Validation then reports the key and its expected type.


def _check_consistency(config: RunConfig) -> None:
    """Raises UserError if individually valid values conflict."""
    if not (config.data.path or config.data.synthetic):
        raise UserError(
            "data.path is empty; set it to a dataset directory, "
            "or set data.synthetic to a number of synthetic heads."
        )
    if isinstance(config, ParserRunConfig):
        _check_pyramid("parser", config.parser)
    elif isinstance(config, EncoderRunConfig):
        _check_encoder_run(config)
    else:
        _check_gan_run(config)


def _check_pyramid(group: str, pyramid: PyramidConfig) -> None:
    stride = 2 ** (len(pyramid.widths) + 1)
    if pyramid.resolution % stride:
        raise UserError(
            f"{group}.resolution is {pyramid.resolution}; expected a multiple of {stride}, "
            f"because {group}.widths has {len(pyramid.widths)} values."
        )


def _check_data_size(config: RunConfig, resolution: int) -> None:
    if config.data.size % resolution:
        raise UserError(
            f"data.size is {config.data.size}; expected a multiple of the resolution {resolution}."
        )


def _check_encoder_run(config: EncoderRunConfig) -> None:
    if not config.model:
        raise UserError("model is empty; name the generator with --config.model=MODEL.")
    _check_pyramid("encoder", config.encoder)
    _check_data_size(config, config.encoder.resolution)
    _check_data_size(config, config.loss.resolution)


def _check_gan_run(config: GanRunConfig) -> None:
    _check_schedule(config.stages)
    for stage in config.stages.get_stages():
        _check_stage(config, stage)
    near, far = config.camera.near, config.camera.far
    if near >= far:
        raise UserError(f"camera.near is {near}; expected less than camera.far, which is {far}.")
    if config.generator.grid_size == 1:
        raise UserError("generator.grid_size is 1; expected at least 2, or 0 for no grid.")


def _check_schedule(stages: StagesConfig) -> None:
    stage_count = len(stages.start)
    for name, values in dataclasses.asdict(stages).items():
        if len(values) not in (1, stage_count):
            raise UserError(
                f"stages.{name} has {len(values)} values; "
                f"expected 1, or {stage_count} like stages.start."
            )
    if stages.start[0] != 0 or any(a >= b for a, b in itertools.pairwise(stages.start)):
        raise UserError(f"stages.start is {stages.start}; expected increasing steps from 0.")
    if any(b not in (a, 2 * a) for a, b in itertools.pairwise(stages.resolution)):
        raise UserError(
            f"stages.resolution is {stages.resolution}; "
            "expected each value to equal or double the previous one."
        )


def _check_stage(config: GanRunConfig, stage: GanStage) -> None:
    resolution, width_count = stage.resolution, len(config.discriminator.widths)
    if resolution.bit_count() != 1:
        raise UserError(f"stages.resolution contains {resolution}; expected powers of two.")
    if resolution > 2**width_count:
        raise UserError(
            f"discriminator.widths has {width_count} values; expected at least "
            f"{resolution.bit_length() - 1} for {resolution} px: one per halving, down to 2 px."
        )
    _check_data_size(config, resolution)
    if stage.samples % 2:
        raise UserError(
            f"stages.samples contains {stage.samples}; "
            "expected even numbers, because half are coarse and half are fine."
        )
    if resolution**2 * stage.samples > _MAX_SAMPLES_PER_IMAGE:
        raise UserError(
            f"{resolution} px at {stage.samples} samples per ray exceeds the limit of "
            f"{_MAX_SAMPLES_PER_IMAGE:,} per image; lower stages.resolution or stages.samples."
        )
