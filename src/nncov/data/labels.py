"""From targets as users store them to class indices."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nncov.data.classes import Classes
from nncov.data.table import whole_number
from nncov.errors import NncovError, format_list

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Labels:
    values: Tensor | None
    other_targets: bool = False
    """There were targets, but not classes."""
    guessed: list[str] | None = None
    """Names that were numbered in alphabetical order."""
    targets: np.ndarray | None = None


def labels_from_array(
    y: np.ndarray, inputs: int, origin: str, classes: Classes | None, model_classes: Classes | None = None
) -> Labels:
    if y.shape == (1, inputs):
        y = y[0]
    if y.shape[:1] != (inputs,):
        found = f"{len(y):,}" if y.ndim else "no list of"
        raise NncovError(f"{origin} has {found} labels for {inputs:,} inputs. Give one label per input.")
    if y.size == inputs:
        y = y.reshape(inputs)
    if y.dtype.kind in "US" and y.ndim == 1:
        # NumPy would make broken strings of these, or fail inside Python.
        if y.dtype.kind == "U" and np.frombuffer(y.tobytes(), f"{y.dtype.byteorder}u4").max(initial=0) > sys.maxunicode:
            raise NncovError(f"{origin} is damaged: its labels are not text. Save it again.")
        names = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in y.tolist()]
        return labels_from_names(names, origin, classes, model_classes)
    if y.dtype.kind not in "buif":
        raise NncovError(f"{origin} holds {y.dtype} labels. Use class indices or names.")
    if y.ndim == 2 and (y >= 0).all() and np.allclose(y.sum(1), 1, atol=1e-3):
        y = y.argmax(1)
    if y.dtype.kind == "f" and y.ndim == 1:
        known = y[~np.isnan(y)]
        if not (np.abs(known) < 2**31).all() or (known != np.round(known)).any():
            return Labels(None, other_targets=True, targets=y)
        y = np.nan_to_num(y, nan=UNLABELLED)
    if y.ndim != 1:
        return Labels(None, other_targets=True, targets=y)
    # Whole numbers may yet turn out to be a regression's targets, so they are kept as they came too.
    return Labels(torch.from_numpy(y.astype(np.int64)).clamp_(min=UNLABELLED), targets=y)


def labels_from_names(
    names: Sequence[str], origin: str, classes: Classes | None, model_classes: Classes | None
) -> Labels:
    """An empty name means no label."""
    distinct = sorted(set(names) - {""})
    numbers = {name: whole_number(name) for name in distinct}
    guessed = None
    if classes is not None:
        found = {name: classes.index(name) for name in distinct}
        if None in found.values() and all(number in classes.names for number in numbers.values()):
            found = numbers
        if unknown := [f"'{name}'" for name, index in found.items() if index is None]:
            raise NncovError(
                f"{origin} has classes that {classes.origin} does not list, or lists twice: {format_list(unknown)}. "
                "Add them, or correct the names."
            )
    elif None not in numbers.values():
        found = numbers
    else:
        found = {name: model_classes.index(name) if model_classes else None for name in distinct}
        if None in found.values():
            if 2 * sum(number is not None for number in numbers.values()) > len(numbers):
                odd = format_list(f"'{name}'" for name, number in numbers.items() if number is None)
                raise NncovError(f"{origin} has labels that are not class indices like the rest: {odd}. Correct them.")
            found, guessed = {name: index for index, name in enumerate(distinct)}, distinct
    values = torch.tensor([found.get(name, UNLABELLED) for name in names], dtype=torch.long, device="cpu")
    return Labels(values.clamp_(min=UNLABELLED), guessed=guessed)
