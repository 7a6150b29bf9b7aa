"""Turn targets, as users store them, into class indices."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nncov.data.batch import UNLABELLED, Batch
from nncov.data.cells import parse_integer
from nncov.data.classes import Classes
from nncov.errors import NncovError, format_list


@dataclass(frozen=True, eq=False)
class Labels:
    """These are the targets of a data set, as class indices where they are classes."""

    values: Tensor | None
    """The class index of each input, or `UNLABELLED`. None if the data has no classes."""
    has_other_targets: bool = False
    """Whether the data has targets that are not classes."""
    guessed_classes: list[str] | None = None
    """The class names, if they had to be numbered in alphabetical order."""
    targets: np.ndarray | None = None
    """The targets as they were stored, if they are numbers."""

    def attach(self, batch: Batch, rows: list[int] | slice) -> Batch:
        """Return `batch` with the labels and targets of `rows`."""
        return replace(
            batch,
            labels=None if self.values is None else self.values[rows],
            has_other_targets=self.has_other_targets,
            targets=None if self.targets is None else self.targets[rows],
        )


def labels_from_array(
    y: np.ndarray, inputs: int, origin: str, classes: Classes | None, model_classes: Classes | None = None
) -> Labels:
    """Read an array of class indices, one-hot rows, class names or regression targets.

    `inputs` is the number of inputs that need a label, and `origin` names the array in messages.
    """
    if y.shape == (1, inputs):
        y = y[0]
    if y.shape[:1] != (inputs,):
        count = f"{len(y):,}" if y.ndim else "no list of"
        raise NncovError(f"{origin} has {count} labels for {inputs:,} inputs. Give one label per input.")
    if y.size == inputs:
        y = y.reshape(inputs)
    if y.dtype.kind in "US" and y.ndim == 1:
        return labels_from_names(_decode_names(y, origin), origin, classes, model_classes)
    if y.dtype.kind not in "buif":
        raise NncovError(f"{origin} holds {y.dtype} labels. Use class indices or names.")
    if y.ndim == 2 and (y >= 0).all() and np.allclose(y.sum(1), 1, atol=1e-3):
        y = y.argmax(1)
    if y.ndim != 1:
        return Labels(None, has_other_targets=True, targets=y)
    if y.dtype.kind == "f":
        present = y[~np.isnan(y)]
        if not (np.abs(present) < 2**31).all() or (present != np.round(present)).any():
            return Labels(None, has_other_targets=True, targets=y)
        y = np.nan_to_num(y, nan=UNLABELLED)
    # Integers may still turn out to be a regression's targets, so they are also kept as they are.
    return Labels(torch.from_numpy(y.astype(np.int64)).clamp_(min=UNLABELLED), targets=y)


def labels_from_names(
    names: Sequence[str], origin: str, classes: Classes | None, model_classes: Classes | None
) -> Labels:
    """Map each input's class name to an index. An empty name means that the input has no label.

    The first of these that applies is used: the user's `classes`, names that are all numbers, the model's own
    class names, and alphabetical order.
    """
    distinct_names = sorted(set(names) - {""})
    numbers = {name: parse_integer(name) for name in distinct_names}
    guessed_classes = None
    indices: Mapping[str, int | None]
    if classes is not None:
        indices = _look_up_names(numbers, classes, origin)
    elif None not in numbers.values():
        indices = numbers
    elif model_classes and all(model_classes.index(name) is not None for name in distinct_names):
        indices = {name: model_classes.index(name) for name in distinct_names}
    else:
        words = [f"'{name}'" for name, number in numbers.items() if number is None]
        if 2 * len(words) < len(numbers):
            raise NncovError(
                f"{origin} has labels that are not class indices like the rest: {format_list(words)}. Correct them."
            )
        indices = {name: index for index, name in enumerate(distinct_names)}
        guessed_classes = distinct_names
    values = torch.tensor([indices.get(name, UNLABELLED) for name in names], dtype=torch.long, device="cpu")
    return Labels(values.clamp_(min=UNLABELLED), guessed_classes=guessed_classes)


def _look_up_names(numbers: Mapping[str, int | None], classes: Classes, origin: str) -> Mapping[str, int | None]:
    """Find each name in `classes`, or else take all names as indices. `numbers` has each name's integer value."""
    indices = {name: classes.index(name) for name in numbers}
    unknown = [f"'{name}'" for name, index in indices.items() if index is None]
    if not unknown:
        return indices
    if all(number in classes.names for number in numbers.values()):
        return numbers
    raise NncovError(
        f"{origin} has classes that {classes.origin} does not list, or lists twice: {format_list(unknown)}. "
        "Add them, or correct the names."
    )


def _decode_names(y: np.ndarray, origin: str) -> list[str]:
    """Return an array of strings or bytes as a list of strings."""
    if y.dtype.kind == "S":
        return [name.decode(errors="replace") for name in y.tolist()]
    # NumPy would make broken strings of code points that do not exist, or fail inside Python.
    code_points = np.frombuffer(y.tobytes(), f"{y.dtype.byteorder}u4")
    if code_points.max(initial=0) > sys.maxunicode:
        raise NncovError(f"{origin} is damaged: its labels are not text. Save it again.")
    return list(y.tolist())
