"""Writes files as `torch.save` does for the authors' modules, without PyTorch or their code."""

import collections
import io
import pickle
import zipfile
from typing import Any, NamedTuple

import numpy as np

_SIREN_WITH_GRID = "siren.siren.TextureEmbeddingPiGAN256SEMANTICDISENTANGLE_DIM_96"
_SIREN_WITHOUT_GRID = "siren.siren.SIRENBASELINESEMANTICDISENTANGLE"
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_GENERATOR = "generators.generators.DoubleImplicitGenerator3d"
_EMA = "torch_ema.ema.ExponentialMovingAverage"


class PickleGlobal(NamedTuple):
    """Pickles as a reference to the global with this qualified name."""

    name: str


class PickleCall(NamedTuple):
    """Pickles as a call of the global `name`."""

    name: str
    arguments: tuple = ()


class PickleObject(NamedTuple):
    """Pickles as an instance of the class `name`."""

    name: str
    attributes: dict[str, Any]


def make_torch_module(weights, name, **attributes):
    """Returns a module of the class `name` whose `named_parameters()` are `weights`."""
    parameters, child_weights = collections.OrderedDict(), collections.defaultdict(dict)
    for key, array in weights.items():
        child, separator, child_key = key.partition(".")
        if separator:
            child_weights[child][child_key] = array
        else:
            parameters[key] = PickleCall("torch._utils._rebuild_parameter", (array, True, {}))
    siren_class = _SIREN_WITH_GRID if "siren.spatial_embeddings" in weights else _SIREN_WITHOUT_GRID
    modules = collections.OrderedDict(
        (child, make_torch_module(arrays, siren_class if child == "siren" else _SEQUENTIAL))
        for child, arrays in child_weights.items()
    )
    state = {"_parameters": parameters, "_modules": modules, "_buffers": set()}
    return PickleObject(name, state | attributes)


def save_generator(directory, weights, prefix=""):
    """Writes ema.pth with `weights` and generator.pth with zeros. Returns the latter's path."""
    path = directory / f"{prefix}generator.pth"
    zeros = {name: np.zeros_like(x) for name, x in weights.items()}
    device = PickleCall("torch.device", ("cuda", 0))
    save_torch_file(path, make_torch_module(zeros, _GENERATOR, step=315_000, device=device))
    # `Module.parameters()` yields a module's own parameters before those of its children.
    names = sorted(weights, key=lambda name: name != "siren.spatial_embeddings")
    ema = PickleObject(_EMA, {"decay": 0.999, "shadow_params": [weights[name] for name in names]})
    save_torch_file(directory / f"{prefix}ema.pth", ema)
    return path


def save_torch_file(path, value):
    """Writes `value` in PyTorch's zip format. Float32 arrays become tensors."""
    file = io.BytesIO()
    pickler = _TorchPickler(file)
    pickler.dump(value)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", file.getvalue())
        for key, content in enumerate(pickler.storages):
            archive.writestr(f"archive/data/{key}", bytes(content))


class _TorchPickler(pickle._Pickler):
    def __init__(self, file):
        super().__init__(file, protocol=2)
        self.storages = []

    def save(self, value, save_persistent_id=True):
        if isinstance(value, PickleGlobal):
            module, name = value.name.rsplit(".", 1)
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif isinstance(value, PickleCall):
            self._write_instruction(pickle.REDUCE, PickleGlobal(value.name), value.arguments)
        elif isinstance(value, PickleObject):
            self._write_instruction(pickle.NEWOBJ, PickleGlobal(value.name), ())
            self._write_instruction(pickle.BUILD, value.attributes)
        elif isinstance(value, np.ndarray):
            layout = (0, value.shape, tuple(x // 4 for x in value.strides), False, {})
            self.save(PickleCall("torch._utils._rebuild_tensor_v2", (value.data, *layout)))
        elif isinstance(value, memoryview):
            key, storage_class = str(len(self.storages)), PickleGlobal("torch.FloatStorage")
            self.storages.append(value)
            persistent_id = ("storage", storage_class, key, "cuda:0", value.nbytes // 4)
            self._write_instruction(pickle.BINPERSID, persistent_id)
        else:
            super().save(value)

    def _write_instruction(self, opcode, *operands):
        for operand in operands:
            self.save(operand)
        self.write(opcode)
