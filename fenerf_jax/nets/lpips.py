"""LPIPS on VGG16 (Zhang et al., 2018): a learned perceptual distance between images."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from fenerf_jax.kernels.backend import BackendConfig
from fenerf_jax.kernels.convolution import convolve
from fenerf_jax.nets.fpn import normalize_imagenet
from fenerf_jax.nets.initializers import uniform
from fenerf_jax.nets.layers import LayerParams
from fenerf_jax.utils.typing import Params

VGG_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (width, convolution count)
MIN_RESOLUTION = 16


class LpipsFeatures(nn.Module):
    """VGG16's features, normalized and weighted so that LPIPS is their squared distance."""

    backend_config: BackendConfig

    @nn.compact
    def __call__(self, rgb: Float[Array, "B res res 3"]) -> list[Array]:
        x, features = normalize_imagenet(rgb), []
        for block, (width, conv_count) in enumerate(VGG_BLOCKS):
            if block:  # 2x2 max pooling
                half = x.shape[1] // 2
                windows = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1)
                x = windows.max((2, 4))
            for i in range(conv_count):
                kernel, bias = LayerParams((3, 3, x.shape[-1], width), name=f"conv_{block}_{i}")()
                x = nn.relu(convolve(x, kernel, 1, self.backend_config.native_convolution) + bias)
            norm = jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-20)
            weight = self.param(f"linear_{block}", uniform(1.0), (width,))
            features.append(x / norm * (jnp.sqrt(weight) / x.shape[1]))
        return features


def extract_features(
    backend_config: BackendConfig, params: Params, rgb: Float[Array, "B res res 3"]
) -> list[Array]:
    """Returns the `LpipsFeatures` of images in [0, 1], one array for each VGG block."""
    features = LpipsFeatures(backend_config).apply({"params": params}, rgb)
    assert isinstance(features, list)
    return features


def compute_distance(features: list[Array], other_features: list[Array]) -> Float[Array, " B"]:
    """Returns the LPIPS distance between two results of `extract_features`."""
    pairs = zip(features, other_features, strict=True)
    return jnp.stack([jnp.square(a - b).sum((1, 2, 3)) for a, b in pairs]).sum(0)
