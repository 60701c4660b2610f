"""The pretrained networks whose features FID and KID compare."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, UInt8

from fenerf_jax import distributed
from fenerf_jax.io import pretrained
from fenerf_jax.kernels.backend import get_backend_config
from fenerf_jax.nets import inception
from fenerf_jax.nets.fpn import ResNetBackbone
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.utils.typing import Params

_RESNET_WIDTHS = (64, 128, 256, 512)
_TITLES = {
    "fid": "FID's Inception v3",
    "inception": "torchvision's Inception v3",
    "resnet18": "ResNet-18",
}


class FeatureExtractor:
    """A pretrained network that maps images to feature vectors.

    Args:
        name: "fid", "inception" or "resnet18".
        weights: A file, or empty to download the weights.
        weights_flag: The flag that sets `weights`, for error messages.
    """

    def __init__(self, name: str, weights: str, weights_flag: str) -> None:
        self.name, self.title = name, _TITLES[name]
        self.params = _load_params(name, weights, hint=f"name it with {weights_flag}FILE")
        self.digest = _compute_params_digest(self.params)

    def get_input_resolution(self, resolution: int) -> int:
        """Returns the size to which images of `resolution` are resized for the network."""
        if self.name != "resnet18":
            return inception.INPUT_RESOLUTION
        return 96 if resolution <= 64 else 224

    def __call__(
        self, mesh: Mesh, resolution: int, images: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yields the features of uint8 `images`, one batch at a time."""
        extract_features = _make_feature_function(self.name, self.get_input_resolution(resolution))
        images_per_device = 4 if mesh.devices[0].platform == "cpu" else 32
        return distributed.map_batches(
            mesh, extract_features, self.params, images, images_per_device
        )


def _load_params(name: str, weights: str, hint: str) -> Params:
    if name != "resnet18":
        return pretrained.load_inception_weights(weights, name == "fid", hint)
    param_specs = get_param_specs(ResNetBackbone(_RESNET_WIDTHS), (1, 32, 32, 3))
    return pretrained.load_resnet_backbone(weights or pretrained.RESNET18, param_specs, hint)


def _compute_params_digest(params: Params) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


@functools.cache  # Returning the same function object avoids recompilation.
def _make_feature_function(name: str, resolution: int) -> Callable[[Params, Array], Any]:
    """Returns a pure function from (params, uint8 images) to features [B, F]."""

    def extract_features(params: Params, images: UInt8[Array, "B res res 3"]) -> Any:
        shape = (len(images), resolution, resolution, 3)
        rgb = jax.image.resize(images / 255, shape, "bilinear", antialias=False)  # as pytorch-fid
        if name != "resnet18":
            return inception.Inception(for_fid=name == "fid").apply({"params": params}, rgb)
        network = ResNetBackbone(_RESNET_WIDTHS, get_backend_config(jax.default_backend()))
        feature_maps: Any = network.apply({"params": params}, rgb)
        return feature_maps[-1].mean((1, 2))

    return extract_features
