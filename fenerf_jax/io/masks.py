"""Reads masks stored as class ids, palette images, class colors or one file per class."""

import functools
import itertools
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from fenerf_jax.class_sets import CLASS_IDS, CLASS_NAMES, PALETTE
from fenerf_jax.errors import InvalidFileError, UserError
from fenerf_jax.io.images import (
    ImageLike,
    composite_on_black,
    convert_to_srgb,
    get_source_name,
    has_cropped_tag,
    open_image,
    read_photo,
)

type MaskLike = ImageLike | Mapping[int, os.PathLike[str]]

MAX_CLASS_ID = 19  # SofGAN has one more class than CelebAMask-HQ.

# CelebAMask-HQ's own tools use two colors for r_brow.
_KNOWN_COLORS = np.vstack([PALETTE, (51, 255, 255)]).astype(np.int32)
_KNOWN_COLOR_IDS = np.array([*range(len(CLASS_NAMES)), CLASS_IDS["r_brow"]], np.uint8)

_GRAY_MODES = ("L", "I", "I;16", "I;16B", "F")
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "WEBP", "HEIF")
_NOISE_TOLERANCE = 24  # the RGB distance by which JPEG changes a color, away from edges
_NEIGHBORHOOD_SIZE = 15  # the window, in pixels, in which a blended pixel looks for its classes
_MIN_BLENDED_FRACTION = 0.3  # of the outline pixels; fewer inexact ones are a soft brush's
_THIN_REGION_MARGIN = 110  # an RGB distance; see `_resolve_blended_pixels`

_RGB_TO_YCBCR = np.array(
    [[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]], np.float32
)
_YCBCR_PALETTE = PALETTE @ _RGB_TO_YCBCR
_LUMA, _CHROMA = np.s_[..., :1], np.s_[..., 1:]

_SIGMAS = (0.0, 0.5, 0.75, 1.0, 1.5)  # the Gaussian blurs that are considered, in pixels
_MAX_LUMA_SIGMA = 0.5
_NEIGHBOR_COST = 250  # a squared color distance, for each neighbor of another class
_STEP_DAMPING = 1.3  # Pixels that change together interact through the blur.
_SWEEP_COUNT, _SWEEPS_BEFORE_PRUNING = 5, 3
_MIN_CLASS_FRACTION = 1e-4  # of the pixels, in 2 x 2 blocks, for a class to be present


class Mask(NamedTuple):
    """A decoded mask, whose label order is not yet converted."""

    ids: np.ndarray  # uint8 [height, width], in the label order of the source
    name: str  # for error messages
    has_canonical_order: bool = False  # whether colors or file names identified the classes
    is_cropped: bool = False  # whether the file has the cropped tag
    tags: tuple[tuple[str, str], ...] = ()  # the file's PNG text, as (key, text) pairs
    is_opaque: np.ndarray | None = None  # None without transparency. Transparent ids are 0.
    blended_colors: np.ndarray | None = None  # the RGB pixels, if smoothed or compressed


def read_mask(source: MaskLike, allow_empty_layer: bool = False) -> Mask:
    """Returns a validated mask.

    Args:
        source: A path, an image, an array of ids or colors, or a binary file for each class id.
        allow_empty_layer: Whether an image with transparency may be all background.
    """
    if isinstance(source, Mapping):
        return _validate_mask(_merge_class_files(source))
    name = get_source_name(source, "The mask")
    if not isinstance(source, os.PathLike | str | Image.Image):
        pixels = np.asarray(source)
        if pixels.ndim == 2 and pixels.size:
            return _validate_mask(Mask(pixels, name))
        has_alpha = pixels.shape[2:] == (4,)
        source = read_photo(pixels[..., :3] if has_alpha else pixels)
        if has_alpha:
            source.putalpha(read_photo(pixels[..., 3]).getchannel(0))
    with open_image(source) as image:
        mask = _decode_image(image, name)
    return _validate_mask(mask, allow_empty_layer and mask.is_opaque is not None)


def find_outline_pixels(ids: np.ndarray) -> np.ndarray:
    """Returns whether each pixel has another class among its eight neighbors."""
    return ndimage.morphological_gradient(ids, 3) > 0


def _decode_image(stored: Image.Image, name: str) -> Mask:
    """Returns the ids of a palette, color or gray image, without validating them."""
    image = ImageOps.exif_transpose(stored)
    is_opaque = _find_opaque_pixels(image)
    tags = tuple((str(key), text) for key, text in stored.info.items() if isinstance(text, str))
    make_mask = functools.partial(
        Mask, name=name, is_cropped=has_cropped_tag(stored), tags=tags, is_opaque=is_opaque
    )
    if image.mode == "P" and (ids := _decode_palette(image)) is not None:
        return make_mask(ids)
    pixels = _read_pixels(image, is_opaque)
    is_lossy = stored.format in _LOSSY_FORMATS
    if pixels.ndim == 3 and not _is_gray(pixels, _NOISE_TOLERANCE if is_lossy else 0):
        # An editor either converts the colors to its profile, or only attaches the profile.
        if (converted := convert_to_srgb(image)) is not image:
            pixels = max(pixels, _read_pixels(converted, is_opaque), key=_count_class_colors)
        ids, is_blended = _decode_colors(pixels, name)
        blended_colors = pixels if is_blended else None
        return make_mask(ids, has_canonical_order=True, blended_colors=blended_colors)
    if is_lossy:
        raise InvalidFileError(
            "ids saved lossily",
            f"{name} stores class ids as {stored.format}, which can corrupt them; "
            "save the original mask as PNG.",
        )
    ids = pixels if pixels.ndim == 2 else pixels[..., 0]
    if ids.itemsize > 1 and not (ids % 257).any():  # An editor has scaled 8 bits to 16.
        ids = ids // 257
    return make_mask(ids)


def _find_opaque_pixels(image: Image.Image) -> np.ndarray | None:
    """Returns where alpha is over half of its maximum, or None if that is everywhere."""
    if not image.has_transparency_data:
        return None
    alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    is_opaque = alpha > alpha.max() // 2
    return None if is_opaque.all() else is_opaque


def _read_pixels(image: Image.Image, is_opaque: np.ndarray | None) -> np.ndarray:
    """Returns gray or RGB pixels, with 0 at the transparent ones."""
    if image.mode not in _GRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB").convert("RGB")
    pixels = np.array(image)
    if is_opaque is not None:
        pixels[~is_opaque] = 0
    return pixels


def _merge_class_files(paths: Mapping[int, os.PathLike[str]]) -> Mask:
    """Merges CelebAMask-HQ's binary files, one per class id. Higher ids overwrite lower ones."""
    ids = None
    for class_id, path in sorted(paths.items()):
        with open_image(path) as image:
            gray = np.asarray(image.getchannel(0) if image.mode == "RGB" else image.convert("L"))
        if ids is None:
            ids = np.zeros_like(gray)
        if gray.shape != ids.shape:
            raise InvalidFileError(
                "shapes differ",
                f"{path} has shape {gray.shape}; expected {ids.shape}, like that face's other "
                "class files.",
            )
        np.putmask(ids, gray > 127, class_id)
    assert ids is not None
    return Mask(ids, os.fspath(path), has_canonical_order=True)


def _validate_mask(mask: Mask, allow_empty: bool = False) -> Mask:
    """Returns `mask` with uint8 ids. Raises if they are not class ids, or are all background."""
    ids = mask.ids
    if ids.dtype.kind == "f" and (ids != np.round(ids)).any():
        raise UserError(f"{mask.name} contains fractional values; expected integer class ids.")
    min_id, max_id = (0, 255) if ids.dtype == bool else (ids.min(), ids.max())
    if min_id < 0 or max_id > MAX_CLASS_ID:
        problem = "is black and white" if len(np.unique(ids)) == 2 else "is not made of class ids"
        invalid_id = max_id if max_id > MAX_CLASS_ID else min_id
        raise InvalidFileError(
            "not class ids",
            f"{mask.name} {problem}: it contains the value {invalid_id}. Expected each part of "
            f"the face to have its class id, 0 to {len(CLASS_NAMES) - 1}, or its class color.",
        )
    if not (allow_empty or ids.any()):
        message = f"{mask.name} is all background; repaint or remove it."
        raise InvalidFileError("all background", message)
    return mask._replace(ids=ids.astype(np.uint8, copy=False))


def _decode_palette(image: Image.Image) -> np.ndarray | None:
    """Returns the ids of a palette image, or None if it is a quantized color mask.

    Colors take precedence over indices, because editors reorder palettes.
    """
    histogram = np.array(image.histogram())
    used_indices = np.flatnonzero(histogram)
    colors, pixel_counts = _get_palette_colors(image, used_indices), histogram[used_indices]
    nearest_ids, errors = _find_nearest_classes(colors)
    foreground_count = pixel_counts[nearest_ids > 0].sum()
    matching_count = pixel_counts[(nearest_ids > 0) & (errors < _NOISE_TOLERANCE / 2)].sum()
    has_soft_edges = errors.any() and matching_count > 0.7 * foreground_count
    has_distinct_colors = len(np.unique(colors, axis=0)) == len(used_indices)

    table = np.arange(256, dtype=np.uint8)
    if _is_gray(colors[None], 0) and 0 < colors.max() <= MAX_CLASS_ID:
        table[used_indices] = colors[:, 0]
    elif not errors.any() and (has_distinct_colors or image.has_transparency_data):
        table[used_indices] = nearest_ids
    elif used_indices.max() > MAX_CLASS_ID or has_soft_edges:
        return None
    return table.take(np.asarray(image))


def _get_palette_colors(image: Image.Image, indices: np.ndarray) -> np.ndarray:
    """Returns the RGB colors of palette entries, composited on black."""
    row = image.resize((len(indices), 1))  # Keeps the palette and its transparency.
    row.frombytes(indices.astype(np.uint8).tobytes())
    return np.asarray(composite_on_black(row))[0]


def _decode_colors(rgb: np.ndarray, name: str) -> tuple[np.ndarray, bool]:
    """Returns the ids of a mask in the class colors, and whether most outlines are inexact."""
    colors, color_indices = _find_distinct_colors(rgb)
    ids, errors = (values[color_indices] for values in _find_nearest_classes(colors))
    if not errors.any():
        return ids, False
    if _count_class_colors(rgb[..., ::-1]) > 1.005 * _count_class_colors(rgb):
        raise InvalidFileError(
            "foreign colours",
            f"{name} has the class colors in BGR order, as OpenCV writes an RGB array; "
            "swap its red and blue channels.",
        )
    if (unknown := _find_unknown_color_pixels(rgb, ids, errors)) is not None:
        color = tuple(colors[np.bincount(color_indices[unknown]).argmax()].tolist())
        raise InvalidFileError(
            "foreign colours",
            f"{name} contains the color {color}, which is not a class color; "
            "expected CelebAMask-HQ's colors, or class ids.",
        )
    is_outline = find_outline_pixels(ids)
    is_blended = bool((errors[is_outline] > 0).sum() > _MIN_BLENDED_FRACTION * is_outline.sum())
    distances = _compute_color_distances(colors)
    ids = _resolve_blended_pixels(ids, errors, distances, color_indices)
    if not is_blended:
        return ids, False
    # Noise confuses l_brow with the second color of r_brow, so decide once for the whole file.
    is_cyan = (ids == CLASS_IDS["r_brow"]) & (rgb[..., 0] < rgb[..., 2])
    ids = _deblur_labels(rgb, np.where(is_cyan, np.uint8(CLASS_IDS["l_brow"]), ids))
    return _split_cyan_brows(ids, rgb), True


def _split_cyan_brows(ids: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Returns `ids` with r_brow restored, if the file has the palette in which it is cyan."""
    nose_columns = np.nonzero(ids == CLASS_IDS["nose"])[1]
    is_brow = np.isin(ids, (CLASS_IDS["l_brow"], CLASS_IDS["r_brow"]))
    is_pink = (ids == CLASS_IDS["r_brow"]) & (rgb[..., 0] > rgb[..., 2])
    if not nose_columns.size or is_pink.sum() > 0.1 * is_brow.sum():
        return ids
    regions, region_count = ndimage.label(is_brow, np.ones((3, 3)))
    for index in range(1, region_count + 1):
        rows, columns = np.nonzero(regions == index)
        has_red = np.median(rgb[rows, columns, 0]) > _KNOWN_COLORS[-1, 0] / 2
        is_right_brow = has_red and columns.mean() < nose_columns.mean()
        ids[rows, columns] = CLASS_IDS["r_brow" if is_right_brow else "l_brow"]
    return ids


def _find_distinct_colors(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (distinct colors, each pixel's index in them). They are far fewer than the pixels."""
    packed = rgb @ np.array([2**16, 2**8, 1], np.int32)
    unique_packed = np.unique(packed)
    colors = unique_packed[:, None] >> np.array([16, 8, 0], np.int32) & 255
    return colors, np.searchsorted(unique_packed, packed)


def _count_class_colors(rgb: np.ndarray) -> int:
    """Returns how many pixels of a regular sample have a foreground class's color."""
    stride = max(min(rgb.shape[:2]) // 128, 1)
    ids, errors = _find_nearest_classes(rgb[::stride, ::stride])
    return int(((ids > 0) & (errors <= _NOISE_TOLERANCE)).sum())


def _find_unknown_color_pixels(
    rgb: np.ndarray, ids: np.ndarray, errors: np.ndarray
) -> np.ndarray | None:
    """Returns a boolean mask of colors that blending cannot explain, or None if they are few."""
    is_unknown = errors > _NOISE_TOLERANCE
    # Blends occur only on gradients between classes, never in flat regions.
    is_flat = (ndimage.morphological_gradient(rgb, (5, 5, 1)) <= 2).all(-1)
    is_flat_unknown = is_unknown & is_flat
    known_foreground_count = (~is_unknown & (ids > 0)).sum()
    if is_flat_unknown.mean() > 0.002 or is_unknown.sum() > 2 * known_foreground_count:
        return is_flat_unknown if is_flat_unknown.any() else is_unknown
    return None


def _resolve_blended_pixels(
    ids: np.ndarray, errors: np.ndarray, distances: np.ndarray, color_indices: np.ndarray
) -> np.ndarray:
    """Returns `ids` with each inexact pixel assigned to the closest color among nearby classes.

    A blend of two class colors is often closest to a third, so color alone is not enough.

    Args:
        ids: Each pixel's closest class, by color alone.
        errors: Each pixel's distance to that class's color.
        distances: [distinct colors, known colors].
        color_indices: Each pixel's row in `distances`.
    """
    best_distances, resolved_ids = np.where(errors == 0, 0, np.inf), ids.copy()
    for index, class_id in enumerate(_KNOWN_COLOR_IDS):
        interior = ndimage.minimum_filter((ids == class_id) & (errors <= _NOISE_TOLERANCE), 3)
        if interior.any():
            distance = distances[color_indices, index]
            is_nearby = ndimage.maximum_filter(interior, _NEIGHBORHOOD_SIZE)
            is_closer = is_nearby & (distance < best_distances)
            best_distances[is_closer], resolved_ids[is_closer] = distance[is_closer], class_id
    # A color far from all nearby classes is not a blend, but a region too thin for an interior.
    return np.where(best_distances > errors + _THIN_REGION_MARGIN, ids, resolved_ids)


def _deblur_labels(rgb: np.ndarray, approximate_ids: np.ndarray) -> np.ndarray:
    """Returns the ids of `rgb`, or `approximate_ids` if its luma is blurred too, as by resizing.

    JPEG and WebP keep luma sharp but subsample chroma, so a thin part takes a third class's color.
    Iterated conditional modes finds the ids whose blurred colors match the image.
    """
    image, approximate_colors = rgb @ _RGB_TO_YCBCR, _YCBCR_PALETTE[approximate_ids]
    if _estimate_blur(image[_LUMA], approximate_colors[_LUMA]) > _MAX_LUMA_SIGMA:
        return approximate_ids
    sigma = _estimate_blur(image[_CHROMA], approximate_colors[_CHROMA])
    ids = _classify_sharpened(image, sigma)
    class_costs = np.zeros(len(PALETTE))
    for sweep in range(1, _SWEEP_COUNT + 1):
        _update_outlines(ids, image, sigma, class_costs)
        if sweep >= _SWEEPS_BEFORE_PRUNING:
            is_solid = ndimage.morphological_gradient(ids, 2) == 0
            solid_counts = np.bincount(ids[is_solid], minlength=len(PALETTE))
            if (is_present := solid_counts > max(_MIN_CLASS_FRACTION * ids.size, 1)).any():
                class_costs[~is_present] = np.inf
    return ids


def _blur(channels: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(channels, sigma, axes=(0, 1))


def _estimate_blur(observed: np.ndarray, sharp: np.ndarray) -> float:
    """Returns the sigma with which `sharp` is closest to `observed`."""
    return min(_SIGMAS, key=lambda sigma: abs(_blur(sharp, sigma) - observed).sum())


def _classify_sharpened(image: np.ndarray, sigma: float) -> np.ndarray:
    """Returns each pixel's closest class, after unsharp masking and with luma weighted higher."""
    weights = np.array([2, 1, 1], np.float32)
    sharpened = np.dstack([image[_LUMA], 2 * image[_CHROMA] - _blur(image[_CHROMA], sigma)])
    colors = _YCBCR_PALETTE * weights
    costs = np.square(colors).sum(-1) - (sharpened * weights) @ (2 * colors.T)
    return costs.argmin(-1).astype(np.uint8)


def _update_outlines(
    ids: np.ndarray, image: np.ndarray, sigma: float, class_costs: np.ndarray
) -> None:
    """Gives each outline pixel of `ids`, in place, the class that explains `image` best."""
    is_outline = find_outline_pixels(ids)
    impulse_energy = np.square(_blur(np.pad([[1.0]], 6), sigma)).sum()
    # Four interleaved grids, so that no two neighbors change at once.
    for first_row, first_column in ((0, 0), (1, 1), (0, 1), (1, 0)):
        rows, columns = np.nonzero(is_outline[first_row::2, first_column::2])
        rows, columns = 2 * rows + first_row, 2 * columns + first_column
        chroma = _YCBCR_PALETTE[_CHROMA].take(ids, 0)
        residuals = _blur(image[_CHROMA] - _blur(chroma, sigma), sigma)[rows, columns, None]
        steps = _YCBCR_PALETTE[_CHROMA] - chroma[rows, columns, None]
        costs = class_costs + np.square(image[rows, columns, :1] - _YCBCR_PALETTE[:, 0])
        costs += (steps * (_STEP_DAMPING * impulse_energy * steps - 2 * residuals)).sum(-1)
        padded = np.pad(ids, 1, "edge")
        for row_offset, column_offset in itertools.product(range(3), repeat=2):
            if (row_offset, column_offset) != (1, 1):
                neighbors = padded[rows + row_offset, columns + column_offset]
                costs[np.arange(len(rows)), neighbors] -= _NEIGHBOR_COST
        ids[rows, columns] = costs.argmin(-1)


def _find_nearest_classes(colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns (closest class id, RGB distance to that class's color) for each color."""
    distances = _compute_color_distances(colors)
    return _KNOWN_COLOR_IDS[distances.argmin(-1)], distances.min(-1)


def _compute_color_distances(colors: np.ndarray) -> np.ndarray:
    """Returns the Euclidean RGB distances, as [colors, known colors]."""
    distances = [np.linalg.norm(np.float32(colors - known), axis=-1) for known in _KNOWN_COLORS]
    return np.stack(distances, -1)


def _is_gray(rgb: np.ndarray, tolerance: int) -> bool:
    red, green, blue = rgb.transpose(2, 0, 1).astype(np.int16)
    return bool(max(abs(red - green).max(), abs(red - blue).max()) <= tolerance)
