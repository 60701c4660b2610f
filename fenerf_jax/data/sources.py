"""The interface of data sources, and the selection of one from a config."""

from typing import Protocol

from fenerf_jax.config.schema import CameraConfig, SourceConfig
from fenerf_jax.data.consistency import find_consistency_error
from fenerf_jax.data.examples import Example
from fenerf_jax.data.image_folder import (
    ImageFolder,
    detect_dataset_format,
    make_alignment_error,
    make_label_order_error,
)
from fenerf_jax.data.label_orders import CANONICAL_ORDER
from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.data.synthetic import SyntheticHeads
from fenerf_jax.utils.console import print_message


class DataSource(Protocol):
    """A random-access sequence of square examples. Indexing may raise `InvalidFileError`."""

    @property
    def size(self) -> int:
        """The resolution of every example."""

    @property
    def identity(self) -> str:
        """A digest that survives moving or copying the data. Runs store it as `data_identity`."""

    @property
    def fingerprint(self) -> str:
        """The cache key: a digest that changes whenever the examples may have changed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


def open_data_source(
    data: SourceConfig, crop: float, camera: CameraConfig, option_prefix: str = "--config.data."
) -> DataSource:
    """Returns the dataset at `data.path`, or synthetic heads if that is empty.

    Args:
        crop: The central fraction of an aligned photo that is kept.
        camera: The camera that renders synthetic heads.
        option_prefix: The prefix of the command-line options that error messages suggest.
    """
    if not data.path:
        return SyntheticHeads(data.synthetic, data.size, camera)
    listing = list_pairs(data.path)
    dataset_format = detect_dataset_format(listing, crop, data.label_order)
    if (label_order := dataset_format.label_order) is None:
        option = "--label-order=" if option_prefix == "--" else f"{option_prefix}label_order="
        raise make_label_order_error(listing, option)
    framing = dataset_format.framing if data.framing == "auto" else data.framing
    dataset = ImageFolder(
        listing, data.size, crop, label_order, framing, data.label_order == "auto"
    )
    if consistency_error := find_consistency_error(dataset):  # Rotated masks also look unaligned.
        raise consistency_error
    if framing == "unaligned":
        raise make_alignment_error(listing, dataset_format, option_prefix)
    listing.report_skipped()
    if label_order != CANONICAL_ORDER:
        print_message(f"Reading the masks in the {label_order} label order.", to_stderr=True)
    if framing == "cropped" and crop < 1:
        print_message("The faces are already cropped, and are not cropped again.", to_stderr=True)
    return dataset
