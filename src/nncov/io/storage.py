"""Stores a tree of JSON values and arrays in one safetensors file, with its kind, its format and a checksum."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nncov.errors import NncovError, describe_error
from nncov.io.files import PathLike, atomic_file, check_writable, first_bytes
from nncov.io.formats import FORMATS, Tree, check_format, migrate
from nncov.version import __version__

# In the JSON, {"$array": key} stands for the file's array of that key.
_ARRAY_MARKER = "$array"
_KIND_NOUNS = {"measuring": "measuring checkpoint", "training": "training checkpoint", "sweeping": "sweep checkpoint"}
_PARSING_ERRORS = (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def write_tree(path: PathLike, kind: str, tree: Mapping[str, Any]) -> None:
    """Write a tree atomically, as a file of this kind in its current format."""
    arrays: dict[str, np.ndarray] = {}
    keys_by_memory: dict[str, str] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        if not isinstance(value, np.ndarray):
            raise NncovError(f"Cannot store a {type(value).__name__}. Use tensors, numbers, text and lists.")
        # Several criteria may hold the very same array, which is stored once.
        key = keys_by_memory.setdefault(str(value.__array_interface__), str(len(arrays)))
        arrays[key] = np.require(value, requirements="C")
        return {_ARRAY_MARKER: key}

    # The JSON is stored as an array, because safetensors limits the size of its header.
    arrays["tree"] = np.frombuffer(json.dumps(tree, default=encode).encode(), np.uint8)
    header = {
        "nncov": kind,
        "format": str(FORMATS[kind]),
        "version": __version__,
        "checksum": checksum(arrays),
    }
    with atomic_file(path) as scratch:
        try:
            save_file(arrays, scratch, metadata=header)
        except SafetensorError as error:
            raise OSError(describe_error(error)) from error


def read_tree(path: PathLike, kind: str) -> Tree:
    """Read a file of this kind, and migrate its tree to the current format."""

    def decode(node: dict[str, Any]) -> Any:
        return arrays[node[_ARRAY_MARKER]] if node.keys() == {_ARRAY_MARKER} else node

    first_bytes(Path(path))
    try:
        with safe_open(path, framework="np") as file:
            header = file.metadata() or {}
            _check_header(header, path, kind)
            keys = file.keys()
            arrays = {key: file.get_tensor(key) for key in keys}
        if checksum(arrays) != header.get("checksum"):
            raise ValueError("its checksum does not match")
        tree: Tree = json.loads(arrays["tree"].tobytes(), object_hook=decode)
        migrate(tree, kind, int(header["format"]))
    except _PARSING_ERRORS as error:
        raise damaged_file_error(path, kind, error) from error
    return tree


def _check_header(header: Mapping[str, str], path: PathLike, kind: str) -> None:
    actual_kind = header.get("nncov", "")
    if actual_kind != kind:
        actual = f"a {_noun(actual_kind)}" if actual_kind in FORMATS else "a safetensors file of another program"
        raise NncovError(f"{path} is {actual}, not an nncov {_noun(kind)}. Check the path.")
    check_format(header, path, kind)


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a hash of the arrays' names, types, shapes and values."""
    digest = xxhash.xxh3_128()
    for key in sorted(arrays):
        array = arrays[key]
        digest.update(f"{key}{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def stored_kind(path: PathLike) -> str | None:
    """Return the kind that a file's header states, such as "run", or None if nncov did not write it."""
    try:
        with safe_open(path, framework="np") as file:
            kind: str | None = (file.metadata() or {}).get("nncov")
    except (SafetensorError, OSError):
        return None
    return kind


def check_replaceable(path: PathLike, kind: str) -> None:
    """Check that `path` is free or holds a file of this kind, so that a typing error cannot destroy other work."""
    check_writable(path)
    target = Path(path)
    if not target.is_file() or not target.stat().st_size or stored_kind(path) == kind:
        return
    with target.open("rb") as file:
        is_damaged_file_of_kind = f'"nncov":"{kind}"'.encode() in file.read(400)
    if not is_damaged_file_of_kind:
        raise NncovError(f"{path} exists and is not an nncov {_noun(kind)}, so it is kept. Choose another name.")


def damaged_file_error(path: PathLike, kind: str, error: Exception) -> NncovError:
    """Return the error for a file whose content could not be understood."""
    return NncovError(
        f"{path} is damaged or is not an nncov {_noun(kind)} ({describe_error(error)}). Copy or make it again."
    )


@contextmanager
def report_damage(kind: str, *sources: object) -> Iterator[None]:
    """Report an unexpected error inside the block as damage to the files among `sources`, if there are any."""
    try:
        yield
    except (NncovError, OSError, MemoryError):
        raise
    except Exception as error:
        paths = dict.fromkeys(str(source) for source in sources if isinstance(source, str | os.PathLike))
        if paths:
            raise damaged_file_error(" or ".join(paths), kind, error) from error
        raise


def _noun(kind: str) -> str:
    return _KIND_NOUNS.get(kind, kind)
