"""The operations behind the studio's API. Tabs hold their own state and share only caches."""

import dataclasses
import secrets
import tempfile
from pathlib import Path
from typing import Any

from fenerf_jax.class_sets import CLASS_COLORS
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.editing.named_edits import NAMED_EDITS
from fenerf_jax.editing.paste_back import encode_pasted_photo, paste_back
from fenerf_jax.face import Face
from fenerf_jax.io.images import encode_photo_png
from fenerf_jax.model import Model
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.studio.caches import FileStore
from fenerf_jax.studio.events import EventCallback, JsonObject, encode_base64, make_step_callback
from fenerf_jax.studio.file_roles import assign_roles
from fenerf_jax.studio.frames import FrameRenderer
from fenerf_jax.studio.middleware import MAX_REQUEST_BYTES
from fenerf_jax.studio.paint import encode_painted_mask
from fenerf_jax.studio.replay import EditReplayer
from fenerf_jax.studio.requests import StudioRequest, UploadedFile
from fenerf_jax.visualization import LAYERS, DisplayOptions

_VIDEO_FRAMES = 60


class StudioService:
    """Handles the API requests for one model. Its methods are thread-safe.

    Args:
        model: The generator.
        name: The model's name, for display.
        resolution: The resolution of masks and renders, or None for each face's default.
        parser: The face parser for photos without a mask, or None for the model's own.
        inversion_settings: Keyword arguments of `invert`.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        resolution: int | None,
        parser: Parser | None = None,
        **inversion_settings: Any,
    ) -> None:
        self.model, self.name, self.parser = model, name, parser
        self.inversion_settings = inversion_settings
        self.display_options = DisplayOptions(resolution=resolution)
        self.resolution = self.display_options.get_resolution(model)
        self.model_id = f"{model.fingerprint}-{self.resolution}"  # Names the browser's database.
        self.is_compiling = True
        self.files = FileStore()
        self.replayer = EditReplayer(model, self.display_options, self.files)
        self.renderer = FrameRenderer(model, self.display_options, self.files)

    def get_parser(self) -> Parser | None:
        """Returns the parser that inversion uses."""
        return self.parser or (Parser(self.model.parser) if self.model.parser else None)

    def get_info(self) -> JsonObject:
        """Returns what the page needs to know about the model and the server."""
        camera = self.model.config.camera
        spreads = camera.yaw_spread, camera.pitch_spread
        return {
            "id": self.model_id,
            "name": self.name,
            "resolution": self.resolution,
            "classes": list(CLASS_COLORS.items()),
            "changes": list(NAMED_EDITS),
            "pose_limits": [min(max(3 * std, 0.1), 1.5) for std in spreads],
            "max_file_bytes": MAX_REQUEST_BYTES,
            "is_compiling": self.is_compiling,
        }

    def render_frame(self, request: StudioRequest, _: EventCallback) -> JsonObject:
        """Returns a frame of the requested face, which is a draft until its edits are fitted."""
        return self.renderer.render_frame(self.replayer.get_draft(request), request)

    def fit_edits(self, request: StudioRequest, on_event: EventCallback) -> JsonObject:
        """Applies the edits at full quality, and returns the outcome of each."""
        outcomes = self.replayer.fit_edits(request, on_event).outcomes
        return {"outcomes": [outcomes[edit] for edit in request.edits]}

    def open_files(self, request: StudioRequest, on_event: EventCallback) -> JsonObject:
        """Loads or inverts `request.files`, and returns the face's file and its description."""
        from fenerf_jax.editing import inversion  # Its libraries would delay the server's start.

        report: JsonObject = {}
        with self.files.use_files(*request.files) as paths:
            roles = assign_roles(paths)
            if "face" in roles:
                face = Face.load(roles["face"])
                self.model.check_face(face)
            else:
                face, report, _ = inversion.invert(
                    self.model,
                    roles.get("photo"),
                    roles.get("mask"),
                    parser=self.parser,
                    progress=make_step_callback(on_event, inversion.get_default_steps(self.model)),
                    **self.inversion_settings,
                )
        photo: UploadedFile | None = None
        if face.detail and "photo" in roles:
            photo = request.files[paths.index(roles["photo"])]
            self.renderer.paste_into_photo(face, photo)  # Rejects another face's photo.
        key, content = secrets.token_hex(16), face.encode()
        self.files.add_file(key, content)
        pose = face.detail or face
        source = {
            "resolution": self.renderer.get_resolution(face),
            "has_detail": face.detail is not None,
            "face_count": report.get("face_count") or 1,
            "photo": photo and dataclasses.asdict(photo),
            "yaw": float(pose.yaw),
            "pitch": float(pose.pitch),
        }
        return {"key": key, "content": encode_base64(content), "source": source}

    def export_file(self, request: StudioRequest, on_event: EventCallback) -> JsonObject:
        """Returns the name and base64 content of a file of the kind `request.kind`."""
        face = self.replayer.fit_edits(request, on_event).face
        name, content = self._encode_export(face, request, on_event)
        return {"name": name, "content": encode_base64(content)}

    def _encode_export(
        self, face: Face, request: StudioRequest, on_event: EventCallback
    ) -> tuple[str, bytes]:
        model, options = self.model, self.display_options.for_face(face)
        match request.kind, request.layer:
            case ("photo", _) | ("image", "photo"):
                with self.files.use_files(request.photo) as (path,):
                    return "photo.png", encode_pasted_photo(paste_back(model, face, path))
            case "image", layer:
                rgb, _ = self.renderer.render_layer(face, request)
                return f"{layer}.png", encode_photo_png(rgb, cropped=layer != "portrait")
            case "mask", _:
                view = get_display_view(model, request.yaw, request.pitch, options)
                return "mask.png", encode_painted_mask(model, face, view, request.paint)
            case "face", _:
                return "face.safetensors", face.with_pose(request.yaw, request.pitch).encode()
        # Imported here, because their libraries would delay the server's start.
        from fenerf_jax.exporters import mesh, video

        with tempfile.TemporaryDirectory(dir=self.files.directory) as directory:
            if request.kind == "mesh":
                surface = mesh.mesh(model, face, textured=True)
                mesh.write_mesh(path := Path(directory, "mesh.glb"), surface)
            else:
                layers = [request.layer if request.layer in LAYERS else "image"]
                video.write_video(
                    model,
                    face,
                    path := Path(directory, "video.mp4"),
                    frames=_VIDEO_FRAMES,
                    look=dataclasses.replace(options, layers=layers),
                    progress=lambda count: on_event({"progress": count / _VIDEO_FRAMES}),
                )
            return path.name, path.read_bytes()
