"""Renders looping videos: a camera path, optionally with a morph through several faces."""

import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from fenerf_jax.errors import UserError, check_range
from fenerf_jax.face import Face, LatentPart, check_latent_part
from fenerf_jax.io.outputs import OutputGuard
from fenerf_jax.io.videos import VideoClip, check_video_format, write_clip
from fenerf_jax.model import Model
from fenerf_jax.visualization import DisplayOptions

MAX_FRAMES = 100_000
_FRAMES_PER_FACE = 60
_MIN_RAYS_FOR_OCCUPANCY = 2**17  # The occupancy grid costs as much as about 6,000 rays.

# Each maps a phase in [0, 2 pi] to (yaw, pitch, zoom), with the angles in standard deviations of
# the training poses.
CAMERA_PATHS: dict[str, Callable[[float], tuple[float, float, float]]] = {
    "still": lambda _: (0, 0, 1),
    "front": lambda phase: (0.6 * math.sin(phase), 0.5 * math.cos(phase), 1),
    "orbit": lambda phase: (1.5 * math.sin(phase), 1.3 * math.cos(phase), 1),
    "sweep": lambda phase: (1.7 * math.sin(phase), 0, 1),
    "zoom": lambda phase: (0.6 * math.sin(phase), 0, 1.3 - 0.3 * math.cos(phase)),
}


def write_video(
    model: Model,
    faces: Face | Sequence[Face],
    out: os.PathLike[str] | str,
    path: str | None = None,
    part: LatentPart = "both",
    frames: int | None = None,
    fps: int = 30,
    look: DisplayOptions = DisplayOptions(),
    progress: Callable[[int], None] | None = None,
    force: bool = False,
    relative: bool = False,
    detail: bool = True,
) -> None:
    """Renders a looping video, and writes `out` once it is complete.

    Args:
        model: The model that made `faces`.
        faces: One face, or several to morph through in order.
        out: The output file, ending in .mp4, .gif or .webp. Only WebP can be transparent.
        path: The camera path: "still", "front", "orbit", "sweep" or "zoom". Defaults to "orbit"
            for one face and to "front" for several.
        part: The code that morphs: "shape", "texture" or "both". The other is the first face's.
        frames: The frame count, up to 100,000. Defaults to 60 for each face.
        fps: The frame rate, up to 240, or 50 for a GIF.
        look: The layers, which are shown side by side, and their resolution and background.
        progress: Called with the number of frames rendered so far.
        force: Whether to replace a file at `out` that is not an unmodified output of this package.
        relative: Whether the path circles the first face's pose, instead of the front.
        detail: Whether a single face shows its photo's detail. A morph never does.

    Raises:
        UserError: If an argument is invalid, or a face belongs to another model.
    """
    faces = [faces] if isinstance(faces, Face) else list(faces)
    path = path or ("orbit" if len(faces) == 1 else "front")
    frame_count = _FRAMES_PER_FACE * len(faces) if frames is None else frames
    if path not in CAMERA_PATHS:
        raise UserError(f"path is {path!r}; expected one of {', '.join(CAMERA_PATHS)}.")
    check_range("len(faces)", len(faces), 1, MAX_FRAMES)
    check_range("frames", frame_count, 1, MAX_FRAMES)
    check_latent_part(part)
    check_video_format(out, fps)
    for face in faces:
        model.check_face(face)

    if not (detail and look.detail and len(faces) == 1):
        faces = [face.without_detail() for face in faces]
    look, center = look.for_face(faces[0]), faces[0].pose * relative

    has_fixed_shape = len(faces) == 1 or part == "texture"
    ray_count = frame_count * look.get_resolution(model) ** 2
    use_occupancy = has_fixed_shape and ray_count >= _MIN_RAYS_FOR_OCCUPANCY and not look.exact
    occupancy = model.compute_occupancy(faces[0]) if use_occupancy and not faces[0].detail else None
    camera, rendered_indices = model.config.camera, set()

    @functools.lru_cache(16)  # Writers read some frames twice, such as those for a GIF's palette.
    def render_frame(index: int) -> np.ndarray:
        face = interpolate_faces(faces, index / frame_count, part)
        yaw, pitch, zoom = CAMERA_PATHS[path](math.tau * index / frame_count)
        pose = center[0] + yaw * camera.yaw_spread, center[1] + pitch * camera.pitch_spread
        tiles = look.render_tiles(model, face, *pose, zoom, occupancy=occupancy)
        rendered_indices.add(index)
        progress_bar.update(len(rendered_indices) - progress_bar.n)
        if progress:
            progress(len(rendered_indices))
        return np.concatenate(tiles, 1)

    with tqdm(desc="Rendering", total=frame_count, unit="frame", disable=None) as progress_bar:
        write_clip(out, VideoClip(render_frame, frame_count, fps), OutputGuard(force=force))


def interpolate_faces(faces: Sequence[Face], progress: float, part: LatentPart = "both") -> Face:
    """Returns the face at `progress`, from 0 to 1, of a loop through `faces`.

    Only `part` is interpolated; the other code is that of the first face.
    """
    if len(faces) == 1:
        return faces[0]
    index, fraction = divmod(progress * len(faces), 1)
    start, end = (faces[(int(index) + offset) % len(faces)] for offset in (0, 1))
    smoothstep = fraction**2 * (3 - 2 * fraction)
    return faces[0].interpolate(start.interpolate(end, smoothstep), 1.0, part)
