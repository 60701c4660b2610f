"""`fenerf data check`: reads a whole dataset as training would, and reports on it."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.data.consistency import find_consistency_error
from fenerf_jax.data.error_collector import MAX_LISTED_NAMES, ErrorCollector
from fenerf_jax.data.examples import Example
from fenerf_jax.data.image_folder import (
    ImageFolder,
    detect_dataset_format,
    make_alignment_error,
    make_label_order_error,
)
from fenerf_jax.data.label_orders import CANONICAL_ORDER
from fenerf_jax.data.landmarks import count_class_pixels
from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.errors import UNREADABLE

_RESOLUTION = 128
_PREVIEW_COUNT = 32


@dataclass(frozen=True)
class IssueSummary:
    """The number of files with one issue, and their names or messages."""

    count: int
    examples: list[str]  # all skipped files, but only the first few that prevent training


@dataclass(frozen=True)
class ValidationReport:
    """The result of a check. The field names are the keys of `fenerf data check --json`."""

    path: str
    layout: str
    trainable: bool
    problems: list[str]  # the errors that prevent training
    pairs: int  # the number of valid pairs
    unpaired: IssueSummary
    strays: IssueSummary  # ignored files: hidden, or not images
    faults: dict[str, IssueSummary]  # invalid files, by `InvalidFileError.kind`
    label_order: str | None  # None if ambiguous
    framing: str
    aligned_share: float | None  # the fraction of up to 200 faces; None if no face was found
    class_shares: list[float]  # each class's fraction of the pixels after cropping


def validate_dataset(
    path: os.PathLike[str] | str, label_order: str = "auto", crop: float = 0.8
) -> tuple[ValidationReport, list[Example]]:
    """Returns (report, evenly spaced examples for a preview)."""
    listing = list_pairs(path)
    dataset_format = detect_dataset_format(listing, crop, label_order)
    detected_order, is_unaligned = dataset_format.label_order, dataset_format.framing == "unaligned"
    # Read every pair even if the format is unusable, so that one report has all the errors.
    dataset = ImageFolder(
        listing,
        _RESOLUTION,
        crop,
        label_order=detected_order or CANONICAL_ORDER,
        framing="cropped" if is_unaligned else dataset_format.framing,
        verify_label_order=label_order == "auto" and detected_order is not None,
    )
    error_collector = ErrorCollector(len(dataset))
    class_fractions, previews = _scan_dataset(dataset, error_collector)
    errors = [
        error_collector.get_validation_error(),
        find_consistency_error(dataset),
        None if detected_order else make_label_order_error(listing, "--label-order "),
        make_alignment_error(listing, dataset_format) if is_unaligned else None,
    ]
    report = ValidationReport(
        path=os.fspath(listing.root),
        layout=listing.layout.name,
        trainable=not any(errors),
        problems=[str(error) for error in errors if error],
        pairs=len(dataset) - len(error_collector.get_messages()),
        unpaired=_summarize_issue(listing.unpaired),
        strays=_summarize_issue(listing.ignored_files),
        faults={
            kind: _summarize_issue(messages, None if kind == UNREADABLE else MAX_LISTED_NAMES)
            for kind, messages in error_collector.errors_by_kind.items()
        },
        label_order=detected_order,
        framing=dataset_format.framing,
        aligned_share=dataset_format.aligned_fraction,
        class_shares=class_fractions.tolist(),
    )
    return report, previews


def format_report(report: ValidationReport) -> str:
    """Returns the report as text for a terminal."""
    aligned = "" if report.aligned_share is None else f" ({report.aligned_share:.0%} are aligned)"
    lines = [
        f"{report.path}: {report.pairs:,} usable pairs, in the {report.layout} layout.",
        f"Label order: {report.label_order or 'ambiguous'}.",
        f"Framing: {report.framing}{aligned}.",
    ]
    issues = {"Unpaired files": report.unpaired, "Ignored files": report.strays}
    issues |= {f"Invalid pairs ({kind})": issue for kind, issue in report.faults.items()}
    for title, issue in issues.items():
        if issue.count:
            lines += [f"{title}: {issue.count:,}", *(f"  {name}" for name in issue.examples)]
    fractions = zip(CLASS_NAMES, report.class_shares, strict=True)
    cells = [f"{name:<10} {fraction:6.2%}" for name, fraction in fractions]
    lines += ["Class fractions:", *("  " + "   ".join(row) for row in itertools.batched(cells, 4))]
    if report.trainable:
        lines.append("The dataset is ready for training.")
    return "\n".join(lines)


def _scan_dataset(
    dataset: ImageFolder, error_collector: ErrorCollector
) -> tuple[np.ndarray, list[Example]]:
    """Reads every pair. Returns (class fractions, evenly spaced examples) of the valid ones."""
    pixel_counts = np.zeros(len(CLASS_NAMES))
    previews: list[Example] = []
    examples = error_collector.iter_valid(dataset.__getitem__, "Checking", fail_fast=False)
    for index, example in enumerate(examples):
        pixel_counts += count_class_pixels(example.mask)
        if index * _PREVIEW_COUNT >= len(previews) * len(dataset):
            previews.append(example)
    return pixel_counts / max(pixel_counts.sum(), 1), previews


def _summarize_issue(names: Sequence[str], limit: int | None = None) -> IssueSummary:
    return IssueSummary(len(names), list(names[:limit]))
