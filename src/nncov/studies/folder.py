"""A study's folder: its settings, a file for each task's result, and the files that tasks make."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, listed
from nncov.files import read_text, write_text
from nncov.findings.folder import check_unused
from nncov.results import strict
from nncov.storage import FORMATS, check_format, damaged
from nncov.version import __version__

MANIFEST = "study.json"


class StudyFolder:
    def __init__(self, path: Path) -> None:
        """Refuses a folder that holds something else."""
        self.path, self._settings = path, {}
        if not (path / MANIFEST).exists():
            check_unused(path)
            return
        try:
            manifest = json.loads(read_text(path / MANIFEST))
            check_format(manifest, path, "study")
            self._settings = dict(manifest["settings"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged(path, "study folder", error) from error

    def adopt(self, settings: Mapping[str, Any]) -> None:
        """Settings may be added, such as another model, but none may change."""
        if other := [key for key, value in settings.items() if self._settings.get(key, value) != value]:
            raise NncovError(
                f"{self.path} was made with other settings, and is kept: it differs in {listed(other, 8)}. "
                "Use the same, or another --out."
            )
        self._settings = {**self._settings, **settings}
        self._write(self.path / MANIFEST, {"settings": self._settings})

    def record(self, key: str) -> dict[str, Any]:
        """Empty if the task has not run, or its file is damaged: it is then run again."""
        try:
            record = json.loads((self.path / "tasks" / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def keep(self, key: str, record: Mapping[str, Any]) -> None:
        self._write(self.path / "tasks" / f"{key}.json", record)

    def file(self, key: str, suffix: str) -> Path:
        return self.path / "files" / f"{key}{suffix}"

    @staticmethod
    def _write(path: Path, values: Mapping[str, Any]) -> None:
        head = {"format": FORMATS["study"], "version": __version__}
        write_text(path, json.dumps(strict({**head, **values}), allow_nan=False) + "\n")
