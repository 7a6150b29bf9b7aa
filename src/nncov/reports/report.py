"""`report` and `diff`: gates on stored results, and the documents that show them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from nncov.io.files import PathLike, check_document, write_text
from nncov.io.storage import report_damage
from nncov.reports.junit import as_junit
from nncov.reports.markdown import as_markdown
from nncov.reports.notebook import framed
from nncov.reports.pages import diff_page, run_page
from nncov.reports.summaries import diff_summary, run_summary
from nncov.reports.summary import Summary
from nncov.reports.text import json_text
from nncov.runs.comparison import Diff, compare, drop_gates
from nncov.runs.gates import ACCURACY, Gate, Limits, fail_under_gates
from nncov.runs.per_class import by_class
from nncov.runs.run import Run, as_run


@dataclass(frozen=True)
class Report:
    """What `report` returns. A notebook shows it as the whole HTML report."""

    run: Run
    gates: tuple[Gate, ...]

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    def to_dict(self) -> dict[str, Any]:
        """The run with its classes and gates, as `--json` writes it."""
        with _interpreting(self):
            classes, gates = ([item.to_dict() for item in items] for items in (by_class(self.run), self.gates))
            return {**self.run.to_dict(), "classes": classes, "gates": gates, "passed": self.passed}

    def _repr_html_(self) -> str:
        return framed(run_page(self.run, self.gates))


def report(
    run: Run | PathLike,
    *,
    fail_under: Limits = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    junit: PathLike | None = None,
    json: PathLike | None = None,
    samples: bool = True,
) -> Report:
    """Check a run against gates, and write it in each form that is given a path. No model is needed.

    A failed gate raises nothing: `assert nncov.report(run, fail_under={"region": 0.8}).passed`.
    """
    loaded = as_run(run, samples)
    result = Report(loaded, fail_under_gates(loaded, fail_under))
    _write(result, {"html": html, "markdown": markdown, "junit": junit, "json": json})
    return result


def diff(
    a: Run | PathLike,
    b: Run | PathLike,
    *,
    fail_under: Limits = None,
    max_drop: Limits | float = None,
    max_new_failures: int | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    junit: PathLike | None = None,
    json: PathLike | None = None,
    samples: bool = True,
) -> Diff:
    """Compare `b` with the baseline `a`: two suites on one model, or two versions of a model on one suite.

    `fail_under` applies to `b`. `max_drop` is how far a value may fall; a bare number applies to every share.
    """
    names = " and ".join(name if isinstance(run, Run) else str(run) for name, run in (("A", a), ("B", b)))
    first, second = as_run(a, samples), as_run(b, samples)
    with report_damage("run", first._file, second._file):
        found = compare(first, second, names)
    drop = str(max_drop) if isinstance(max_drop, int | float) else max_drop
    result = replace(found, gates=drop_gates(found, fail_under, drop, max_new_failures))
    _write(result, {"html": html, "markdown": markdown, "junit": junit, "json": json})
    return result


def outline(result: Report | Diff) -> Summary:
    with _interpreting(result):
        return diff_summary(result) if isinstance(result, Diff) else run_summary(result.run, result.gates)


def documents(result: Report | Diff, forms: Iterable[str]) -> dict[str, str]:
    run = result.b if isinstance(result, Diff) else result.run
    values = {ACCURACY: run.accuracy, **{criterion.label: criterion.value for criterion in run.criteria}}
    makers: dict[str, Callable[[], str]] = {
        "html": lambda: diff_page(result) if isinstance(result, Diff) else run_page(run, result.gates),
        "markdown": lambda: as_markdown(outline(result)),
        "junit": lambda: as_junit(outline(result), values, result.gates),
        "json": lambda: json_text(result.to_dict()),
    }
    wanted = {form: makers[form] for form in forms}
    with _interpreting(result):
        return {form: make() for form, make in wanted.items()}


def _interpreting(result: Report | Diff) -> AbstractContextManager[None]:
    """A criterion's details and state have no fixed form, so they cannot be checked as a run is loaded."""
    runs = (result.a, result.b) if isinstance(result, Diff) else (result.run,)
    return report_damage("run", *(run._file for run in runs))


def _write(result: Report | Diff, paths: dict[str, PathLike | None]) -> None:
    wanted = {form: path for form, path in paths.items() if path is not None}
    for path in wanted.values():
        check_document(path)
    for form, text in documents(result, wanted).items():
        write_text(wanted[form], text)
