"""Reads weights without running code, and loads them strictly."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from nncov.data.archives import zip_sizes
from nncov.errors import NncovError, describe_error, format_list
from nncov.io.files import PathLike, first_bytes, write_bytes
from nncov.io.storage import stored_kind
from nncov.models.wrappers import unwrap

Weights = dict[str, Any]

MAX_HEAD_SIZE = 1_000_000
_WRAPPING_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "network",
    "weights",
    "params",
)
_KERAS = (".h5", ".hdf5", ".keras", ".pb", ".tflite")
SCRIPT_ROUTE = "hides its layers; pass the nn.Module that it was made from (--model file.py:factory --weights FILE)."


def foreign_format(path: Path) -> str | None:
    """For a file that holds a model in a form that cannot be measured, the route that works."""
    if path.suffix.lower() in _KERAS or (path / "saved_model.pb").exists():
        return (
            f"{path} is a Keras or TensorFlow model; export it to ONNX (in Keras, "
            "model.export('model.onnx', format='onnx'); otherwise with tf2onnx), and pass that file."
        )
    # Listing the members also refuses an archive that would expand enormously.
    if path.is_file() and zipfile.is_zipfile(path) and any(n.endswith("/constants.pkl") for n in zip_sizes(path)):
        return f"{path} is TorchScript, which {SCRIPT_ROUTE}"
    return None


def read_weights(source: PathLike) -> Weights:
    path = Path(source)
    start = first_bytes(path)
    if route := foreign_format(path):
        raise NncovError(route)
    if (kind := stored_kind(path)) not in (None, "weights"):
        raise NncovError(f"{path} is an nncov {kind}, not weights. Check --weights.")
    try:
        if start[8:9] == b"{" or path.suffix.lower() == ".safetensors":
            found: Any = load_file(path)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not start.startswith((b"PK", b"\x80")):
            raise NncovError(f"{path} is neither safetensors nor a torch state dict. Check --weights.") from error
        raise NncovError(
            f"{path} holds pickled objects, such as a whole model, and loading those could run code. "
            "If you trust it, load it yourself and save torch.save(model.state_dict(), ...)."
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError, ValueError, LookupError) as error:
        raise NncovError(
            f"{path} is truncated or is not a weights file ({describe_error(error)}). Save or download it again."
        ) from error
    for _ in range(3):
        if isinstance(found, Mapping):
            found = next((found[key] for key in _WRAPPING_KEYS if isinstance(found.get(key), Mapping)), found)
    if not isinstance(found, Mapping) or not any(isinstance(value, Tensor) for value in found.values()):
        holds = f"the keys {format_list(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise NncovError(f"{path} holds {holds}, not a state dict. Save model.state_dict() instead.")
    return {str(key).replace("_orig_mod.", ""): value for key, value in found.items()}


def write_weights(module: nn.Module, path: PathLike) -> None:
    # Copies, because safetensors refuses tied weights.
    state = {key: value.detach().cpu().contiguous().clone() for key, value in unwrap(module).state_dict().items()}
    write_bytes(path, save(state, metadata={"nncov": "weights"}))


def weight_of(weights: Weights, layer: str) -> Tensor | None:
    ending = re.compile(rf"(^|\.){re.escape(layer)}\.weight$")
    found = [key for key in weights if ending.search(key) and isinstance(weights[key], Tensor)]
    return weights[min(found, key=len)] if found else None


def head_size(weights: Weights, layer: str) -> int | None:
    """The number of classes that the weights of this output layer are for."""
    if (weight := weight_of(weights, layer)) is None or not weight.ndim:
        return None
    # A model is built to this size, which a tensor can claim without holding a single value.
    if len(weight) > MAX_HEAD_SIZE:
        raise NncovError(
            f"The weights of {layer} are for {len(weight):,} classes, over the limit of {MAX_HEAD_SIZE:,}. "
            "Check --weights, or build the model in a factory."
        )
    return len(weight)


def load_weights(module: nn.Module, weights: Weights, origin: str) -> None:
    module = unwrap(module)
    own = module.state_dict()
    weights = _without_prefix(weights, set(own))
    # safetensors stores a tied weight under one of its names only.
    given = {_identity(own[key]) for key in weights if key in own}
    problems = {
        "missing": [k for k in own if _identity(own[k]) not in given and not k.endswith("num_batches_tracked")],
        "not in the model": [key for key in weights if key not in own and not key.endswith("num_batches_tracked")],
        "of another shape": [
            f"{key} is {tuple(value.shape)}, the model's {tuple(own[key].shape)}"
            for key, value in weights.items()
            if key in own and _is_sized(own[key]) and _is_sized(value) and value.shape != own[key].shape
        ],
    }
    if any(problems.values()):
        found = "; ".join(f"{len(keys)} {what} ({format_list(keys, 2)})" for what, keys in problems.items() if keys)
        raise NncovError(f"{origin} does not fit this model: {found}. Check that --model is the right architecture.")
    # The model's own dict carries the version marks that quantised layers need to load.
    own.update({key: value for key, value in weights.items() if key in own})
    try:
        module.load_state_dict(own)
    except RuntimeError as error:
        raise NncovError(f"{origin} does not fit this model: {describe_error(error)}. Check --model.") from error


def _is_sized(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _identity(value: Any) -> object:
    return (value.data_ptr(), value.shape) if _is_sized(value) and value.numel() else id(value)


def _without_prefix(weights: Weights, expected: set[str]) -> Weights:
    """Drops a prefix that every key has, such as DataParallel's 'module.' or Lightning's 'model.'."""
    stripped = weights
    while not expected & stripped.keys():
        prefixes = {key.partition(".")[0] for key in stripped}
        if len(prefixes) != 1 or not all("." in key for key in stripped):
            return weights
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
