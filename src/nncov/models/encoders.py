"""Encoders turn texts and table rows into the tensors that a model takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nncov.data.records import Records
from nncov.data.tensors import map_leaves
from nncov.errors import NncovError, describe_error, format_list, option

_CHARACTERS_PER_TOKEN = 4


class Encoder(ABC):
    """Turns a batch of texts or rows into a model's inputs."""

    takes_text = False
    """Whether a table should be read as texts rather than as rows of features."""
    takes_missing_values = False
    """Whether the empty cells of a table may reach the encoder."""
    max_length: int | None = None
    """Longer texts are cut to this many tokens."""
    may_pad = True
    """False if padding changes the model's outputs, so that only texts of one length can share a batch."""

    @abstractmethod
    def __call__(self, records: Records) -> Any:
        """Return a tensor, or a tuple or dict of tensors, with one row for each record."""

    def lengths(self, records: Records) -> list[int]:
        """Return the number of tokens in each text before any cut. An estimate is enough."""
        return [sum(len(text) for text in row) // _CHARACTERS_PER_TOKEN + 1 for row in records.rows]


class NumericEncoder(Encoder):
    """Turns a table of numbers into a matrix. A model without another encoder has this one."""

    def __call__(self, records: Records) -> Any:
        if records.is_text:
            raise NncovError(
                f"This model has no tokenizer. Give a function from texts to its inputs with {option('encode')}. "
                f"If the data is a table of numbers, check {option('separator')}."
            )
        text_columns = [
            name
            for index, name in enumerate(records.columns)
            if any(isinstance(row[index], str | dict) for row in records.rows)
        ]
        if text_columns:
            raise NncovError(
                f"The model takes numbers, and these columns hold text: {format_list(text_columns, 12)}. Name the "
                f"label with {option('label')} and the inputs with {option('columns')}, or give your own encoding "
                f"with {option('encode', 'file.py:function')}."
            )
        try:
            # A cell may hold a list of numbers, so a column can be several features wide.
            columns = [
                np.array(records.column(index), float).reshape(len(records), -1)
                for index in range(len(records.columns))
            ]
        except (ValueError, TypeError) as error:
            raise NncovError(
                f"The rows do not make a matrix: {describe_error(error)}. Encode them with {option('encode')}."
            ) from error
        return torch.from_numpy(np.concatenate(columns, axis=1))


class UserEncoder(Encoder):
    """Calls the user's function on a list of texts or a DataFrame."""

    takes_missing_values = True

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, records: Records) -> Any:
        try:
            return map_leaves(_to_tensor, self.function(records.to_user_input()))
        except Exception as error:
            raise NncovError(
                f"The encoder failed: {type(error).__name__}: {describe_error(error)}. It is given "
                f"{'texts' if records.is_text else 'a DataFrame'} from the columns {format_list(records.columns, 30)}."
            ) from error


def require_text(records: Records) -> None:
    """Raise an error if a text model was given rows of features."""
    if not records.is_text:
        raise NncovError(
            f"This model takes text. Name its column with {option('text')}, and leave out {option('columns')}."
        )


def _to_tensor(value: Any) -> Any:
    """Convert numeric arrays, and the sparse matrices and DataFrames that scikit-learn's transformers return."""
    if hasattr(value, "toarray"):
        value = value.toarray()
    elif hasattr(value, "to_numpy"):
        value = value.to_numpy(float)
    if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
        return torch.from_numpy(np.array(value))
    return value
