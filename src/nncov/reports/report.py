"""The result of `report`, and the documents that show it or a diff."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nncov.diagnosis.results import Diagnosis
from nncov.io.storage import report_damage
from nncov.reports.diagnosis_page import diagnosis_page
from nncov.reports.diagnosis_summary import diagnosis_summary
from nncov.reports.junit import as_junit
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.pages import diff_page, run_page
from nncov.reports.summaries import diff_summary, run_summary
from nncov.reports.summary import Summary, as_markdown
from nncov.reports.text import format_json
from nncov.results import Assumption, BaseResult, notebook_html
from nncov.runs.comparison import Diff
from nncov.runs.gates import ACCURACY, Gate
from nncov.runs.per_class import by_class
from nncov.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Report(BaseResult):
    """A report is a run together with the outcome of its gates. A notebook shows it as the full HTML report."""

    run: Run
    gates: tuple[Gate, ...]

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.run.warnings

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return self.run.assumptions

    def to_dict(self) -> dict[str, Any]:
        """Return the run with its classes and gates, as `--json` writes it."""
        with _blame_damaged_files(self):
            values = self.run.to_dict()
            # A diagnosis lists its classes itself, with more figures.
            if not isinstance(self.run, Diagnosis):
                values["classes"] = [row.to_dict() for row in by_class(self.run)]
            return values | {"gates": [gate.to_dict() for gate in self.gates], "passed": self.passed}

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each criterion of the run."""
        return self.run.to_frame()


@notebook_html.register
def report_html(report: Report) -> str:
    return wrap_in_frame(_render_html(report))


def summarize(result: Report | Diff) -> Summary:
    """Return the short form of a result, which terminals, Markdown and JUnit show."""
    with _blame_damaged_files(result):
        if isinstance(result, Diff):
            return diff_summary(result)
        if isinstance(result.run, Diagnosis):
            return diagnosis_summary(result.run, result.gates)
        return run_summary(result.run, result.gates)


def render_documents(result: Report | Diff, formats: Iterable[str]) -> dict[str, str]:
    """Return the text of each of `formats`, which are "html", "markdown", "junit" and "json"."""
    run = result.b if isinstance(result, Diff) else result.run
    values = {**(run.metrics or {ACCURACY: None}), **{criterion.label: criterion.value for criterion in run.criteria}}
    renderers: dict[str, Callable[[], str]] = {
        "html": lambda: _render_html(result),
        "markdown": lambda: as_markdown(summarize(result)),
        "junit": lambda: as_junit(summarize(result), values, result.gates),
        "json": lambda: format_json(result.to_dict()),
    }
    wanted = {name: renderers[name] for name in formats}
    with _blame_damaged_files(result):
        return {name: render() for name, render in wanted.items()}


def _render_html(result: Report | Diff) -> str:
    if isinstance(result, Diff):
        return diff_page(result)
    if isinstance(result.run, Diagnosis):
        return diagnosis_page(result.run, result.gates)
    return run_page(result.run, result.gates)


def _blame_damaged_files(result: Report | Diff) -> AbstractContextManager[None]:
    """Report an error inside the block as damage to the run files.

    A criterion's details and state have no fixed form, so they cannot be checked while a run is loaded.
    """
    runs = (result.a, result.b) if isinstance(result, Diff) else (result.run,)
    return report_damage("run", *(run._file for run in runs))
