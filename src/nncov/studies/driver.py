"""`study`."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nncov.data.digits import write_digits
from nncov.errors import UsageError, counted, suggest
from nncov.files import PathLike, check_document, write_text
from nncov.reports.notebook import framed
from nncov.reports.outline import Outline, Section
from nncov.reports.pages import figure_svg, study_page, write_page
from nncov.reports.wording import json_text
from nncov.results import strict_dict
from nncov.runs.options import Progress
from nncov.spreadsheet import as_csv
from nncov.studies import depth, depth_figures
from nncov.studies.folder import StudyFolder
from nncov.studies.plan import make_plan
from nncov.studies.tasks import run_tasks

# How each makes its tasks, and shows their rows.
STUDIES = {"depth": ("Coverage against depth", depth.tasks, depth_figures.table, depth_figures.figures)}


@dataclass(frozen=True, eq=False)
class Study:
    name: str
    rows: tuple[dict[str, Any], ...] = field(repr=False)
    """The tidy table. None marks what does not apply, or is undefined."""
    failures: Mapping[str, str]
    """The error of each task that failed."""
    scale: str = field(repr=False)
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return strict_dict({"format": 1, **vars(self)})

    def _outline(self) -> Outline:
        title, _, table, _ = STUDIES[self.name]
        failed = Section("Failed tasks", [f"{name}: {error}" for name, error in self.failures.items()])
        models = counted(len({row["model"] for row in self.rows}), "model")
        sections = [
            table(self.rows) if self.rows else Section(),
            Section("Scale", [self.scale] * bool(self.scale)),
            failed,
        ]
        return Outline(title, f"{models}, {counted(len(self.rows), 'value')}", sections, self.warnings)

    def _page(self) -> str:
        return study_page(self._outline(), STUDIES[self.name][3](self.rows))

    def _repr_html_(self) -> str:
        return framed(self._page())


def study(
    name: str,
    out: PathLike,
    *,
    preset: str = "cpu",
    data: PathLike | None = None,
    plan: PathLike | Mapping[str, Any] | None = None,
    html: PathLike | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Study:
    """Run a study into the folder `out`. Only the tasks that it does not hold yet are run.

    `data` is the folder of the public data that presets other than 'smoke' need. `plan` is a TOML file, or a dict
    like one, with your own data, models and parameters.
    """
    if name not in STUDIES:
        raise UsageError(f"Unknown study '{name}'. {suggest(name, STUDIES)}")
    if html is not None:
        check_document(html)
    folder = StudyFolder(Path(out))
    with tempfile.TemporaryDirectory() as scratch:
        if preset == "smoke":
            data = write_digits(Path(scratch), enlarge=4)
        chosen = make_plan(name, preset, None if data is None else Path(data), plan)
        tasks = STUDIES[name][1](chosen)
        folder.adopt({"study": name, **chosen.identities()})
        records = run_tasks(tasks, folder, device, progress)
    results = {task.name: records[task]["result"] for task in tasks if "result" in records[task]}
    rows = [row for result in results.values() for row in result["rows"]]
    columns = [*dict.fromkeys(key for row in rows for key in row if key != "value"), "value"]
    result = Study(
        name,
        tuple({key: row.get(key) for key in columns} for row in rows),
        {task.name: record["error"] for task, record in records.items() if "error" in record},
        chosen.scale,
        tuple(f"{task}: {text}" for task, each in results.items() for text in each["warnings"]),
    )
    _write(result, folder.path)
    write_page(result._page, html, out)
    return result


def _write(result: Study, folder: Path) -> None:
    write_text(folder / "results.json", json_text(result.to_dict()))
    write_text(folder / "results.csv", as_csv(result.rows) if result.rows else "")
    for figure in STUDIES[result.name][3](result.rows):
        write_text(folder / "figures" / f"{figure.name}.svg", figure_svg(figure))


def own_plan(
    models: Sequence[str], weights: Sequence[PathLike], data: Mapping[str, Any], seed: int | None
) -> dict[str, Any]:
    """The plan that the flags for models and data stand for."""
    if len(weights) not in (0, len(models)):
        raise UsageError(f"There are {len(weights)} --weights for {len(models)} --model. Give one for each, in order.")
    if not (models and data.get("train") and data.get("test")):
        raise UsageError("Your own models need --model, --train and --test together.")
    entries = [
        {
            "name": f"{model} ({Path(own).name})" if models.count(model) > 1 and own else model,
            "model": model,
            "weights": own or None,
        }
        for model, own in zip(models, weights or [""] * len(models), strict=True)
    ]
    return {"data": {"yours": data}, "models": entries, **({} if seed is None else {"seed": seed})}
