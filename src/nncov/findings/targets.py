"""Converts a task's targets to JSON values and arrays, and back, so that they are stored without pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.errors import NncovError


def target_to_stored(target: Any) -> Any:
    """Return a target in which each tensor, tuple and dict is marked as such."""
    if isinstance(target, Tensor):
        return {"tensor": target.detach().cpu().numpy()}
    if isinstance(target, Mapping):
        return {"dict": [[target_to_stored(key), target_to_stored(value)] for key, value in target.items()]}
    if isinstance(target, list | tuple):
        items = [target_to_stored(item) for item in target]
        return items if isinstance(target, list) else {"tuple": items}
    if isinstance(target, np.generic):
        return target.item()
    is_array_of_numbers = isinstance(target, np.ndarray) and target.dtype.kind in "biuf"
    if target is None or is_array_of_numbers or isinstance(target, str | int | float):
        return target
    raise NncovError(
        f"The task's `fuzz_target` gave a {type(target).__name__}, which cannot be stored with the findings. "
        "Use dicts, lists, tuples, texts, numbers, and arrays or tensors of numbers."
    )


def target_from_stored(stored: Any) -> Any:
    """Undo `target_to_stored`."""
    if isinstance(stored, list):
        return [target_from_stored(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "tensor" in stored:
        return torch.tensor(stored["tensor"])
    if "tuple" in stored:
        return tuple(target_from_stored(stored["tuple"]))
    return dict(target_from_stored(stored["dict"]))
