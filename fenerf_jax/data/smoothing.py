"""Detects class ids that were resized with interpolation, which invents classes along edges."""

import numpy as np

from fenerf_jax.errors import InvalidFileError
from fenerf_jax.io.masks import Mask

SMOOTHED = "ids smoothed"  # an `InvalidFileError.kind`

_MAX_SCANLINES = 256
_MIN_RAMP_COUNT = 100
_MIN_RAMP_FRACTION = 0.04  # of the pixels on an edge
_MIN_RAMP_CLASSES = 8  # Real masks have ramps in up to 5 classes, such as a sliver of skin.


def check_smoothing(mask: Mask) -> None:
    """Raises if the edges of `mask` are ramps through the ids between those on either side."""
    step = -(-max(mask.ids.shape) // _MAX_SCANLINES)
    ramps, edge_count, extremum_count = [], 0, 0
    for scanlines in (mask.ids[::step], mask.ids[:, ::step].T):
        slopes = np.sign(np.diff(scanlines.astype(np.int8)))
        slope_products = slopes[:, :-1] * slopes[:, 1:]
        ramps.append(scanlines[:, 1:-1][slope_products > 0])
        edge_count += int(np.count_nonzero(slopes[:, :-1] | slopes[:, 1:]))
        extremum_count += int(np.count_nonzero(slope_products < 0))
    ramp_ids = np.concatenate(ramps)
    # Thin regions and noise produce local extrema at least as often as ramps.
    if len(ramp_ids) < max(_MIN_RAMP_COUNT, _MIN_RAMP_FRACTION * edge_count, 2 * extremum_count):
        return
    if (np.bincount(ramp_ids) > max(2, 0.01 * len(ramp_ids))).sum() >= _MIN_RAMP_CLASSES:
        raise InvalidFileError(
            SMOOTHED,
            f"{mask.name} has smoothed class ids: interpolation has added false classes along its "
            "edges. Use the original mask, or resize it with nearest-neighbor sampling.",
        )
