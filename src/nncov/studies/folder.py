"""A study's folder: its settings, a file for each task's result, and the files that tasks make."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, format_list
from nncov.findings.folder import check_folder_unused
from nncov.io.files import read_text, write_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.scratch import remove_abandoned
from nncov.io.storage import damaged_file_error
from nncov.results import to_json_value
from nncov.studies.table import KEY_LENGTH, read_table
from nncov.version import __version__

MANIFEST, TABLE = "study.json", "results.csv"


class StudyFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a folder that holds something else."""
        self.path, self._settings = path, {}
        self.table = read_table(path / TABLE)
        """The rows that its table held when it was opened, by the start of each task's key."""
        if not (path / MANIFEST).exists():
            if not self.table:
                check_folder_unused(path)
            return
        try:
            manifest = json.loads(read_text(path / MANIFEST))
            check_format(manifest, path, "study")
            self._settings = dict(manifest["settings"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged_file_error(path, "study folder", error) from error

    def __getstate__(self) -> dict[str, Any]:
        """Workers get the path. The table's tasks have files by then."""
        return {**vars(self), "table": {}}

    def adopt(self, settings: Mapping[str, Any], keys: Iterable[str] | None = None) -> None:
        """Settings may be added, such as another model, but none may change.

        A table that came without settings must hold one of the tasks with these `keys`.
        """
        other = [key for key, value in settings.items() if self._settings.get(key, value) != value]
        if self.table and not self._settings and keys is not None:
            other = [] if any(key[:KEY_LENGTH] in self.table for key in keys) else ["every task of its table"]
        if other:
            raise NncovError(
                f"{self.path} was made with other settings, and is kept: it differs in {format_list(other, 8)}. "
                "Use the same, or another --out."
            )
        self._settings = {**self._settings, **settings}
        self._write(self.path / MANIFEST, {"settings": self._settings})
        # A finished task's file is not written again, which would remove what a kill left beside it.
        for left in (self.path / "tasks").glob(".*.json.*.partial"):
            remove_abandoned(left.with_name(left.name[1:].rsplit(".", 2)[0]))
        # The table is about to be rewritten, perhaps for fewer models.
        known = {file.name[:KEY_LENGTH] for file in (self.path / "tasks").glob("*.json") if "result" in _read(file)}
        for key in self.table.keys() - known:
            self.keep(key, {"result": {"rows": self.table[key], "warnings": []}})

    def record(self, key: str) -> dict[str, Any]:
        """Empty if the task has not run, or its file is damaged: it is then run again."""
        own = _read(self.path / "tasks" / f"{key}.json")
        return own if "result" in own else _read(self.path / "tasks" / f"{key[:KEY_LENGTH]}.json") or own

    def keep(self, key: str, record: Mapping[str, Any]) -> None:
        self._write(self.path / "tasks" / f"{key}.json", record)

    def file(self, key: str, suffix: str) -> Path:
        return self.path / "files" / f"{key}{suffix}"

    @staticmethod
    def _write(path: Path, values: Mapping[str, Any]) -> None:
        head = {"format": FORMATS["study"], "version": __version__}
        write_text(path, json.dumps(to_json_value({**head, **values}), allow_nan=False) + "\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
