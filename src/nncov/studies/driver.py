"""`study`."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nncov.config.options import Progress
from nncov.errors import NncovError, UsageError, format_count, format_list, suggest_choice
from nncov.io.cluster import ClusterConfig
from nncov.io.files import PathLike, check_document, write_text
from nncov.io.storage import report_damage
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.pages import write_page
from nncov.reports.summary import Section, Summary
from nncov.reports.text import format_json
from nncov.results import BaseResult, data_frame, notebook_html, to_json_dict
from nncov.studies import depth, depth_figures
from nncov.studies.dong import analyses, grid
from nncov.studies.folder import TABLE, StudyFolder
from nncov.studies.plan import Plan, make_plan
from nncov.studies.presentation import Presentation
from nncov.studies.smoke import write_smoke_data
from nncov.studies.statistics import check_choices
from nncov.studies.table import KEY_LENGTH, Row, read_table, squared, write_table
from nncov.studies.tasks import Record, Task, outstanding, run_tasks
from nncov.studies.yuan import faults, guides, orderings, variety

if TYPE_CHECKING:
    import pandas as pd

TABLE_SECONDS = 15.0


@dataclass(frozen=True)
class Kind:
    title: str
    tasks: Callable[[Plan], list[Task]]
    present: Callable[[Sequence[Row], str], Presentation]
    """From the rows alone, and a method of correlation."""
    column: str
    """One that only this study's table has."""


STUDIES = {
    "depth": Kind("Coverage against depth", depth.tasks, lambda rows, _: depth_figures.present(rows), "sweep"),
    "diversity": Kind("Coverage against diversity", variety.tasks, orderings.present_diversity, "sources"),
    "faults": Kind("Coverage against faults", faults.tasks, lambda rows, _: orderings.present_faults(rows), "wrong"),
    "fuzzing": Kind("Coverage as a fuzzer's guide", guides.tasks, lambda rows, _: guides.present(rows), "guide"),
    "correlation": Kind("Coverage against robustness", grid.tasks, analyses.present, "variant"),
}


@dataclass(frozen=True, eq=False)
class Study(BaseResult):
    name: str
    rows: tuple[dict[str, Any], ...] = field(repr=False)
    """The tidy table. None marks what does not apply, or is undefined."""
    failures: Mapping[str, str]
    """The error of each task that failed."""
    scale: str = field(repr=False)
    warnings: tuple[str, ...]
    method: str = field(repr=False)

    @property
    def tables(self) -> Mapping[str, Sequence[Row]]:
        """What is derived from the rows, by the name of its CSV file."""
        return self._presentation.tables

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        keys = ("name", "rows", "tables", "method", "failures", "scale", "warnings")
        return to_json_dict({"format": 1, **{key: getattr(self, key) for key in keys}})

    def to_frame(self) -> "pd.DataFrame":
        """Return the tidy table, with a row for each measured value."""
        return data_frame(list(self.rows))

    @cached_property
    def _presentation(self) -> Presentation:
        return STUDIES[self.name].present(self.rows, self.method) if self.rows else Presentation()

    def _outline(self) -> Summary:
        failed = Section("Failed tasks", [f"{name}: {error}" for name, error in self.failures.items()])
        models = format_count(len({(row["model"], row.get("variant") or "base") for row in self.rows}), "model")
        sections = [*self._presentation.sections, Section("Scale", [self.scale] * bool(self.scale)), failed]
        subtitle = f"{models}, {format_count(len(self.rows), 'value')}"
        return Summary(STUDIES[self.name].title, subtitle, sections, self.warnings)

    def _page(self) -> str:
        return self._presentation.render_page("study", self._outline())


@notebook_html.register
def _study_html(result: Study) -> str:
    return wrap_in_frame(result._page())


def study(
    name: str,
    out: PathLike,
    *,
    preset: str = "cpu",
    data: PathLike | None = None,
    plan: PathLike | Mapping[str, Any] | None = None,
    only: str | Sequence[str] | None = None,
    redraw: bool = False,
    method: str = "kendall",
    html: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Study:
    """Run a study into the folder `out`. Only the tasks that it, or just its results.csv, does not hold are run.

    `data` is the folder of the public data that presets other than 'smoke' need. `plan` is a TOML file, or a dict
    like one, with your own data, models and parameters. `only` picks models by name, family or data. With `redraw`
    nothing is run: the analyses and figures are made from results.csv.
    """
    if name not in STUDIES:
        raise UsageError(f"Unknown study '{name}'. {suggest_choice(name, STUDIES)}")
    check_choices(method, "holm")
    where = ClusterConfig(workers, scheduler)
    if html is not None:
        check_document(html)
    if redraw:
        result = Study(name, _stored_rows(name, Path(out) / TABLE), {}, "", (), method)
        with report_damage("study table", Path(out) / TABLE):
            result._outline()
    else:
        folder = StudyFolder(Path(out))
        # Workers on other machines have to see the smoke preset's digits too.
        place = Path(out).absolute().parent if scheduler and preset == "smoke" else None
        with tempfile.TemporaryDirectory(prefix=".nncov-", dir=place if place and place.is_dir() else None) as scratch:
            if preset == "smoke":
                data = write_smoke_data(Path(scratch))
            chosen = make_plan(name, preset, None if data is None else Path(data), plan)
            chosen = chosen.only([only] if isinstance(only, str) else only) if only else chosen
            sitting = _Sitting(name, chosen, folder, bool(only))
            failures = sitting.run(device, progress, where)
        rows = squared(row for _, own in sitting.rows() for row in own)
        result = Study(name, tuple(rows), failures, chosen.scale, tuple(sitting.warnings()), method)
        write_text(Path(out) / "results.json", format_json(result.to_dict()))
    result._presentation.write(Path(out))
    write_page(result._page, html, out)
    return result


class _Sitting:
    """One run of a study's outstanding tasks, which keeps the table up to date."""

    def __init__(self, name: str, plan: Plan, folder: StudyFolder, partly: bool) -> None:
        self._tasks, self._folder = STUDIES[name].tasks(plan), folder
        if folder.table:
            _check_table(name, folder.path / TABLE, folder.table)
        folder.adopt({"study": name, **plan.identities()}, None if partly else [task.key for task in self._tasks])
        self._records: dict[str, Record] = {task.key: folder.record(task.key) for task in self._tasks}
        self._waiting = outstanding(self._tasks, folder)
        names = {model["name"] for model in plan.models}
        self._others = [(key, rows) for key, rows in folder.table.items() if partly and rows[0]["model"] not in names]
        self._ours = {task.key[:KEY_LENGTH] for task in self._tasks}
        used = {need.key for task in self._tasks if "result" in self._records[task.key] for need in task.needs}
        self._remade = [task.name for task in self._waiting if task.key in used]

    def run(self, device: str | None, progress: Progress | None, where: ClusterConfig) -> dict[str, str]:
        failures, due = {}, time.monotonic() + TABLE_SECONDS
        for task, record in run_tasks(self._waiting, self._folder, device, progress, where):
            self._records[task.key] = record
            if "error" in record:
                failures[task.name] = record["error"]
            if time.monotonic() > due:
                write_table(self._folder.path / TABLE, self.rows())
                due = time.monotonic() + TABLE_SECONDS
        write_table(self._folder.path / TABLE, self.rows())
        return {task.name: failures[task.name] for task in self._waiting if task.name in failures}

    def rows(self) -> list[tuple[str, Sequence[Row]]]:
        own = [
            (task.key, [{**task.about, **row, **task.about} for row in found["rows"]]) for task, found in self._done()
        ]
        return [*((key, rows) for key, rows in self._others if key not in self._ours), *own]

    def warnings(self) -> Iterator[str]:
        if self._remade:
            yield (
                f"Done again, because their files are not here: {format_list(self._remade)}. On another device or number "
                "of threads they come out differently, so old and new rows may be of slightly different models."
            )
        yield from (f"{task.name}: {text}" for task, found in self._done() for text in found["warnings"])

    def _done(self) -> list[tuple[Task, Record]]:
        return [(task, record["result"]) for task in self._tasks if "result" in (record := self._records[task.key])]


def _stored_rows(name: str, path: Path) -> tuple[dict[str, Any], ...]:
    if not (table := read_table(path)):
        raise NncovError(f"{path} is missing, or holds no finished task. Run the study first, or check --out.")
    _check_table(name, path, table)
    return tuple(squared(row for rows in table.values() for row in rows))


def _check_table(name: str, path: Path, table: Mapping[str, Sequence[Row]]) -> None:
    if STUDIES[name].column not in next(iter(table.values()))[0]:
        raise NncovError(f"{path} is not a table of the {name} study, and is kept. Check the name, and --out.")
