"""Writes MP4, GIF and WebP files one frame at a time."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import GifImagePlugin, Image

from fenerf_jax.class_sets import PALETTE
from fenerf_jax.errors import UserError, check_range
from fenerf_jax.io.outputs import OutputGuard

_MAX_FPS = {".mp4": 240, ".gif": 50, ".webp": 240}
_PALETTE_FRAME_COUNT = 8


class VideoClip(NamedTuple):
    """A video whose frames are computed on demand.

    Attributes:
        get_frame: Returns the uint8 RGB or RGBA frame at an index. It may be called repeatedly.
    """

    get_frame: Callable[[int], np.ndarray]
    frame_count: int
    fps: int


def check_video_format(path: os.PathLike[str] | str, fps: int) -> None:
    """Raises `UserError` unless the suffix of `path` is a video format that supports `fps`."""
    if (suffix := Path(path).suffix.lower()) not in _MAX_FPS:
        raise UserError(f"{path} has the suffix {suffix!r}; expected one of {', '.join(_MAX_FPS)}.")
    check_range("fps", fps, 1, _MAX_FPS[suffix])


def write_clip(
    path: os.PathLike[str] | str, clip: VideoClip, guard: OutputGuard = OutputGuard()
) -> None:
    """Writes `clip` atomically, in the format that the suffix of `path` names."""
    check_video_format(path, clip.fps)
    suffix = Path(path).suffix.lower()
    if suffix != ".webp" and clip.get_frame(0).shape[-1] == 4:
        raise UserError(f"Cannot write a transparent video to {path}; expected a .webp file.")
    writers = {".mp4": _write_mp4, ".gif": _write_gif, ".webp": _write_webp}
    with guard.open(path) as file:
        writers[suffix](file, clip)


def _write_mp4(file: BinaryIO, clip: VideoClip) -> None:
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", clip.fps, {"crf": "16"})
        codec = stream.codec_context
        # Players need 4:2:0 chroma subsampling, which needs even dimensions.
        codec.pix_fmt = "yuv420p"
        codec.height, codec.width, _ = _pad_to_even(clip.get_frame(0)).shape
        # Without these tags, players infer the color space from the resolution.
        codec.colorspace = Colorspace.ITU709
        codec.color_range = ColorRange.MPEG
        for index in range(clip.frame_count):
            rgb = av.VideoFrame.from_ndarray(_pad_to_even(clip.get_frame(index)), format="rgb24")
            yuv = rgb.reformat(
                format="yuv420p", dst_colorspace="itu709", dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())


def _pad_to_even(image: np.ndarray) -> np.ndarray:
    return np.pad(image, ((0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)), "edge")


def _write_gif(file: BinaryIO, clip: VideoClip) -> None:
    # One palette and no dithering, because either would flicker if it varied between frames.
    palette = _compute_gif_palette(clip)
    for index in range(clip.frame_count):
        image = Image.fromarray(clip.get_frame(index))
        frame = image.quantize(palette=palette, dither=Image.Dither.NONE)
        if index == 0:
            file.writelines(GifImagePlugin.getheader(frame, info={"loop": 0})[0])
        # Delays are multiples of 10 ms. Round the timestamps, so that errors do not accumulate.
        start_ms, end_ms = (10 * round(100 * i / clip.fps) for i in (index, index + 1))
        file.writelines(GifImagePlugin.getdata(frame, duration=end_ms - start_ms))
    file.write(b";")  # the GIF trailer


def _compute_gif_palette(clip: VideoClip) -> Image.Image:
    """Returns a palette of the class colors, and of colors fitted to evenly spaced frames."""
    indices = np.unique(np.linspace(0, clip.frame_count - 1, _PALETTE_FRAME_COUNT).astype(int))
    frames = Image.fromarray(np.concatenate([clip.get_frame(int(i)) for i in indices]))
    fitted_colors = frames.quantize(256 - len(PALETTE), kmeans=2).getpalette() or []
    palette = Image.new("P", (1, 1))
    palette.putpalette(PALETTE.ravel().tolist() + fitted_colors)
    return palette


def _write_webp(file: BinaryIO, clip: VideoClip) -> None:
    animation = _LazyAnimation(clip)
    animation.save(file, "WEBP", save_all=True, duration=1000 / clip.fps, quality=90, loop=0)


class _LazyAnimation(Image.Image):
    """Computes each frame when Pillow seeks it. `append_images` would hold them all in memory."""

    def __init__(self, clip: VideoClip) -> None:
        super().__init__()
        self._clip, self.n_frames = clip, clip.frame_count
        self.seek(0)

    def seek(self, frame: int) -> None:
        image = Image.fromarray(self._clip.get_frame(frame))
        self.im, self._mode, self._size = image.copy().im, image.mode, image.size
