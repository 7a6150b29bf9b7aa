"""What a task's input is, wherever it lies: results are stored under a key of these."""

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
from nncov.models.wrappers import fingerprint


def identity(value: Any) -> Any:
    """Plain JSON values, in which files, arrays and networks stand as hashes of their content."""
    if isinstance(value, Mapping):
        return {str(key): identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [identity(item) for item in value]
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return [identity(Path(file)), name]
    if isinstance(value, Path):
        if value.is_dir():
            return folder_hash(value.resolve())
        if not value.exists():
            raise NncovError(f"{value} does not exist. Check the path.")
        return _file_hash(value.resolve(), value.stat().st_mtime_ns, value.stat().st_size)
    if isinstance(value, Model):
        return [identity(value.module), identity([value.mean, value.std, value.image_size])]
    if isinstance(value, nn.Module):
        return fingerprint(value)
    if isinstance(value, np.ndarray | Tensor):
        return checksum({"": value.detach().cpu().numpy() if isinstance(value, Tensor) else value})
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"A study cannot tell whether a {type(value).__name__} has changed. Give a path or arrays.")


def digest(plain: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(plain, sort_keys=True).encode())


@lru_cache(maxsize=64)
def folder_hash(path: Path) -> str:
    """Hundreds of tasks may name one folder of photos. The cache is cleared for each new plan."""
    return digest({f.relative_to(path).as_posix(): identity(f) for f in path.rglob("[!.]*") if f.is_file()})


@lru_cache(maxsize=2**16)
def _file_hash(path: Path, *_: int) -> str:
    return file_hash(path)
