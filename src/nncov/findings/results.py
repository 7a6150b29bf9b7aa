"""Defines the result of `replay`. This module does not import torch, so reports can use it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Replay(BaseResult):
    """Says which stored findings a model still fails on.

    Example:
        replay = nncov.replay("findings", retrained_model)
        print(replay.still_failing, "of", replay.findings)
    """

    findings: int
    """The number of findings in the folder."""
    failing: tuple[int, ...] = field(repr=False)
    """The rows of findings.npz that still fail."""
    sources: tuple[int, ...] = field(repr=False)
    """For each of `failing`, the index of its original in the data."""
    originals_wrong: int | None
    """How many of the findings' originals this model gets wrong unchanged. It is None if nothing is predicted."""
    same_weights: bool
    """Whether the model has the weights that the findings were found on."""
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    @property
    def still_failing(self) -> int:
        return len(self.failing)

    @property
    def passed(self) -> bool:
        return not self.failing

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        return to_json_dict(
            {
                "format": JSON_FORMAT,
                "still_failing": self.still_failing,
                "passed": self.passed,
                "findings": self.findings,
                "failing": self.failing,
                "sources": self.sources,
                "originals_wrong": self.originals_wrong,
                "same_weights": self.same_weights,
                **warnings_to_json(self.warnings),
                **assumptions_to_json(self.assumptions),
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each finding that still fails, with its `row` in findings.npz and its `source`."""
        return data_frame(list(zip(self.failing, self.sources, strict=True)), ["row", "source"])
