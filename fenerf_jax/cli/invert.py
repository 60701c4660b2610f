"""`fenerf invert`."""

import argparse
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fenerf_jax.cli import options
from fenerf_jax.config import choices
from fenerf_jax.utils.console import print_message, show_progress

if TYPE_CHECKING:
    from fenerf_jax.editing.batch import InversionJob
    from fenerf_jax.io.outputs import OutputGuard
    from fenerf_jax.model import Model
    from fenerf_jax.parsing.parser import Parser

_METRIC_FORMATS = {"psnr": "PSNR {:.1f} dB", "lpips": "LPIPS {:.3f}", "miou": "mIoU {:.3f}"}


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `invert`."""
    description = "reconstruct a 3D face from a photo, or from each photo in a directory"
    parser = options.add_command(subparsers, "invert", description, run_invert)
    options.add_model_argument(parser)
    add = parser.add_argument
    add("photo", type=Path, nargs="?", metavar="PHOTO", help="omit it to fit only a mask")
    add("--mask", type=Path, help="the photo's mask, or a directory of masks")
    options.add_output_directory_option(parser)
    options.add_force_option(parser)
    options.add_photo_options(parser)
    help_text = "initialization; auto uses the encoders if the model has them"
    options.add_choice_option(parser, "--start", choices.InversionStart, "auto", help_text)
    help_text = (
        f"latent optimization steps; default: {choices.DEFAULT_INVERSION_STEPS}, "
        f"or {choices.DETAIL_INVERSION_STEPS} if the model holds a parser"
    )
    add("--steps", type=int, metavar="N", help=help_text)
    help_text = "steps of pivotal tuning afterwards, for a closer reconstruction; try 200"
    add("--tune-steps", type=int, default=0, metavar="N", help=help_text)
    add("--resolution", type=int, metavar="R", help="size of the fitted render in pixels")
    help_text = "framing of the input"
    options.add_choice_option(parser, "--framing", choices.PhotoFraming, "auto", help_text)
    options.add_label_order_option(parser)
    options.add_detail_option(parser)


def run_invert(args: argparse.Namespace) -> None:
    """Inverts one input or a directory of inputs, and writes a result directory for each."""
    from fenerf_jax.editing.batch import list_jobs, run_jobs

    jobs = list_jobs(args.photo, args.mask, args.out)
    model = options.load_model(args, saves_faces=True)
    face_parser = options.load_optional_parser(args)
    is_single_input = jobs[0].output_directory == args.out
    if is_single_input:
        _run_job(args, model, face_parser, jobs[0])
    else:
        run_job = functools.partial(_run_job, args, model, face_parser)
        run_jobs(jobs, functools.partial(_make_guard, args), run_job, "inverted")


def _get_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = ("start", "steps", "tune_steps", "resolution", "label_order", "framing", "detail")
    return options.get_values(args, *names) | options.get_photo_settings(args)


def _make_guard(args: argparse.Namespace, job: "InversionJob") -> "OutputGuard":
    from fenerf_jax.io.paths import resolve_path

    masks = job.mask.values() if isinstance(job.mask, Mapping) else [job.mask]
    inputs = [resolve_path(path) for path in (job.photo, *masks) if path]
    settings = _get_settings(args) | options.get_values(args, "precision")
    return options.make_output_guard(args, *inputs, subject=inputs[:1], settings=settings)


def _run_job(
    args: argparse.Namespace, model: "Model", face_parser: "Parser | None", job: "InversionJob"
) -> None:
    from fenerf_jax.detail.image_ops import crop_canvas
    from fenerf_jax.editing import inversion
    from fenerf_jax.editing.results import INPUT_FILENAME, RESULT_FILENAMES, write_result
    from fenerf_jax.io.images import encode_photo_png
    from fenerf_jax.visualization import DisplayOptions, to_uint8

    guard, directory = _make_guard(args, job), job.output_directory
    filenames = (INPUT_FILENAME, *RESULT_FILENAMES) if job.photo else RESULT_FILENAMES
    guard.check(*(directory / name for name in filenames))
    default_steps = inversion.get_defaults(model, args.detail and bool(job.photo)).steps
    steps = default_steps if args.steps is None else args.steps
    with show_progress("Inverting", steps + args.tune_steps) as progress:
        face, report, target = inversion.invert(
            model, job.photo, job.mask, parser=face_parser, progress=progress, **_get_settings(args)
        )
    resolution = max(DisplayOptions().get_resolution(model), report["resolution"])
    display_options = DisplayOptions(resolution=None if face.detail else resolution)
    pixels = None if target.rgb is None else to_uint8(target.rgb)
    if face.detail:
        pixels = crop_canvas(face.detail.photo)
    extra_files = {}
    if pixels is not None:
        extra_files[INPUT_FILENAME] = lambda: encode_photo_png(pixels, cropped=True)
    write_result(directory, guard, model, face, report, display_options, extra_files)
    print_message(f"{directory}: {_format_report(report)}")


def _format_report(report: dict[str, Any]) -> str:
    metrics = ", ".join(
        template.format(report[name])
        for name, template in _METRIC_FORMATS.items()
        if report[name] is not None
    )
    if report["detail"]:
        metrics = f"the face keeps the photo; its field alone has {metrics}"
    return f"{metrics}, at {report['resolution']} px; the input was taken as {report['framing']}."
