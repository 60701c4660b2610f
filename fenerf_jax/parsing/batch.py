"""`fenerf parse`: writes a mask for every photo in a directory, and resumes if interrupted."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from etils import epath
from PIL import Image
from tqdm import tqdm

from fenerf_jax.data.error_collector import format_name_list
from fenerf_jax.data.layouts import find_layout, index_by_stem, list_files, report_ignored_files
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.images import encode_mask_png, has_cropped_tag, read_photo
from fenerf_jax.io.model_archive import compute_fingerprint
from fenerf_jax.io.outputs import OutputExistsError, OutputGuard
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.parsing.parser import Parser, ParseResult
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.parallel import map_in_threads

type _MaskStatus = Literal["pending", "current", "protected"]


class _ParseJob(NamedTuple):
    photo_path: epath.Path
    mask_path: Path
    guard: OutputGuard


def list_photos(
    photos: os.PathLike[str] | str, output_directory: Path
) -> tuple[epath.Path, list[str]]:
    """Returns (directory, photo paths relative to it), excluding files in `output_directory`.

    Prints the files that are skipped for their type or name.

    Args:
        photos: A photo, a directory of photos, or a dataset in a known layout.
    """
    path, output_path = resolve_path(photos), resolve_path(output_directory)
    if not path.exists():
        raise UserError(f"{path} does not exist; expected a photo or a directory of photos.")
    if not path.is_dir():
        return path.parent, [path.name]
    names, ignored_names = (
        [name for name in group if not (path / name).is_relative_to(output_path)]
        for group in list_files(path)
    )
    # Photos at the top level take precedence over a dataset in a subdirectory.
    if all("/" in name for name in names) and (match := find_layout(path)):
        root, layout = match
        path = root / layout.photos
        names, ignored_names = map(list, list_files(path))
    if path == output_path:
        raise UserError(f"--out is {path}, the directory of the photos; choose another.")
    report_ignored_files(ignored_names)
    if not names:
        raise UserError(f"{path} contains no photos.")
    index_by_stem(path, names)  # Raises if two photos would have the same output file.
    return path, names


def parse_directory(
    parser: Parser, photos: os.PathLike[str] | str, output_directory: Path, force: bool = False
) -> None:
    """Writes a mask with each photo's relative path and size, unless that mask is up to date.

    Photos that are unreadable or have no face are skipped and listed. So are those whose masks
    were edited or come from elsewhere, unless `force` is set.

    Raises:
        UserError: If no photo has a mask, or if a kept mask is older than its photo.
    """
    jobs = _create_jobs(parser, photos, output_directory, force)
    jobs_by_status: dict[_MaskStatus, list[_ParseJob]] = collections.defaultdict(list)
    for job, status in zip(jobs, map_in_threads(_get_mask_status, jobs), strict=True):
        jobs_by_status[status].append(job)
    pending_jobs = jobs_by_status["pending"]
    errors = _run_jobs(parser, pending_jobs, len(jobs))
    if len(errors) == len(jobs):
        if len(errors) > 1:
            print_message("\n  ".join([f"Skipped {len(errors):,}:", *errors]))
        raise UserError(errors[0])

    summary = f"Wrote {len(pending_jobs) - len(errors):,} masks to {output_directory}"
    current_count = len(jobs_by_status["current"])
    summary += f"; {current_count:,} already existed and are up to date." if current_count else "."
    skipped = errors + [
        f"{job.mask_path} is kept: it was edited, or its origin is unknown."
        for job in jobs_by_status["protected"]
    ]
    if skipped:
        summary += f" Skipped {len(skipped):,}:"
    print_message("\n  ".join([summary, *skipped]))
    _check_protected_masks(jobs_by_status["protected"])


def _create_jobs(
    parser: Parser, photos: os.PathLike[str] | str, output_directory: Path, force: bool
) -> list[_ParseJob]:
    """Returns a job for each photo. Raises if a mask would replace any of the photos."""
    directory, names = list_photos(photos, output_directory)
    photo_paths, output_path = [directory / name for name in names], resolve_path(output_directory)
    mask_names = [Path(name).with_suffix(".png") for name in names]
    if collisions := {output_path / name for name in mask_names}.intersection(photo_paths):
        raise UserError(f"The mask would replace {min(collisions)}; choose another --out.")
    settings = (compute_fingerprint(parser.params), parser.config)
    return [
        _ParseJob(path, output_directory / name, OutputGuard([path], force, settings=settings))
        for path, name in zip(photo_paths, mask_names, strict=True)
    ]


def _get_mask_status(job: _ParseJob) -> _MaskStatus:
    if job.guard.is_up_to_date(job.mask_path):
        return "current"
    return "pending" if _is_replaceable(job.mask_path, job.guard) else "protected"


def _is_replaceable(path: Path, guard: OutputGuard) -> bool:
    try:
        guard.check(path)
    except OutputExistsError:
        return False
    return True


def _run_jobs(parser: Parser, jobs: Sequence[_ParseJob], photo_count: int) -> list[str]:
    """Writes the mask of each job. Returns the sorted error messages of those that fail."""
    errors: list[str] = []

    def record_failure(job: _ParseJob, error: UserError) -> None:
        errors.append(str(error))
        # An outdated mask would be paired with the new photo. `force` never deletes an edited one.
        if _is_replaceable(job.mask_path, dataclasses.replace(job.guard, force=False)):
            job.mask_path.unlink(missing_ok=True)

    def try_read_photo(job: _ParseJob) -> tuple[_ParseJob, Image.Image] | None:
        try:
            return job, read_photo(job.photo_path)
        except InvalidFileError as error:
            record_failure(job, error)
            return None

    def try_write_mask(parsed_photo: tuple[_ParseJob, Image.Image, ParseResult]) -> None:
        job, photo, result = parsed_photo
        try:
            mask = parser.require_face(os.fspath(job.photo_path), result).get_mask(photo.size)
            job.guard.write(job.mask_path, encode_mask_png(mask, has_cropped_tag(photo)))
        except (InvalidFileError, OutputExistsError) as error:
            record_failure(job, error)

    progress_bar = tqdm(
        jobs, "Parsing", photo_count, initial=photo_count - len(jobs), unit="photo", disable=None
    )
    loaded_photos = filter(None, map_in_threads(try_read_photo, progress_bar))
    for _ in map_in_threads(try_write_mask, _parse_in_batches(parser, loaded_photos)):
        pass
    return sorted(errors)


def _check_protected_masks(jobs: Iterable[_ParseJob]) -> None:
    """Raises if a mask that may not be replaced predates its photo, and so may be of another."""
    outdated = [
        os.fspath(job.mask_path)
        for job in jobs
        if job.photo_path.stat().mtime > job.mask_path.stat().st_mtime
    ]
    if outdated:
        raise UserError(
            f"Kept {format_name_list(outdated, 'masks that are older than their photos')}. "
            "Delete them or add --force to parse again, or `touch` them if they still match."
        )


def _parse_in_batches(
    parser: Parser, loaded_photos: Iterable[tuple[_ParseJob, Image.Image]]
) -> Iterator[tuple[_ParseJob, Image.Image, ParseResult]]:
    """Yields (job, photo, result), consuming the photos lazily."""
    for batch in itertools.batched(loaded_photos, 2 * parser.batch_size):
        jobs, photos = zip(*batch, strict=True)
        yield from zip(jobs, photos, parser.parse(photos), strict=True)
