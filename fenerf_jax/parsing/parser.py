"""Inference with a trained parser: finds, aligns and segments the face in a photo."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from PIL import Image

from fenerf_jax.config.schema import DataConfig, ParserConfig
from fenerf_jax.data.alignment import (
    CropTransform,
    compute_ffhq_crop,
    crop_image,
    detect_framing,
    get_center_crop,
    uncrop_mask,
)
from fenerf_jax.data.landmarks import Landmarks, find_landmarks
from fenerf_jax.detail.image_ops import resize_image
from fenerf_jax.errors import InvalidFileError
from fenerf_jax.io.images import ImageLike, get_source_name, has_cropped_tag, read_photo
from fenerf_jax.io.model_file import StoredNetwork, read_parser
from fenerf_jax.kernels.backend import BackendConfig, get_backend_config
from fenerf_jax.nets.parser import compute_parser_logits
from fenerf_jax.parsing.detection import detect_face_candidates, make_sliding_windows
from fenerf_jax.utils.chunking import map_in_host_chunks
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.typing import Params

_REFINEMENT_PASSES = 3  # A face must be found in every pass, which rejects most false positives.

# Crops are duplicates if they differ by at most this fraction of their half width.
_CANDIDATE_TOLERANCE = 0.25
_FACE_TOLERANCE = 0.4


class ParseResult(NamedTuple):
    """The labels of the largest face in a photo. They are meaningless if `face_count` is 0."""

    ids: np.ndarray  # the class ids of the crop
    transform: CropTransform
    face_count: int

    def get_mask(self, size: tuple[int, int]) -> np.ndarray:
        """Returns the whole photo's mask at (width, height), with background outside the crop."""
        return uncrop_mask(self.ids, self.transform, size)


class _Detection(NamedTuple):
    """A crop whose predicted labels form a face."""

    result: ParseResult
    ffhq_crop: CropTransform  # computed from those labels


class Parser:
    """Predicts the class ids of the largest face in a photo, which need not be aligned."""

    def __init__(self, network: StoredNetwork) -> None:
        self.config: ParserConfig = network.config
        self.params = jax.device_put(network.params)
        self.batch_size = 2 if jax.default_backend() == "cpu" else 32

    def __call__(self, photo: ImageLike) -> np.ndarray:
        """Returns uint8 class ids at the photo's size. Raises if the photo has no face."""
        image = read_photo(photo)
        (result,) = self.parse([image])
        return self.require_face(get_source_name(photo, "The photo"), result).get_mask(image.size)

    @staticmethod
    def require_face(name: str, result: ParseResult) -> ParseResult:
        """Returns `result`. Raises if the photo `name` has no face, and warns if it has several."""
        if not result.face_count:
            message = f"No face was found in {name}; crop it closer to the face."
            raise InvalidFileError("no face", message)
        if result.face_count > 1:
            print_message(f"{name} has {result.face_count} faces; the largest is used.")
        return result

    def parse(self, photos: Sequence[Image.Image]) -> list[ParseResult]:
        """Returns a result for each photo. Aligned photos need only the first, batched pass."""
        crops = [(photo, get_center_crop(photo.size)) for photo in photos]
        results = []
        for (photo, transform), ids in zip(crops, self.predict_labels(crops), strict=True):
            result = ParseResult(ids, transform, face_count=1)
            results.append(result if _is_aligned(photo, ids) else self._find_face(photo, result))
        return results

    def predict_labels(
        self, parts: Sequence[tuple[Image.Image, CropTransform]]
    ) -> list[np.ndarray]:
        """Returns the class ids of each (photo, crop), at twice the network's input resolution."""
        if not parts:
            return []
        crops = [crop_image(photo, transform, self.config.resolution) for photo, transform in parts]
        logits = (resize_image(x, 2 * self.config.resolution) for x in self.predict_logits(crops))
        return [x.argmax(-1).astype(np.uint8) for x in logits]

    def predict_logits(self, squares: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the class logits of square uint8 images, at half the input resolution."""
        backend_config = get_backend_config(jax.default_backend())
        predict = functools.partial(_predict_logits, self.config, backend_config, self.params)
        images = (resize_image(square, self.config.resolution) for square in squares)
        return map_in_host_chunks(predict, images, self.batch_size)

    def _find_face(self, photo: Image.Image, center_result: ParseResult) -> ParseResult:
        """Returns the largest face of an unaligned photo, given the result of its center crop."""
        candidates = [detection.ffhq_crop for detection in _select_faces([center_result])]
        candidates += detect_face_candidates(photo)
        detections = self._refine_candidates(photo, _deduplicate(candidates, _CANDIDATE_TOLERANCE))
        if not detections:  # The cascade is frontal, and misses many turned faces.
            detections = self._refine_candidates(photo, make_sliding_windows(photo.size))
        if not detections:
            return center_result._replace(face_count=0)
        largest = max(detections, key=lambda detection: abs(detection.ffhq_crop.axis))
        return largest.result._replace(face_count=len(_get_distinct_faces(detections)))

    def _refine_candidates(
        self, photo: Image.Image, candidates: list[CropTransform]
    ) -> list[_Detection]:
        """Alternately parses and realigns each candidate. Returns those that remain faces."""
        for _ in range(_REFINEMENT_PASSES):
            predictions = self.predict_labels([(photo, transform) for transform in candidates])
            detections = _select_faces(
                ParseResult(ids, transform, face_count=1)
                for ids, transform in zip(predictions, candidates, strict=True)
            )
            candidates = _get_distinct_faces(detections)
        return detections


def load_parser(parser: os.PathLike[str] | str) -> Parser:
    """Returns the parser stored in a run directory, a parser file or a model file."""
    return Parser(read_parser(parser))


def _is_aligned(photo: Image.Image, ids: np.ndarray) -> bool:
    """Returns whether the photo is aligned or cropped, given the labels of its center crop."""
    if has_cropped_tag(photo) and ids.any():
        return True
    face = find_landmarks(ids) if photo.width == photo.height else None
    return face is not None and detect_framing(face, ids.shape, DataConfig.crop) != "unaligned"


def _select_faces(results: Iterable[ParseResult]) -> list[_Detection]:
    """Returns a detection for each result whose labels form a face."""
    detections = []
    for result in results:
        if face := find_landmarks(result.ids):
            face_in_photo = Landmarks(*map(result.transform.map_to_image, face))
            detections.append(_Detection(result, compute_ffhq_crop(face_in_photo)))
    return detections


def _get_distinct_faces(detections: Iterable[_Detection]) -> list[CropTransform]:
    return _deduplicate((detection.ffhq_crop for detection in detections), _FACE_TOLERANCE)


def _deduplicate(crops: Iterable[CropTransform], tolerance: float) -> list[CropTransform]:
    """Greedy non-maximum suppression: drops each crop that is close to an earlier one."""

    def is_duplicate(crop: CropTransform, earlier: CropTransform) -> bool:
        shift, growth = abs(crop.center - earlier.center), abs(abs(crop.axis) - abs(earlier.axis))
        return max(shift, growth) <= tolerance * abs(earlier.axis)

    distinct: list[CropTransform] = []
    for crop in crops:
        if not any(is_duplicate(crop, earlier) for earlier in distinct):
            distinct.append(crop)
    return distinct


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict_logits(
    config: ParserConfig, backend_config: BackendConfig, params: Params, photos: Array
) -> Array:
    return compute_parser_logits(config, backend_config, params, photos / 255)
