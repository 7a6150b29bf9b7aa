"""Identifies a job's inputs by their content, so that a moved file is the same input and an edited one is not.

Stored results are found by these hashes. Changing how anything is hashed makes finished studies run again.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from nncov.errors import NncovError, UsageError
from nncov.io.files import file_hash
from nncov.io.storage import checksum
from nncov.models.model import Model
from nncov.models.weights import split_weights_name
from nncov.models.wrappers import fingerprint


def replace_with_hashes(value: Any) -> Any:
    """Convert a value to plain JSON, with a hash of the content in place of each file, array and model."""
    if isinstance(value, Mapping):
        return {str(key): replace_with_hashes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_with_hashes(item) for item in value]
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return [_hash_path(Path(file)), name]
    if isinstance(value, Path):
        file_path, key = split_weights_name(value)
        return _hash_path(value) if key is None else [_hash_path(file_path), key]
    if isinstance(value, Model):
        return replace_with_hashes([value.module, [value.mean, value.std, value.image_size]])
    if isinstance(value, nn.Module):
        return fingerprint(value)
    if isinstance(value, Tensor):
        return checksum({"": value.detach().cpu().numpy()})
    if isinstance(value, np.ndarray):
        return checksum({"": value})
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"A study cannot tell whether a {type(value).__name__} has changed. Give a path or arrays.")


def hash_json(value: Any) -> str:
    """Hash plain JSON values, whatever the order of their keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def forget_folder_hashes() -> None:
    """Make the next hash of each folder look at its files again."""
    _hash_folder.cache_clear()


def _hash_path(path: Path) -> str:
    if path.is_dir():
        return _hash_folder(path.resolve())
    if not path.exists():
        raise NncovError(f"{path} does not exist. Check the path.")
    status = path.stat()
    return _hash_file(path.resolve(), status.st_mtime_ns, status.st_size)


# Hundreds of jobs may name one folder of images.
@lru_cache(maxsize=64)
def _hash_folder(folder: Path) -> str:
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return hash_json({path.relative_to(folder).as_posix(): _hash_path(path) for path in files})


@lru_cache(maxsize=2**16)
def _hash_file(path: Path, modified_ns: int, size: int) -> str:
    """Hash a file. The time and the size serve only to miss the cache once the file has changed."""
    return file_hash(path)
