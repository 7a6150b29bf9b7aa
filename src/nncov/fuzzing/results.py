"""The result of fuzzing. Free of torch, so that it opens quickly."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nncov.errors import NncovError
from nncov.findings.folder import FindingInputs, read_folder, write_folder
from nncov.io.files import PathLike
from nncov.io.storage import damaged_file_error
from nncov.results import to_json_dict


@dataclass(frozen=True)
class Finding:
    source: int
    """The index of its seed."""
    name: str | None
    """The seed's file name."""
    oracle: str
    expected: int | None
    predicted: int | None
    wrong: int | None
    """The class that makes it distinct. Under `against` that may be the second model's."""
    confidence: float | None
    steps: tuple[Mapping[str, Any], ...]
    """`mutator`, `strength`, `draws` and `text` of each, in order."""
    steps_found: int
    """How many steps it had before it was shrunk."""
    evaluation: int
    """How many mutants had been judged when it turned up."""
    ssim: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Campaign:
    """What `fuzz` returns. `inputs.x[i]` is the input of `findings[i]`."""

    findings: tuple[Finding, ...]
    evaluations: int
    stop_reason: str
    seeds: int
    """Those that were fuzzed; `seeds_set_aside` failed unchanged."""
    seeds_set_aside: int
    failures: int
    """Failing mutants, repeats included."""
    rejected: int
    seed_evaluations: int
    shrink_evaluations: int
    seconds: float
    """Of the search alone."""
    mutators: Mapping[str, Mapping[str, int]]
    """For each: how often it was `proposed` and `rejected`."""
    coverage: Mapping[str, Any]
    """The criterion's `label` and `kind`, and its value `before` and `after`."""
    curve: Mapping[str, list[Any]]
    """`evaluations`, `distinct_failures`, `seeds_broken` and `coverage`, at up to 200 moments."""
    control: Mapping[str, Any] | None
    naturalness: Mapping[str, Any]
    classes: int | None
    class_names: Mapping[int, str]
    settings: Mapping[str, Any]
    warnings: tuple[str, ...]
    inputs: FindingInputs | None = field(default=None)

    @property
    def distinct_failures(self) -> int:
        return len(self.findings)

    @property
    def seeds_broken(self) -> int:
        return len({finding.source for finding in self.findings})

    @property
    def failure_rate(self) -> float | None:
        return self.failures / self.evaluations if self.evaluations else None

    @property
    def wrong_classes(self) -> Counter[int]:
        return Counter(finding.wrong for finding in self.findings if finding.wrong is not None)

    @property
    def class_entropy(self) -> float | None:
        """Of the wrong classes, over ln(classes): 1 if all are reached equally often."""
        counts = self.wrong_classes
        if not counts or not self.classes:
            return None
        return sum(n * math.log(counts.total() / n) for n in counts.values()) / counts.total() / math.log(self.classes)

    @property
    def by_mutator(self) -> list[dict[str, Any]]:
        used = [{step["mutator"] for step in finding.steps} for finding in self.findings]
        return [
            {"name": name, **counts, "findings": sum(name in u for u in used), "alone": used.count({name})}
            for name, counts in self.mutators.items()
        ]

    @property
    def by_class(self) -> list[dict[str, Any]]:
        """How many findings each class lost (`from`), and how many were taken for it (`to`)."""
        lost, won = Counter(f.expected for f in self.findings if f.expected is not None), self.wrong_classes
        return [{"index": c, "name": self.class_name(c), "from": lost[c], "to": won[c]} for c in sorted({*lost, *won})]

    def class_name(self, index: int) -> str:
        return self.class_names.get(index, str(index))

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain values, as `--json` writes it."""
        derived = ("distinct_failures", "seeds_broken", "failure_rate", "class_entropy", "by_mutator", "by_class")
        own = [f.name for f in fields(self) if f.name not in ("findings", "inputs", "mutators", "class_names")]
        values = {key: getattr(self, key) for key in (*derived, *own)}
        return to_json_dict({"format": 1, **values, "classes_reached": len(self.wrong_classes)})

    def __repr__(self) -> str:
        return f"<Campaign of {self.evaluations:,} evaluations: {self.distinct_failures:,} distinct failures>"

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import campaign_html

        return campaign_html(self)

    def _save(self, folder: Path) -> None:
        manifest = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("findings", "inputs")}
        write_folder(folder, "fuzz", {**manifest, "findings": [vars(f) for f in self.findings]}, self.inputs)

    @classmethod
    def load(cls, folder: PathLike) -> "Campaign":
        """Read a folder that `fuzz` wrote. No code is run, and no model is needed."""
        manifest, inputs = read_folder(folder)
        try:
            if manifest["made_by"] != "fuzz":
                raise NncovError(f"{folder} was written by {manifest['made_by']}, not by fuzz. Check the path.")
            values = {f.name: manifest[f.name] for f in fields(cls) if f.name != "inputs"}
            values["findings"] = tuple(Finding(**{**f, "steps": tuple(f["steps"])}) for f in values["findings"])
            values["class_names"] = {int(index): name for index, name in values["class_names"].items()}
            return cls(**{**values, "warnings": tuple(values["warnings"])}, inputs=inputs)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged_file_error(folder, "findings folder", error) from error
