"""The file from which a campaign goes on. It holds chains and coverage, and no pixels."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, UsageError, format_list
from nncov.findings.folder import CHECKPOINT, check_folder_unused
from nncov.fuzzing.search import Search
from nncov.io.files import PathLike
from nncov.io.storage import damaged_file_error, read_tree, write_tree
from nncov.results import to_json_value

SECONDS = 10.0
# Writing may take at most a twentieth of the time.
REST = 20
# These may change without making it another campaign.
_FREE = ("budget", "time", "control", "model", "sources", "against", "judge")
_WORDS = {"weights": "the weights", "seeds": "the seeds", "reference": "the reference data"}


class Checkpoints:
    def __init__(self, out: PathLike | None, resume: bool) -> None:
        """Refuses a folder in use before any work is done."""
        if resume and out is None:
            raise UsageError("resume needs the folder of the campaign. Give out.")
        self._path = None if out is None else Path(out, CHECKPOINT)
        self._stored: dict[str, Any] = {}
        self._settings: Mapping[str, Any] = {}
        self._due = 0.0
        if self._path is not None and resume and self._path.exists():
            self._stored = read_tree(self._path, "checkpoint")
        elif self._path is not None:
            remedy = "Go on with --resume, or choose" if self._path.exists() else "Choose"
            check_folder_unused(self._path.parent, f"{remedy} another --out.")

    def adopt(self, settings: Mapping[str, Any]) -> None:
        self._settings, stored = to_json_value(settings), self._stored.get("settings", {})
        other = [key for key in stored if key not in _FREE and stored[key] != self._settings.get(key)]
        if other:
            assert self._path is not None
            names = format_list((_WORDS.get(key, key.replace("_", " ")) for key in other), 8)
            raise NncovError(
                f"{self._path.parent} is from another campaign, and is kept: it differs in {names}. "
                "Use the same settings, or another --out."
            )

    def restore(self, name: str, search: Search) -> Search:
        try:
            if name in self._stored:
                search.load_state(self._stored[name])
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_file_error(self._path or CHECKPOINT, "checkpoint", error) from error
        return search

    def save(self, searches: Mapping[str, Search], now: bool = False) -> None:
        if self._path is not None and (now or time.monotonic() >= self._due):
            start = time.monotonic()
            states = {name: search.state() for name, search in searches.items()}
            self._stored = {name: state for name, state in self._stored.items() if name not in states}
            write_tree(self._path, "checkpoint", {**self._stored, "settings": self._settings, **states})
            self._due = time.monotonic() + max(SECONDS, REST * (time.monotonic() - start))
