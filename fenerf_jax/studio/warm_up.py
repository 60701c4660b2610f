"""Compiles the studio's operations in the background, in the order in which users need them."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.editing import face_edit
from fenerf_jax.editing.mask_views import get_display_view
from fenerf_jax.errors import UserError
from fenerf_jax.face import Face
from fenerf_jax.studio.paint import UNPAINTED, encode_runs, make_painted_mask
from fenerf_jax.studio.replay import PARTNER_TRUNCATION
from fenerf_jax.studio.requests import Paint
from fenerf_jax.studio.service import StudioService
from fenerf_jax.utils.console import print_message


def warm_up(service: StudioService, wait_until_idle: Callable[[], None] = lambda: None) -> None:
    """Runs each operation briefly. `wait_until_idle` gives the page's requests priority."""
    try:
        wait_until_idle()
        for _ in _run_operations(service):
            wait_until_idle()
    except Exception:
        logging.exception("Compiling in the background failed.")
    finally:
        service.is_compiling = False


def _run_operations(service: StudioService) -> Iterator[None]:
    """Yields between the operations."""
    model, options = service.model, service.display_options
    face = model.sample(0, PARTNER_TRUNCATION)
    service.renderer.calibrate_field_preview(face)
    yield
    from fenerf_jax.editing import inversion  # Its libraries would delay the server's start.

    if parser := service.get_parser():
        blank = np.zeros((service.resolution, service.resolution, 3), np.uint8)
        parser.parse([Image.fromarray(blank)])
        parser.predict_logits([blank])
        yield
    try:
        view = options.render_view(model, face, None, None)
        # A black or empty background would compile a different program from that of real photos.
        photo, mask = 0.5 + view.rgb / 2, np.maximum(view.labels, 1)
        settings: dict[str, Any] = {"steps": 1, "framing": "cropped", "label_order": "celebamask"}
        settings |= service.inversion_settings
        photo_face = inversion.invert(model, photo, mask, **settings).face
        yield from _run_edits(service, photo_face)
    except UserError as error:
        print_message(f"Photos cannot be inverted: {error}")
    yield from _run_edits(service, face)
    yield
    options.render_view(model, face, 0, 0, occupancy=model.compute_occupancy(face))  # for videos


def _run_edits(service: StudioService, face: Face) -> Iterator[None]:
    """Fits paint from a turned view, and then a color, for one step each."""
    model, options = service.model, service.display_options.for_face(face)
    view = get_display_view(model, face.yaw + 0.1, face.pitch, options)
    ids = np.full((8, 8), UNPAINTED, np.uint8)
    ids[2] = CLASS_IDS["hair"]
    yield
    mask = make_painted_mask(model, face, view, Paint(resolution=len(ids), runs=encode_runs(ids)))
    with contextlib.suppress(UserError):  # The page reports it if the user paints this model.
        face_edit.edit(model, face, mask, steps=1)
    yield
    face_edit.edit(model, face, colors={"skin": "#808080"}, steps=1)
