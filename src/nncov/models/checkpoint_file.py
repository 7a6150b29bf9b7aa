"""Reads the state dicts in a weights file, without running any code from it.

A training script saves more than weights: its arguments, a NumPy score, a path. `torch.load(weights_only=True)` refuses
all such objects unless their classes are on its allow-list. So each class is allowed under its name, but with an inert
stand-in in its place, and the real class is never imported or called.
"""

import pickle
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nncov.data.archives import zip_sizes
from nncov.errors import NncovError, describe_error, format_list, option
from nncov.io.files import first_bytes
from nncov.io.storage import stored_kind

StateDict = dict[str, Any]

_KERAS_SUFFIXES = (".h5", ".hdf5", ".keras", ".pb", ".tflite")
_MAX_DEPTH = 4
# torch goes through its whole allow-list for each object that it reads.
_MAX_CLASSES = 200
_MAPPING_CLASS_ENDINGS = ("dict", "Dict", "CfgNode", "Munch")
# Pickles of ordinary data name these. Any other function is a sign of code, and the file is refused.
_DATA_CONSTRUCTORS = (
    *(f"builtins.{name}" for name in ("bool", "bytes", "dict", "float", "frozenset", "getattr", "int", "list")),
    *(f"builtins.{name}" for name in ("object", "range", "slice", "str", "tuple")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"numpy.{name}" for name in ("dtype", "ndarray", "core.multiarray._reconstruct", "core.multiarray.scalar")),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
    *("collections.defaultdict", "collections.deque"),
)
# The classes in a file from before torch 1.6 cannot be listed, so the usual ones are always allowed.
_USUAL_CLASSES = ("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.WindowsPath")
# torch has one allow-list for all threads.
_allow_list_lock = threading.Lock()


class _IgnoredObject(list[Any]):
    """Stands in for a pickled object, and does nothing. It is a list because torch appends to nothing else."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainMapping:
    """Stands in for a subclass of dict, and becomes an OrderedDict, because torch fills no other kind."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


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


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Return each state dict in a safetensors file or a torch checkpoint, under the dotted keys that lead to it."""
    content, pickled_names = _read_without_running_code(path)
    state_dicts: dict[str, StateDict] = {}
    _collect_state_dicts(content, (), state_dicts, visited=set())
    if state_dicts:
        return state_dicts
    if pickled_names:
        raise _pickled_objects_error(path, pickled_names)
    holds = f"the keys {format_list(content)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise NncovError(f"{path} holds {holds}, not a state dict. Save model.state_dict() instead.")


def _collect_state_dicts(
    value: Any, keys: tuple[str, ...], state_dicts: dict[str, StateDict], visited: set[int]
) -> None:
    """Add every dict or list that holds tensors to `state_dicts`. `keys` lead from the file's top level to `value`."""
    if isinstance(value, _IgnoredObject) or not isinstance(value, Mapping | list | tuple):
        return
    if len(keys) > _MAX_DEPTH or id(value) in visited:
        return
    visited.add(id(value))
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    entries = {str(key).replace("_orig_mod.", ""): item for key, item in items if not isinstance(item, _IgnoredObject)}
    if "param_groups" in entries:
        return  # This is an optimiser's state.
    if any(isinstance(item, Tensor) for item in entries.values()):
        state_dicts[".".join(keys)] = entries
    for key, item in entries.items():
        _collect_state_dicts(item, (*keys, key), state_dicts, visited)


def _read_without_running_code(path: Path) -> tuple[Any, list[str]]:
    """Return a file's content, and the names of the pickled classes and functions that were left out of it."""
    header = first_bytes(path)
    reject_unsupported_format(path)
    kind = stored_kind(path)
    if kind not in (None, "weights"):
        raise NncovError(f"{path} is an nncov {kind}, not weights. Check {option('weights')}.")
    pickled_names: list[str] = []
    try:
        # A safetensors file starts with a length of eight bytes, and then JSON.
        if header[8:9] == b"{" or path.suffix.lower() == ".safetensors":
            return load_file(path), []
        with _allow_list_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if header.startswith(b"PK"):
                pickled_names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            with torch.serialization.safe_globals(_list_stand_ins(pickled_names)):
                return torch.load(path, map_location="cpu", weights_only=True), pickled_names
    except pickle.UnpicklingError as error:
        if not header.startswith((b"PK", b"\x80")):  # These start a zip archive and a pickle.
            raise NncovError(
                f"{path} is neither safetensors nor a torch state dict. Check {option('weights')}."
            ) from error
        functions = [name for name in pickled_names if not _is_class_name(name) and name not in _DATA_CONSTRUCTORS]
        raise _pickled_objects_error(path, functions or pickled_names) from error
    except (
        SafetensorError,
        RuntimeError,
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise NncovError(
            f"{path} is truncated or is not a weights file ({describe_error(error)}). Save or download it again."
        ) from error


def _list_stand_ins(pickled_names: list[str]) -> list[Any]:
    """Pair the name of each class with its stand-in, as torch's allow-list takes them."""
    classes = [name for name in pickled_names if _is_class_name(name)][:_MAX_CLASSES]
    return [
        (_PlainMapping if name.endswith(_MAPPING_CLASS_ENDINGS) else _IgnoredObject, name)
        for name in (*_DATA_CONSTRUCTORS, *_USUAL_CLASSES, *classes)
    ]


def _is_class_name(name: str) -> bool:
    return name.rpartition(".")[2].lstrip("_")[:1].isupper()


def _pickled_objects_error(path: Path, names: list[str]) -> NncovError:
    examples = format_list(names, 3) or "a whole model"
    return NncovError(
        f"{path} holds pickled objects, such as {examples}, and loading those could run code. "
        "If you trust it, load it yourself and save torch.save(model.state_dict(), ...)."
    )
