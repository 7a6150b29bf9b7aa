"""Read targets as users store them. `class_mapper.py` then matches the labels with a model's outputs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.batch import Batch, take_targets
from nncov.data.cells import parse_integer
from nncov.errors import NncovError, option
from nncov.results import Assumption

MISSING = -(2**62)
"""Stands for an empty label. It differs from -1, which may be a class."""

_EXACT_SUM_TOLERANCE = 1e-3
_MAX_ROUNDING_ERROR = 0.101


class LabelKind(Enum):
    """This says what the values of `Labels` stand for."""

    INDICES = auto()
    """The model's outputs themselves, as in one-hot rows and in the files that nncov writes."""
    NUMBERS = auto()
    """Integers in an array."""
    NUMERALS = auto()
    """Integers in text or in a table, which may as well be names."""
    NUMBERED_FOLDERS = auto()
    """Integers that are the names of folders."""
    BOOLEANS = auto()
    """0 for false and 1 for true."""
    NAMES = auto()
    """Positions in `names`, whose order means nothing."""
    CATEGORIES = auto()
    """Positions in `names`, which are in the order that a dtype gives them."""
    CODES = auto()
    """The data's own class indices, for which it also has `names`."""


@dataclass(eq=False)
class Labels:
    """These are the targets of a data set as it stores them."""

    values: Tensor | None
    """An integer, or `MISSING`, for each input. None if the data has no classes, or shows them only in batches."""
    kind: LabelKind = LabelKind.NUMBERS
    names: list[str] = field(default_factory=list)
    origin: str = ""
    """What messages call the labels."""
    has_other_targets: bool = False
    """Whether the data has targets that are not classes."""
    targets: Any = None
    """The targets as they were stored: an array, or a sequence with an object for each input."""
    assumption: Assumption | None = None
    """What had to be guessed in order to read the targets as classes."""
    numeric_categories: list[int] = field(default_factory=list)
    """The order that a dtype gives to labels that are numbers."""

    def attach(self, batch: Batch, rows: list[int] | slice) -> Batch:
        """Return `batch` with the stored labels and targets of `rows`."""
        return replace(
            batch,
            labels=None if self.values is None else self.values[rows],
            has_other_targets=self.has_other_targets,
            targets=take_targets(self.targets, rows),
        )

    def distinct_values(self) -> set[int]:
        """Return the values that are known to occur."""
        return set() if self.values is None else set(self.values.unique().tolist()) - {MISSING}

    def describe(self, value: int) -> str:
        """Return the name of a value, or else the number itself."""
        return self.names[value] if 0 <= value < len(self.names) else str(value)

    def absorb(self, part: "Labels") -> "Labels":
        """Note the labels of one batch of a stream, and return them with the values that the whole stream uses."""
        self.assumption = self.assumption or part.assumption
        if part.values is None or not part.distinct_values():
            return part
        if not part.names and (self.kind is LabelKind.CODES or not self.names):
            if self.kind is not LabelKind.CODES:
                self.kind = part.kind
            return part
        if self.kind is not LabelKind.NAMES:
            self.kind = LabelKind.NAMES
            self.names = []
        positions = {name: position for position, name in enumerate(self.names)}
        values = [
            value if value == MISSING else positions.setdefault(part.describe(value), len(positions))
            for value in part.values.tolist()
        ]
        self.names = list(positions)
        return replace(part, values=torch.tensor(values, device="cpu"))


def read_labels(targets: Any, inputs: int, origin: str, is_classifier: bool = False) -> Labels:
    """Read the targets in an array, a tensor, a list, a Series or a DataFrame.

    Args:
        targets: For each input a number, a name, or a row with a number for each class.
        inputs: The number of inputs that need a label.
        origin: What messages call the targets.
        is_classifier: Whether the model is known to be a classifier, so that rows of counts can only be votes.
    """
    if hasattr(targets, "iloc") and targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets.iloc[:, 0]
    y = _to_array(targets, origin)
    if y.shape == (1, inputs):
        y = y[0]
    if y.shape[:1] != (inputs,):
        count = f"{len(y):,}" if y.ndim else "no list of"
        raise NncovError(f"{origin} has {count} labels for {inputs:,} inputs. Give one label per input.")
    if y.size == inputs:
        y = y.reshape(inputs)
    categories = [str(name) for name in getattr(getattr(targets, "dtype", None), "categories", ())]
    if y.dtype.kind in "US" and y.ndim == 1:
        return labels_from_names(_decode_names(y, origin), origin, categories)
    if y.dtype.kind not in "buif":
        raise NncovError(f"{origin} holds {y.dtype} labels. Use class indices or names.")
    if y.ndim != 1:
        return _labels_from_rows(y, origin, is_classifier)
    integers = y
    if y.dtype.kind == "f":
        present = y[~np.isnan(y)].astype(np.float64)
        if not (np.abs(present) < 2**31).all() or (present != np.round(present)).any():
            return Labels(None, origin=origin, has_other_targets=True, targets=y)
        integers = np.nan_to_num(y.astype(np.float64), nan=MISSING)
    kind = LabelKind.BOOLEANS if y.dtype.kind == "b" else LabelKind.NUMBERS
    # Integers may still turn out to be a regression's targets, so they are also kept as they are.
    values = torch.from_numpy(integers.astype(np.int64))
    return Labels(values, kind, origin=origin, targets=y, numeric_categories=_parse_categories(categories))


def labels_from_names(names: Sequence[str], origin: str, categories: Sequence[str] = ()) -> Labels:
    """Read each input's label from text, where "" means none. `categories` is the order that the data declares."""
    distinct_names = sorted(set(names) - {""})
    numbers = {name: parse_integer(name) for name in distinct_names}
    class_names: list[str] = []
    if None not in numbers.values():
        kind = LabelKind.NUMERALS
    elif set(distinct_names) <= set(categories):
        kind = LabelKind.CATEGORIES
        class_names = list(categories)
    else:
        kind = LabelKind.NAMES
        class_names = distinct_names
    if class_names:
        numbers = {name: position for position, name in enumerate(class_names)}
    values = torch.tensor([numbers[name] if name else MISSING for name in names], dtype=torch.long, device="cpu")
    return Labels(values, kind, class_names, origin, numeric_categories=_parse_categories(categories))


def _parse_categories(categories: Sequence[str]) -> list[int]:
    """Return the categories that are integers."""
    return [number for number in map(parse_integer, categories) if number is not None]


def _labels_from_rows(y: np.ndarray, origin: str, is_classifier: bool) -> Labels:
    """Take the largest of each row as the class, if the rows are one-hot, probabilities or counts of votes."""
    other_targets = Labels(None, origin=origin, has_other_targets=True, targets=y)
    if y.ndim != 2 or not y.size or not (np.isfinite(y) & (y >= 0)).all():
        return other_targets
    sums = y.sum(1, dtype=np.float64)
    classes = y.argmax(1)
    if np.allclose(sums, 1, atol=_EXACT_SUM_TOLERANCE):
        return Labels(torch.from_numpy(classes), LabelKind.INDICES, origin=origin, targets=y)
    # Rows of only 0 and 1 mark several classes at once. Counts with unequal sums may be a regression's targets.
    are_counts = y.max() > 1 and (y == np.round(y)).all()
    has_equal_sums = len(y) > 1 and (sums == sums[0]).all()
    if not (_are_rounded_probabilities(y, sums) or (are_counts and (is_classifier or has_equal_sums))):
        return other_targets
    is_tie = (y == y.max(1, keepdims=True)).sum(1) > 1
    message = f"The largest number in each row of labels of {origin} marks the class, and a tie marks none."
    return Labels(
        torch.from_numpy(np.where(is_tie, MISSING, classes)),
        LabelKind.INDICES,
        origin=origin,
        targets=y,
        assumption=Assumption("labels", message, "task"),
    )


def _are_rounded_probabilities(y: np.ndarray, sums: np.ndarray) -> bool:
    """Tell whether the rows have few decimals, and miss a sum of 1 by no more than cutting them off explains."""
    for decimals in (1, 2, 3):
        if np.allclose(y, np.round(y.astype(np.float64), decimals), rtol=0, atol=1e-6):
            tolerance = min(_MAX_ROUNDING_ERROR, y.shape[1] * 10.0**-decimals)
            return bool((np.abs(sums - 1) <= tolerance).all())
    return False


def _to_array(targets: Any, origin: str) -> np.ndarray:
    """Convert targets to an array of numbers or of text. A gap becomes NaN among numbers, and "" among names."""
    if isinstance(targets, Tensor):
        tensor = targets.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if hasattr(targets, "iloc"):
        targets = targets.astype(object).where(targets.notna(), None).to_numpy()
    if isinstance(targets, np.ndarray):
        if targets.dtype != object:
            return targets
        targets = targets.tolist()
    if not isinstance(targets, Sequence):
        raise NncovError(f"{origin} is a {type(targets).__name__}. Give {option('labels')} a path, an array or a list.")
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in targets]
    if any(isinstance(cell, str) for cell in cells):
        return np.array(["" if _is_gap(cell) else str(cell) for cell in cells])
    try:
        return np.array([np.nan if cell is None else cell for cell in cells])
    except ValueError as error:
        raise NncovError(f"The labels of {origin} differ in length. Give one label per input.") from error


def _is_gap(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and np.isnan(cell))


def _decode_names(y: np.ndarray, origin: str) -> list[str]:
    """Return an array of strings or bytes as a list of strings."""
    if y.dtype.kind == "S":
        return [name.decode(errors="replace") for name in y.tolist()]
    # NumPy would make broken strings of code points that do not exist, or fail inside Python.
    code_points = np.frombuffer(y.tobytes(), f"{y.dtype.byteorder}u4")
    if code_points.max(initial=0) > sys.maxunicode:
        raise NncovError(f"{origin} is damaged: its labels are not text. Save it again.")
    return list(y.tolist())
