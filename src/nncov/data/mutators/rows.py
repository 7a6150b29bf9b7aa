"""These mutators change one value in a row of a table."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.data.mutators.base import BaseMutator


@dataclass(frozen=True)
class ColumnSummary:
    """This summarises the values that the seeds have in one column, and says whether it may change."""

    numeric: bool
    movable: bool
    """Whether a mutator may change the column."""
    values: Sequence[Any] = ()
    """The values of a categorical column."""
    low: float = 0
    high: float = 0
    sd: float = 0
    whole: bool = False
    """Whether all values are integers."""

    @classmethod
    def of(cls, name: str, cells: list[Any], free: Collection[str], frozen: Collection[str]) -> "ColumnSummary":
        """Summarise a column's cells. A column in `free` is categorical, even if its values are numbers."""
        present = [cell for cell in cells if cell is not None]
        if name in free or not present or not all(type(cell) in (int, float) for cell in present):
            values = sorted({cell for cell in present if not isinstance(cell, list | dict)}, key=str)
            return cls(numeric=False, movable=name in free and name not in frozen and len(values) > 1, values=values)
        numbers = np.array(present, float)
        return cls(
            numeric=True,
            movable=name not in frozen and np.ptp(numbers) > 0,
            low=min(present),
            high=max(present),
            sd=float(numbers.std()),
            whole=all(float(cell).is_integer() for cell in present),
        )


class RowMutator(BaseMutator):
    """Subclass this to add a mutator of table rows. Give it a `name`, and implement `apply`.

    Example:
        >>> class Older(nncov.RowMutator):
        ...     name = "older"
        ...
        ...     def apply(self, row, strength, draws):
        ...         return {**row, "age": row["age"] + round(2 * strength)}
    """

    columns: Mapping[str, ColumnSummary]
    """A summary of each column, by name. It is set before the first call of `apply`."""

    @abstractmethod
    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        """Change one row.

        Args:
            row: A copy of the row, from column names to values.
            strength: A value from 0 (no change) to 1.
            draws: Four random values, uniform in [0, 1).

        Returns:
            The changed row.
        """

    def _choose_column(self, draw: float, numeric: bool) -> str | None:
        """Choose one of the numeric or categorical columns that may change, if there is any."""
        names = [name for name, column in self.columns.items() if column.movable and column.numeric == numeric]
        return names[int(draw * len(names))] if names else None


class NumericStep(RowMutator):
    """Move a number by up to `sd` times its column's standard deviation, within the observed range."""

    name = "step"

    def __init__(self, sd: float = 0.2) -> None:
        self.sd = sd
        self._check("sd", 0, 100)

    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        name = self._choose_column(draws[0], numeric=True)
        if name is not None and row[name] is not None:
            column = self.columns[name]
            step = strength * self.sd * column.sd * (1 if draws[1] >= 0.5 else -1)
            row[name] = min(column.high, max(column.low, row[name] + (int(step) if column.whole else step)))
        return row

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return f"step in {self._choose_column(draws[0], numeric=True)}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        direction = "higher" if draws[1] >= 0.5 else "lower"
        name = str(self._choose_column(draws[0], numeric=True))
        # The columns of a matrix are named by their numbers.
        return f"{direction} column {name}" if name.isdigit() else f"{direction} {name}"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        name = self._choose_column(draws[0], numeric=True)
        if name is None:
            return super().describe_threshold(strength, draws, size)
        column = self.columns[name]
        step = strength * self.sd * column.sd
        return f"by {int(step):,} or more" if column.whole else f"by {step:.3g} or more"


class CategorySwap(RowMutator):
    """Give a categorical column another of its values."""

    name = "category"
    graded = False

    def apply(self, row: dict[str, Any], strength: float, draws: Sequence[float]) -> dict[str, Any]:
        name = self._choose_column(draws[0], numeric=False)
        if name is not None:
            others = [value for value in self.columns[name].values if value != row[name]]
            row[name] = others[int(draws[1] * len(others))]
        return row

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return f"another {self._choose_column(draws[0], numeric=False)}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return f"another {self._choose_column(draws[0], numeric=False)}"
