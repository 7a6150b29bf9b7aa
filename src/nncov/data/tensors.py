"""Tensors in nested tuples, lists and dicts, and the precision in which they are worked on."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nncov.errors import NncovError, describe_error

MAX_NESTING = 32


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """The same nesting with `function` applied to each leaf. A packed sequence is one leaf."""
    if depth > MAX_NESTING:
        raise NncovError(f"Tuples, lists and dicts are nested more than {MAX_NESTING} deep. Flatten them.")
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value, depth + 1) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, PackedSequence):
        items = [map_leaves(function, value, depth + 1) for value in tree]
        if isinstance(tree, list):
            return items
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def copy_tree(tree: Any) -> Any:
    """Arguments that a model may change in place, such as a cache of keys and values, as copies."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        if callable(leaf) or isinstance(leaf, PackedSequence):
            return leaf
        try:
            return copy.deepcopy(leaf)
        except Exception as error:
            raise NncovError(
                f"An argument of type {type(leaf).__name__} cannot be copied: {describe_error(error)}."
            ) from error

    return map_leaves(one, tree)


def to_arrays(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().cpu().numpy() if isinstance(leaf, Tensor) else leaf, tree)


def to_tensors(tree: Any) -> Any:
    return map_leaves(lambda leaf: torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def to_float64(tensor: Tensor) -> Tensor:
    """In float64, on the same device. MPS has no float64, so there it is on the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def nonzero_flat(mask: Tensor) -> Tensor:
    """The positions in the flattened mask that are true. On a CPU, NumPy finds them five times as fast."""
    return torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.flatten().nonzero()[:, 0]


def nonzero_pairs(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of a matrix that are true."""
    if not mask.is_cpu:
        rows, columns = mask.nonzero(as_tuple=True)
        return rows, columns
    down, across = np.divmod(np.flatnonzero(mask.numpy()), max(1, mask.shape[1]))
    return torch.from_numpy(down), torch.from_numpy(across)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On `device`, unless it is float64 and the device cannot hold that."""
    return tensor if device.type == "mps" and tensor.dtype == torch.float64 else tensor.to(device)


@contextmanager
def full_precision() -> Iterator[None]:
    """Make float32 products use all their bits: TF32 keeps ten, which moves values across bounds."""
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
        switches: list[tuple[Any, str, Any]] = [(owner, "fp32_precision", "ieee") for owner in owners]
    else:
        switches = [(owner, "allow_tf32", False) for owner in (backends.cuda.matmul, backends.cudnn)]
    before = [getattr(owner, name) for owner, name, _ in switches]
    changed = [
        (owner, name, wanted, old)
        for (owner, name, wanted), old in zip(switches, before, strict=True)
        if old not in (wanted, "none") and (torch.cuda.is_available() or old == "bf16")
    ]
    try:
        for owner, name, wanted, _ in changed:
            setattr(owner, name, wanted)
        yield
    finally:
        for owner, name, _, old in changed:
            setattr(owner, name, old)
