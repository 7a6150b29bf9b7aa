"""The container of runs and profiles: a tree of JSON values and arrays in one safetensors file."""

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
from nncov.version import __version__

FORMATS = {"run": 1, "profile": 1, "checkpoint": 1, "findings": 1, "training": 1, "study": 1, "measuring": 1}
_ARRAY = "$array"


def write_tree(path: PathLike, kind: str, tree: Mapping[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}
    keys: dict[str, str] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        if not isinstance(value, np.ndarray):
            raise NncovError(f"Cannot store a {type(value).__name__}. Use tensors, numbers, text and lists.")
        # Several criteria may hold the very same values.
        key = keys.setdefault(str(value.__array_interface__), str(len(arrays)))
        arrays[key] = np.require(value, requirements="C")
        return {_ARRAY: key}

    # The tree travels as an array, because safetensors caps the size of its header.
    arrays["tree"] = np.frombuffer(json.dumps(tree, default=set_aside).encode(), np.uint8)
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


def read_tree(path: PathLike, kind: str) -> dict[str, Any]:
    first_bytes(Path(path))
    try:
        with safe_open(path, framework="np") as file:
            header = file.metadata() or {}
            _check_header(header, path, kind)
            keys = file.keys()
            arrays = {key: file.get_tensor(key) for key in keys}
        if checksum(arrays) != header.get("checksum"):
            raise ValueError("its checksum does not match")
        tree: dict[str, Any] = json.loads(
            arrays["tree"].tobytes(),
            object_hook=lambda node: arrays[node[_ARRAY]] if node.keys() == {_ARRAY} else node,
        )
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged_file_error(path, kind, error) from error
    return tree


def damaged_file_error(path: PathLike, kind: str, error: Exception) -> NncovError:
    return NncovError(f"{path} is damaged or is not an nncov {kind} ({describe_error(error)}). Copy or make it again.")


@contextmanager
def report_damage(kind: str, *sources: object) -> Iterator[None]:
    """Blames the files among `sources` for errors in making sense of what they hold."""
    try:
        yield
    except (NncovError, OSError, MemoryError):
        raise
    except Exception as error:
        if paths := dict.fromkeys(str(source) for source in sources if isinstance(source, str | os.PathLike)):
            raise damaged_file_error(" or ".join(paths), kind, error) from error
        raise


def stored_kind(path: PathLike) -> str | None:
    """'run' or 'profile' if the file says that it is one."""
    try:
        with safe_open(path, framework="np") as file:
            kind: str | None = (file.metadata() or {}).get("nncov")
    except (SafetensorError, OSError):
        return None
    return kind


def check_replaceable(path: PathLike, kind: str) -> None:
    """A slip on the command line must not cost the user their weights, their data or a profile."""
    check_writable(path)
    target = Path(path)
    if target.is_file() and target.stat().st_size and stored_kind(path) != kind:
        with target.open("rb") as file:
            ours = f'"nncov":"{kind}"'.encode() in file.read(400)  # A damaged one may be replaced.
        if not ours:
            raise NncovError(f"{path} exists and is not an nncov {kind}, so it is kept. Choose another name.")


def _check_header(header: Mapping[str, str], path: PathLike, kind: str) -> None:
    found = header.get("nncov")
    if found != kind:
        what = f"a {found}" if found in FORMATS else "a safetensors file of another program"
        raise NncovError(f"{path} is {what}, not an nncov {kind}. Check the path.")
    check_format(header, path, kind)


def check_format(header: Mapping[str, Any], path: PathLike, kind: str) -> None:
    if int(header["format"]) > FORMATS[kind]:
        raise NncovError(
            f"{path} was written by a newer nncov ({header.get('version')}, {kind} format {header['format']}); "
            f"this one reads up to format {FORMATS[kind]}. Upgrade nncov."
        )


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128()
    for key in sorted(arrays):
        array = arrays[key]
        digest.update(f"{key}{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
