"""`fenerf edit`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fenerf_jax.cli import options
from fenerf_jax.config import choices
from fenerf_jax.errors import UserError
from fenerf_jax.utils.console import print_message, show_progress

if TYPE_CHECKING:
    from fenerf_jax.editing.batch import EditJob
    from fenerf_jax.face import Face
    from fenerf_jax.io.outputs import OutputGuard
    from fenerf_jax.model import Model


def register_commands(subparsers: options.Subparsers) -> None:
    """Adds `edit`."""
    description = "change a face, a directory of faces or a photo by name, color or painted mask"
    parser = options.add_command(subparsers, "edit", description, run_edit)
    options.add_model_argument(parser)
    options.add_face_options(parser)
    add = parser.add_argument
    help_text = "the face's or its photo's mask, repainted, or the paint on transparency"
    add("--mask", type=Path, metavar="EDITED", help=help_text)
    assignments: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    help_text = f"strengths from -1 to 1 of {', '.join(choices.NAMED_CHANGES)}"
    add("--change", type=_parse_change, metavar="NAME=X", help=help_text, **assignments)
    help_text = "a class's color, such as hair=#a04020; also lips, eyes and brows"
    add(
        "--color",
        "--colour",
        type=_parse_assignment,
        metavar="CLASS=COLOR",
        help=help_text,
        **assignments,
    )
    help_text = "also write the whole photo with the edits; without --face, it is inverted first"
    add("--photo", type=Path, metavar="ORIGINAL", help=help_text)
    options.add_output_directory_option(parser)
    options.add_force_option(parser)
    options.add_detail_option(parser)
    for angle in ("yaw", "pitch"):
        help_text = f"{angle} of the mask in radians; default: as recorded in it, or the face's"
        add(f"--{angle}", type=float, help=help_text)
    help_text = "samples per ray, if the mask's render set them"
    add("--samples", type=options.make_int_parser(1), metavar="S", help=help_text)
    help_text = f"steps of each fit; default: {choices.DEFAULT_EDIT_STEPS}"
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"{help_text}, or {choices.DETAIL_EDIT_STEPS} for a photo",
    )


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"got {text}; expected NAME=VALUE")
    return name, value


def _parse_change(text: str) -> tuple[str, float]:
    name, value = _parse_assignment(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text}; expected a number after =") from None


def run_edit(args: argparse.Namespace) -> None:
    """Edits each face, and writes a result directory for it."""
    from fenerf_jax.editing.batch import list_edit_jobs, run_jobs

    _validate_arguments(args)
    jobs = list_edit_jobs(args.faces[0] if args.faces else None, args.photo, args.out)
    is_batch = jobs[0].output_directory != args.out
    if is_batch and args.mask:
        raise UserError("--mask is the mask of one face; give that face, and not a directory.")
    args.faces = [] if jobs[0].face is None else [jobs[0].face]
    model = options.load_model(args, saves_faces=True)
    if is_batch:
        run_jobs(
            jobs,
            lambda job: _make_guard(args, job),
            lambda job: _run_job(args, model, job),
            "edited",
        )
    else:
        _run_job(args, model, jobs[0])


def _validate_arguments(args: argparse.Namespace) -> None:
    from fenerf_jax.editing.face_edit import parse_colors
    from fenerf_jax.editing.named_edits import sort_changes

    if not (args.faces or args.photo):
        raise UserError("No face was given; expected --seed N, --face FACE or --photo ORIGINAL.")
    if len(args.faces or ()) > 1:
        raise UserError(
            f"Got {len(args.faces)} faces; expected one face. Give --seed or --face once."
        )
    if not (args.mask or args.change or args.color or (args.faces and args.photo)):
        raise UserError("There is nothing to edit; expected --mask, --change or --color.")
    if args.photo and not args.detail:
        raise UserError("--photo pastes the photo's detail back, so it excludes --no-detail.")
    for flag, assignments in (("--change", args.change), ("--color", args.color)):
        if len(dict(assignments)) < len(assignments):
            raise UserError(f"{flag} has one name twice; expected one value for each name.")
    sort_changes(dict(args.change))
    parse_colors(dict(args.color))


def _make_guard(args: argparse.Namespace, job: "EditJob") -> "OutputGuard":
    face_path = job.face if isinstance(job.face, Path) else None
    settings = options.get_values(
        args, "change", "color", "yaw", "pitch", "samples", "steps", "detail"
    )
    subject = ([job.photo if job.face is None else job.face], args.mask)
    job_args = argparse.Namespace(**vars(args) | {"faces": [face_path]})
    return options.make_output_guard(
        job_args, args.mask, job.photo, subject=subject, settings=settings
    )


def _run_job(args: argparse.Namespace, model: "Model", job: "EditJob") -> None:
    from fenerf_jax.editing import face_edit
    from fenerf_jax.editing.paste_back import check_original, encode_pasted_photo, paste_back
    from fenerf_jax.editing.results import PHOTO_FILENAME, RESULT_FILENAMES, write_result
    from fenerf_jax.visualization import DisplayOptions

    guard, directory = _make_guard(args, job), job.output_directory
    filenames = (PHOTO_FILENAME, *RESULT_FILENAMES) if job.photo else RESULT_FILENAMES
    guard.check(*(directory / name for name in filenames))
    face = _load_face(args, model, job)
    if job.photo and job.face is not None:
        check_original(face, job.photo)  # before the fit, which takes a while
    settings = options.get_values(args, "yaw", "pitch", "samples", "steps", "detail")
    with show_progress("Editing", None) as progress:
        face, report, view = face_edit.edit(
            model,
            face,
            args.mask,
            dict(args.change),
            dict(args.color),
            progress=progress,
            **settings,
        )
    if report["changed"]:  # Show the edit from the pose that it was painted at.
        face = face.with_pose(report["yaw"], report["pitch"])
    extra_files = {}
    if photo := job.photo:
        extra_files[PHOTO_FILENAME] = lambda: encode_pasted_photo(paste_back(model, face, photo))
    resolution = None if face.detail else len(view.labels)
    display_options = DisplayOptions(resolution=resolution, samples=report["samples"])
    write_result(directory, guard, model, face, report, display_options, extra_files)
    lines = _format_mask_report(report) if args.mask else []
    lines += _format_named_report(report)
    lines += [f"Wrote {directory / PHOTO_FILENAME}."] if job.photo else []
    print_message(f"{directory}: " + "\n".join(lines))


def _load_face(args: argparse.Namespace, model: "Model", job: "EditJob") -> "Face":
    """Returns the job's face, or the inversion of its photo if it has none."""
    if job.face is not None:
        return options.load_faces(model, [job.face], args.truncation)[0]
    from fenerf_jax.editing import inversion

    if not model.parser:
        raise UserError(
            f"{args.model} holds no parser to find the face in --photo; "
            "run `fenerf invert` with a mask or a parser, and give its result as --face."
        )
    with show_progress("Inverting", inversion.get_default_steps(model)) as progress:
        return inversion.invert(model, job.photo, progress=progress).face


def _format_named_report(report: dict[str, Any]) -> list[str]:
    requested = [*report["changes"], *report["colors"]]
    lines = []
    if applied := [name for name in requested if name not in report["failed"]]:
        outcome = "Changed" if report["changed"] else "The model could not change"
        lines.append(f"{outcome} {', '.join(applied)}.")
    if failed := [name for name in requested if name in report["failed"]]:
        lines.append(f"The face shows nothing to change for {', '.join(failed)}.")
    return lines


def _format_mask_report(report: dict[str, Any]) -> list[str]:
    if not report["painted_pixels"]:
        return ["the mask has no paint that differs from the face, so it changed nothing."]
    failed = [name for name in report["failed"] if name in report["reached_by_class"]]
    failure = f"model cannot draw what was painted as {', '.join(failed)}"
    if not report["changed"]:
        return [f"the {failure}, so the face is unchanged."]
    lines = [f"{report['reached']:.0%} of the painted pixels took their new label."]
    if failed:
        lines.append(f"The {failure}, so that paint was not applied.")
    if partial := [name for name in report["unreached"] if name not in failed]:
        lines.append(
            f"The model could not reach what was painted as {', '.join(partial)}. "
            "Try a smaller change, or more --steps."
        )
    return lines
