"""Dataset-level checks for faults that a single pair cannot prove: missing or mismatched masks."""

import contextlib
from collections.abc import Sequence

from PIL import Image
from scipy import special

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.data import correspondence
from fenerf_jax.data.correspondence import MaskBoundaries, Mismatch
from fenerf_jax.data.image_folder import ImageFolder, get_sample_indices
from fenerf_jax.data.layouts import DatasetListing
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.atomic import write_atomic
from fenerf_jax.io.paths import get_cache_directory
from fenerf_jax.utils.parallel import map_in_threads

# (fraction, count): up to fraction * faces + count faces may lack the file of a class. Of real
# faces none lacks skin or a nose, 0.6% lack a lip, and about 3% lack each of the other classes.
_MISSING_CLASS_LIMITS = {
    "skin": (0.001, 0),
    "nose": (0.01, 1),
    **dict.fromkeys(("u_lip", "l_lip"), (0.05, 3)),
    **dict.fromkeys(("hair", "neck", "l_eye", "r_eye", "l_brow", "r_brow"), (0.15, 5)),
}

_OTHER_PHOTO_COUNT = 8
_SIGNIFICANCE_LEVEL = 1e-4
# The null hypothesis: upper bounds on how often `find_mismatch` flags a valid pair.
_FALSE_POSITIVE_RATES: dict[Mismatch, float] = {"rotated": 0.01, "mirrored": 0.01, "shuffled": 0.05}
_MISMATCH_MESSAGES: dict[Mismatch, tuple[str, str]] = {  # (cause, fix)
    "rotated": ("are rotated relative to their photos", "Give both the same rotation"),
    "mirrored": ("are mirrored relative to their photos", "Flip the masks or the photos back"),
    "shuffled": ("fit another photo better", "Give each mask the name of its own photo"),
}


def find_consistency_error(dataset: ImageFolder) -> UserError | None:
    """Returns the error if masks are incomplete or do not match their photos.

    A pass is cached by the dataset's fingerprint, so that later runs decode no photo for it.
    """
    marker_path = get_cache_directory() / "checks" / f"{dataset.fingerprint}.passed"
    with contextlib.suppress(OSError):
        if marker_path.exists():
            return None
    error = _find_missing_class_error(dataset.listing) or _find_mismatch_error(dataset)
    if error is None:
        with contextlib.suppress(OSError):  # A read-only cache must not fail the command.
            write_atomic(marker_path, b"")
    return error


def select_significant_mismatch(mismatches: Sequence[Mismatch | None]) -> Mismatch | None:
    """Returns the most frequent mismatch if a one-sided binomial test rejects chance for any."""
    counts = {kind: mismatches.count(kind) for kind in _FALSE_POSITIVE_RATES}
    is_significant = any(
        special.bdtrc(counts[kind] - 1, len(mismatches), rate) < _SIGNIFICANCE_LEVEL
        for kind, rate in _FALSE_POSITIVE_RATES.items()
    )
    return max(counts, key=counts.__getitem__) if is_significant else None


def _find_missing_class_error(listing: DatasetListing) -> UserError | None:
    """Returns the error if too many faces lack the file of a class that nearly all faces have."""
    pairs = [(photo, mask) for photo, mask in listing.pairs if isinstance(mask, dict)]
    photos_by_class = {}
    for name, (fraction, count) in _MISSING_CLASS_LIMITS.items():
        photos = [photo for photo, mask in pairs if CLASS_IDS[name] not in mask]
        if len(photos) > fraction * len(pairs) + count:
            photos_by_class[name] = photos
    if not photos_by_class:
        return None
    photos = sorted(set().union(*photos_by_class.values()))
    return UserError(
        f"Part files ({', '.join(photos_by_class)}) are missing for {len(photos):,} of "
        f"{len(pairs):,} faces in {listing.root}, such as {photos[0]}. Unpack the whole download."
    )


def _find_mismatch_error(dataset: ImageFolder) -> UserError | None:
    """Returns the error if too many of a sample of masks do not match their photos."""

    def read_sample(index: int) -> tuple[int, MaskBoundaries, Image.Image] | None:
        try:
            photo, ids = dataset.read_uncropped(index, correspondence.THUMBNAIL_RESOLUTION)
        except InvalidFileError:  # It is reported later, when every file is read.
            return None
        boundaries = correspondence.compute_mask_boundaries(ids)
        return (index, boundaries, correspondence.make_thumbnail(photo)) if boundaries else None

    samples = list(filter(None, map_in_threads(read_sample, get_sample_indices(len(dataset)))))
    thumbnails = [thumbnail for _, _, thumbnail in samples]

    def find_sample_mismatch(position: int) -> Mismatch | None:
        _, boundaries, thumbnail = samples[position]
        others = (thumbnails[position + 1 :] + thumbnails[:position])[:_OTHER_PHOTO_COUNT]
        return correspondence.find_mismatch(boundaries, thumbnail, others)

    mismatches = list(map_in_threads(find_sample_mismatch, range(len(samples))))
    if (kind := select_significant_mismatch(mismatches)) is None:
        return None
    cause, fix = _MISMATCH_MESSAGES[kind]
    example = dataset.listing.pairs[samples[mismatches.index(kind)][0]].photo
    return UserError(
        f"The masks and photos in {dataset.listing.root} do not match: {mismatches.count(kind)} of "
        f"{len(samples)} sampled masks {cause}, such as that of {example}. {fix}."
    )
