"""Expands the paths given to `fenerf invert` and `fenerf edit` into jobs, and runs those."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fenerf_jax.data.error_collector import format_name_list
from fenerf_jax.data.layouts import find_layout, index_by_stem, list_files, list_pairs
from fenerf_jax.editing.results import FACE_FILENAME
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.outputs import OutputExistsError, OutputGuard
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.parsing.batch import list_photos
from fenerf_jax.utils.console import print_message


class InversionJob(NamedTuple):
    """The inputs of one inversion, and the directory of its result."""

    output_directory: Path
    photo: os.PathLike[str] | None
    mask: os.PathLike[str] | Mapping[int, os.PathLike[str]] | None  # a file, or one for each class


class EditJob(NamedTuple):
    """The inputs of one edit, and the directory of its result."""

    output_directory: Path
    face: Path | int | None  # a file or a seed; None to invert `photo`
    photo: os.PathLike[str] | None


def run_jobs[Job: (InversionJob, EditJob)](
    jobs: Sequence[Job],
    make_guard: Callable[[Job], OutputGuard],
    run_job: Callable[[Job], None],
    participle: str,
) -> None:
    """Runs the jobs whose results are missing or outdated. A failed job is reported at the end."""
    errors = []
    for job in jobs:
        guard = make_guard(job)
        if not guard.force and guard.is_up_to_date(job.output_directory / FACE_FILENAME):
            print_message(f"{job.output_directory}: done already.")
            continue
        try:
            run_job(job)
        except (InvalidFileError, OutputExistsError) as error:
            errors.append(error)
            print_message(f"{job.output_directory}: skipped. {error}")
    if errors:
        raise UserError(f"{len(errors)} of {len(jobs)} could not be {participle}. {errors[0]}")


def list_edit_jobs(
    face: Path | int | None, photos: Path | None, output_directory: Path
) -> list[EditJob]:
    """Returns one job, or one for each face or photo of a directory, as `list_jobs` does."""
    if face is None:
        jobs = list_jobs(photos, None, output_directory)
        return [EditJob(job.output_directory, None, job.photo) for job in jobs]
    is_batch = isinstance(face, Path) and face.is_dir() and not (face / FACE_FILENAME).exists()
    if photos and photos.is_dir() != is_batch:
        expected = "a directory of photos" if is_batch else "one photo"
        raise UserError(f"The photo is {photos}; expected {expected}, to match the face {face}.")
    if not (is_batch and isinstance(face, Path)):
        return [EditJob(output_directory, face, photos)]
    # The output directory may lie inside, and then holds the results of an earlier run.
    directories = sorted(
        path.parent
        for path in face.rglob(FACE_FILENAME)
        if not path.resolve().is_relative_to(output_directory.resolve())
    )
    if not directories:
        raise UserError(f"{face} holds no {FACE_FILENAME} outside of {output_directory}.")
    # `fenerf invert` names each face's directory after its photo.
    photo_jobs = list_jobs(photos, None, face) if photos else []
    originals = {job.output_directory: job.photo for job in photo_jobs}
    if photos and (unpaired := [str(x) for x in directories if x not in originals]):
        raise UserError(f"{photos} lacks the photos of {format_name_list(unpaired, 'faces')}.")
    return [
        EditJob(output_directory / x.relative_to(face), x, originals.get(x)) for x in directories
    ]


def list_jobs(
    photos: Path | None, masks: Path | None, output_directory: Path
) -> list[InversionJob]:
    """Returns one job if the inputs are files, or one for each image if they are directories.

    Each job of a directory writes to a subdirectory of `output_directory`, named after its image.
    """
    paths = [path for path in (photos, masks) if path]
    if not any(path.is_dir() for path in paths):
        return [InversionJob(output_directory, photos, masks)]
    if not all(path.is_dir() for path in paths):
        raise UserError(
            f"Only one of {photos} and {masks} is a directory; "
            "expected two directories or two files."
        )
    if photos is None:
        return _list_mask_jobs(paths[0], output_directory)
    if masks is None:
        return _list_photo_jobs(photos, output_directory)
    return _list_paired_jobs(photos, masks, output_directory)


def _list_mask_jobs(masks: Path, output_directory: Path) -> list[InversionJob]:
    """Returns a job without a photo for each mask."""
    mask_names = _index_masks(masks).values()
    if not mask_names:
        raise UserError(f"The directory {masks} holds no masks; expected at least one image file.")
    return [
        InversionJob(_get_job_directory(output_directory, name), None, resolve_path(masks) / name)
        for name in mask_names
    ]


def _list_photo_jobs(photos: Path, output_directory: Path) -> list[InversionJob]:
    """Returns a job for each photo, with its mask if `photos` is a dataset that has masks."""
    directory, photo_names = list_photos(photos, output_directory)
    if directory != resolve_path(photos) and (dataset := find_layout(photos)):
        root, layout = dataset
        if (root / layout.masks).is_dir():
            listing = list_pairs(root)
            listing.report_unpaired()
            return [
                InversionJob(
                    _get_job_directory(output_directory, pair.photo.partition("/")[2]),
                    root / pair.photo,
                    listing.get_mask_paths(pair),
                )
                for pair in listing.pairs
            ]
    return [
        InversionJob(_get_job_directory(output_directory, name), directory / name, None)
        for name in photo_names
    ]


def _list_paired_jobs(photos: Path, masks: Path, output_directory: Path) -> list[InversionJob]:
    """Returns a job for each photo, with the mask of the same stem."""
    directory, photo_names = list_photos(photos, output_directory)
    masks_by_stem, photos_by_stem = _index_masks(masks), index_by_stem(directory, photo_names)
    if unpaired := [name for stem, name in photos_by_stem.items() if stem not in masks_by_stem]:
        raise UserError(f"{masks} lacks the masks of {format_name_list(unpaired, 'photos')}.")
    return [
        InversionJob(
            _get_job_directory(output_directory, name),
            directory / name,
            masks / masks_by_stem[stem],
        )
        for stem, name in photos_by_stem.items()
    ]


def _index_masks(masks: Path) -> Mapping[str, str]:
    """Returns the names of the images in the directory `masks`, by stem."""
    directory = resolve_path(masks)
    return index_by_stem(directory, list_files(directory).images)


def _get_job_directory(output_directory: Path, image_name: str) -> Path:
    return output_directory / os.path.splitext(image_name)[0]
