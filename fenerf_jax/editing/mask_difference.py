"""Compares a repainted mask with a reference, and separates paint from encoding noise.

Resampling and lossy compression change labels only along outlines. A reference is an array of
class ids with the mask's aspect ratio, and the two are compared at the smaller of their sizes.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.detail.image_ops import resize_labels
from fenerf_jax.io.masks import Mask, find_outline_pixels

_TILES_PER_SIDE = 12
_MIN_TILE_SIZE = 4
_MAX_THIN_PAINT_TILE_FRACTION = 0.5  # Thin differences in more of the outline's tiles are noise.

_LOW_PASS_SIGMA = 1.0  # in pixels; resampling and JPEG preserve the mean color at this scale
_MIN_COVERAGE, _MIN_SEED_COVERAGE = 0.2, 0.45  # fractions of the step from the old to the new color
_NOISE_FLOOR = 32  # an RGB distance
_NOISE_PER_CONTRAST = 0.14
_CONTRAST_WINDOW = (9, 9, 1)  # JPEG's subsampled chroma bleeds up to 4 pixels from an edge.
_MIN_SEED_COUNT = 3  # in a 3 x 3 window; JPEG's ringing gives isolated ones
_EIGHT_CONNECTED = np.ones((3, 3), bool)


def compute_outline_agreement(mask: Mask, reference: np.ndarray) -> np.ndarray:
    """Returns, for each tile with outlines in `reference`, the fraction of them that `mask` has.

    Paint lowers this in some tiles. Another view or another face lowers it in nearly all.
    """
    ids, reference = _resize_to_smaller(mask.ids, reference)
    is_equal = ids == reference
    edge_counts, kept_counts = np.zeros((2, *ids.shape), np.uint8)
    for first, second in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        is_edge = reference[first] != reference[second]
        edge_counts[first] += is_edge
        kept_counts[first] += is_edge & is_equal[first] & is_equal[second]
    edge_totals, kept_totals = _sum_tiles(edge_counts), _sum_tiles(kept_counts)
    if not edge_totals.any():
        return np.array([is_equal.mean()])
    has_outline = edge_totals >= edge_totals.max() / 4
    return kept_totals[has_outline] / edge_totals[has_outline]


def find_paint(mask: Mask, reference: np.ndarray) -> np.ma.MaskedArray:
    """Returns the ids of `mask`, masked wherever they were not painted over `reference`."""
    ids, old_ids = _resize_to_smaller(mask.ids, reference)
    is_changed = ids != old_ids
    if mask.is_opaque is not None:
        is_changed &= resize_labels(mask.is_opaque, ids.shape)
    if mask.blended_colors is None:
        is_painted = _find_paint_in_labels(ids, old_ids, is_changed)
    else:
        new_colors, old_colors = (
            _low_pass_colors(colors, ids.shape)
            for colors in (mask.blended_colors, PALETTE[reference])
        )
        is_painted = _find_paint_in_colors(ids, old_ids, is_changed, new_colors - old_colors)
    return np.ma.masked_array(ids, ~is_painted)


def _find_paint_in_labels(
    ids: np.ndarray, old_ids: np.ndarray, is_changed: np.ndarray
) -> np.ndarray:
    """Returns the changed pixels, without the thin changes if those follow most outlines."""
    is_outline = find_outline_pixels(old_ids)
    is_thick = _select_seeded_regions(ids, is_changed, is_changed & ~is_outline)
    thin_tile_count = np.count_nonzero(_sum_tiles(is_changed & ~is_thick))
    outline_tile_count = np.count_nonzero(_sum_tiles(is_outline))
    is_noisy = thin_tile_count > _MAX_THIN_PAINT_TILE_FRACTION * outline_tile_count
    return is_thick if is_noisy else is_changed


def _find_paint_in_colors(
    ids: np.ndarray, old_ids: np.ndarray, is_changed: np.ndarray, color_change: np.ndarray
) -> np.ndarray:
    """Returns the changed regions whose low-passed color has moved toward their new class's."""
    old_colors = PALETTE[old_ids].astype(np.float32)
    step = PALETTE[ids] - old_colors
    step_length = np.linalg.norm(step, axis=-1).clip(1)
    distance = (color_change * step).sum(-1) / step_length
    contrast = np.linalg.norm(ndimage.morphological_gradient(old_colors, _CONTRAST_WINDOW), axis=-1)
    noise = _NOISE_FLOOR + _NOISE_PER_CONTRAST * contrast
    is_candidate = is_changed & (distance > _MIN_COVERAGE * step_length)
    is_seed = is_candidate & (distance > np.maximum(_MIN_SEED_COVERAGE * step_length, noise))
    seed_counts = ndimage.convolve(is_seed.astype(np.uint8), _EIGHT_CONNECTED, mode="constant")
    return _select_seeded_regions(ids, is_candidate, is_seed & (seed_counts >= _MIN_SEED_COUNT))


def _select_seeded_regions(
    ids: np.ndarray, is_candidate: np.ndarray, is_seed: np.ndarray
) -> np.ndarray:
    """Returns the connected regions of candidates of one class that contain a seed."""
    is_selected = np.zeros_like(is_candidate)
    for class_id in np.unique(ids[is_seed]):
        in_class = is_candidate & (ids == class_id)
        is_selected |= ndimage.binary_propagation(is_seed & in_class, _EIGHT_CONNECTED, in_class)
    return is_selected


def _resize_to_smaller(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shape = min(first.shape, second.shape)
    return resize_labels(first, shape), resize_labels(second, shape)


def _low_pass_colors(rgb: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    resized = Image.fromarray(rgb).resize((shape[1], shape[0]), Image.Resampling.BOX)
    return ndimage.gaussian_filter(np.asarray(resized, np.float32), _LOW_PASS_SIGMA, axes=(0, 1))


def _sum_tiles(values: np.ndarray) -> np.ndarray:
    tile_size = max(min(values.shape) // _TILES_PER_SIDE, _MIN_TILE_SIZE)
    for axis, length in enumerate(values.shape):
        values = np.add.reduceat(values, np.arange(0, length, tile_size), axis, np.int64)
    return values
