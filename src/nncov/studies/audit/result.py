"""The result of an audit, with its summary, its figure and its HTML page."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning, format_count
from nncov.reports.charts import Figure, HeatMap, HeatMapCell, IntervalPlot
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    notebook_html,
    to_json_dict,
    warnings_to_json,
)
from nncov.studies.audit.verdicts import INFLATION_RATIO, TARGETS, Entry
from nncov.studies.common.presentation import Presentation, format_interval

if TYPE_CHECKING:
    import pandas as pd

_INTRODUCTION = (
    "Kendall's tau between a suite's value and the failures, and kinds of failure, that it finds. The 95% intervals "
    "are over suites drawn from this data. APFD is for the order in which the criterion would pick inputs."
)
_CAPTION = (
    "First: how each criterion, and each control, follows failures. Second: what filling up half a suite with "
    f"junk earns, as a share of what fresh inputs earn. From {INFLATION_RATIO:.0%} it inflates. Where fresh inputs "
    "earn nothing, 'up' marks junk that does."
)
# The key of each correlation in an entry, and its name in the figure.
_CORRELATION_NAMES = {"failures": "failures", "kinds": "kinds of failure", "beyond": "both, beyond counting inputs"}


@dataclass(frozen=True, eq=False)
class Audit(BaseResult):
    """How well each criterion follows the failures of one model, as `nncov.audit` finds it.

    Args:
        model: The model's name.
        inputs: The number of distinct labelled inputs that the suites were drawn from.
        failures: How many of those inputs the model gets wrong.
        size: The number of inputs in each suite.
        criteria: The correlations, the APFD, the inflation by junk and the verdict of each criterion, the best first.
        controls: The same correlations for simple measures that a criterion should beat.
        apfd: The APFD of the control orders.
        recommended: The label of the best useful criterion, or None if none is useful.
        recommendation: The advice, in sentences.
        suites: For each suite, what it found, its controls, and each criterion's value.
        warnings: Reasons to distrust the result.
        assumptions: What nncov had to guess about the model and the data.

    Example:
        >>> audit = nncov.audit(model, "test.npz", train="train.npz")  # doctest: +SKIP
        >>> audit.to_frame()[["label", "failures", "verdict"]]  # doctest: +SKIP
    """

    model: str
    inputs: int
    failures: int
    size: int
    criteria: tuple[Entry, ...] = field(repr=False)
    controls: tuple[Entry, ...] = field(repr=False)
    apfd: Mapping[str, Any] = field(repr=False)
    recommended: str | None
    recommendation: tuple[str, ...] = field(repr=False)
    suites: tuple[Mapping[str, Any], ...] = field(repr=False)
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "model": self.model,
            "inputs": self.inputs,
            "failures": self.failures,
            "size": self.size,
            "criteria": self.criteria,
            "controls": self.controls,
            "apfd": self.apfd,
            "recommended": self.recommended,
            "recommendation": self.recommendation,
            "suites": self.suites,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each criterion, with its three correlations, its APFD and its verdict."""
        rows = [
            [entry["label"], *(entry[key]["value"] for key in _CORRELATION_NAMES), entry["apfd"], entry["verdict"]]
            for entry in self.criteria
        ]
        return data_frame(rows, ["label", *_CORRELATION_NAMES, "apfd", "verdict"])

    def _summary(self) -> Summary:
        rows = []
        for entry in self.criteria:
            inflated_by = ", ".join(kind for kind, junk in entry["inflation"].items() if junk["inflates"])
            rows.append([*_format_entry(entry, entry["apfd"]), inflated_by, entry["verdict"]])
        for entry in self.controls:
            apfd = self.apfd["gini"] if "gini" in entry["label"] else None
            rows.append([*_format_entry(entry, apfd), "", "control"])
        titles = ["criterion", "failures", "kinds of failure", "APFD", "inflated by", "verdict"]
        subtitle = (
            f"{format_count(len(self.suites), 'suite')} of {self.size:,}, "
            f"drawn from {format_count(self.inputs, 'input')} with {format_count(self.failures, 'failure')}"
        )
        sections = [
            Section("The criteria", [_INTRODUCTION], titles, rows, [1, 2, 3]),
            Section("Recommendation", self.recommendation),
            assumption_section(self.assumptions),
        ]
        return Summary(f"Audit of {self.model}", subtitle, sections, self.warnings)

    @cached_property
    def _presentation(self) -> Presentation:
        entries = [*self.criteria, *self.controls]
        correlations = {
            name: {entry["label"]: (entry[key]["value"], entry[key]["low"], entry[key]["high"]) for entry in entries}
            for key, name in _CORRELATION_NAMES.items()
        }
        junk_cells = {
            (entry["label"], kind): _make_junk_cell(junk)
            for entry in self.criteria
            for kind, junk in entry["inflation"].items()
        }
        charts = (IntervalPlot("Kendall's tau", correlations), HeatMap("Junk", junk_cells))
        return Presentation(figures=[Figure("audit", "The evidence", _CAPTION, charts)], tables={"suites": self.suites})

    def _page(self) -> str:
        # A page is read from its top and a terminal from its end, so here the recommendation comes first.
        summary = self._summary()
        return self._presentation.render_page("audit", replace(summary, sections=summary.sections[::-1]))


@notebook_html.register
def _audit_html(audit: Audit) -> str:
    return wrap_in_frame(audit._page())


def _format_entry(entry: Entry, apfd: float | None) -> list[str]:
    correlations = [format_interval(**entry[target]) for target in TARGETS]
    return [entry["label"], *correlations, "" if apfd is None else f"{apfd:.2f}"]


def _make_junk_cell(junk: Entry) -> HeatMapCell:
    """Show what one kind of junk earns against fresh inputs. The more it earns, the more orange the cell."""
    ratio = junk["ratio"]
    if ratio is None:
        return HeatMapCell(-1, "up", bold=True) if junk["inflates"] else HeatMapCell(None, "n/a")
    text = f"{ratio:.0%}" if abs(ratio) < 10 else f"{ratio:.0f}x"
    return HeatMapCell(-min(1, max(0, ratio)), text, bold=junk["inflates"])
