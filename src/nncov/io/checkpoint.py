"""Saves long work from time to time, so that it can be resumed, and refuses to resume different work."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, UsageError, option
from nncov.io.files import PathLike, remove_abandoned
from nncov.io.formats import Tree
from nncov.io.storage import check_replaceable, read_tree, report_damage, write_tree
from nncov.results import to_json_dict


class Difference(str):
    """This is a phrase that names one way in which two pieces of work differ, such as "the weights".

    Code tests its `key`, and never its wording.
    """

    key: str

    def __new__(cls, key: str, phrase: str) -> "Difference":
        difference = super().__new__(cls, phrase)
        difference.key = key
        return difference


def compare_settings(
    stored: Mapping[str, Any],
    current: Mapping[str, Any],
    *,
    ignore: Collection[str] = (),
    nouns: Mapping[str, str] | None = None,
    option_names: Mapping[str, str] | None = None,
) -> list[Difference]:
    """Return a difference for each stored setting that has another value in `current`.

    Args:
        stored: The settings of the earlier work, as JSON values.
        current: The settings of this work. One that the earlier work lacks is no difference.
        ignore: The keys that may change without making it other work.
        nouns: Phrases such as "the weights" for the keys that are not options. Their values are not shown.
        option_names: The Python name of each option that is stored under another key.
    """
    current = to_json_dict(current)
    differences = []
    for key, before in stored.items():
        if key in ignore or before == current.get(key):
            continue
        if nouns and key in nouns:
            phrase = nouns[key]
        else:
            name = (option_names or {}).get(key, key)
            phrase = f"{option(name)} ({_format_value(before)} and {_format_value(current.get(key))})"
        differences.append(Difference(key, phrase))
    return differences


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_value, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def require_same_work(path: PathLike, differences: Iterable[str], remedy: str) -> None:
    """Raise an error that names the differences, if there are any. `remedy` completes "Use the same, or ..."."""
    phrases = dict.fromkeys(differences)
    if phrases:
        raise NncovError(f"{path} and this run differ in {'; '.join(phrases)}. Use the same, or {remedy}.")


def checkpoint_beside(out: PathLike | None) -> Path | None:
    """Return the path of the checkpoint for the output file `out`."""
    return None if out is None else Path(f"{out}.checkpoint")


class Checkpoint:
    """This is the file from which interrupted work goes on. Without a path, it loads and saves nothing.

    The file holds the work's state, and under the key "settings" what identifies the work.

    Args:
        path: Where the file is kept.
        kind: The file's kind in `nncov.io.formats.FORMATS`.
        resume: Whether to go on from a file that exists. Otherwise the first save replaces it.
        seconds: The shortest time between two saves.
        work_per_save: After a save, the work goes on for at least this many times as long as the save took.
        remedy: What to do about a checkpoint of other work. It completes "Use the same, or ...".

    Example:
        checkpoint = Checkpoint(checkpoint_beside(out), "training", resume=resume, seconds=20)
        state = checkpoint.load()
        checkpoint.identify({"epochs": epochs, "data": fingerprint}, nouns={"data": "the training data"})
        with checkpoint.report_damage():
            start = state["step"] if state else 0
        for step in range(start, steps):
            ...
            checkpoint.save_if_due(lambda: {"step": step + 1})
        checkpoint.remove()
    """

    def __init__(
        self,
        path: Path | None,
        kind: str,
        *,
        resume: bool,
        seconds: float,
        work_per_save: float = 0,
        remedy: str | None = None,
    ) -> None:
        if resume and path is None:
            raise UsageError(f"{option('resume')} needs the path of the work to go on with. Give {option('out')}.")
        self.path = path
        self._kind = kind
        self._resume = resume
        self._seconds = seconds
        self._work_per_save = work_per_save
        self._remedy = remedy or f"leave out {option('resume')} to start again"
        self._settings: Mapping[str, Any] = {}
        self.stored_settings: Mapping[str, Any] = {}
        self._due_at = time.monotonic() + seconds
        if path is not None:
            check_replaceable(path, kind)
            remove_abandoned(path)  # The rest of the work may be too short for another save, which would do this.

    def load(self) -> Tree:
        """Return the saved state in the current format. It is empty if the work starts from the beginning."""
        if self.path is None or not self._resume or not self.path.exists():
            return {}
        state = read_tree(self.path, self._kind)
        with self.report_damage():
            self.stored_settings = dict(state.pop("settings"))
        return state

    def identify(
        self,
        settings: Mapping[str, Any],
        *,
        ignore: Collection[str] = (),
        nouns: Mapping[str, str] | None = None,
        option_names: Mapping[str, str] | None = None,
        other_differences: Iterable[str] = (),
    ) -> None:
        """Say what the work is, and raise an error if the loaded state belongs to other work.

        `other_differences` are those that the caller has found itself. See `compare_settings` for the rest.
        """
        self._settings = to_json_dict(settings)
        differences = compare_settings(
            self.stored_settings, self._settings, ignore=ignore, nouns=nouns, option_names=option_names
        )
        self.require_same_work([*other_differences, *differences])

    def require_same_work(self, differences: Iterable[str]) -> None:
        """Raise an error that names the differences from the saved work, if there are any."""
        if self.path is not None:
            require_same_work(self.path, differences, self._remedy)

    def report_damage(self) -> AbstractContextManager[None]:
        """Report an unexpected error inside the block, which restores the state, as damage to the file."""
        return report_damage(self._kind, self.path)

    def save_if_due(self, make_state: Callable[[], Mapping[str, Any]]) -> None:
        """Save the state if enough time has passed. This is cheap enough to call after every step."""
        if time.monotonic() >= self._due_at:
            self.save(make_state)

    def save(self, make_state: Callable[[], Mapping[str, Any]]) -> None:
        """Write the state atomically. It is given as a function, because gathering it is part of the cost of a save."""
        if self.path is None:
            return
        start = time.monotonic()
        write_tree(self.path, self._kind, {**make_state(), "settings": self._settings})
        end = time.monotonic()
        self._due_at = end + max(self._seconds, self._work_per_save * (end - start))

    def remove(self) -> None:
        """Delete the file. Call this once the finished work has been saved."""
        if self.path is not None:
            self.path.unlink(missing_ok=True)
