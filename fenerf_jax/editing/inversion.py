"""GAN inversion: fits a face to a photo, a mask or both (FENeRF's supplement, section 2)."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import ndimage

from fenerf_jax.class_sets import remove_background
from fenerf_jax.config.choices import DEFAULT_INVERSION_STEPS, DETAIL_INVERSION_STEPS
from fenerf_jax.editing import inversion_loss, optimization
from fenerf_jax.editing.detail_extraction import extract_detail
from fenerf_jax.editing.inversion_init import select_initialization
from fenerf_jax.editing.inversion_loss import InversionConfig, InversionProblem
from fenerf_jax.editing.photo_framing import detect_photo_framing
from fenerf_jax.editing.targets import (
    InversionTarget,
    has_black_background,
    read_targets,
    render_target_view,
)
from fenerf_jax.errors import InvalidFileError, UserError, check_range
from fenerf_jax.face import Face, SourceMask
from fenerf_jax.io.images import ImageLike, get_source_name, read_photo
from fenerf_jax.io.masks import MaskLike
from fenerf_jax.io.pretrained import load_lpips_weights
from fenerf_jax.latent_space import LatentOffset
from fenerf_jax.losses import LossWeights, ReconstructionTarget
from fenerf_jax.metrics import compute_miou, compute_psnr
from fenerf_jax.model import Model, View
from fenerf_jax.nets import lpips
from fenerf_jax.parsing.parser import Parser
from fenerf_jax.rendering.cameras import compute_pixel_center_zoom
from fenerf_jax.utils.typing import Params

MAX_RESOLUTION = 1024
_DETAIL_RESOLUTION = 48

LEARNING_RATES = {
    "shape": LatentOffset(subspace=0.03, residual=0.14),
    "texture": LatentOffset(subspace=0.03, residual=0.14),
    "pose": 0.01,
}
LOSS_WEIGHTS = LossWeights(perceptual=1.0, pixel=0.5, label=0.3, code=0.003)
# A model that holds a parser is for any photo. Far from its training data, as for the darkest skin,
# a free texture code fits the photo's view and turns green in others.
_REGULARIZED_LEARNING_RATES = LEARNING_RATES | {
    "texture": LatentOffset(subspace=0.05, residual=0.025)
}
_REGULARIZED_LOSS_WEIGHTS = LOSS_WEIGHTS._replace(code=0.02)
PIVOTAL_TUNING_LEARNING_RATE = 0.005  # relative to the std of each layer's kernel

_extract_features = jax.jit(lpips.extract_features, static_argnums=0)
_compute_lpips = jax.jit(lpips.compute_distance)
_apply_offsets = jax.jit(inversion_loss.apply_offsets)


class Inversion(NamedTuple):
    """The result of `invert`."""

    face: Face
    report: dict[str, Any]
    target: InversionTarget  # the photo and the mask, after alignment and cropping


class InversionDefaults(NamedTuple):
    steps: int
    resolution: int
    perceptual: bool


def invert(
    model: Model,
    photo: ImageLike | None = None,
    mask: MaskLike | None = None,
    *,
    parser: Parser | None = None,
    start: str = "auto",
    steps: int | None = None,
    tune_steps: int = 0,
    resolution: int | None = None,
    perceptual: bool | None = None,
    vgg: str = "",
    label_order: str = "auto",
    framing: str = "auto",
    detail: bool = True,
    progress: Callable[[Face], None] | None = None,
) -> Inversion:
    """Returns the face that reproduces `photo`, `mask` or both. See docs/editing.md.

    `get_defaults` gives `steps`, `resolution` and `perceptual` if they are None.

    Args:
        photo: A file, a Pillow image or an array.
        mask: The photo's class ids or colors, in the same forms.
        parser: Segments a photo that has no mask; by default the model's own, if it holds one.
        start: The initial codes: "encoder", "mean", or "auto" for the encoders where possible.
        steps: The number of steps on the codes and the pose.
        tune_steps: The number of steps of pivotal tuning that follow.
        resolution: The size of the fitted render.
        perceptual: Whether the loss includes LPIPS.
        vgg: A file of VGG16's weights for LPIPS; empty to download them.
        label_order: The order of the mask's class ids, or "auto" to detect it.
        framing: "unaligned", "aligned", "cropped", or "auto" to detect it.
        detail: Whether the face keeps the photo itself, which needs a mask or a parser.
        progress: Called with the face after every step.
    """
    defaults = get_defaults(model, detail and photo is not None)
    resolution = defaults.resolution if resolution is None else resolution
    steps = defaults.steps if steps is None else steps
    perceptual = defaults.perceptual or bool(vgg) if perceptual is None else perceptual
    parser = parser or (Parser(model.parser) if model.parser else None)
    check_range("resolution", resolution, lpips.MIN_RESOLUTION, MAX_RESOLUTION)
    check_range("steps", steps, 0, optimization.MAX_STEPS)
    check_range("tune_steps", tune_steps, 0, optimization.MAX_STEPS)
    use_encoders = _should_use_encoders(model, start, has_photo=photo is not None)
    targets = read_targets(model.config, resolution, photo, mask, parser, label_order, framing)
    if photo is not None and len(targets) > 1 and targets[0].source_ids is None:
        targets = [_select_framed_target(model, photo, targets)]
    vgg_params = load_lpips_params(vgg) if perceptual and photo is not None else None

    face, target = select_initialization(model, targets, use_encoders, resolution)
    for run_stage, step_count in ((optimize_latents, steps), (run_pivotal_tuning, tune_steps)):
        if step_count:
            faces = run_stage(model, face, target, resolution, vgg_params, step_count)
            face = optimization.run_to_completion(faces, progress)
    if target.source_ids is not None and target.crop:
        source = SourceMask(target.source_ids, *target.crop, face.yaw, face.pitch)
        face = dataclasses.replace(face, source=source)
        if detail and target.source_photo:
            canvas_parser = parser if mask is None else None
            photo_detail = extract_detail(model, face, target.source_photo, canvas_parser)
            face = dataclasses.replace(face, detail=photo_detail)
    view = render_target_view(model, face, target, resolution)
    report = {
        **compute_metrics(model, view, target, vgg_params),
        "yaw": face.yaw,
        "pitch": face.pitch,
        "start": "encoder" if use_encoders else "mean",
        "framing": target.framing,
        "face_count": target.face_count,
        "detail": face.detail is not None,
        "steps": steps,
        "tune_steps": tune_steps,
        "resolution": resolution,
    }
    return Inversion(face, report, target)


def get_defaults(model: Model, keeps_detail: bool = True) -> InversionDefaults:
    """Returns a short fit for a model that is made for photos, and otherwise that of the paper."""
    resolution = get_default_resolution(model)
    if model.parser and keeps_detail:
        return InversionDefaults(DETAIL_INVERSION_STEPS, min(resolution, _DETAIL_RESOLUTION), False)
    return InversionDefaults(DEFAULT_INVERSION_STEPS, resolution, True)


def get_default_steps(model: Model) -> int:
    """Returns the default of `steps` for a photo."""
    return get_defaults(model).steps


def get_default_resolution(model: Model) -> int:
    """Returns the resolution of training, or the smallest that LPIPS accepts if that is larger."""
    return max(model.config.resolution, lpips.MIN_RESOLUTION)


@functools.lru_cache(1)
def load_lpips_params(vgg: str) -> Params:
    """Returns the LPIPS weights on the device. `vgg` is a file, or empty to download VGG16."""
    return jax.device_put(load_lpips_weights(vgg))


def build_inversion_problem(
    model: Model, face: Face, target: InversionTarget, resolution: int, vgg: Params | None
) -> tuple[InversionConfig, InversionProblem]:
    """Returns the static and the array arguments of the step that fits `face` to `target`."""
    options = model.get_render_options()
    backward_fraction = optimization.get_backward_fraction(resolution**2 * options.sample_count)
    options = dataclasses.replace(options, backward_fraction=backward_fraction)

    rgb, class_fractions = target.get_rgb(resolution), target.get_class_fractions(resolution)
    if rgb is not None and target.has_background:
        rgb = _replace_background(rgb, render_target_view(model, face, target, resolution))
    rgb, class_fractions = jax.tree.map(lambda x: x[None], (rgb, class_fractions))
    features = None if vgg is None else _extract_features(model.backend_config, vgg, rgb)
    problem = InversionProblem(
        field_params=model.get_field_params(face),
        latent_statistics=model.latent_statistics,
        initial_values={"shape": face.shape, "texture": face.texture, "pose": face.pose},
        weights=_REGULARIZED_LOSS_WEIGHTS if model.parser else LOSS_WEIGHTS,
        zoom=compute_pixel_center_zoom(resolution, target.resolution),
        target=ReconstructionTarget(rgb, class_fractions, features),
        vgg=vgg,
    )
    return InversionConfig(model.config.generator, options, resolution), jax.device_put(problem)


def optimize_latents(
    model: Model,
    face: Face,
    target: InversionTarget,
    resolution: int,
    vgg: Params | None,
    steps: int,
) -> Iterator[Face]:
    """Optimizes both codes and the pose, and yields the face after each step."""
    config, problem = build_inversion_problem(model, face, target, resolution, vgg)
    learning_rates = _REGULARIZED_LEARNING_RATES if model.parser else LEARNING_RATES
    step = functools.partial(inversion_loss.run_inversion_step, config, problem, learning_rates)
    zero_offsets = inversion_loss.make_zero_offsets(problem)
    for offsets in optimization.run_optimization(step, zero_offsets, steps):
        values = jax.device_get(_apply_offsets(problem, offsets))
        posed_face = face.with_pose(*values["pose"])
        yield dataclasses.replace(posed_face, shape=values["shape"], texture=values["texture"])


def run_pivotal_tuning(
    model: Model,
    face: Face,
    target: InversionTarget,
    resolution: int,
    vgg: Params | None,
    steps: int,
) -> Iterator[Face]:
    """Optimizes the field's layers at fixed codes, and yields the face after each step.

    This is pivotal tuning (Roich et al., 2022). The feature grid stays fixed.
    """
    config, problem = build_inversion_problem(model, face, target, resolution, vgg)
    layers = jax.device_get({name: x for name, x in problem.field_params.items() if name != "grid"})
    learning_rates = {
        name: PIVOTAL_TUNING_LEARNING_RATE * float(layer["kernel"].std())
        for name, layer in layers.items()
    }
    step = functools.partial(
        inversion_loss.run_inversion_step, config, problem, {"tuning": learning_rates}
    )
    zero_offsets = {"tuning": jax.tree.map(np.zeros_like, layers)}
    for offsets in optimization.run_optimization(step, zero_offsets, steps):
        yield dataclasses.replace(face, tuning=jax.device_get(offsets["tuning"]))


def compute_metrics(
    model: Model, view: View, target: InversionTarget, vgg: Params | None
) -> dict[str, float | None]:
    """Returns "psnr", "lpips" and "miou" at the view's resolution. Undefined ones are None."""
    resolution = len(view.rgb)
    metrics: dict[str, float | None] = dict.fromkeys(("psnr", "lpips", "miou"))
    if (target_rgb := target.get_rgb(resolution)) is not None:
        if target.has_background:
            target_rgb = remove_background(target_rgb, view.labels)
        metrics["psnr"] = compute_psnr(view.rgb, target_rgb)
        if vgg is not None:
            features, target_features = (
                jax.device_get(_extract_features(model.backend_config, vgg, rgb[None]))
                for rgb in (view.rgb, target_rgb)
            )
            metrics["lpips"] = float(_compute_lpips(features, target_features)[0])
    if (class_fractions := target.get_class_fractions(resolution)) is not None:
        metrics["miou"] = compute_miou(view.labels, class_fractions.argmax(-1))
    return metrics


def _select_framed_target(
    model: Model, photo: ImageLike, targets: list[InversionTarget]
) -> InversionTarget:
    """Returns the target with the framing of a photo that has no labels. Raises without one."""
    framing = detect_photo_framing(model, read_photo(photo))
    if target := next((x for x in targets if x.framing == framing), None):
        return target
    raise InvalidFileError(
        "no face",
        f"{get_source_name(photo, 'The image')} is not clearly an aligned face; give its mask, or "
        "a parser, to align it.\nIf it is aligned already, pass --framing aligned, or cropped.",
    )


def _should_use_encoders(model: Model, start: str, has_photo: bool) -> bool:
    """Validates `start` and returns whether the initial codes come from the encoders."""
    if start not in ("auto", "encoder", "mean"):
        raise UserError(f"start is {start!r}; expected 'auto', 'encoder' or 'mean'.")
    if start == "encoder" and not has_photo:
        raise UserError("start is 'encoder', but there is no photo; give one, or use 'mean'.")
    if start == "encoder" and model.encoders is None:
        raise UserError(
            "start is 'encoder', but the model has no encoders; train them, or use 'mean'."
        )
    return start != "mean" and has_photo and model.encoders is not None


def _replace_background(photo: np.ndarray, initial_view: View) -> np.ndarray:
    """Returns `photo` inside the eroded silhouette of `initial_view`, and that render outside.

    Otherwise the head would grow to reproduce a background that the model does not have.
    """
    if has_black_background(photo, initial_view.labels):
        return photo
    erosion_radius = max(len(photo) // 32, 1)
    is_head = ndimage.binary_erosion(initial_view.labels, iterations=erosion_radius, border_value=1)
    return np.where(is_head[..., None], photo, initial_view.rgb)
