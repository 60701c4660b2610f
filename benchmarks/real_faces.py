"""Evaluates label order detection, alignment and the parser on held-out, aligned real pairs."""

import argparse
import cmath
import collections
import math

import numpy as np
from PIL import Image

from fenerf_jax import runtime
from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.data.alignment import CropTransform, compute_ffhq_crop, crop_image, crop_mask
from fenerf_jax.data.image_folder import ImageFolder
from fenerf_jax.data.label_orders import CANONICAL_ORDER, LABEL_ORDERS, detect_label_order
from fenerf_jax.data.landmarks import find_landmarks
from fenerf_jax.data.layouts import list_pairs
from fenerf_jax.io.masks import Mask
from fenerf_jax.metrics import compute_class_iou, compute_confusion_matrix
from fenerf_jax.parsing.parser import Parser, load_parser

_CANVAS_RESOLUTION = 640
_IMAGE_CENTER = 0.5 + 0.5j
_MEAN_EYE_POSITIONS = (0.38 + 0.479j, 0.62 + 0.479j)


def evaluate_order_detection(dataset: ImageFolder, count: int) -> None:
    """Converts `count` masks to each label order, and prints which orders are detected."""
    masks = [dataset.read_uncropped(index)[1] for index in range(count)]
    for order, table in LABEL_ORDERS.items():
        inverse = np.uint8([list(table).index(class_id) for class_id in range(len(CLASS_NAMES))])
        detected = collections.Counter(
            detect_label_order(Mask(inverse[ids], "")) or "ambiguous" for ids in masks
        )
        print(f"Masks in the {order} order were detected as: {dict(detected)}", flush=True)


def evaluate_alignment(dataset: ImageFolder, count: int, parser: Parser | None) -> None:
    """Prints the eye position error after misaligning `count` faces and aligning them again."""
    rng, errors_by_source = np.random.default_rng(0), collections.defaultdict(list)
    for index in range(count):
        photo, ids = dataset.read_uncropped(index)
        canvas = _sample_canvas(rng)
        masks = {"its mask": crop_mask(ids, canvas, _CANVAS_RESOLUTION)}
        if parser:
            masks["the parser"] = _parse_canvas(parser, photo, ids, canvas)
        # The dataset was aligned with 68 landmarks, so its eye positions are the ground truth.
        eyes = np.array((find_landmarks(ids) or _MEAN_EYE_POSITIONS)[:2])
        for source, mask in masks.items():
            errors_by_source[source].append(_compute_eye_error(mask, canvas, eyes))
    for source, errors in errors_by_source.items():
        success_fraction, missed_count = np.mean(np.less(errors, 0.02)), np.isinf(errors).sum()
        print(
            f"Aligned by {source}: both eyes within 2% of the width in {success_fraction:.1%}, "
            f"median {np.median(errors):.2%}, no face found in {missed_count}",
            flush=True,
        )


def evaluate_parser(dataset: ImageFolder, parser: Parser) -> None:
    """Prints pixel accuracy and IoU over all pixels of all faces, at the masks' resolution."""
    confusion = np.zeros((len(CLASS_NAMES),) * 2, int)
    for index in range(len(dataset)):
        photo, target = dataset.read_uncropped(index)
        prediction = parser.parse([photo])[0].get_mask(target.shape[::-1])
        confusion += compute_confusion_matrix(prediction, target)
    ious = compute_class_iou(confusion)
    print(f"Pixel accuracy {confusion.trace() / confusion.sum():.1%}, mIoU {np.nanmean(ious):.1%}")
    print(", ".join(f"{name} {100 * iou:.0f}" for name, iou in zip(CLASS_NAMES, ious, strict=True)))


def _sample_canvas(rng: np.random.Generator) -> CropTransform:
    """Returns a crop in which the photo spans 25% to 70% of the width and rolls by up to 30°."""
    scale, roll = rng.uniform(0.25, 0.7), math.radians(rng.uniform(-30, 30))
    similarity = cmath.rect(scale, roll)
    center = complex(*rng.uniform(scale / 2, 1 - scale / 2, 2))
    return CropTransform(_IMAGE_CENTER + (_IMAGE_CENTER - center) / similarity, 0.5 / similarity)


def _parse_canvas(
    parser: Parser, photo: Image.Image, ids: np.ndarray, canvas: CropTransform
) -> np.ndarray:
    """Returns the predicted mask of the photo on a gray canvas, all background if no face."""
    is_inside = crop_mask(np.ones_like(ids), canvas, _CANVAS_RESOLUTION)[..., None]
    rgb = np.where(is_inside, crop_image(photo, canvas, _CANVAS_RESOLUTION), np.uint8(128))
    (result,) = parser.parse([Image.fromarray(rgb)])
    return result.get_mask((_CANVAS_RESOLUTION,) * 2) * bool(result.face_count)


def _compute_eye_error(mask: np.ndarray, canvas: CropTransform, eyes: np.ndarray) -> float:
    """Returns the larger eye displacement after aligning by `mask`, or infinity if no face."""
    if (face := find_landmarks(mask)) is None:
        return math.inf
    aligned_eyes = _map_to_crop(compute_ffhq_crop(face), _map_to_crop(canvas, eyes))
    return abs(aligned_eyes - eyes).max()


def _map_to_crop(transform: CropTransform, points: np.ndarray) -> np.ndarray:
    """Inverts `transform.map_to_image`."""
    return _IMAGE_CENTER + (points - transform.center) / (2 * transform.axis)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("faces", help="a dataset directory")
    arguments.add_argument("--parser")
    arguments.add_argument("--count", type=int, default=200, help="for orders and alignment")
    options = arguments.parse_args()
    runtime.configure()
    listing = list_pairs(options.faces)
    dataset = ImageFolder(listing, 128, 1.0, CANONICAL_ORDER, "aligned", verify_label_order=False)
    parser = load_parser(options.parser) if options.parser else None
    evaluate_order_detection(dataset, options.count)
    evaluate_alignment(dataset, options.count, parser)
    if parser:
        evaluate_parser(dataset, parser)


if __name__ == "__main__":
    main()
