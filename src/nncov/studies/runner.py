"""Runs a study: it loads the plan, runs the jobs that the folder lacks, and writes the tables and the report."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nncov.config.options import Progress
from nncov.config.study_options import StudyDataOptions, StudyOptions
from nncov.data.digits import write_digits
from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.io.cluster import ClusterConfig
from nncov.io.files import write_text
from nncov.io.spreadsheet import format_csv
from nncov.io.storage import report_damage
from nncov.reports.pages import write_page
from nncov.reports.text import format_json
from nncov.results import warnings_from_json
from nncov.studies.common.folder import TABLE_NAME, Row, StudyFolder, align_columns, read_table, short_key, write_table
from nncov.studies.common.jobs import Job, JobResult, find_pending_jobs, run_jobs
from nncov.studies.common.plan import PlanLike, StudyPlan
from nncov.studies.common.statistics import METHODS, parse_choice
from nncov.studies.registry import StudyDefinition, find_study
from nncov.studies.result import Study

SECONDS_BETWEEN_TABLE_SAVES = 15.0

_NOUNS = ("film", "plot", "cast", "score", "ending", "script", "pace", "camera work")
_ADVERBS = ("rather", "very", "oddly", "mostly", "truly", "often")
_ADJECTIVES_BY_LABEL = (
    ("dull", "clumsy", "flat", "tiresome", "shallow"),
    ("moving", "clever", "warm", "gripping", "fresh"),
)


def run_study(options: StudyOptions) -> Study:
    """Run a study into its folder, or with `redraw` only derive the analyses and figures from its table."""
    definition = find_study(options.name)
    method = parse_choice("method", options.method, METHODS)
    cluster = ClusterConfig(options.workers, options.scheduler)
    user_plan = _choose_user_plan(options)
    out = Path(options.out)
    if options.redraw:
        study = _read_study(definition, out / TABLE_NAME, method)
    else:
        folder = StudyFolder(out)
        with _preset_data_folder(options) as data_folder:
            plan = definition.load_plan(options.preset, data_folder, user_plan)
            if options.only:
                plan = plan.select_models(options.only)
            runner = _StudyRunner(definition, plan, folder, is_partial=bool(options.only))
            failures = runner.run(options.device, options.progress, cluster)
        rows = align_columns([row for _, job_rows in runner.rows_by_job() for row in job_rows])
        study = Study(definition.name, tuple(rows), failures, plan.scale, tuple(runner.warnings()), method)
        write_text(out / "results.json", format_json(study.to_dict()))
    study._presentation.write(out)
    write_page(study._page, None, out)
    return study


class _StudyRunner:
    """Runs the jobs that a study's folder lacks, and keeps its table up to date.

    With `is_partial`, the plan has only some of the models, and the rows of the others stay in the table.
    """

    def __init__(
        self, definition: StudyDefinition, plan: StudyPlan[Any], folder: StudyFolder, is_partial: bool
    ) -> None:
        self._folder = folder
        self._jobs = definition.build_jobs(plan)
        keys = [job.key for job in self._jobs]
        if folder.table:
            _require_table_of(definition, folder.path / TABLE_NAME, folder.table)
        folder.start({"study": definition.name, **plan.fixed_settings()}, None if is_partial else keys)
        self._records = {key: folder.read_record(key) for key in keys}
        self._pending = find_pending_jobs(self._jobs, folder)

        self._rows_of_other_models: list[tuple[str, Sequence[Row]]] = []
        if is_partial:
            model_names = {model.name for model in plan.models}
            short_keys = set(map(short_key, keys))
            for key, rows in folder.table.items():
                if key not in short_keys and rows[0]["model"] not in model_names:
                    self._rows_of_other_models.append((key, rows))

        used_keys = {dependency.key for job, _ in self._finished_jobs() for dependency in job.dependencies}
        self._repeated_names = [job.name for job in self._pending if job.key in used_keys]

    def run(self, device: Any, progress: Progress | None, cluster: ClusterConfig) -> dict[str, str]:
        """Run the pending jobs, and return the error of each that failed, by its name."""
        table_path = self._folder.path / TABLE_NAME
        next_save = time.monotonic() + SECONDS_BETWEEN_TABLE_SAVES
        for job, record in run_jobs(self._pending, self._folder, device, progress, cluster):
            self._records[job.key] = record
            if time.monotonic() > next_save:
                write_table(table_path, self.rows_by_job())
                next_save = time.monotonic() + SECONDS_BETWEEN_TABLE_SAVES
        write_table(table_path, self.rows_by_job())
        errors = [(job.name, self._records[job.key].error) for job in self._pending]
        return {name: error for name, error in errors if error is not None}

    def rows_by_job(self) -> list[tuple[str, Sequence[Row]]]:
        """Return the key and the rows of each finished job."""
        pairs = list(self._rows_of_other_models)
        for job, result in self._finished_jobs():
            # The labels come first among the columns, and replace those of a row that was read from the table.
            pairs.append((job.key, [{**job.row_labels, **row, **job.row_labels} for row in result["rows"]]))
        return pairs

    def warnings(self) -> Iterator[ResultWarning]:
        if self._repeated_names:
            yield ResultWarning(
                "tasks-repeated",
                f"These tasks ran again, because their files are not here: {format_list(self._repeated_names)}. On "
                "another device or number of threads they come out differently, so old and new rows may be of "
                "slightly different models.",
            )
        for job, result in self._finished_jobs():
            for warning in warnings_from_json(result):
                yield warning.prefixed(f"{job.name}: ")

    def _finished_jobs(self) -> Iterator[tuple[Job, JobResult]]:
        for job in self._jobs:
            result = self._records[job.key].result
            if result is not None:
                yield job, result


def _choose_user_plan(options: StudyOptions) -> PlanLike:
    """Return the user's plan, or else the plan that the options for models, data and criteria stand for."""
    keywords = options.keywords()
    plan: dict[str, Any] = {name: keywords[name] for name in ("seed", "extra_criteria", "metrics") if name in keywords}
    for name in ("extra_criteria", "metrics"):
        if isinstance(plan.get(name), str):
            plan[name] = [plan[name]]
    data = options.keywords(StudyDataOptions)
    has_user_models = bool(options.models or options.model_weights or data)
    if options.plan:
        if plan or has_user_models:
            raise UsageError(
                f"With {option('plan')}, the models, data, criteria, metrics and seed belong in that plan. "
                "Leave out their options."
            )
        user_plan: PlanLike = options.plan
        return user_plan
    if has_user_models:
        plan["models"] = _list_user_models(options)
        plan["data"] = {"yours": data}
    return plan


def _list_user_models(options: StudyOptions) -> list[dict[str, Any]]:
    """Return the [[models]] of a plan for the models and weights among the options."""
    specs = options.models or []
    weights = options.model_weights or []
    if len(weights) not in (0, len(specs)):
        raise UsageError(
            f"{option('model_weights')} has {len(weights)} files, and {option('models')} has {len(specs)} models. "
            "Give one file for each model, in order."
        )
    if not specs or options.train is None or options.test is None:
        raise UsageError(f"Your own models need {option('models')}, {option('train')} and {option('test')} together.")
    entries: list[dict[str, Any]] = [{"name": spec, "model": spec} for spec in specs]
    for entry, path in zip(entries, weights, strict=False):
        entry["weights"] = path
        if specs.count(entry["model"]) > 1:
            entry["name"] += f" ({Path(path).name})"
    return entries


@contextmanager
def _preset_data_folder(options: StudyOptions) -> Iterator[Path | None]:
    """Give the folder that the preset's paths start from. The smoke preset's data exists only inside the block."""
    if options.preset != "smoke":
        yield None if options.data is None else Path(options.data)
        return
    # Workers on other machines have to see the data, as they see the study's folder.
    shared_folder = Path(options.out).absolute().parent
    parent = shared_folder if options.scheduler and shared_folder.is_dir() else None
    with tempfile.TemporaryDirectory(prefix=".nncov-", dir=parent) as folder:
        yield write_smoke_data(Path(folder))


def _read_study(definition: StudyDefinition, table_path: Path, method: str) -> Study:
    """Rebuild a study's result from its table alone."""
    table = read_table(table_path)
    if not table:
        raise NncovError(
            f"{table_path} is missing, or holds no finished task. Run the study first, or check {option('out')}."
        )
    _require_table_of(definition, table_path, table)
    rows = align_columns([row for job_rows in table.values() for row in job_rows])
    study = Study(definition.name, tuple(rows), {}, "", (), method)
    with report_damage("study table", table_path):
        study._summary()  # This runs the analyses, which fail on a table that was edited wrongly.
    return study


def _require_table_of(definition: StudyDefinition, path: Path, table: Mapping[str, Sequence[Row]]) -> None:
    first_row = next(iter(table.values()))[0]
    if definition.unique_column not in first_row:
        raise NncovError(
            f"{path} is not a table of the {definition.name} study, and is kept. Check the name and {option('out')}."
        )


def write_smoke_data(folder: Path) -> Path:
    """Write digits of 32 by 32 pixels and made-up one-line reviews into `folder`, and return it.

    The smoke presets use these files. Their bytes are hashed into job keys, so a change makes finished jobs run again.
    """
    rng = np.random.default_rng(0)

    def draw_clause(label: int) -> str:
        return f"the {rng.choice(_NOUNS)} is {rng.choice(_ADVERBS)} {rng.choice(_ADJECTIVES_BY_LABEL[label])}"

    for split, count in (("train", 200), ("test", 100)):
        labels = [index % 2 for index in range(count)]
        rows = [{"text": f"{draw_clause(label)} and {draw_clause(label)}", "label": label} for label in labels]
        write_text(folder / f"{split}.csv", format_csv(rows))
    return write_digits(folder, enlarge=4)
