"""Reads and writes model and parser files: each network's weights and config."""

import contextlib
import dataclasses
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from fenerf_jax.config.schema import EncodersConfig, ModelConfig, ParserConfig, PoseConfig
from fenerf_jax.config.validation import validate_value
from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.tensors import (
    WrongKindError,
    check_param_shapes,
    encode_tensors,
    read_tensors,
    resolve_model_path,
)
from fenerf_jax.nets.discriminator import get_pose_estimator_specs
from fenerf_jax.nets.encoder import get_encoder_specs
from fenerf_jax.nets.generator import get_generator_specs
from fenerf_jax.nets.parser import get_parser_specs
from fenerf_jax.utils.typing import Params

_MODEL_VERSION = 3  # Version 2 has no parser and no float16, and version 1 no optional networks.
_PARSER_VERSION = 1


class StoredNetwork(NamedTuple):
    config: Any
    params: Params


class StoredModel(NamedTuple):
    """The contents of a model file.

    Attributes:
        params: The generator's weights.
        pose: The pose estimator, whose config is a `PoseConfig`.
        encoders: The encoders, whose config is an `EncodersConfig`.
        parser: The face parser, whose config is a `ParserConfig`.
    """

    config: ModelConfig
    params: Params
    pose: StoredNetwork | None = None
    encoders: StoredNetwork | None = None
    parser: StoredNetwork | None = None


def write_model(path: os.PathLike[str] | str, model: StoredModel) -> None:
    """Replaces any file at `path`. For a path that a user names, use an `OutputGuard`."""
    write_atomic(path, encode_model(model))


def encode_model(model: StoredModel, half: bool = False) -> bytes:
    """Returns a model file's content. `half` rounds all weights that the fingerprint omits."""
    header, tree = {"config": dataclasses.asdict(model.config)}, {"generator": model.params}
    for name in ("pose", "encoders", "parser"):
        if network := getattr(model, name):
            header[name], tree[name] = dataclasses.asdict(network.config), network.params
    if half:
        tree = jax.tree.map_with_path(_round_to_half, tree)
    return encode_tensors("model", _MODEL_VERSION, header, tree)


def read_model(model: os.PathLike[str] | str) -> StoredModel:
    """Returns the validated contents of a model file, or of the one in a run directory."""
    path = resolve_model_path(model)
    header, tree = read_tensors(path, "model", _MODEL_VERSION)

    def parse_config(config_class: type, key: str) -> Any:
        return validate_value(config_class, header.get(key), f"{path}: {key}")

    config = parse_config(ModelConfig, "config")
    param_specs = {"generator": get_generator_specs(config.generator)}
    optional_configs = {}
    if "pose" in header:
        optional_configs["pose"] = parse_config(PoseConfig, "pose")
        param_specs["pose"] = get_pose_estimator_specs(optional_configs["pose"])
    if "encoders" in header:
        optional_configs["encoders"] = parse_config(EncodersConfig, "encoders")
        param_specs["encoders"] = get_encoder_specs(optional_configs["encoders"], config.generator)
    if "parser" in header:
        optional_configs["parser"] = parse_config(ParserConfig, "parser")
        param_specs["parser"] = get_parser_specs(optional_configs["parser"])
    check_param_shapes(path, tree, param_specs)
    networks = {name: StoredNetwork(x, tree[name]) for name, x in optional_configs.items()}
    return StoredModel(config, tree["generator"], **networks)


def write_parser(path: os.PathLike[str] | str, parser: StoredNetwork) -> None:
    header = {"config": dataclasses.asdict(parser.config)}
    write_atomic(path, encode_tensors("parser", _PARSER_VERSION, header, parser.params))


def read_parser(parser: os.PathLike[str] | str) -> StoredNetwork:
    """Returns the validated contents of a parser file or run directory, or a model's parser."""
    path = resolve_model_path(parser)
    try:
        header, params = read_tensors(path, "parser", _PARSER_VERSION)
    except WrongKindError:
        with contextlib.suppress(WrongKindError):
            if network := read_model(path).parser:
                return network
        raise
    config = validate_value(ParserConfig, header.get("config"), f"{path}: config")
    check_param_shapes(path, params, get_parser_specs(config))
    return StoredNetwork(config, params)


def _round_to_half(path: Any, weights: Any) -> np.ndarray:
    is_exact = path[0].key == "generator" and path[-1].key != "grid"
    is_in_range = abs(weights).max() < np.finfo(np.float16).max
    return np.asarray(weights, np.float16 if is_in_range and not is_exact else np.float32)
