"""Puts outputs and labels that are plain numbers, arrays and containers into a few words."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nncov.data.batch import Batch

_MAX_ITEMS = 8


def describe_numbers(values: np.ndarray) -> str:
    """Write the first few numbers of a vector, with five significant digits."""
    texts = [f"{value:.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.5g}" for value in values[:_MAX_ITEMS].tolist()]
    return ", ".join(texts) + (", …" if len(values) > _MAX_ITEMS else "")


def describe_value(value: Any) -> str:
    """Write a value in one line. An object of an unknown type gives no text."""
    if isinstance(value, str):
        return value
    if isinstance(value, Tensor):
        return describe_numbers(value.detach().reshape(-1)[: _MAX_ITEMS + 1].cpu().double().numpy())
    if isinstance(value, int | float | np.number) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return describe_numbers(np.ravel(value)[: _MAX_ITEMS + 1].astype(np.float64))
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {describe_value(item)}" for key, item in list(value.items())[:_MAX_ITEMS])
    if isinstance(value, list | tuple):
        return ", ".join(map(describe_value, value[:_MAX_ITEMS])) + (", …" if len(value) > _MAX_ITEMS else "")
    return ""


def name_input(batch: Batch, row: int) -> str:
    """Name an input in a message. Its text or file name may be private, so it is given by its index."""
    return f"input {int(batch.indices[row]):,} (counted from 0)"
