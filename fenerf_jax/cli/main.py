"""Parses the command line, runs a subcommand, and reports user errors without a traceback."""

import argparse
import functools
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from fenerf_jax.cli import convert, data, edit, evaluate, invert, render, studio, train
from fenerf_jax.errors import UserError

_GC_THRESHOLD = 50_000  # Tracing allocates many objects, and few of them are garbage.


class _ArgumentParser(argparse.ArgumentParser):
    """Reports a usage error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


@functools.cache
def _import_libraries() -> None:
    """Imports JAX and Flax, and excludes their long-lived objects from garbage collection."""
    gc.disable()
    importlib.import_module("fenerf_jax.model")
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _ArgumentParser(prog="fenerf", description="FENeRF: 3D faces with matching masks.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, render, invert, edit, studio, evaluate, convert, data):
        module.register_commands(subparsers)
    args, unknown = parser.parse_known_args(arguments)
    if unknown and args.handler is not train.run_train:  # Only `train` takes --config.KEY=VALUE.
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.overrides = unknown
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, by default `sys.argv[1:]`, and returns its exit status."""
    args = _parse_arguments(arguments)
    try:
        if "model" in args:
            _import_libraries()
        args.handler(args)
    except (UserError, OSError) as error:
        print(f"fenerf: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
