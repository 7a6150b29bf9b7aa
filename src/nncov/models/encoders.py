"""From sentences and rows to what a model takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nncov.data.records import Records
from nncov.data.tensors import map_leaves
from nncov.errors import NncovError, describe_error, format_list


class Encoder(ABC):
    takes_text = False
    takes_gaps = False
    """Empty cells of a table may reach it."""
    max_length: int | None = None
    """Longer texts are cut to this many tokens."""

    @abstractmethod
    def __call__(self, records: Records) -> Any: ...

    def lengths(self, records: Records) -> list[int]:
        """In tokens before any cut, or about so."""
        return [sum(len(text) for text in row) // 4 + 1 for row in records.rows]


class NumericEncoder(Encoder):
    """The default: a table of numbers is a matrix."""

    def __call__(self, records: Records) -> Any:
        if records.is_text:
            raise NncovError("This model has no tokenizer. Give a function from texts to its inputs with --encode.")
        worded = [
            name
            for at, name in enumerate(records.columns)
            if any(isinstance(row[at], str | dict) for row in records.rows)
        ]
        if worded:
            raise NncovError(
                f"The model takes numbers, and these columns hold text: {format_list(worded, 12)}. Name the label with "
                "--label and the inputs with --columns, or give your own encoding with --encode file.py:function."
            )
        try:
            columns = [
                np.array(records.column(at), float).reshape(len(records), -1) for at in range(len(records.columns))
            ]
        except (ValueError, TypeError) as error:
            raise NncovError(f"The rows do not make a matrix: {describe_error(error)}. Give --encode.") from error
        return torch.from_numpy(np.concatenate(columns, axis=1))


class UserEncoder(Encoder):
    takes_gaps = True

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, records: Records) -> Any:
        try:
            return map_leaves(_as_tensor, self.function(records.for_user()))
        except Exception as error:
            raise NncovError(
                f"The encoder failed: {type(error).__name__}: {describe_error(error)}. It is given "
                f"{'texts' if records.is_text else 'a DataFrame'} from the columns {format_list(records.columns, 30)}."
            ) from error


def _as_tensor(leaf: Any) -> Any:
    """Also from what scikit-learn's transformers give."""
    leaf = leaf.toarray() if hasattr(leaf, "toarray") else leaf.to_numpy(float) if hasattr(leaf, "to_numpy") else leaf
    return torch.from_numpy(np.array(leaf)) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buif" else leaf
