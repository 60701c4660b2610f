"""The FiLM-SIREN field: density, labels and color at points.

`FieldParameters` folds everything that is constant over a face's samples into plain layers, so
that `evaluate_field` is left with matmuls and sines. Autodiff recovers the original gradients.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.kernels.matmul import matmul
from fenerf_jax.kernels.sine import fast_sine
from fenerf_jax.nets.feature_grid import interpolate_grid
from fenerf_jax.nets.initializers import normal
from fenerf_jax.nets.layers import Layer, LayerParams
from fenerf_jax.nets.mapping import FilmParams


class ModulatedLayers(NamedTuple):
    """One face's network. The sine layers' pre-activations are in turns, not radians."""

    trunk: tuple[Layer, ...]
    head: Layer  # the density, then the labels
    color: tuple[Layer, ...]
    rgb: Layer


class FeatureGrid(NamedTuple):
    features: Array | None  # [res, res, res, C], or None for a model without a grid
    half_box: Array  # half the grid's edge, in world units


class Field(NamedTuple):
    """A batch of faces, which share the grid."""

    layers: ModulatedLayers  # each array has a leading axis B
    grid: FeatureGrid

    def get_unbatched_layers(self) -> ModulatedLayers:
        """Returns the first face's layers."""
        return jax.tree.map(lambda x: x[0], self.layers)


class FieldValues(NamedTuple):
    density: Array  # [..., S], before the ReLU
    logits: Array  # [..., S, K]
    rgb: Array  # [..., S, 3]


class FieldParameters(nn.Module):
    """Owns the field's weights, and returns them modulated by each face's FiLM parameters."""

    config: GeneratorConfig

    @nn.compact
    def __call__(self, shape: FilmParams, texture: FilmParams) -> Field:
        config, width = self.config, self.config.width

        def make_layer(name: str, fan_in: int, fan_out: int = width, bound: float = 0.0) -> Layer:
            return LayerParams((fan_in, fan_out), bound or math.sqrt(6 / fan_in) / 25, name=name)()

        first = make_layer("trunk_0", 3, bound=1 / 3)
        trunk = [first._replace(kernel=first.kernel / config.half_box)]
        trunk += [make_layer(f"trunk_{i}", width) for i in range(1, config.shape_layers)]

        fan_outs = [width] * (config.label_layers - 1) + [config.label_channels]
        labels = [make_layer(f"label_{i}", width, fan_out) for i, fan_out in enumerate(fan_outs)]
        outputs = make_layer("density", width, 1), _compose_linear_layers(labels)
        head = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *outputs)

        features, color_input_width = None, 3
        if config.grid_size:
            grid_shape = (*[config.grid_size] * 3, config.grid_channels)
            features = self.param("grid", normal(0.1), grid_shape)
            color_input_width += config.grid_channels
        color = [make_layer("colour_0", color_input_width + width)]
        color += [make_layer(f"colour_{i}", width) for i in range(1, config.texture_layers)]
        rgb = make_layer("rgb", width, 3)

        def modulate_face(shape: FilmParams, texture: FilmParams) -> ModulatedLayers:
            return ModulatedLayers(_fold_film(trunk, shape), head, _fold_film(color, texture), rgb)

        grid = FeatureGrid(features, jnp.float32(config.half_box))
        return Field(jax.vmap(modulate_face)(shape, texture), grid)


def compute_color_inputs(
    grid: FeatureGrid, points: Float[Array, "*S 3"], directions: Float[Array, "*S 3"]
) -> Float[Array, "*S extra"]:
    """Returns the color branch's inputs beside the trunk: the view direction and grid feature."""
    if grid.features is None:
        return directions
    features = interpolate_grid(grid.features, points / grid.half_box)
    return jnp.concatenate([directions, features], -1)


def evaluate_field(
    layers: ModulatedLayers,
    points: Float[Array, "S 3"],
    color_inputs: Float[Array, "S extra"],
    precision: str,
) -> FieldValues:
    """Returns one face's values at `points`. `precision` is that of the wide matmuls' operands."""
    feature, head = evaluate_trunk(layers, points, precision)
    rgb = evaluate_color(layers, feature, color_inputs, precision)
    return FieldValues(head[:, 0], head[:, 1:], rgb)


def evaluate_field_fused(
    layers: ModulatedLayers, points: Float[Array, "S 3"], color_inputs: Float[Array, "S extra"]
) -> FieldValues:
    """Returns `evaluate_field` in float16, through the Hopper kernel. It has no gradient."""
    from fenerf_jax.kernels.fused_field import forward  # Pallas is slow to import.

    head, rgb = forward.evaluate_field(*layers, points, color_inputs)
    return FieldValues(head[:, 0], head[:, 1:], nn.sigmoid(rgb))


def evaluate_trunk(
    layers: ModulatedLayers, points: Float[Array, "S 3"], precision: str
) -> tuple[Float[Array, "S W"], Float[Array, "S head"]]:
    """Returns the trunk's feature, and the head's output: the raw density, then the labels."""
    # Rounding a position would shift every phase after it.
    x = fast_sine(_apply_dense(points, layers.trunk[0], "float32"))
    feature = _apply_sine_layers(x, layers.trunk[1:], precision)
    return feature, _apply_dense(feature, layers.head, precision)


def evaluate_color(
    layers: ModulatedLayers,
    feature: Float[Array, "S W"],
    color_inputs: Float[Array, "S extra"],
    precision: str,
) -> Float[Array, "S 3"]:
    """Returns colors in 0..1."""
    # Two matmuls, because concatenating their inputs would copy them and misalign the wide one.
    (kernel, bias), input_width = layers.color[0], color_inputs.shape[-1]
    turns = _apply_dense(feature, Layer(kernel[input_width:], bias), precision)
    x = fast_sine(turns + matmul(color_inputs, kernel[:input_width], precision))
    x = _apply_sine_layers(x, layers.color[1:], precision)
    return nn.sigmoid(_apply_dense(x, layers.rgb, precision))


def _apply_dense(x: Array, layer: Layer, precision: str) -> Array:
    return matmul(x, layer.kernel, precision) + layer.bias


def _apply_sine_layers(x: Array, layers: tuple[Layer, ...], precision: str) -> Array:
    for layer in layers:
        x = fast_sine(_apply_dense(x, layer, precision))
    return x


def _compose_linear_layers(layers: list[Layer]) -> Layer:
    """Returns the one layer that equals `layers` in sequence. It multiplies from the narrow end."""
    composed = layers[-1]
    for kernel, bias in layers[-2::-1]:
        composed_bias = matmul(bias[None], composed.kernel)[0] + composed.bias
        composed = Layer(matmul(kernel, composed.kernel), composed_bias)
    return composed


def _fold_film(layers: list[Layer], film: FilmParams) -> tuple[Layer, ...]:
    """Returns layers whose outputs are the FiLM-modulated pre-activations, in turns."""
    gains, shifts = (15 * film.frequency + 30) / math.tau, film.phase / math.tau
    return tuple(
        Layer(kernel * gain, bias * gain + shift)
        for (kernel, bias), gain, shift in zip(layers, gains, shifts, strict=True)
    )
