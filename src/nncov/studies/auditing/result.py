"""What an audit found, and how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nncov.errors import format_count
from nncov.reports import plates
from nncov.reports.charts import Figure
from nncov.reports.notebook import framed
from nncov.reports.pages import study_page
from nncov.reports.plates import Tile
from nncov.reports.summary import Section, Summary
from nncov.results import to_json_dict
from nncov.studies.auditing.judging import INFLATED, TARGETS, Entry
from nncov.studies.presentation import Presentation, with_interval

_LEAD = (
    "Kendall's tau between a suite's value and the failures, and kinds of failure, that it finds. The 95% intervals "
    "are over suites drawn from this data. APFD is for the order in which the criterion would pick inputs."
)


@dataclass(frozen=True, eq=False)
class Audit:
    model: str
    inputs: int
    """The distinct labelled ones."""
    failures: int
    size: int
    criteria: tuple[Entry, ...] = field(repr=False)
    """The best first."""
    controls: tuple[Entry, ...] = field(repr=False)
    apfd: Mapping[str, Any] = field(repr=False)
    recommended: str | None
    recommendation: tuple[str, ...] = field(repr=False)
    suites: tuple[Mapping[str, Any], ...] = field(repr=False)
    """What each found, its controls, and each criterion's value."""
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return to_json_dict({"format": 1, **vars(self)})

    def _outline(self) -> Summary:
        def line(entry: Entry, apfd: float | None, *rest: str) -> list[str]:
            taus = (with_interval(**entry[target]) for target in TARGETS)
            return [entry["label"], *taus, "" if apfd is None else f"{apfd:.2f}", *rest]

        lines = [
            line(
                c, c["apfd"], ", ".join(kind for kind, junk in c["inflation"].items() if junk["inflates"]), c["verdict"]
            )
            for c in self.criteria
        ]
        lines += [line(c, self.apfd["gini"] if "gini" in c["label"] else None, "", "control") for c in self.controls]
        titles = ["criterion", "failures", "kinds of failure", "APFD", "inflated by", "verdict"]
        subtitle = (
            f"{format_count(len(self.suites), 'suite')} of {self.size:,}, drawn from {format_count(self.inputs, 'input')} "
            f"with {format_count(self.failures, 'failure')}"
        )
        table = Section("The criteria", [_LEAD], titles, lines, [1, 2, 3])
        sections = [table, Section("Recommendation", self.recommendation)]
        return Summary(f"Audit of {self.model}", subtitle, sections, self.warnings)

    def _shown(self) -> Presentation:
        entries = [*self.criteria, *self.controls]
        names = {"failures": "failures", "kinds": "kinds of failure", "beyond": "both, beyond counting inputs"}
        series = {name: {e["label"]: list(e[key].values()) for e in entries} for key, name in names.items()}
        taus = plates.intervals("Kendall's tau", [e["label"] for e in entries], series, (-1, -0.5, 0, 0.5, 1))
        tiles = {(c["label"], kind): _tile(junk) for c in self.criteria for kind, junk in c["inflation"].items()}
        rows, kinds = (list(dict.fromkeys(key[at] for key in tiles)) for at in (0, 1))
        caption = (
            "Left: how each criterion, and each control, follows failures. Right: what filling up half a suite with "
            f"junk earns, as a share of what fresh inputs earn. From {INFLATED:.0%} it inflates. Where fresh inputs "
            "earn nothing, 'up' marks junk that does."
        )
        figure = Figure("audit", "The evidence", caption, plates=[taus, plates.matrix("Junk", rows, kinds, tiles)])
        return Presentation(figures=[figure], tables={"suites": self.suites})

    def _page(self) -> str:
        outline = self._outline()
        head = Summary(outline.title, outline.subtitle, outline.sections[::-1], outline.warnings)
        return study_page("audit", head, self._shown().figures)

    def _repr_html_(self) -> str:
        return framed(self._page())


def _tile(junk: Entry) -> Tile:
    if (ratio := junk["ratio"]) is None:
        return Tile(-1 if junk["inflates"] else None, "up" if junk["inflates"] else "n/a", strong=junk["inflates"])
    return Tile(-min(1, max(0, ratio)), f"{ratio:.0%}" if abs(ratio) < 10 else f"{ratio:.0f}x", strong=junk["inflates"])
