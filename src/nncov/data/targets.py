"""Pass targets on as they are, for the tasks that read labels themselves."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from nncov.data.batch import Batch
from nncov.data.labels import MISSING, Labels
from nncov.data.tensors import leaves, map_leaves
from nncov.errors import NncovError, option


def keep_targets(targets: Any, inputs: int, origin: str) -> Labels:
    """Return labels that hold one target of any type for each input. `origin` is what messages call them."""
    if isinstance(targets, Tensor):
        targets = _to_array(targets)
    elif hasattr(targets, "iloc"):
        targets = targets.astype(object).where(targets.notna(), None).to_numpy().tolist()
    elif isinstance(targets, Mapping):
        targets = [select_row(targets, row, inputs) for row in range(inputs)]
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "UO":
        targets = targets.tolist()
    if not isinstance(targets, np.ndarray | Sequence) or isinstance(targets, str) or getattr(targets, "ndim", 1) == 0:
        raise NncovError(f"{origin} is a {type(targets).__name__}. Give {option('labels')} a path, an array or a list.")
    if len(targets) != inputs:
        raise NncovError(f"{origin} has {len(targets):,} labels for {inputs:,} inputs. Give one label per input.")
    return Labels(None, origin=origin, has_other_targets=True, targets=targets)


def classes_to_targets(batch: Batch, labels: Labels) -> Batch:
    """Return a batch whose labels, which were read as classes, are targets again, such as the names of folders."""
    if batch.labels is None:
        return batch
    targets = batch.targets
    if targets is None:
        targets = [None if value == MISSING else labels.describe(value) for value in batch.labels.tolist()]
    return replace(batch, labels=None, targets=targets, has_other_targets=True)


def hash_targets(targets: Any, inputs: int) -> np.ndarray:
    """Hash each input's target to 64 bits, which shows whether two passes over some data had the same labels."""
    if targets is None:
        return np.zeros(inputs, np.uint64)
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "biuf":
        rows = np.ascontiguousarray(targets).reshape(inputs, -1).view(np.uint8)
        return np.array([xxhash.xxh3_64_intdigest(row.data) for row in rows], np.uint64)
    return np.array([xxhash.xxh3_64_intdigest(b"\0".join(_list_bytes(target))) for target in targets], np.uint64)


def _list_bytes(target: Any) -> Iterator[bytes]:
    for leaf in leaves(target):
        if isinstance(leaf, Tensor):
            yield _to_array(leaf).tobytes()
        elif isinstance(leaf, Image.Image) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object):
            yield leaf.tobytes()
        elif isinstance(leaf, Path) and leaf.is_file():
            yield leaf.read_bytes()  # A mask may be corrected under the same name.
        elif isinstance(leaf, PurePath):
            yield leaf.name.encode(errors="replace")  # Machines keep the same files under different paths.
        elif isinstance(leaf, str | int | float | bytes):
            yield repr(leaf).encode(errors="replace")
        elif dataclasses.is_dataclass(leaf):
            yield from _list_bytes([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])


def _to_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def select_row(tree: Any, row: int, inputs: int) -> Any:
    """Return one input's part of a batch's targets or outputs. A leaf without a row for each input stays whole."""
    return map_leaves(lambda x: x[row] if getattr(x, "shape", ())[:1] == (inputs,) else x, tree)
