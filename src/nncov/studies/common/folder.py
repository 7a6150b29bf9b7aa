"""Reads and writes a study's folder. The stored word for a job is "task".

    study.json        the settings that the folder was made with
    results.csv       a row for each value, stamped with the job that measured it
    tasks/KEY.json    each job's result or error
    files/KEY.*       the weights, examples and profiles that jobs hand to each other

Every file is written atomically. results.csv alone is enough to say which jobs are done.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nncov.data.cells import typed_column
from nncov.data.formats.registry import read_table_file
from nncov.errors import NncovError, option
from nncov.findings.folder import check_folder_unused
from nncov.io.checkpoint import compare_settings, require_same_work
from nncov.io.files import read_text, remove_abandoned, write_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.spreadsheet import format_csv
from nncov.io.storage import damaged_file_error
from nncov.results import to_json_dict
from nncov.version import __version__

Row = Mapping[str, Any]

MANIFEST_NAME = "study.json"
TABLE_NAME = "results.csv"
SHORT_KEY_LENGTH = 12
"""The table holds only this much of each job's key."""

# A row's stamp holds the format, the job's short key, and the number of rows that the job has.
_STAMP = re.compile(rf"v(?P<format>\d{{1,4}})-(?P<key>[0-9a-f]{{{SHORT_KEY_LENGTH}}})-(?P<rows>\d{{1,9}})")
# These columns stay text even if a name looks like a number.
_TEXT_COLUMNS = ("task", "model", "family", "data", "layer", "criterion", "metric", "guide", "suite")


class StudyManifest(BaseModel):
    """This is the schema of study.json, after the keys `format` and `version`."""

    settings: dict[str, Any]


class JobRecord(BaseModel):
    """This is the schema of tasks/KEY.json, after the keys `format` and `version`. It is empty until a job has run."""

    name: str | None = None
    result: dict[str, Any] | None = None
    error: str | None = None
    seconds: float | None = None


class StudyFolder:
    """A study's output folder. Opening one refuses a folder that holds something else, and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = read_table(path / TABLE_NAME)
        """The rows that the table held when the folder was opened, by each job's short key."""
        self._settings: dict[str, Any] = {}
        if (path / MANIFEST_NAME).exists():
            self._settings = _read_manifest(path).settings
        elif not self.table:
            check_folder_unused(path)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the table when the folder is sent to a worker. Its jobs have records by then."""
        return {**vars(self), "table": {}}

    def start(self, settings: Mapping[str, Any], job_keys: Iterable[str] | None) -> None:
        """Check that the folder holds the same work, and get it ready for more.

        Settings may be added, such as another model, but none may change. A table that came without settings must
        hold one of `job_keys`, unless that is None.
        """
        shared_settings = {key: value for key, value in self._settings.items() if key in settings}
        differences: list[str] = [*compare_settings(shared_settings, settings, nouns={key: key for key in settings})]
        has_only_table = bool(self.table) and not self._settings
        if has_only_table and job_keys is not None and self.table.keys().isdisjoint(map(short_key, job_keys)):
            differences.append("every task of its table")
        require_same_work(self.path, differences, f"give another {option('out')}")
        self._settings = {**self._settings, **settings}
        _write_json(self.path / MANIFEST_NAME, StudyManifest(settings=self._settings))
        self._remove_partial_records()
        self._copy_table_to_records()

    def read_record(self, key: str) -> JobRecord:
        """Return a job's record, or the one that was copied from the table if that alone has a result."""
        record = _read_record(self._record_path(key))
        if record.result is not None:
            return record
        record_from_table = _read_record(self._record_path(short_key(key)))
        return record if record_from_table.result is None else record_from_table

    def write_record(self, key: str, record: JobRecord) -> None:
        _write_json(self._record_path(key), record)

    def file_path(self, key: str, suffix: str) -> Path:
        """Return the path of the file that a job makes."""
        return self.path / "files" / f"{key}{suffix}"

    def _record_path(self, key: str) -> Path:
        return self.path / "tasks" / f"{key}.json"

    def _remove_partial_records(self) -> None:
        """Remove what a killed process left beside records. Writing a record does that, but none is written twice."""
        for partial in (self.path / "tasks").glob(".*.json.*.partial"):
            record_name = partial.name.removeprefix(".").rsplit(".", 2)[0]
            remove_abandoned(partial.with_name(record_name))

    def _copy_table_to_records(self) -> None:
        """Give a record to each job that only the table holds, before the table is rewritten for other models."""
        paths = (self.path / "tasks").glob("*.json")
        finished = {short_key(path.name) for path in paths if _read_record(path).result is not None}
        for key in self.table.keys() - finished:
            self.write_record(key, JobRecord(result={"rows": self.table[key], "warnings": []}))


def short_key(key: str) -> str:
    return key[:SHORT_KEY_LENGTH]


def align_columns(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Give every row the same columns, with None for a missing value and `value` last."""
    columns = [*dict.fromkeys(key for row in rows for key in row if key != "value"), "value"]
    return [{key: row.get(key) for key in columns} for row in rows]


def write_table(path: Path, rows_by_job: Sequence[tuple[str, Sequence[Row]]]) -> None:
    """Write results.csv from pairs of a job's key and its rows."""
    rows: list[Row] = []
    stamps = []
    for key, job_rows in rows_by_job:
        rows += job_rows
        stamps += [f"v{FORMATS['study']}-{short_key(key)}-{len(job_rows)}"] * len(job_rows)
    stamped_rows = [{**row, "task": stamp} for row, stamp in zip(align_columns(rows), stamps, strict=True)]
    write_text(path, format_csv(stamped_rows) if stamped_rows else "")


def read_table(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each job that has all of them, by its short key. A table without stamps has no jobs."""
    table = {}
    for (key, count), rows in _read_stamped_rows(path).items():
        if len(rows) == count:
            table[key] = rows
        elif len(rows) % count == 0:
            # Tables from several machines may be joined, and then hold a job more than once.
            distinct_rows = list({tuple(row.items()): row for row in rows}.values())
            if len(distinct_rows) >= count:
                table[key] = distinct_rows[:count]
    return table


def _read_stamped_rows(path: Path) -> dict[tuple[str, int], list[Row]]:
    """Group the rows of results.csv by the short key and the number of rows in their stamps."""
    if not path.is_file() or not path.stat().st_size:
        return {}
    table = read_table_file(path, ["task"])
    table = replace(table, columns={name.lower(): cells for name, cells in table.columns.items()})
    if "task" not in table.columns:
        return {}
    for name in ("model", "value"):
        if name not in table.columns:
            raise NncovError(
                f"{path} has no column '{name}', and is kept. Restore it, or give another {option('out')}."
            )
    columns = {
        name: cells if name in _TEXT_COLUMNS else typed_column(table, name) for name, cells in table.columns.items()
    }
    groups: dict[tuple[str, int], list[Row]] = {}
    for index, text in enumerate(columns.pop("task")):
        stamp = _STAMP.fullmatch((text or "").lower())
        if not stamp or not int(stamp["rows"]):
            raise NncovError(f"{table.where(index)}: its task is not one that nncov wrote. Remove the row.")
        check_format({"format": stamp["format"], "version": "unknown version"}, path, "study")
        row = {name: cells[index] for name, cells in columns.items()}
        groups.setdefault((stamp["key"], int(stamp["rows"])), []).append(row)
    return groups


def _read_manifest(folder: Path) -> StudyManifest:
    try:
        values = json.loads(read_text(folder / MANIFEST_NAME))
        check_format(values, folder, "study")
        return StudyManifest.model_validate(values)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_file_error(folder, "study folder", error) from error


def _read_record(path: Path) -> JobRecord:
    """Read a record. One that is missing or damaged counts as empty, so that its job runs again."""
    try:
        return JobRecord.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return JobRecord()


def _write_json(path: Path, content: BaseModel) -> None:
    values = {"format": FORMATS["study"], "version": __version__}
    values |= {key: value for key, value in content if value is not None}
    write_text(path, json.dumps(to_json_dict(values), allow_nan=False) + "\n")
