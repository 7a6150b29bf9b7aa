"""Changes to a row of a table."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.data.mutators.base import Change


@dataclass(frozen=True)
class Column:
    """What the seeds show of a column, and what may be done to it."""

    numeric: bool
    movable: bool
    values: Sequence[Any] = ()
    """Of a category."""
    low: float = 0
    high: float = 0
    sd: float = 0
    whole: bool = False

    @classmethod
    def of(cls, title: str, cells: list[Any], free: Collection[str], frozen: Collection[str]) -> "Column":
        """A freed column is a category, even if its values are numbers."""
        known = [cell for cell in cells if cell is not None]
        if title in free or not known or not all(type(cell) in (int, float) for cell in known):
            values = sorted({cell for cell in known if not isinstance(cell, list | dict)}, key=str)
            return cls(False, title in free and title not in frozen and len(values) > 1, values)
        numbers, whole = np.array(known, float), all(float(cell).is_integer() for cell in known)
        return cls(
            True, title not in frozen and np.ptp(numbers) > 0, (), min(known), max(known), float(numbers.std()), whole
        )


class RowMutator(Change):
    """A change to a row that is a pure function of a strength and four random numbers."""

    columns: Mapping[str, Column]
    """Set before the first call."""

    @abstractmethod
    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        """`row` is a copy. `strength` runs from 0 (no change) to 1, and `draws` are uniform in [0, 1)."""

    def _chosen(self, numeric: bool, draw: float) -> str | None:
        titles = [title for title, column in self.columns.items() if column.movable and column.numeric == numeric]
        return titles[int(draw * len(titles))] if titles else None


class NumericStep(RowMutator):
    """Moves a number by up to `sd` of its column's standard deviation, within the observed range."""

    name = "step"

    def __init__(self, sd: float = 0.2) -> None:
        self.sd = sd
        self._check("sd", 0, 100)

    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        if (title := self._chosen(True, draws[0])) is not None and row[title] is not None:
            column = self.columns[title]
            step = strength * self.sd * column.sd * (1 if draws[1] >= 0.5 else -1)
            row[title] = min(column.high, max(column.low, row[title] + (int(step) if column.whole else step)))
        return row

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return f"step in {self._chosen(True, draws[0])}"


class CategorySwap(RowMutator):
    name, graded = "category", False

    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        if (title := self._chosen(False, draws[0])) is not None:
            others = [value for value in self.columns[title].values if value != row[title]]
            row[title] = others[int(draws[1] * len(others))]
        return row

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return f"another {self._chosen(False, draws[0])}"
