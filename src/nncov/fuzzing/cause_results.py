"""Defines the causes that a campaign reports, and their stored form. This module does not import torch."""

from dataclasses import dataclass
from typing import Any

from nncov.findings.schemas import StoredCampaignCause, StoredHeldOutTest
from nncov.runs.proportion import Proportion


@dataclass(frozen=True)
class HeldOutTest:
    """Holds what a trigger did to seeds that played no part in suggesting it, beside a control."""

    seeds: int
    """The number of seeds that the trigger was applied to."""
    broken: int
    """How many of them failed."""
    control: str
    """What else was done to the same seeds: "random" steps, the trigger's "parts", or nothing ("unchanged")."""
    control_rate: float
    """The share of the seeds that failed under the control."""
    p: float
    """The p-value for the trigger being no worse than the control, corrected for all the triggers that were tested."""
    confirmed: bool

    @property
    def rate(self) -> float:
        """The share of the seeds that failed under the trigger."""
        return self.broken / self.seeds

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `rate`."""
        return Proportion(self.broken, self.seeds).interval


@dataclass(frozen=True)
class CauseExample:
    """Names a finding that illustrates a cause. The confidences are None if the task has none."""

    row: int
    """The finding's position in `Campaign.findings`."""
    confidence_before: float | None
    """How sure the model is of its prediction for the seed."""
    confidence_after: float | None
    """How sure it is of its prediction for the finding."""
    expected_after: float | None
    """The probability that a classifier still gives to the seed's class on the finding."""


@dataclass(frozen=True)
class CampaignCause:
    """Groups the findings that need one kind of change, such as blur."""

    description: str
    """The cause in words, such as "blur of sigma 0.40 px or more breaks 31% of seeds, mostly of class bird"."""
    trigger: str
    """The change alone, such as "blur"."""
    mutators: tuple[str, ...]
    """The mutators that make the change. There are several if it takes a combination."""
    oracle: str
    rows: tuple[int, ...]
    """The positions of its findings in `Campaign.findings`. No finding has two causes."""
    seeds: int
    """The number of seeds that those findings come from."""
    test: HeldOutTest | None
    """The test on other seeds, or None if there was none."""
    examples: tuple[CauseExample, ...]

    @property
    def findings(self) -> int:
        """The number of its findings."""
        return len(self.rows)

    @property
    def confirmed(self) -> bool:
        """Whether the trigger broke clearly more of the other seeds than its control did."""
        return self.test is not None and self.test.confirmed


def cause_to_tree(cause: CampaignCause) -> dict[str, Any]:
    """Return a cause as findings.json and `--json` hold it."""
    return {
        "description": cause.description,
        "seeds": cause.seeds,
        "findings": cause.findings,
        "confirmed": cause.confirmed,
        "trigger": cause.trigger,
        "mutators": cause.mutators,
        "oracle": cause.oracle,
        "test": None if cause.test is None else _test_to_tree(cause.test),
        "examples": [
            {
                "row": example.row,
                "confidence_before": example.confidence_before,
                "confidence_after": example.confidence_after,
                "expected_after": example.expected_after,
            }
            for example in cause.examples
        ],
        "rows": cause.rows,
    }


def _test_to_tree(test: HeldOutTest) -> dict[str, Any]:
    return {
        "seeds": test.seeds,
        "broken": test.broken,
        "rate": test.rate,
        "interval": test.interval,
        "control": test.control,
        "control_rate": test.control_rate,
        "p": test.p,
    }


def cause_from_stored(stored: StoredCampaignCause) -> CampaignCause:
    """Rebuild a cause from findings.json."""
    return CampaignCause(
        description=stored.description,
        trigger=stored.trigger,
        mutators=tuple(stored.mutators),
        oracle=stored.oracle,
        rows=tuple(stored.rows),
        seeds=stored.seeds,
        test=None if stored.test is None else _test_from_stored(stored.test, stored.confirmed),
        examples=tuple(
            CauseExample(example.row, example.confidence_before, example.confidence_after, example.expected_after)
            for example in stored.examples
        ),
    )


def _test_from_stored(stored: StoredHeldOutTest, confirmed: bool) -> HeldOutTest:
    return HeldOutTest(stored.seeds, stored.broken, stored.control, stored.control_rate, stored.p, confirmed)
