"""A run's config.json, and which changes of settings a resumed run accepts."""

from etils import epath

from fenerf_jax.config import serialization, validation
from fenerf_jax.config.loading import flatten_config, get_run_config_class
from fenerf_jax.config.runs import RunConfig
from fenerf_jax.errors import UserError
from fenerf_jax.io.atomic import write_atomic

_FILENAME = "config.json"
_RUN_OUTPUTS = ("checkpoints", "metrics.jsonl", "model.safetensors", "samples")

# Key prefixes. A change to one of these makes a different model, so resuming is refused.
_IMMUTABLE_KEYS = (
    "seed",
    "generator.",
    "camera.",
    "discriminator.",
    "data.crop",
    "data.background",
    "stages.start",
    "stages.resolution",
    "stages.batch",
    "stages.feature_weight",
    "parser.",
    "encoder.",
    "fit.batch",
)
# A change to one of these does not affect the result, so it is not reported.
_UNREPORTED_KEYS = ("train.", "evaluation.", "compute.", "data.cache")


def is_run_directory(path: epath.Path) -> bool:
    return path.is_dir() and (path / _FILENAME).exists()


def write_run_config(directory: epath.Path, config: RunConfig, data_identity: str) -> None:
    write_atomic(directory / _FILENAME, serialization.serialize_config(config, data_identity))


def read_run_config(directory: epath.Path) -> tuple[RunConfig, str]:
    """Returns the run's config and the identity of its data."""
    values, data_identity = serialization.read_config_values(directory / _FILENAME)
    config: RunConfig = validation.parse_dataclass(get_run_config_class(values), values)
    return config, data_identity


def check_run_compatible(directory: epath.Path, config: RunConfig, data_identity: str) -> list[str]:
    """Returns a description of each setting that differs from the run in `directory`.

    Raises:
        UserError: `directory` holds another run, or outputs of unknown origin.
    """
    if directory.exists() and not directory.is_dir():
        raise _make_workdir_error(directory, "is a file")
    if not is_run_directory(directory):
        for name in _RUN_OUTPUTS:
            if (directory / name).exists():
                raise _make_workdir_error(directory, f"holds {name} but no {_FILENAME}")
        return []
    stored, stored_identity = read_run_config(directory)
    if stored.task != config.task:
        cause = f"holds the run of a {stored.task}, not of a {config.task}"
        raise _make_workdir_error(directory, cause)
    old, new = flatten_config(stored), flatten_config(config)
    changes = {k: f"{k} was {old[k]!r} and is now {new[k]!r}" for k in new if old[k] != new[k]}
    for key, change in changes.items():
        is_other_data = key in ("data.path", "data.synthetic") and stored_identity != data_identity
        if key.startswith(_IMMUTABLE_KEYS) or is_other_data:
            raise _make_workdir_error(directory, f"holds a different model's run: {change}")
    return [change for key, change in changes.items() if not key.startswith(_UNREPORTED_KEYS)]


def _make_workdir_error(directory: epath.Path, cause: str) -> UserError:
    return UserError(f"{directory} {cause}. Nothing was changed; choose another --workdir.")
