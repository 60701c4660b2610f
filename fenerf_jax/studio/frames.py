"""Renders the images that the page shows, and that it downloads."""

import io
import time

import numpy as np
from PIL import Image

from fenerf_jax import visualization
from fenerf_jax.class_sets import CLASS_NAMES
from fenerf_jax.editing.paste_back import paste_back
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.io.images import read_photo
from fenerf_jax.model import Model, View
from fenerf_jax.studio.caches import FileStore, LruCache
from fenerf_jax.studio.events import JsonObject, encode_base64
from fenerf_jax.studio.paint import encode_runs
from fenerf_jax.studio.replay import Replay
from fenerf_jax.studio.requests import StudioRequest, UploadedFile
from fenerf_jax.visualization import DisplayOptions, ImageArray

_MAX_DISPLAYED_PHOTO_SIZE, _MAX_PREVIEW_PHOTO_SIZE = 1600, 800
_MAX_PORTRAIT_SCALE = 1.5  # relative to the model's crop
_PREVIEW_RENDER_SECONDS = 0.03
_MAX_PREVIEW_SAMPLES = 24
_MIN_FIELD_PREVIEW_RESOLUTION = 32
_PREVIEW_JPEG_QUALITY = 90


class FrameRenderer:
    """Renders the layers of a face, at full quality or as a preview."""

    def __init__(self, model: Model, display_options: DisplayOptions, files: FileStore) -> None:
        self._model, self._display_options, self._files = model, display_options, files
        self._displayed_photos = LruCache[Image.Image](4)
        self._field_preview_resolution: int | None = None

    def get_resolution(self, face: Face) -> int:
        """Returns the size of the face's full-quality renders and masks."""
        return self._display_options.for_face(face).get_resolution(self._model)

    def render_frame(self, replay: Replay, request: StudioRequest) -> JsonObject:
        """Returns the encoded image, with labels and mean class colors for a full "image"."""
        is_preview = request.preview or replay.is_draft
        rgb, view = self.render_layer(replay.face, request, is_preview)
        buffer = io.BytesIO()
        if is_preview:
            Image.fromarray(rgb).save(buffer, "JPEG", quality=_PREVIEW_JPEG_QUALITY)
        else:
            Image.fromarray(rgb).save(buffer, "PNG", compress_level=1)
        frame = {"image": encode_base64(buffer.getvalue()), "is_draft": replay.is_draft}
        if view and request.layer == "image" and not request.preview:
            frame["labels"] = encode_runs(view.labels)
            frame["colors"] = _compute_mean_colors(rgb, view.labels)
        return frame

    def render_layer(
        self, face: Face, request: StudioRequest, has_small_photo: bool = False
    ) -> tuple[ImageArray, View | None]:
        """Returns the image of `request.layer`, and the render behind it unless it is a photo."""
        if request.layer == "photo":
            size = _MAX_PREVIEW_PHOTO_SIZE if has_small_photo else _MAX_DISPLAYED_PHOTO_SIZE
            return np.asarray(self.paste_into_photo(face, request.photo, size)), None
        if request.layer == "portrait":
            return _crop_portrait(face), None
        render = self._render_preview if request.preview else self._render_full
        view = render(face.with_pose(request.yaw, request.pitch))
        return visualization.visualize_layer(request.layer, view, self._model.config.camera), view

    def paste_into_photo(
        self, face: Face, photo: UploadedFile, max_size: int = _MAX_PREVIEW_PHOTO_SIZE
    ) -> Image.Image:
        """Returns a copy of `photo`, at most `max_size` wide and high, with the face's edits."""
        with self._files.use_files(photo) as (path,):

            def read_downscaled() -> Image.Image:
                image = read_photo(path, max_size)
                image.thumbnail((max_size, max_size), Image.Resampling.LANCZOS)
                return image

            image = self._displayed_photos.get_or_compute((photo.key, max_size), read_downscaled)
            return paste_back(self._model, face, image).convert("RGB")

    def calibrate_field_preview(self, face: Face) -> None:
        """Selects and compiles the resolution at which a face without detail turns smoothly."""
        self._render_full(face)
        start_time = time.perf_counter()
        self._render_full(face)
        samples = visualization.get_preview_sample_count(self._model)
        seconds = (time.perf_counter() - start_time) * min(_MAX_PREVIEW_SAMPLES / samples, 1)
        full = self.get_resolution(face)
        affordable = int(full * (_PREVIEW_RENDER_SECONDS / seconds) ** 0.5) // 16 * 16
        resolution = min(max(affordable, _MIN_FIELD_PREVIEW_RESOLUTION), full)
        self._render_field_preview(face, resolution)
        self._field_preview_resolution = resolution

    def _render_full(self, face: Face) -> View:
        return self._display_options.for_face(face).render_view(self._model, face, None, None)

    def _render_preview(self, face: Face) -> View:
        if face.detail:  # `EditReplayer.get_draft` has downscaled it.
            resolution = min(face.detail.resolution, self.get_resolution(face))
            return self._model.render(face, None, None, resolution)
        if self._field_preview_resolution is None:
            return self._render_full(face)
        return self._render_field_preview(face, self._field_preview_resolution)

    def _render_field_preview(self, face: Face, resolution: int) -> View:
        samples = min(self._model.config.samples, _MAX_PREVIEW_SAMPLES)
        return self._model.render(face, None, None, resolution, samples)


def _crop_portrait(face: Face) -> ImageArray:
    """Returns the face with its surroundings, as far as they lie inside its photo."""
    if not (face.detail and face.source):
        raise UserError("layer is 'portrait', but this face has no photo detail.")
    ids, center, axis = face.source[:3]
    x, y, height = center.real, center.imag, ids.shape[0] / ids.shape[1]
    max_scale = min(x, 1 - x, y, height - y) / (abs(axis.real) + abs(axis.imag))
    size = np.clip(max_scale, 1, _MAX_PORTRAIT_SCALE) * face.detail.resolution
    margin = round((len(face.detail.rgb) - size) / 2)
    end = len(face.detail.rgb) - margin
    return face.detail.rgb[margin:end, margin:end]


def _compute_mean_colors(rgb: ImageArray, labels: np.ndarray) -> list[str | None]:
    """Returns each class's mean color as "#rrggbb", or None if the class is not visible."""
    ids, pixels = labels.ravel(), rgb.reshape(-1, 3)
    counts = np.bincount(ids, minlength=len(CLASS_NAMES))
    sums = np.stack([np.bincount(ids, channel, len(CLASS_NAMES)) for channel in pixels.T], -1)
    means = (sums / counts.clip(1)[:, None]).astype(np.uint8)
    return [f"#{x.tobytes().hex()}" if n else None for x, n in zip(means, counts, strict=True)]
