"""Resampling and filtering of NumPy images."""

import cv2
import numpy as np
from PIL import Image

type Window = tuple[slice, slice]

CANVAS_SCALE = 2  # the canvas's width, relative to the model's crop

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def make_pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Returns each pixel's (x, y), as float32 [H, W, 2]."""
    return np.dstack(np.meshgrid(*(np.arange(n, dtype=np.float32) for n in shape[1::-1])))


def sample_image(image: np.ndarray, points: np.ndarray, cubic: bool = False) -> np.ndarray:
    """Returns `image` interpolated at `points` [H, W, 2], with its edges repeated."""
    method = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
    points = np.ascontiguousarray(points, np.float32)
    return cv2.remap(image, points, None, method, borderMode=cv2.BORDER_REPLICATE)


def warp_image(image: np.ndarray, flow: np.ndarray, cubic: bool = False) -> np.ndarray:
    """Returns `image` warped by `flow`."""
    return sample_image(image, make_pixel_grid(flow.shape) + flow, cubic)


def sample_labels(labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the class id nearest to each of `points`."""
    points = np.ascontiguousarray(points, np.float32)
    return cv2.remap(labels, points, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)


def warp_labels(labels: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Returns class ids warped by `flow`."""
    return sample_labels(labels, make_pixel_grid(flow.shape) + flow)


def resize_image(image: np.ndarray, shape: int | tuple[int, ...]) -> np.ndarray:
    """Returns `image` at (height, width), averaged if it shrinks and bilinear if it grows."""
    height, width = (shape, shape) if isinstance(shape, int) else shape[:2]
    method = cv2.INTER_AREA if height < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def resize_labels(labels: np.ndarray, shape: int | tuple[int, ...]) -> np.ndarray:
    """Returns `labels` sampled at the pixel centers of an image of (height, width)."""
    height, width = (shape, shape) if isinstance(shape, int) else shape[:2]
    return np.asarray(Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST))


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Returns a float32 Gaussian blur, which is exactly 0 beyond 4 `sigma` of nonzero pixels."""
    return cv2.GaussianBlur(np.asarray(image, np.float32), (0, 0), sigma)


def extrapolate_image(image: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Returns the local weighted mean of `image` [H, W, C], continued smoothly to every pixel."""
    weights = np.asarray(weights, np.float32)[..., None]
    return _pull_push(np.dstack([image * weights, weights]).astype(np.float32), sigma)


def _pull_push(weighted: np.ndarray, sigma: float) -> np.ndarray:
    """Returns a normalized convolution, whose gaps are filled from a coarser pyramid level."""
    if max(weighted.shape[:2]) <= 2:
        total = weighted.sum((0, 1))
        return np.broadcast_to(total[:-1] / (total[-1] + 1e-12), weighted[..., :-1].shape).copy()
    coarse = _pull_push(cv2.pyrDown(weighted), max(sigma / 2, 1))
    coarse = np.atleast_3d(cv2.pyrUp(coarse, dstsize=weighted.shape[1::-1]))
    if sigma > 2:
        return coarse
    blurred, prior_weight = blur_image(weighted, sigma), 0.02
    return (blurred[..., :-1] + prior_weight * coarse) / (blurred[..., -1:] + prior_weight)


def compute_distance(region: np.ndarray) -> np.ndarray:
    """Returns each pixel's approximate distance to the boolean `region`, which is 0 inside it."""
    return cv2.distanceTransform((~region).view(np.uint8), cv2.DIST_L2, 5)


def find_nearest_pixels(region: np.ndarray) -> np.ndarray:
    """Returns the (x, y) of the nearest pixel of the nonempty `region`, for each pixel."""
    _, indices = cv2.distanceTransformWithLabels(
        (~region).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.argwhere(region)[:, ::-1].astype(np.float32).take(indices.astype(int) - 1, 0)


def find_window(region: np.ndarray, margin: float) -> Window:
    """Returns the bounding box of the nonempty `region`, extended by `margin` pixels."""
    indices = (np.flatnonzero(region.any(axis)) for axis in (1, 0))
    rows, columns = (slice(max(int(x[0] - margin), 0), int(x[-1] + margin) + 1) for x in indices)
    return rows, columns


def crop_canvas(canvas: np.ndarray) -> np.ndarray:
    """Returns the model's crop of a canvas, as a view."""
    margin = (len(canvas) - len(canvas) // CANVAS_SCALE) // 2
    return canvas[margin:-margin, margin:-margin]


def pad_to_canvas(crop: np.ndarray) -> np.ndarray:
    """Inverts `crop_canvas`, with zeros outside the crop."""
    margin = len(crop) * (CANVAS_SCALE - 1) // 2
    return np.pad(crop, [(margin, margin)] * 2 + [(0, 0)] * (crop.ndim - 2))


def compute_luma(rgb: np.ndarray) -> np.ndarray:
    """Returns the brightness [...] of colors [..., 3]."""
    return rgb @ _LUMA_WEIGHTS


def smoothstep(x: np.ndarray, start: float, end: float) -> np.ndarray:
    """Returns a smooth ramp that is 0 at `start` and 1 at `end`, which may be the smaller."""
    t = np.clip((x - start) / (end - start), 0, 1)
    return t * t * (3 - 2 * t)


def to_float(image: np.ndarray) -> np.ndarray:
    """Returns a uint8 image as float32 in 0..1."""
    return image * np.float32(1 / 255)


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Returns values in 0..1 clipped, scaled and rounded to 0..255."""
    return np.round(image.clip(0, 1) * 255).astype(np.uint8)
