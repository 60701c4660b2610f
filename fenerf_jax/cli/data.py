"""`fenerf parse`, and `fenerf data` with its subcommands `check`, `align` and `synthetic`."""

import argparse
import dataclasses
import json
import os
from pathlib import Path

from fenerf_jax.cli import options
from fenerf_jax.config.schema import DataConfig
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.utils.console import print_message


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `parse` and `data`."""
    _register_parse(subparsers)
    data_parser = subparsers.add_parser("data", help="validate, align or generate training data")
    data_subparsers = data_parser.add_subparsers(required=True, metavar="COMMAND")
    _register_check(data_subparsers)
    _register_align(data_subparsers)
    _register_synthetic(data_subparsers)


def _register_parse(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "parse", "write a mask for each photo", run_parse)
    add = parser.add_argument
    add("parser", metavar="PARSER", help="a face parser's run directory or .safetensors file")
    add("photos", metavar="PHOTOS", help="a photo, a directory of photos, or a dataset")
    options.add_output_directory_option(parser)
    options.add_force_option(parser)


def run_parse(args: argparse.Namespace) -> None:
    """Segments photos with a face parser."""
    from fenerf_jax import runtime
    from fenerf_jax.parsing.batch import parse_directory
    from fenerf_jax.parsing.parser import load_parser

    runtime.configure()
    parse_directory(load_parser(args.parser), args.photos, args.out, args.force)


def _register_check(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "check", "validate a dataset for training", run_check)
    add = parser.add_argument
    add("path", metavar="PATH", help="dataset directory")
    add("--json", action="store_true", help="print the report as JSON")
    help_text = "path of the contact sheet; default: in the cache directory"
    add("--sheet", type=Path, metavar="FILE.png", help=help_text)
    options.add_force_option(parser)
    help_text = "the data.crop of training; default: %(default)s"
    add("--crop", type=float, default=DataConfig.crop, help=help_text)
    options.add_label_order_option(parser)


def run_check(args: argparse.Namespace) -> None:
    """Prints a validation report and writes a contact sheet. Fails if training would fail."""
    from fenerf_jax import visualization
    from fenerf_jax.data import validation
    from fenerf_jax.data.layouts import compute_digest
    from fenerf_jax.io.images import encode_photo_png
    from fenerf_jax.io.outputs import OutputGuard
    from fenerf_jax.io.paths import get_cache_directory

    check_range("--crop", args.crop, 0.1, 1)
    report, examples = validation.validate_dataset(args.path, args.label_order, args.crop)
    sheet_path = None
    if examples:
        default_name = f"{compute_digest(report.path)}.png"
        sheet_path = args.sheet or get_cache_directory() / "checks" / default_name
        guard = OutputGuard(
            _list_dataset_files(args.path) if args.sheet else (), force=args.force or not args.sheet
        )
        guard.write(sheet_path, encode_photo_png(visualization.make_overlay_grid(examples)))
    if args.json:
        values = dataclasses.asdict(report) | {"sheet": str(sheet_path) if sheet_path else None}
        print_message(json.dumps(values, indent=2))
    else:
        print_message(validation.format_report(report))
        if sheet_path:
            print_message(f"Contact sheet: {sheet_path}")
    if not report.trainable:
        raise UserError(report.problems[0])


def _list_dataset_files(path: str) -> list[os.PathLike[str]]:
    from fenerf_jax.data.layouts import list_pairs

    listing, paths = list_pairs(path), list[os.PathLike[str]]()
    for pair in listing.pairs:
        masks = listing.get_mask_paths(pair)
        paths += [
            listing.root / pair.photo,
            *(masks.values() if isinstance(masks, dict) else [masks]),
        ]
    return paths


def _register_align(subparsers: options.Subparsers) -> None:
    description = "align photos and masks as in FFHQ"
    parser = options.add_command(subparsers, "align", description, run_align)
    parser.add_argument("path", metavar="PATH", help="dataset directory")
    options.add_output_directory_option(parser)
    _add_resolution_option(parser, low=16, high=2048, default=512)
    options.add_label_order_option(parser)


def run_align(args: argparse.Namespace) -> None:
    """Writes an aligned copy of a dataset."""
    from fenerf_jax.data.batch_alignment import align_directory

    align_directory(args.path, args.out, args.resolution, args.label_order)


def _register_synthetic(subparsers: options.Subparsers) -> None:
    description = "write synthetic heads as images/ and masks/"
    parser = options.add_command(subparsers, "synthetic", description, run_synthetic)
    options.add_pair_options(parser)
    _add_resolution_option(parser, low=4, high=1024, default=128)


def run_synthetic(args: argparse.Namespace) -> None:
    """Writes a dataset of synthetic heads."""
    from fenerf_jax.data.synthetic import SyntheticHeads
    from fenerf_jax.io.pairs import write_numbered_pairs

    heads = SyntheticHeads(args.count, args.resolution, seed=args.seed)
    guard = options.make_output_guard(args, subject=("synthetic", args.seed))
    write_numbered_pairs(args.out, (heads[i] for i in range(len(heads))), args.count, guard)


def _add_resolution_option(
    parser: argparse.ArgumentParser, low: int, high: int, default: int
) -> None:
    parser.add_argument(
        "--resolution",
        type=options.make_int_parser(low, high),
        default=default,
        metavar="R",
        help=f"image size in pixels; default: {default}",
    )
