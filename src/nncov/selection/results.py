"""The results of `rank` and `minimize`. They need no model, so reports can show them without importing torch."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)
from nncov.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Ranking(BaseResult):
    """A ranking is the order in which to label inputs, as `nncov.rank` returns it."""

    by: str
    """The method that decided the order."""
    order: tuple[int, ...] = field(repr=False)
    """Input indices, starting with the one to label first."""
    scores: tuple[float, ...] = field(repr=False)
    """What each input was ranked by, in the same order. It is NaN where the score is undefined."""
    apfd: float | None
    """Over the labelled inputs: near 1 if failures come first, 0.5 for a random order, None without failures."""
    apfd_random: tuple[float, float] | None
    """The range in which the APFD of 95% of random orders falls."""
    failures: int
    diversity: float | None
    """The geometric diversity of the suite's traces. A stored run holds no traces, so it gives None."""
    warnings: tuple[str, ...]
    _run: Run = field(repr=False)
    _name_column: str = field(repr=False)
    """The title of the column that names each input: "file" or "text"."""

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        """What nncov had to guess about the model and the data."""
        return self._run.assumptions

    def to_dict(self) -> dict[str, Any]:
        """Return the ranking as plain values, as `--json` writes it."""
        return to_json_dict(
            {
                "format": JSON_FORMAT,
                "inputs": len(self.order),
                "by": self.by,
                "order": self.order,
                "scores": self.scores,
                "apfd": self.apfd,
                "failures": self.failures,
                "diversity": self.diversity,
                **warnings_to_json(self.warnings),
                **assumptions_to_json(self.assumptions),
                "apfd_random": 0.5 if self.apfd_random else None,
                "apfd_random_range": self.apfd_random,
            }
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return one dict for each input, in order, with the columns of the CSV file. None marks an empty cell."""
        table = self._run.table
        table_rows = np.searchsorted(table.index, self.order).tolist()
        rows = []
        for position, row in enumerate(table_rows):
            score = self.scores[position]
            rows.append(
                {
                    "rank": position + 1,
                    "index": self.order[position],
                    self._name_column: table.names[row] if table.names else None,
                    "score": None if math.isnan(score) else score,
                    "predicted": self._class_name(int(table.predicted[row])),
                    "label": self._class_name(int(table.label[row])),
                }
            )
        return rows

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each input, in ranked order, with the columns of the CSV file."""
        return data_frame(self.rows())

    def _class_name(self, index: int) -> str | None:
        return None if index < 0 else self._run.class_name(index)


@dataclass(frozen=True)
class Subset(BaseResult):
    """A subset is a small part of a suite with the same coverage, as `nncov.minimize` returns it."""

    kept: tuple[int, ...] = field(repr=False)
    """Input indices, in ascending order."""
    inputs: int
    """The number of inputs in the suite."""
    criteria: tuple[dict[str, Any], ...]
    """Each criterion's `name`, `label`, `total`, the subset's `covered` and `value`, and the suite's `value_before`."""
    failures: int
    failures_kept: int
    warnings: tuple[str, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    def to_dict(self) -> dict[str, Any]:
        """Return the subset as plain values, as `--json` writes it."""
        return {
            "format": JSON_FORMAT,
            "kept": list(self.kept),
            "inputs": self.inputs,
            "criteria": list(self.criteria),
            "failures": self.failures,
            "failures_kept": self.failures_kept,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each input that is kept, with its `index` in the suite."""
        return data_frame({"index": list(self.kept)})
