"""`fenerf export` and `fenerf import`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fenerf_jax.cli import options
from fenerf_jax.config import choices
from fenerf_jax.errors import UserError
from fenerf_jax.utils.console import print_message

if TYPE_CHECKING:
    from fenerf_jax.io.model_file import StoredModel


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `export` and `import`."""
    _register_export(subparsers)
    _register_import(subparsers)


def _register_export(subparsers: options.Subparsers) -> None:
    description = "write a model file (.safetensors), or a render function for JAX alone (.jax)"
    parser = options.add_command(subparsers, "export", description, run_export)
    options.add_model_argument(parser, has_compute_options=False)
    parser.set_defaults(precision=None, chunk=None)  # `load_model` reads them.
    options.add_output_file_option(parser, (".safetensors", ".jax"))
    parser.add_argument("--step", type=int, help="export the run's checkpoint of this step")
    group = parser.add_argument_group("model file")
    group.add_argument("--parser", help="include this face parser")
    help_text = "store the grid and the networks beside the generator as float16"
    group.add_argument("--half", action="store_true", help=help_text)
    group = parser.add_argument_group("render function")
    inputs = group.add_mutually_exclusive_group()
    help_text = "embed this saved face and its tuning, so that the only input is the pose"
    inputs.add_argument("--face", dest="faces", type=Path, nargs=1, metavar="FACE", help=help_text)
    help_text = "its inputs: latent vectors, or the FiLM codes of an untuned face"
    options.add_choice_option(inputs, "--codes", choices.ExportedCodes, "z", help_text)
    options.add_resolution_options(group, "as in training")
    options.add_truncation_option(group, 1.0)


def run_export(args: argparse.Namespace) -> None:
    """Writes MODEL, or one of its checkpoints, as a model file or a serialized function."""
    if options.is_safetensors(args.out):
        _export_model_file(args)
    else:
        _export_function(args)


def _export_model_file(args: argparse.Namespace) -> None:
    from fenerf_jax.io.model_archive import compute_fingerprint
    from fenerf_jax.io.model_file import encode_model, read_parser

    if args.faces or args.resolution or args.samples or args.codes != "z" or args.truncation != 1:
        raise UserError(
            "A model file does not store --face, --codes, --resolution, --samples or --truncation; "
            "omit them, or give --out a .jax name."
        )
    stored_model = _read_stored_model(args)
    if args.parser:
        stored_model = stored_model._replace(parser=read_parser(args.parser))
    guard = options.make_output_guard(args, subject=compute_fingerprint(stored_model.params))
    guard.write(args.out, encode_model(stored_model, args.half))


def _export_function(args: argparse.Namespace) -> None:
    from fenerf_jax.exporters.jax_export import serialize_face_renderer, serialize_renderer
    from fenerf_jax.model import Model

    if args.parser or args.half:
        raise UserError(
            "--parser and --half apply to a model file; give --out a .safetensors name."
        )
    guard = options.make_output_guard(args)
    guard.check(args.out)
    model = options.load_model(args) if args.step is None else Model(_read_stored_model(args))
    if args.faces:
        face = options.load_face(model, args)
        if face.detail:
            print_message("The function renders the face's field alone, without its photo.")
        content = serialize_face_renderer(model, face, args.resolution, args.samples)
    else:
        settings = options.get_values(args, "codes", "resolution", "samples", "truncation")
        content = serialize_renderer(model, **settings)
    guard.write(args.out, content)


def _read_stored_model(args: argparse.Namespace) -> "StoredModel":
    """Configures JAX and returns MODEL, at --step if that is given."""
    from fenerf_jax import runtime
    from fenerf_jax.io.model_file import read_model

    runtime.configure()
    if args.step is None:
        return read_model(args.model)
    from fenerf_jax.training.checkpoint_export import load_model_at_step

    return load_model_at_step(args.model, args.step)


def _register_import(subparsers: options.Subparsers) -> None:
    description = "convert the authors' PyTorch checkpoint to a model file"
    parser = options.add_command(subparsers, "import", description, run_import)
    add = parser.add_argument
    add("generator", metavar="generator.pth", help="the checkpoint, with ema.pth in its directory")
    options.add_output_file_option(parser, (".safetensors",))
    help_text = "its training dataset, which determines the pose distribution"
    options.add_choice_option(parser, "--data", choices.ReleasedDataset, "celebahq", help_text)
    add("--unaveraged", action="store_true", help="use the generator's weights without ema.pth")


def run_import(args: argparse.Namespace) -> None:
    """Converts a PyTorch checkpoint and reports which optional parts it had."""
    from fenerf_jax.io.model_archive import compute_fingerprint
    from fenerf_jax.io.model_file import encode_model
    from fenerf_jax.io.torch_import import import_torch_checkpoint

    stored_model = import_torch_checkpoint(args.generator, args.data, not args.unaveraged)
    fingerprint = compute_fingerprint(stored_model.params)
    guard = options.make_output_guard(args, args.generator, subject=fingerprint)
    guard.write(args.out, encode_model(stored_model))
    grid = "with" if stored_model.config.generator.grid_size else "without"
    pose = "with" if stored_model.pose else "without"
    print_message(f"Wrote {args.out}: the model {grid} the grid, {pose} a discriminator for poses.")
