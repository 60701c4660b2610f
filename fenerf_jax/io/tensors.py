"""The safetensors container: a tree of arrays, and a header with a format and version."""

import json
import os
from typing import Any

import flax.linen as nn
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from fenerf_jax.errors import UserError
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.utils.typing import Params

MODEL_FILENAME = "model.safetensors"
MAX_BYTES = 2**32


class WrongKindError(UserError):
    """A file of this package holds something else than was expected."""


def encode_tensors(kind: str, version: int, header: dict[str, Any], tree: Params) -> bytes:
    """Returns the content of a file that holds `tree`.

    Args:
        kind: "model", "face" or "parser". `read_tensors` rejects a file of another kind.
        header: JSON values to store beside the format and version.
    """
    leaves = flatten_dict(tree, sep="/")
    # safetensors ignores strides, so it would corrupt an array that is not contiguous.
    arrays = {name: np.ascontiguousarray(x, _get_stored_dtype(x)) for name, x in leaves.items()}
    header = {"format": f"fenerf_jax.{kind}", "version": version, **header}
    # One metadata entry, because several would be written in a random order.
    return safetensors.numpy.save(arrays, {"fenerf_jax": json.dumps(header)})


def read_tensors(path: epath.Path, kind: str, version: int) -> tuple[dict[str, Any], Params]:
    """Returns the header and float32 tree of a file of this `kind`, of at most `version`."""
    content = _read_bytes(path, kind)
    try:
        arrays = safetensors.numpy.load(content)
        header = _parse_header(content)
        file_kind = header["format"].removeprefix("fenerf_jax.")
        file_version = int(header["version"])
        widened = {k: np.float32(x) for k, x in arrays.items() if x.dtype == np.float16}
        tree = unflatten_dict(arrays := arrays | widened, sep="/")
    except (
        safetensors.SafetensorError,
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        hint = " Convert it with `fenerf import`." if path.suffix == ".pth" else ""
        raise UserError(f"{path} is truncated or not a fenerf_jax {kind} file.{hint}") from error
    if file_kind != kind:
        raise WrongKindError(f"{path} holds a {file_kind}, not a {kind}.")
    if file_version > version:
        raise UserError(
            f"{path} has format version {file_version}; expected at most {version}. "
            "Upgrade fenerf_jax to read it."
        )
    for name, array in arrays.items():
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise UserError(f"{path} is damaged: expected only finite float32 values in {name!r}.")
    return header, tree


def resolve_model_path(path: os.PathLike[str] | str) -> epath.Path:
    """Returns the model file in `path` if that is a run directory, and otherwise `path` itself."""
    resolved = resolve_path(path)
    return resolved / MODEL_FILENAME if resolved.is_dir() else resolved


def get_param_shapes(tree: Params) -> dict[str, tuple[int, ...]]:
    """Returns each leaf's shape by its "a/b/c" path. Leaves are arrays or `ParamSpec`s."""
    return {name: tuple(x.shape) for name, x in flatten_dict(nn.meta.unbox(tree), sep="/").items()}


def find_shape_mismatch(actual: Params, expected: Params) -> str | None:
    """Returns a description of the first difference in names or shapes, or None without one."""
    actual_shapes, expected_shapes = get_param_shapes(actual), get_param_shapes(expected)
    for name, shape in expected_shapes.items():
        if name not in actual_shapes:
            return f"{name!r} is missing"
        if actual_shapes[name] != shape:
            return f"{name!r} has shape {actual_shapes[name]}; expected {shape}"
    unexpected = actual_shapes.keys() - expected_shapes.keys()
    return f"{min(unexpected)!r} is unexpected" if unexpected else None


def check_param_shapes(path: epath.Path, tree: Params, param_specs: Params) -> None:
    """Raises `UserError` unless `tree`, read from `path`, has the shapes of `param_specs`."""
    if mismatch := find_shape_mismatch(tree, param_specs):
        raise UserError(f"{path} is damaged: its weights do not match its config ({mismatch}).")


def _get_stored_dtype(array: Any) -> Any:
    return np.float16 if np.asarray(array).dtype == np.float16 else np.float32


def _read_bytes(path: epath.Path, kind: str) -> bytes:
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}; expected a {kind}'s .safetensors file.")
    if (size := path.stat().length) > MAX_BYTES:
        raise UserError(
            f"{path} has {size:,} bytes; expected a {kind} file of at most {MAX_BYTES >> 30} GiB."
        )
    return path.read_bytes()


def _parse_header(content: bytes) -> dict[str, Any]:
    # safetensors reads metadata only from local files. It is JSON, after an 8-byte length.
    length = int.from_bytes(content[:8], "little")
    return json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["fenerf_jax"])
