"""Work on tensors in nested tuples, lists and dicts, and choose their precision and device."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nncov.errors import NncovError, describe_error

MAX_NESTING = 32


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """Apply `function` to each leaf, and keep the nesting. A packed sequence is one leaf."""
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
    """List the leaves of nested tuples, lists and dicts, in order."""
    all_leaves: list[Any] = []
    map_leaves(all_leaves.append, tree)
    return all_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    """List the leaves that are tensors."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def copy_tree(tree: Any) -> Any:
    """Copy arguments that a model may change in place, such as a cache of keys and values."""

    def copy_leaf(leaf: Any) -> Any:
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

    return map_leaves(copy_leaf, tree)


def to_arrays(tree: Any) -> Any:
    """Convert each leaf that is a tensor to a NumPy array."""
    return map_leaves(lambda leaf: leaf.detach().cpu().numpy() if isinstance(leaf, Tensor) else leaf, tree)


def to_tensors(tree: Any) -> Any:
    """Convert each leaf that is a NumPy array to a tensor."""
    return map_leaves(lambda leaf: torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def move_tensors(tree: Any, device: torch.device) -> Any:
    """Move each leaf that is a tensor to `device`."""
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, tree)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`. On CUDA, the CPU does not wait for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_cuda)


def download_columns(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Bring matrices with the same number of rows to the CPU, in one copy."""
    if all(matrix.is_cpu for matrix in matrices):
        return list(matrices)
    return list(torch.cat(list(matrices), dim=1).cpu().split([matrix.shape[1] for matrix in matrices], dim=1))


def to_float64(tensor: Tensor) -> Tensor:
    """Convert a tensor to float64 on its device, or on the CPU if it is on MPS, which has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def narrow_float64(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a float64 tensor to `dtype` where it is, because a copy to MPS may convert on that device."""
    return tensor.to(dtype) if tensor.dtype == torch.float64 else tensor


def nonzero_flat(mask: Tensor) -> Tensor:
    """Return the positions in the flattened mask that are true. On a CPU, NumPy finds them five times as fast."""
    return torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.flatten().nonzero()[:, 0]


def nonzero_pairs(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each true entry of a matrix."""
    if not mask.is_cpu:
        rows, columns = mask.nonzero(as_tuple=True)
        return rows, columns
    row_indices, column_indices = np.divmod(np.flatnonzero(mask.numpy()), max(1, mask.shape[1]))
    return torch.from_numpy(row_indices), torch.from_numpy(column_indices)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to `device`, unless it is float64 and the device cannot hold that."""
    return tensor if device.type == "mps" and tensor.dtype == torch.float64 else tensor.to(device)


@contextmanager
def full_precision() -> Iterator[None]:
    """Make float32 products use all their bits: TF32 keeps ten, which moves values across bounds."""
    backends: Any = torch.backends
    has_cuda = torch.cuda.is_available()
    with ExitStack() as stack:
        if not hasattr(backends.cudnn, "conv"):  # This torch has only the older switches.
            for owner in (backends.cuda.matmul, backends.cudnn):
                if has_cuda and owner.allow_tf32:
                    _set_until_exit(stack, owner, "allow_tf32", False)
            yield
            return
        owners = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
        reduced = ("tf32", "bf16") if has_cuda else ("bf16",)
        if has_cuda and _allows_tf32_by_older_switch():
            # torch raises if the two kinds of switch disagree when a model calls `cudnn.flags`.
            _set_until_exit(stack, backends.cudnn, "allow_tf32", False)
        for owner in owners:
            if owner.fp32_precision in reduced:
                _set_until_exit(stack, owner, "fp32_precision", "ieee")
        yield


def _allows_tf32_by_older_switch() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # The user has set the newer switches.
        return False


def _set_until_exit(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
