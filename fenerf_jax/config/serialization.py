"""Reads and writes config.json, in which a run stores its config."""

import dataclasses
import json
import os
from typing import Any

from fenerf_jax.config.runs import RunConfig
from fenerf_jax.errors import UserError
from fenerf_jax.utils.storage import make_path

_FORMAT_VERSION = 1


def serialize_config(config: RunConfig, data_identity: str) -> bytes:
    """Returns the content of config.json. `data_identity` is the hash of the run's dataset."""
    header = {"version": _FORMAT_VERSION, "data_identity": data_identity}
    return json.dumps(header | dataclasses.asdict(config), indent=2).encode() + b"\n"


def read_config_values(path: os.PathLike[str] | str) -> tuple[dict[str, Any], str]:
    """Returns (unvalidated config values, data identity) from the config.json at `path`."""
    hint = "Nothing was changed; fix it, or choose another --config or --workdir."
    try:
        values = json.loads(make_path(path).read_bytes())
        version, data_identity = int(values.pop("version")), values.pop("data_identity")
    except (json.JSONDecodeError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
        raise UserError(f"{path} is not valid JSON: {cause}. {hint}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is not the config.json of a fenerf_jax run. {hint}") from None
    if version > _FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade fenerf_jax to resume it.")
    return values, data_identity
