"""Defines the result of `fuzz`, and its stored form. This module does not import torch, so reports can use it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nncov.errors import NncovError, ResultWarning
from nncov.findings.folder import FindingInputs, read_folder, write_folder
from nncov.findings.schemas import StoredCampaign, StoredFuzzFinding
from nncov.fuzzing.cause_results import CampaignCause, cause_from_stored, cause_to_tree
from nncov.io.files import PathLike
from nncov.io.storage import report_damage
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_from_json,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_from_json,
    warnings_to_json,
)

if TYPE_CHECKING:
    import pandas as pd

_TEXT_FIELDS = ("failure", "expected_text", "predicted_text")


@dataclass(frozen=True)
class Finding:
    """Describes one distinct failure: a seed, the steps that change it, and what the model makes of the result."""

    source: int
    """The index of the seed in the data."""
    name: str | None
    """The seed's file name, if it has one."""
    oracle: str
    """The name of the oracle that the input fails."""
    expected: int | None
    predicted: int | None
    wrong: int | None
    """The wrong class that makes this failure distinct. Under the oracle `against` it may be the second model's."""
    confidence: float | None
    """The probability that the model gives to the predicted class."""
    steps: tuple[Mapping[str, Any], ...]
    """The `mutator`, `strength`, `draws` and `text` of each mutation step, in order."""
    steps_found: int
    """The number of steps before shrinking."""
    evaluation: int
    """How many mutants had been run when it was found."""
    ssim: float | None
    """An image's structural similarity to its seed."""
    failure: str | None = None
    """What went wrong in words, such as "missed the dog". This and the next two are None for a classifier."""
    expected_text: str | None = None
    """What the task expected, in one line."""
    predicted_text: str | None = None
    """What the model predicted, in one line."""
    seed_confidence: float | None = None
    """The probability that a classifier gives to the expected class on the seed."""
    expected_confidence: float | None = None
    """The probability that it still gives to that class on the finding."""
    near_boundary: bool = False
    """Whether the seed almost failed unchanged. Such a finding belongs to no cause."""


@dataclass(frozen=True, eq=False, repr=False)
class Campaign(BaseResult):
    """Holds the findings of `fuzz`, and a summary of the search.

    Example:
        campaign = nncov.Campaign.load("findings")
        for cause in campaign.causes:
            print(cause.description)
    """

    findings: tuple[Finding, ...]
    evaluations: int
    """The number of mutants that the search ran through the model."""
    stop_reason: str
    """One of "budget", "time", "interrupted", "full" and "rejected"."""
    seeds: int
    """The number of seeds that were fuzzed."""
    seeds_set_aside: int
    """The number of seeds that were not fuzzed, because they failed unchanged."""
    failures: int
    """The number of failing mutants, including those that repeat a finding."""
    rejected: int
    """The number of mutants that were invalid or unchanged, and so were never run."""
    seed_evaluations: int
    shrink_evaluations: int
    seconds: float
    """The time that the search took, without checking seeds, shrinking or the control."""
    mutators: Mapping[str, Mapping[str, int]]
    """For each mutator, how often it was `proposed` and `rejected`."""
    coverage: Mapping[str, Any]
    """The criterion's `label` and `kind`, and its value `before` and `after` the search."""
    curve: Mapping[str, list[Any]]
    """The `evaluations`, `distinct_failures`, `seeds_broken` and `coverage` at up to 200 moments."""
    control: Mapping[str, Any] | None
    """The unguided fuzzer's final counts and its `curve`, if it was run."""
    naturalness: Mapping[str, Any]
    """The mean `ssim`, and the scores by the named `model` of how natural the findings are."""
    classes: int | None
    class_names: Mapping[int, str]
    settings: Mapping[str, Any]
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""
    causes: tuple[CampaignCause, ...] = field(default=(), kw_only=True)
    """The findings grouped by their triggers, those with most seeds first. A folder of nncov 0.1 has none."""
    seeds_near_boundary: int = field(default=0, kw_only=True)
    """The number of fuzzed seeds that almost fail unchanged, and so are left out of the causes."""
    cause_evaluations: int = field(default=0, kw_only=True)
    """The number of mutants that were run to test the causes."""
    inputs: FindingInputs | None = None
    """The failing inputs, unless they were kept private. `inputs.x[i]` is the input of `findings[i]`."""

    @property
    def distinct_failures(self) -> int:
        return len(self.findings)

    @property
    def seeds_broken(self) -> int:
        """The number of seeds that have a finding."""
        return len({finding.source for finding in self.findings})

    @property
    def failure_rate(self) -> float | None:
        """The share of the evaluated mutants that failed."""
        return self.failures / self.evaluations if self.evaluations else None

    @property
    def wrong_classes(self) -> Counter[int]:
        """The number of findings for each wrong class."""
        return Counter(finding.wrong for finding in self.findings if finding.wrong is not None)

    @property
    def class_entropy(self) -> float | None:
        """The entropy of the wrong classes over ln(classes). It is 1 if all classes are reached equally often."""
        counts = self.wrong_classes
        if not counts or not self.classes:
            return None
        total = counts.total()
        entropy = sum(count * math.log(total / count) for count in counts.values()) / total
        return entropy / math.log(self.classes)

    @property
    def by_mutator(self) -> list[dict[str, Any]]:
        """For each mutator, its counts, the number of `findings` that use it, and the number that use it `alone`."""
        mutators_of_findings = [{step["mutator"] for step in finding.steps} for finding in self.findings]
        return [
            {
                "name": name,
                **counts,
                "findings": sum(name in mutators for mutators in mutators_of_findings),
                "alone": mutators_of_findings.count({name}),
            }
            for name, counts in self.mutators.items()
        ]

    @property
    def by_class(self) -> list[dict[str, Any]]:
        """For each class, the number of findings that belong to it (`from`) and that were mistaken for it (`to`)."""
        expected = Counter(finding.expected for finding in self.findings if finding.expected is not None)
        wrong = self.wrong_classes
        return [
            {"index": index, "name": self.class_name(index), "from": expected[index], "to": wrong[index]}
            for index in sorted({*expected, *wrong})
        ]

    def class_name(self, index: int) -> str:
        """Return the name of a class, or its index as text if it has no name."""
        return self.class_names.get(index, str(index))

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain values, as `--json` writes it."""
        return to_json_dict(
            {
                "format": JSON_FORMAT,
                "distinct_failures": self.distinct_failures,
                "seeds_broken": self.seeds_broken,
                "failure_rate": self.failure_rate,
                "class_entropy": self.class_entropy,
                "by_mutator": self.by_mutator,
                "by_class": self.by_class,
                **_summary_to_tree(self),
                "classes_reached": len(self.wrong_classes),
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each finding, with the fields of `Finding` and its `cause`. The `steps` are in words."""
        triggers = {row: cause.trigger for cause in self.causes for row in cause.rows}
        rows = []
        for row, finding in enumerate(self.findings):
            steps = ", ".join(step["text"] for step in finding.steps)
            rows.append({**_finding_to_tree(finding), "steps": steps, "cause": triggers.get(row)})
        columns = [name for name in StoredFuzzFinding.model_fields if self.classes is None or name not in _TEXT_FIELDS]
        return data_frame(rows, [*columns, "cause"])

    def __repr__(self) -> str:
        return f"<Campaign of {self.evaluations:,} evaluations: {self.distinct_failures:,} distinct failures>"

    @classmethod
    def load(cls, folder: PathLike) -> "Campaign":
        """Read a folder that `fuzz` wrote. No code is run, and no model is needed.

        Args:
            folder: The folder that was given to `fuzz` as `out`.

        Returns:
            The campaign, as `fuzz` returned it.
        """
        manifest, inputs = read_folder(folder)
        with report_damage("findings folder", folder):
            if manifest["made_by"] != "fuzz":
                raise NncovError(f"{folder} was written by {manifest['made_by']}, not by fuzz. Check the path.")
            stored = StoredCampaign.parse(manifest)
            return cls(
                findings=tuple(_finding_from_stored(finding) for finding in stored.findings),
                evaluations=stored.evaluations,
                stop_reason=stored.stop_reason,
                seeds=stored.seeds,
                seeds_set_aside=stored.seeds_set_aside,
                failures=stored.failures,
                rejected=stored.rejected,
                seed_evaluations=stored.seed_evaluations,
                shrink_evaluations=stored.shrink_evaluations,
                seconds=stored.seconds,
                mutators=stored.mutators,
                coverage=stored.coverage,
                curve=stored.curve,
                control=stored.control,
                naturalness=stored.naturalness,
                classes=stored.classes,
                class_names={int(index): name for index, name in stored.class_names.items()},
                settings=stored.settings,
                warnings=warnings_from_json(manifest),
                assumptions=assumptions_from_json(manifest),
                causes=tuple(cause_from_stored(cause) for cause in stored.causes),
                seeds_near_boundary=stored.seeds_near_boundary,
                cause_evaluations=stored.cause_evaluations,
                inputs=inputs,
            )


def write_campaign(campaign: Campaign, folder: Path) -> None:
    """Write a campaign's findings folder. `StoredCampaign` is the schema of its findings.json."""
    manifest = {
        **_summary_to_tree(campaign),
        "mutators": campaign.mutators,
        "class_names": campaign.class_names,
        "findings": [_finding_to_tree(finding) for finding in campaign.findings],
    }
    write_folder(folder, "fuzz", manifest, campaign.inputs)


def _summary_to_tree(campaign: Campaign) -> dict[str, Any]:
    """Return the keys that are both in findings.json and in `to_dict`."""
    return {
        "evaluations": campaign.evaluations,
        "stop_reason": campaign.stop_reason,
        "seeds": campaign.seeds,
        "seeds_set_aside": campaign.seeds_set_aside,
        "failures": campaign.failures,
        "rejected": campaign.rejected,
        "seed_evaluations": campaign.seed_evaluations,
        "shrink_evaluations": campaign.shrink_evaluations,
        "cause_evaluations": campaign.cause_evaluations,
        "seeds_near_boundary": campaign.seeds_near_boundary,
        "causes": [cause_to_tree(cause) for cause in campaign.causes],
        "seconds": campaign.seconds,
        "coverage": campaign.coverage,
        "curve": campaign.curve,
        "control": campaign.control,
        "naturalness": campaign.naturalness,
        "classes": campaign.classes,
        "settings": campaign.settings,
        **warnings_to_json(campaign.warnings),
        **assumptions_to_json(campaign.assumptions),
    }


def _finding_to_tree(finding: Finding) -> dict[str, Any]:
    texts = {name: getattr(finding, name) for name in _TEXT_FIELDS}
    return {
        "source": finding.source,
        "name": finding.name,
        "oracle": finding.oracle,
        "expected": finding.expected,
        "predicted": finding.predicted,
        "wrong": finding.wrong,
        "confidence": finding.confidence,
        "steps": finding.steps,
        "steps_found": finding.steps_found,
        "evaluation": finding.evaluation,
        "ssim": finding.ssim,
        "seed_confidence": finding.seed_confidence,
        "expected_confidence": finding.expected_confidence,
        "near_boundary": finding.near_boundary,
        **{name: text for name, text in texts.items() if text is not None},
    }


def _finding_from_stored(stored: StoredFuzzFinding) -> Finding:
    return Finding(
        source=stored.source,
        name=stored.name,
        oracle=stored.oracle,
        expected=stored.expected,
        predicted=stored.predicted,
        wrong=stored.wrong,
        confidence=stored.confidence,
        steps=tuple(step.model_dump() for step in stored.steps),
        steps_found=stored.steps_found,
        evaluation=stored.evaluation,
        ssim=stored.ssim,
        failure=stored.failure,
        expected_text=stored.expected_text,
        predicted_text=stored.predicted_text,
        seed_confidence=stored.seed_confidence,
        expected_confidence=stored.expected_confidence,
        near_boundary=stored.near_boundary,
    )
