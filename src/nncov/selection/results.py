"""The results of `rank` and `minimize`. They need no model, so reports can show them without importing torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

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

NO_GROUP = -1

SHOWN_BY_DEFAULT = 50
MAX_SHOWN = 500


def count_shown_inputs(top: int | None) -> int:
    """Return how many inputs the page of a ranking shows."""
    return min(top or SHOWN_BY_DEFAULT, MAX_SHOWN)


@dataclass(frozen=True)
class RankedGroup:
    """This is a gap or a slice over which a ranking by gaps spreads the labelling budget."""

    kind: Literal["gap", "slice"]
    description: str
    size: int
    """The number of ranked inputs that count towards it. Where groups overlap, an input counts towards one."""
    rate: float
    """A gap's share of the ranked inputs, or a slice's error rate in the labelled data."""
    control: float
    """A gap's share of the labelled data, or the error rate in the rest of that data."""
    p: float

    def to_dict(self) -> dict[str, Any]:
        """Return the group as plain values."""
        rate, control = ("share", "labelled_share") if self.kind == "gap" else ("error_rate", "rest_error_rate")
        return {
            "kind": self.kind,
            "description": self.description,
            "size": self.size,
            rate: self.rate,
            control: self.control,
            "p": self.p,
        }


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
    source: Literal["test", "new"] = "test"
    """The data that was ranked. It is "new" for the gaps of a run that `check` wrote with new data."""
    copy_of: Mapping[int, int] = field(default_factory=dict, repr=False)
    """For the index of each near-copy that was moved back, the index of the copy that kept its place."""
    groups: tuple[RankedGroup, ...] = field(default=(), repr=False)
    """The gaps and slices of a ranking by gaps."""
    group_numbers: tuple[int | None, ...] = field(default=(), repr=False)
    """In a ranking by gaps, the position in `groups` of each input's group, in the order of `order`."""
    _thumbnails: Mapping[int, bytes] = field(default_factory=dict, repr=False)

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
                "source": self.source,
                "copies": [{"index": index, "of": original} for index, original in self.copy_of.items()],
                "groups": [group.to_dict() for group in self.groups],
                "group_numbers": self.group_numbers,
            }
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return one dict for each input, in order, with the columns of the CSV file. None marks an empty cell."""
        table = self._run.table
        table_rows = np.searchsorted(table.index, self.order).tolist()
        rows = []
        for position, row in enumerate(table_rows):
            score = self.scores[position]
            label, predicted = self._run._describe_row(row)
            rows.append(
                {
                    "rank": position + 1,
                    "index": self.order[position],
                    self._name_column: table.names[row] if table.names else None,
                    "score": None if math.isnan(score) else score,
                    "predicted": predicted,
                    "label": label,
                }
            )
            if self.by == "gaps":
                rows[-1]["reason"] = self._explain_position(position)
            if self.copy_of:
                rows[-1]["copy_of"] = self.copy_of.get(self.order[position])
        return rows

    def name_group(self, number: int) -> str:
        """Name the group at this position in `groups`, as in "Gap 1: darker"."""
        group = self.groups[number]
        count = sum(earlier.kind == group.kind for earlier in self.groups[: number + 1])
        return f"{group.kind.capitalize()} {count}: {group.description}"

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each input, in ranked order, with the columns of the CSV file."""
        return data_frame(self.rows())

    def _explain_position(self, position: int) -> str:
        """Say what the input at this position of a ranking by gaps was chosen for."""
        number = self.group_numbers[position]
        if number is not None:
            return self.name_group(number)
        return "not finite" if math.isnan(self.scores[position]) else "in no gap"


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
