"""The file from which an interrupted `measure` goes on.

The data is read again up to where the work stopped, without running the model. That serves sources that cannot seek,
and shows whether the data is still the same.
"""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from nncov.capture.blocks import ActivationBlock, iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, content_hashes
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable, damaged_file_error, read_tree, write_tree
from nncov.results import to_json_value
from nncov.runs.origin import Origin, format_setting

KIND = "measuring"
SECONDS = 30.0
# Writing may take at most a fiftieth of the time.
REST = 50
# The options that change a run, beyond those of its `Origin`.
_OPTIONS = ("limit", "train_limit", "bounds", "channels", "batch_axis", "label", "encode", "seed", "samples")
_DATA = {"Reference": "the reference data", "Suite": "the suite", "Originals": "the originals"}


class Resumable(Protocol):
    """What blocks are added to. Its state is a tree of arrays and JSON values."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class _Stage:
    """One pass over some data."""

    work: Resumable
    done: int = 0
    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    at_end: Mapping[str, Any] | None = None
    """The extractor's state, once the pass is complete."""

    def note(self, hashes: np.ndarray, labels: np.ndarray) -> None:
        self.done += len(hashes)
        self.digest.update(np.stack([hashes.astype("<u8"), labels.astype("<u8")], axis=1).tobytes())


class MeasureCheckpoint:
    """Kept beside the run file `out`. Without one it only passes blocks on."""

    def __init__(self, out: PathLike | None = None, resume: bool = False) -> None:
        if resume and out is None:
            raise UsageError("resume needs the path of the run being made. Give out.")
        self._path = None if out is None else Path(f"{out}.checkpoint")
        self._stored: dict[str, Any] = {}
        self._identity: dict[str, Any] = {}
        self._stages: dict[str, _Stage] = {}
        self._due = time.monotonic() + SECONDS
        if self._path is not None:
            check_replaceable(self._path, KIND)
            self._stored = read_tree(self._path, KIND) if resume and self._path.exists() else {}

    def adopt(
        self, extractor: ActivationExtractor, settings: Mapping[str, Any], reference: Mapping[str, Any] | None
    ) -> None:
        """Say what is being measured. `reference` is that of a profile that is given rather than fitted."""
        if self._path is None:
            return
        # A function has no name that lasts from one process to the next.
        options = {key: getattr(extractor.options, key) for key in _OPTIONS}
        options = {key: "a function" if callable(value) else value for key, value in options.items()}
        self._identity = to_json_value({"origin": {**vars(Origin.of(extractor)), "reference": reference}})
        self._identity["settings"] = to_json_value({**settings, **options})
        if not self._stored:
            return
        try:
            differences = Origin(**self._stored["origin"]).differences(Origin(**self._identity["origin"]))
            for key, now in self._identity["settings"].items():
                if (before := self._stored["settings"][key]) != now:
                    differences.append(
                        f"--{key.replace('_', '-')} ({format_setting(before)} and {format_setting(now)})"
                    )
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_file_error(self._path, "checkpoint", error) from error
        if differences:
            raise self._refusal("; ".join(dict.fromkeys(differences)))

    def blocks(
        self,
        extractor: ActivationExtractor,
        suite: Suite,
        name: str,
        work: Resumable,
        batches: Iterator[Batch] | None = None,
    ) -> Iterator[ActivationBlock]:
        """The blocks that `work` has yet to be given. Add each to it before asking for the next."""
        if self._path is None:
            yield from iter_blocks(extractor, suite, name, batches)
            return
        stage = self._stages[name] = _Stage(work)
        if (stored := self._stored.get("stages", {}).pop(name, None)) is not None:
            try:
                batches = self._catch_up(extractor, suite, name, stored, batches or extractor.batches(suite))
                work.load_state(stored["work"])
            except (KeyError, TypeError) as error:
                raise damaged_file_error(self._path, "checkpoint", error) from error
            del stored
        for block in iter_blocks(extractor, suite, name, batches, stage.done):
            yield block
            stage.note(block.hashes, block.labels.numpy())
            if time.monotonic() >= self._due:
                self._save(self._path, extractor)
        stage.at_end = extractor.state()

    def remove(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _catch_up(
        self,
        extractor: ActivationExtractor,
        suite: Suite,
        name: str,
        stored: Mapping[str, Any],
        batches: Iterator[Batch],
    ) -> Iterator[Batch]:
        """Reads past the inputs that are done, and gives the others."""
        stage, rest = self._stages[name], list[Batch]()
        for chunk in batches:
            extractor.probe(chunk)
            if not stage.done:
                extractor.load_state(stored["instrument"])
            left = stored["done"] - stage.done
            if left:
                part = chunk.take(slice(left))
                part = extractor.runner.encode(part) if part.records is None else part
                given = part.labels if extractor.task.classes and extractor.labels_are_usable(suite) else None
                stage.note(content_hashes(part), np.full(len(part), -1) if given is None else given.cpu().numpy())
                extractor.report_progress(name, stage.done, suite.estimate)
            if left < len(chunk):
                rest = [chunk.take(slice(left, None))]
                break
        if stage.digest.hexdigest() != stored["digest"] or (rest and stored["complete"]):
            raise self._refusal(f"{_DATA[name]} (its inputs, their order or their labels)")
        return itertools.chain(rest, batches)

    def _save(self, path: Path, extractor: ActivationExtractor) -> None:
        start = time.monotonic()
        stages = {
            name: {
                "done": stage.done,
                "digest": stage.digest.hexdigest(),
                "complete": stage.at_end is not None,
                "instrument": stage.at_end or extractor.state(),
                "work": stage.work.state(),
            }
            for name, stage in self._stages.items()
        }
        write_tree(path, KIND, {**self._identity, "stages": stages})
        self._due = time.monotonic() + max(SECONDS, REST * (time.monotonic() - start))

    def _refusal(self, differences: str) -> NncovError:
        return NncovError(
            f"{self._path} and this run differ in {differences}. Use the same, or leave out --resume to start again."
        )
