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
from nncov.errors import NncovError, describe_error, format_list, option
from nncov.io.files import PathLike, first_bytes, write_bytes
from nncov.io.storage import stored_kind
from nncov.models.wrappers import unwrap

StateDict = dict[str, Any]

MAX_HEAD_SIZE = 1_000_000
# Training checkpoints keep the state dict under one of these keys, nested at most this deep.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights", "params")
_MAX_CHECKPOINT_DEPTH = 3
_KERAS_SUFFIXES = (".h5", ".hdf5", ".keras", ".pb", ".tflite")


def torchscript_error(description: str) -> NncovError:
    """Return the error for a model that is TorchScript. `description` is the subject of its first sentence."""
    return NncovError(
        f"{description} is TorchScript, which hides its layers. Pass the nn.Module that it was made from, with "
        f"{option('model', 'file.py:factory')} and {option('weights')}."
    )


def reject_unsupported_format(path: Path) -> None:
    """Raise an error that says what to do instead, if a path holds a Keras, TensorFlow or TorchScript model."""
    if path.suffix.lower() in _KERAS_SUFFIXES or (path / "saved_model.pb").exists():
        raise NncovError(
            f"{path} is a Keras or TensorFlow model; export it to ONNX (in Keras, "
            "model.export('model.onnx', format='onnx'); otherwise with tf2onnx), and pass that file."
        )
    if path.is_file() and zipfile.is_zipfile(path):
        members = zip_sizes(path)  # This also refuses an archive that would expand enormously.
        if any(name.endswith("/constants.pkl") for name in members):
            raise torchscript_error(str(path))


def read_weights(source: PathLike) -> StateDict:
    """Read a state dict from a safetensors file or a torch checkpoint."""
    path = Path(source)
    content = _read_without_running_code(path)
    for _ in range(_MAX_CHECKPOINT_DEPTH):
        if isinstance(content, Mapping):
            nested = (content[key] for key in _CHECKPOINT_KEYS if isinstance(content.get(key), Mapping))
            content = next(nested, content)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        holds = f"the keys {format_list(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise NncovError(f"{path} holds {holds}, not a state dict. Save model.state_dict() instead.")
    return {str(key).replace("_orig_mod.", ""): value for key, value in content.items()}


def _read_without_running_code(path: Path) -> Any:
    header = first_bytes(path)
    reject_unsupported_format(path)
    kind = stored_kind(path)
    if kind not in (None, "weights"):
        raise NncovError(f"{path} is an nncov {kind}, not weights. Check {option('weights')}.")
    try:
        # A safetensors file starts with a length of eight bytes, and then JSON.
        if header[8:9] == b"{" or path.suffix.lower() == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not header.startswith((b"PK", b"\x80")):  # These start a zip archive and a pickle.
            raise NncovError(
                f"{path} is neither safetensors nor a torch state dict. Check {option('weights')}."
            ) from error
        raise NncovError(
            f"{path} holds pickled objects, such as a whole model, and loading those could run code. "
            "If you trust it, load it yourself and save torch.save(model.state_dict(), ...)."
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError, ValueError, LookupError) as error:
        raise NncovError(
            f"{path} is truncated or is not a weights file ({describe_error(error)}). Save or download it again."
        ) from error


def write_weights(module: nn.Module, path: PathLike) -> None:
    """Write a module's state dict as a safetensors file."""
    # These are copies, because safetensors refuses tied weights.
    state = {key: value.detach().cpu().contiguous().clone() for key, value in unwrap(module).state_dict().items()}
    write_bytes(path, save(state, metadata={"nncov": "weights"}))


def find_weight(weights: StateDict, layer: str) -> Tensor | None:
    """Return a layer's weight tensor, whatever prefix the keys have."""
    ending = re.compile(rf"(^|\.){re.escape(layer)}\.weight$")
    keys = [key for key in weights if ending.search(key) and isinstance(weights[key], Tensor)]
    return weights[min(keys, key=len)] if keys else None


def head_size(weights: StateDict, layer: str) -> int | None:
    """Return the number of classes that the weights of this output layer are for."""
    weight = find_weight(weights, layer)
    if weight is None or not weight.ndim:
        return None
    # A model is built to this size, which a tensor can claim without holding a single value.
    if len(weight) > MAX_HEAD_SIZE:
        raise NncovError(
            f"The weights of {layer} are for {len(weight):,} classes, over the limit of {MAX_HEAD_SIZE:,}. "
            f"Check {option('weights')}, or build the model in a factory."
        )
    return len(weight)


def load_weights(module: nn.Module, weights: StateDict, origin: str) -> None:
    """Load weights that must fit the module exactly. `origin` names their file in errors."""
    module = unwrap(module)
    state = module.state_dict()
    weights = _strip_common_prefix(weights, set(state))
    mismatches = _describe_mismatches(state, weights)
    if mismatches:
        raise NncovError(
            f"{origin} does not fit this model: {'; '.join(mismatches)}. "
            f"Check that {option('model')} is the right architecture."
        )
    # The model's own dict carries the version marks that quantised layers need to load.
    state.update({key: value for key, value in weights.items() if key in state})
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise NncovError(
            f"{origin} does not fit this model: {describe_error(error)}. Check {option('model')}."
        ) from error


def _describe_mismatches(state: StateDict, weights: StateDict) -> list[str]:
    """Return a phrase for each way in which `weights` differ from a module's `state`."""
    # safetensors stores a tied weight under one of its names only.
    covered = {_storage_identity(state[key]) for key in weights if key in state}
    missing = [key for key in state if _storage_identity(state[key]) not in covered]
    unexpected = [key for key in weights if key not in state]
    problems = {
        "missing": [key for key in missing if not key.endswith("num_batches_tracked")],
        "not in the model": [key for key in unexpected if not key.endswith("num_batches_tracked")],
        "of another shape": [
            f"{key} is {tuple(value.shape)}, the model's {tuple(state[key].shape)}"
            for key, value in weights.items()
            if key in state and _has_shape(state[key]) and _has_shape(value) and value.shape != state[key].shape
        ],
    }
    return [f"{len(keys)} {problem} ({format_list(keys, 2)})" for problem, keys in problems.items() if keys]


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _storage_identity(value: Any) -> object:
    """Return something that is equal for tied weights."""
    if _has_shape(value) and value.numel():
        return value.data_ptr(), value.shape
    return id(value)


def _strip_common_prefix(weights: StateDict, expected_keys: set[str]) -> StateDict:
    """Drop a prefix that every key has, such as DataParallel's 'module.' or Lightning's 'model.'."""
    stripped = weights
    while not expected_keys & stripped.keys():
        prefixes = {key.partition(".")[0] for key in stripped}
        if len(prefixes) != 1 or not all("." in key for key in stripped):
            return weights
        stripped = {key.partition(".")[2]: value for key, value in stripped.items()}
    return stripped
