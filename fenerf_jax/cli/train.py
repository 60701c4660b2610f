"""`fenerf train`."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

from fenerf_jax.cli import options
from fenerf_jax.errors import UserError

_OVERRIDE_PREFIX = "--config."


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `train`."""
    parser = subparsers.add_parser(
        "train",
        help="train a model, or resume its training",
        description="Trains a model. Run the same command again to resume.",
        epilog="Override any setting with --config.KEY=VALUE, as in --config.train.steps=100.",
        allow_abbrev=False,
    )
    parser.set_defaults(handler=run_train)
    add = parser.add_argument
    help_text = "a config file, a preset's name, or the config.json of a run to resume"
    add("--config", required=True, metavar="FILE", help=help_text)
    add("--workdir", metavar="DIR", help="run directory; default: runs/ and the config's name")
    add("--dry-run", action="store_true", help="check the data, schedule and memory, then exit")
    add("--resume-from", type=int, metavar="STEP", help="resume from the checkpoint of this step")
    add = parser.add_argument_group("multi-host training").add_argument
    add("--distributed", action="store_true", help="detect the hosts from Slurm, MPI or a TPU pod")
    add("--coordinator", metavar="ADDRESS:PORT", help="address of host 0, instead of detection")
    add("--hosts", type=int, metavar="N", help="number of hosts, with --coordinator")
    add("--host", type=int, metavar="I", help="index of this host from 0, with --coordinator")


def run_train(args: argparse.Namespace) -> None:
    """Starts or resumes a training run."""
    start_time = time.monotonic()  # train.minutes includes the time of the imports below.
    from fenerf_jax.utils.storage import translate_storage_errors

    with translate_storage_errors():
        _run_training(args, start_time)


def _run_training(args: argparse.Namespace, start_time: float) -> None:
    from fenerf_jax.config.loading import load_config

    # Validate the config before the slow imports.
    config = load_config(args.config, _parse_overrides(args.overrides))

    from fenerf_jax import distributed, runtime
    from fenerf_jax.training import checkpoints
    from fenerf_jax.training.trainer import train

    checkpoints.suppress_orbax_logging()
    host_settings = (args.coordinator, args.hosts, args.host)
    is_distributed = args.distributed or any(value is not None for value in host_settings)
    batch_sizes = [stage.batch for stage in config.stages.get_stages()]
    runtime.configure((1,) if is_distributed else batch_sizes)
    if is_distributed:
        distributed.initialize_distributed(*host_settings)
    run_directory = args.workdir or _get_default_run_directory(args.config)
    train(config, run_directory, args.dry_run, args.resume_from, start_time)


def _get_default_run_directory(config_path: str) -> Path | str:
    """Returns the directory of a run's config.json, or runs/NAME for any other config."""
    directory, filename = os.path.split(config_path)  # Path would collapse the // of gs://.
    if filename.lower() == "config.json":
        return directory or "."
    return Path("runs", Path(filename).stem)


def _parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Returns {KEY: VALUE} for arguments `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        key, separator, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not separator:
            value = next(remaining, "")
        if not argument.startswith(_OVERRIDE_PREFIX) or not (separator or value):
            raise UserError(f"Cannot parse the argument {argument}; expected --config.KEY=VALUE.")
        overrides[key] = value
    return overrides
