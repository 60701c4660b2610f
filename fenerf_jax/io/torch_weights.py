"""Converts weights from the names and layouts of the authors' PyTorch code to Flax parameters."""

import math
from collections.abc import Mapping

import numpy as np

from fenerf_jax.utils.typing import Params

StateDict = Mapping[str, np.ndarray]


def convert_generator_params(state_dict: StateDict) -> Params:
    """Returns the parameters of `Generator`, for either released architecture."""

    def convert_layers(pattern: str, step: int = 1) -> list[Params]:
        names = (f"siren.{pattern.format(i)}" for i in range(0, len(state_dict), step))
        return [convert_layer(state_dict, name) for name in names if f"{name}.weight" in state_dict]

    def name_layers(prefix: str, layers: list[Params]) -> Params:
        return {f"{prefix}_{i}": layer for i, layer in enumerate(layers)}

    def convert_mapping(name: str) -> Params:
        # The odd indices are activations.
        *hidden, output = convert_layers(name + "_mapping_network.network.{}", step=2)
        return {**name_layers("hidden", hidden), "out": output}

    field = {
        **name_layers("trunk", convert_layers("network.{}.layer")),
        **name_layers("label", convert_layers("label_layer_linear.{}")),
        **name_layers("colour", convert_layers("color_layer_sine.{}.layer")),
        "density": convert_layer(state_dict, "siren.final_layer"),
        "rgb": convert_layer(state_dict, "siren.color_layer_linear.0"),
    }
    if "siren.spatial_embeddings" in state_dict:
        field["grid"] = state_dict["siren.spatial_embeddings"][0].T  # from [channel, z, y, x]
    mappings = {"shape_mapping": convert_mapping("geo"), "texture_mapping": convert_mapping("app")}
    return {**mappings, "field": field}


def convert_discriminator_params(state_dict: StateDict) -> Params:
    """Returns a discriminator's parameters, without its unused latent outputs."""

    def convert_conv(name: str) -> Params:
        return {"weights": convert_layer(state_dict, name)}

    def convert_pointwise(name: str) -> Params:
        layer = convert_layer(state_dict, name)
        return {"weights": {**layer, "kernel": layer["kernel"][0, 0]}}

    params = {f"input_{256 >> i}": convert_pointwise(f"fromRGB.{i}.model.0") for i in range(8)}
    for i in range(7):
        params[f"block_{256 >> i}"] = {
            "first": convert_conv(f"layers.{i}.network.0.conv"),
            "second": convert_conv(f"layers.{i}.network.2.conv"),
            "skip": convert_pointwise(f"layers.{i}.proj"),
        }
    # Keep the score, and apply `convert_pose` to the last two outputs.
    signs = np.array([1, -1, -1], np.float32)
    final_layer = convert_layer(state_dict, "final_layer")
    output = {name: x[..., [0, -1, -2]] * signs for name, x in final_layer.items()}
    output["bias"][1:] += math.pi / 2
    return {**params, "out": output}


def convert_pose(polar_and_azimuth: np.ndarray) -> np.ndarray:
    """Returns (yaw, pitch). The released angles are both pi / 2 at the frontal pose."""
    return math.pi / 2 - polar_and_azimuth[..., ::-1]


def convert_layer(released: StateDict, name: str) -> Params:
    """Returns a linear or convolutional layer, with [out, in, ...] moved to [..., in, out]."""
    kernel = np.moveaxis(released[f"{name}.weight"], (0, 1), (-1, -2))
    return {"kernel": kernel, "bias": released[f"{name}.bias"]}
