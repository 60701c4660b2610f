"""Imports the checkpoint files of the authors' PyTorch code as a model."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np

from fenerf_jax.config.schema import (
    CameraConfig,
    GanRunConfig,
    GeneratorConfig,
    ModelConfig,
    PoseConfig,
)
from fenerf_jax.errors import UserError
from fenerf_jax.io.model_file import StoredModel, StoredNetwork
from fenerf_jax.io.tensors import find_shape_mismatch
from fenerf_jax.io.torch_pickle import PickleStub, get_named_parameters, read_torch_file
from fenerf_jax.io.torch_weights import (
    StateDict,
    convert_discriminator_params,
    convert_generator_params,
)
from fenerf_jax.nets.discriminator import get_pose_estimator_specs
from fenerf_jax.nets.generator import get_generator_specs
from fenerf_jax.utils.typing import Params

CAMERAS = {
    "celebahq": CameraConfig(pitch_spread=0.155),
    "ffhq": CameraConfig(yaw_spread=0.4, pitch_spread=0.2),
}

_GENERATOR_CLASS = "generators.generators.DoubleImplicitGenerator3d"
_DISCRIMINATOR_CLASS = "discriminators.sgdiscriminators.CCSDoubleEncoderDiscriminator"
_EMA_CLASS = "torch_ema.ema.ExponentialMovingAverage"
_ARCHITECTURES = {
    "siren.siren.TextureEmbeddingPiGAN256SEMANTICDISENTANGLE_DIM_96": GeneratorConfig(
        label_channels=18
    ),
    "siren.siren.SIRENBASELINESEMANTICDISENTANGLE": GeneratorConfig(
        label_channels=18, grid_size=0, label_layers=2
    ),
}
_ALLOWED_CLASSES = {
    *(_GENERATOR_CLASS, _DISCRIMINATOR_CLASS, _EMA_CLASS, *_ARCHITECTURES),
    *(f"siren.siren.{name}" for name in ("CustomMappingNetwork", "FiLMLayer", "UniformBoxWarp")),
    *(
        f"discriminators.sgdiscriminators.{name}"
        for name in ("ResidualCCBlock", "CoordConv", "AddCoords", "AdapterBlock")
    ),
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.conv.Conv2d",
    "torch.nn.modules.activation.LeakyReLU",
    "torch.nn.modules.container.Sequential",
    "torch.nn.modules.container.ModuleList",
}
_CONVERSION_ERRORS = (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError)


def import_torch_checkpoint(
    generator: os.PathLike[str] | str, data: str = "celebahq", averaged: bool = True
) -> StoredModel:
    """Returns the model in a released checkpoint.

    Args:
        generator: The path of generator.pth. A discriminator_img.pth beside it, with the same
            prefix, becomes the pose estimator.
        data: The key in `CAMERAS` of the training set, which the files do not record.
        averaged: Whether to use the EMA weights, from the ema.pth beside `generator`.
    """
    if data not in CAMERAS:
        raise UserError(f"data is {data!r}; expected one of {', '.join(CAMERAS)}.")
    path = Path(generator).expanduser()
    module = _read_object(path, _GENERATOR_CLASS, "the authors' generator.pth")
    try:
        config, params = _convert_generator(path, module, averaged)
        step = _get_step(module)
    except _CONVERSION_ERRORS as error:
        raise UserError(f"{path} does not hold either released architecture.") from error
    discriminator_path = _get_sibling_path(path, "discriminator_img")
    pose = _import_pose_estimator(discriminator_path) if discriminator_path.exists() else None
    model_config = ModelConfig(config, CAMERAS[data], background="black", step=step)
    return StoredModel(model_config, params, pose)


def _convert_generator(
    path: Path, module: PickleStub, averaged: bool
) -> tuple[GeneratorConfig, Params]:
    state_dict: StateDict = get_named_parameters(module)
    attributes = vars(module)
    config = _ARCHITECTURES[attributes["_modules"]["siren"].class_name]
    if attributes.get("softmax_label"):
        raise UserError(f"{path} has softmax_label set; expected False, as in the released models.")
    if averaged:
        state_dict = _read_ema_weights(_get_sibling_path(path, "ema"), state_dict)
    params = convert_generator_params(state_dict)
    return config, _validate_params(path, params, get_generator_specs(config))


def _read_ema_weights(path: Path, state_dict: StateDict) -> StateDict:
    """Returns the averaged weights, which are stored as a list, under the names of `state_dict`."""
    if not path.exists():
        raise UserError(
            f"{path} is missing; it holds the averaged weights that the authors' results use. "
            "Put it there, or add --unaveraged to use the last step's noisier weights."
        )
    ema_weights = vars(_read_object(path, _EMA_CLASS, "the authors' ema.pth"))["shadow_params"]
    if [x.shape for x in ema_weights] != [x.shape for x in state_dict.values()]:
        raise UserError(
            f"{path} has the shapes of another generator; expected the file saved with this one."
        )
    return dict(zip(state_dict, ema_weights, strict=True))


def _import_pose_estimator(path: Path) -> StoredNetwork:
    module = _read_object(path, _DISCRIMINATOR_CLASS, "the authors' image discriminator")
    try:
        config = _get_pose_config(_get_step(module))
        param_specs = get_pose_estimator_specs(config)
        layers = convert_discriminator_params(get_named_parameters(module))
        params = {name: layers[name] for name in param_specs}
        return StoredNetwork(config, _validate_params(path, params, param_specs))
    except _CONVERSION_ERRORS as error:
        raise UserError(f"{path} does not hold the released image discriminator.") from error


def _get_pose_config(step: int) -> PoseConfig:
    """Returns the released schedule's resolution and fade-in at `step`. The file has neither."""
    paper_config = GanRunConfig()
    stage = paper_config.stages.get_stage(step)
    config = PoseConfig(resolution=stage.resolution)
    if not stage.start:
        return config
    fade = min((step - stage.start) / paper_config.recipe.fade_steps, 1.0)
    return dataclasses.replace(config, fade=fade)


def _get_sibling_path(generator_path: Path, kind: str) -> Path:
    """Returns, for example, 5000_ema.pth for 5000_generator.pth and the kind "ema"."""
    prefix, separator, suffix = generator_path.name.rpartition("generator")
    return generator_path.with_name(f"{prefix}{kind}{suffix}" if separator else f"{kind}.pth")


def _read_object(path: Path, class_name: str, description: str) -> PickleStub:
    content = read_torch_file(path, _ALLOWED_CLASSES)
    if not (isinstance(content, PickleStub) and content.class_name == class_name):
        raise UserError(f"{path} is not {description}; expected a pickled {class_name}.")
    return content


def _get_step(module: PickleStub) -> int:
    """Returns the module's training step, clamped to the nonnegative range of int32."""
    return min(max(int(vars(module).get("step", 0)), 0), 2**31 - 1)


def _validate_params(path: Path, params: Params, param_specs: Params) -> Params:
    """Returns `params` as float32, if they are finite and have the shapes of `param_specs`."""
    if mismatch := find_shape_mismatch(params, param_specs):
        raise ValueError(mismatch)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
        raise UserError(f"The weights for {path} are not all finite; use an earlier checkpoint.")
    return jax.tree.map(np.float32, params)
