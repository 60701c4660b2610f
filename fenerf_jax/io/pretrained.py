"""Loads ImageNet networks from Hugging Face or a file, and converts them to Flax parameters.

Each `hint` says how the user can supply a file, and ends an error message.
"""

from importlib import resources
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from fenerf_jax.errors import UserError
from fenerf_jax.io import downloads, torch_pickle
from fenerf_jax.io.tensors import find_shape_mismatch
from fenerf_jax.io.torch_weights import StateDict, convert_layer
from fenerf_jax.nets.inception import INPUT_RESOLUTION, Inception
from fenerf_jax.nets.initializers import get_param_specs
from fenerf_jax.nets.lpips import VGG_BLOCKS
from fenerf_jax.utils.typing import Params

VGG16 = "timm/vgg16.tv_in1k"
RESNET18 = "timm/resnet18.a1_in1k"
INCEPTION = "timm/inception_v3.tv_in1k"
FID_INCEPTION = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
_FID_CLASS_COUNT = 1008
# The convolution and batch normalization of each layer in a `ResidualBlock`, in torchvision.
_RESNET_BLOCK_LAYERS = {
    "first": ("conv1", "bn1"),
    "second": ("conv2", "bn2"),
    "skip": ("downsample.0", "downsample.1"),
}


def load_resnet_backbone(source: str, param_specs: Params, hint: str) -> Params:
    """Returns the parameters of a `ResNetBackbone`, with batch normalization folded in.

    Args:
        source: A ResNet-18, as a file or a Hugging Face repository.
        param_specs: The backbone's parameters or their specs, which select the stages to load.
    """
    state_dict = _read_state_dict(source, ("conv1.", "bn1.", "layer"), hint)

    def convert_conv(conv: str, norm: str, prefix: str = "") -> Params:
        return {"weights": _fold_batch_norm(state_dict, prefix + conv, prefix + norm, 1e-5)}

    def convert_block(name: str) -> Params:
        if name == "stem":
            return convert_conv("conv1", "bn1")
        _, stage, index = name.split("_")
        prefix = f"layer{int(stage) + 1}.{index}."
        return {
            layer: convert_conv(*_RESNET_BLOCK_LAYERS[layer], prefix) for layer in param_specs[name]
        }

    try:
        params = {name: convert_block(name) for name in param_specs}
    except (KeyError, ValueError):
        params = {}
    if find_shape_mismatch(params, param_specs):
        raise UserError(
            f"{source} does not match the backbone; expected a ResNet-18 with torchvision's names, "
            f"and widths that are a prefix of (64, 128, 256, 512). Otherwise {hint}."
        )
    return params


def load_inception_weights(file: str, for_fid: bool, hint: str) -> Params:
    """Returns the parameters of `Inception(for_fid)`. They are downloaded if `file` is empty."""
    if for_fid and not file:
        file = str(downloads.download_from_url(FID_INCEPTION, f"{hint}, or use other features"))
    source = file or INCEPTION
    state_dict = _read_state_dict(source, ("Conv2d", "Mixed", "fc.bias"), hint)
    specs = get_param_specs(Inception(for_fid), (1, INPUT_RESOLUTION, INPUT_RESOLUTION, 3))
    try:
        params = {x: _fold_batch_norm(state_dict, f"{x}.conv", f"{x}.bn", 1e-3) for x in specs}
    except (KeyError, ValueError):
        params = {}
    # The two networks have the same layers, and differ only in their class count.
    is_fid_network = len(state_dict.get("fc.bias", ())) == _FID_CLASS_COUNT
    if find_shape_mismatch(params, specs) or is_fid_network != for_fid:
        expected = FID_INCEPTION if for_fid else INCEPTION
        raise UserError(
            f"{source} does not hold the Inception network that was asked for; expected {expected}"
        )
    return params


def load_lpips_weights(vgg: str = "") -> Params:
    """Returns the parameters of `LpipsFeatures`. VGG16 is downloaded if the path `vgg` is empty."""
    source, hint = vgg or VGG16, "name it with --vgg FILE (in training, --config.loss.vgg=FILE)"
    state_dict = _read_state_dict(source, ("features.",), hint)
    linear_file = resources.files(__package__) / "lpips_vgg.safetensors"
    linear_weights = safetensors.numpy.load(linear_file.read_bytes())
    params: Params = {}
    module_index, in_channels = 0, 3
    for block, (width, conv_count) in enumerate(VGG_BLOCKS):
        for conv_index in range(conv_count):
            name = f"features.{module_index}"
            shapes = [np.shape(state_dict.get(f"{name}.{x}", ())) for x in ("weight", "bias")]
            if shapes != [(width, in_channels, 3, 3), (width,)]:
                raise UserError(
                    f"{source} is not a VGG16 with torchvision's names; expected one like {VGG16}."
                )
            params[f"conv_{block}_{conv_index}"] = convert_layer(state_dict, name)
            module_index, in_channels = module_index + 2, width  # Skip the ReLU.
        params[f"linear_{block}"] = linear_weights[str(block)]
        module_index += 1  # Skip the pooling.
    return params


def _fold_batch_norm(state_dict: StateDict, conv: str, norm: str, epsilon: float) -> Params:
    """Returns the kernel and bias that equal the layer `conv` followed by the layer `norm`."""
    weight, bias, mean, variance = (
        state_dict[f"{norm}.{x}"] for x in ("weight", "bias", "running_mean", "running_var")
    )
    gain = weight / np.sqrt(variance + epsilon)
    kernel = state_dict[f"{conv}.weight"].transpose(2, 3, 1, 0)
    return {"kernel": kernel * gain, "bias": bias - gain * mean}


def _read_state_dict(source: str, prefixes: tuple[str, ...], hint: str) -> StateDict:
    """Returns the float32 arrays whose names start with one of `prefixes`."""
    is_file = source.endswith((".safetensors", ".pth")) or Path(source).exists()
    path = Path(source).expanduser() if is_file else downloads.download_from_hub(source, hint)
    if path.suffix == ".pth":
        content = torch_pickle.read_torch_file(path, ())
        items = content.items() if isinstance(content, dict) else ()
        return {k: np.asarray(x, np.float32) for k, x in items if str(k).startswith(prefixes)}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            return {name: file.get_tensor(name).astype(np.float32) for name in names}
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} cannot be read as a .safetensors file ({error}).") from error
