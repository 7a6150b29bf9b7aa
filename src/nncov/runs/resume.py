"""Lets an interrupted `measure` go on from its checkpoint.

The data is read again up to where the work stopped, without running the model. That serves sources that cannot seek,
and shows whether the data is still the same.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import xxhash

from nncov.capture.blocks import ActivationBlock, iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import TaskOptions
from nncov.criteria.names import DEFAULTS, DEFAULTS_OF_FORMAT_1
from nncov.data.batch import Batch, content_hashes
from nncov.data.suite import Suite
from nncov.data.targets import hash_targets
from nncov.errors import option
from nncov.io.checkpoint import Checkpoint, Difference, checkpoint_beside
from nncov.io.files import PathLike
from nncov.io.formats import Tree
from nncov.io.schemas import StoredMeasureCheckpoint, StoredStage
from nncov.results import to_json_dict
from nncov.runs.origin import Origin
from nncov.tasks.base import NO_LABEL

CHECKPOINT_SECONDS = 30.0
# Saving may take at most a fiftieth of the time.
WORK_PER_SAVE = 50
# These options change a run, besides those of its `Origin`. Their names are keys in the checkpoint.
_OPTIONS = ("limit", "train_limit", "bounds", "channels", "batch_axis", "label", "encode", "seed", "samples")
_DATA_OF_STAGE = {
    "Reference": "the reference data",
    "Suite": "the suite",
    "Originals": "the originals",
    "New data": "the new data",
}
_COMMAND_DIFFERENCE = "the command (one is measure and the other check)"


class Resumable(Protocol):
    """This is a builder that blocks are added to. Its state is a tree of arrays and JSON values."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class _Stage:
    """This is the progress of one pass over some data."""

    builder: Resumable
    done: int = 0
    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    """A hash of the inputs that are done and of their labels."""
    final_extractor_state: Mapping[str, Any] | None = None
    """It is set once the pass is complete."""

    def count(self, hashes: np.ndarray, labels: np.ndarray) -> None:
        """Count these inputs as done."""
        self.done += len(hashes)
        self.digest.update(np.stack([hashes.astype("<u8"), labels.astype("<u8")], axis=1).tobytes())


class MeasureCheckpoint:
    """Saves a measurement's progress beside the run file `out`. Without `out`, it only passes blocks on."""

    def __init__(self, out: PathLike | None = None, resume: bool = False) -> None:
        self._checkpoint = Checkpoint(
            checkpoint_beside(out), "measuring", resume=resume, seconds=CHECKPOINT_SECONDS, work_per_save=WORK_PER_SAVE
        )
        self._origin: Tree = {}
        self._stages: dict[str, _Stage] = {}
        self._stored_origin: Origin | None = None
        self._stored_stages: dict[str, StoredStage] = {}
        tree = self._checkpoint.load()
        if tree:
            with self._checkpoint.report_damage():
                stored = StoredMeasureCheckpoint.parse(tree)
            self._stored_origin = Origin.from_stored(stored.origin)
            self._stored_stages = stored.stages

    def identify(
        self, extractor: ActivationExtractor, settings: Mapping[str, Any], reference: Mapping[str, Any] | None
    ) -> None:
        """Say what is being measured, and raise an error if the checkpoint is of something else.

        `reference` identifies the reference data of a profile that is given rather than fitted.
        """
        if self._checkpoint.path is None:
            return
        settings = dict(settings)
        for name in _OPTIONS:
            value = getattr(extractor.options, name)
            # A function has no name that lasts from one process to the next.
            settings[name] = "a function" if callable(value) else value
        for name in TaskOptions.model_fields:
            value = getattr(extractor.options, name)
            if value is not None or name in self._checkpoint.stored_settings:
                settings[name] = "a function" if callable(value) else value
        if extractor.diagnoses:
            settings["check"] = True
        if self._stored_origin and self._stored_origin.settings["task"] == "other":
            extractor.stop_generating()
        origin = replace(Origin.of(extractor), reference=reference)
        self._origin = to_json_dict(origin.to_tree())
        differences = self._stored_origin.differences(origin) if self._stored_origin else []
        first_stage = next(iter(self._stored_stages.values()), None)
        if extractor.diagnoses and first_stage and "inputs" not in first_stage.builder:
            differences.append(Difference("check", _COMMAND_DIFFERENCE))
        if self._stored_origin:
            added = [
                name for name in TaskOptions.model_fields if name in settings.keys() - self._checkpoint.stored_settings
            ]
            differences += [Difference(name, option(name)) for name in added]
        stored_criteria = tuple(self._checkpoint.stored_settings.get("criterion", ()))
        has_gained_default = stored_criteria == DEFAULTS_OF_FORMAT_1 and tuple(settings["criterion"]) == DEFAULTS
        self._checkpoint.identify(
            settings,
            ignore=["criterion"] if has_gained_default else [],
            nouns={"check": _COMMAND_DIFFERENCE},
            option_names={"criterion": "criteria"},
            other_differences=differences,
        )

    def blocks(
        self,
        extractor: ActivationExtractor,
        suite: Suite,
        name: str,
        builder: Resumable,
        batches: Iterator[Batch] | None = None,
    ) -> Iterator[ActivationBlock]:
        """Yield the blocks of the stage `name` that `builder` has yet to be given.

        Add each block to the builder before asking for the next, because that is when the checkpoint is saved.
        """
        judges = name == "Suite"  # Only the suite's predictions are reported, and decoding may be slow.
        if self._checkpoint.path is None:
            yield from iter_blocks(extractor, suite, name, batches, judges=judges)
            return
        stage = _Stage(builder)
        self._stages[name] = stage
        if name in self._stored_stages:
            batches = self._restore_stage(extractor, suite, name, batches or extractor.batches(suite))
        for block in iter_blocks(extractor, suite, name, batches, stage.done, judges):
            yield block
            stage.count(block.hashes, block.judgement.outcomes.label_keys if block.judgement else block.labels.numpy())
            self._checkpoint.save_if_due(partial(self._state, extractor))
        stage.final_extractor_state = extractor.state()

    def remove(self) -> None:
        """Delete the checkpoint, once the run has been saved."""
        self._checkpoint.remove()

    def _restore_stage(
        self, extractor: ActivationExtractor, suite: Suite, name: str, batches: Iterator[Batch]
    ) -> Iterator[Batch]:
        """Read past the inputs that are done, check that they are the same, and return the remaining batches."""
        stage = self._stages[name]
        stored = self._stored_stages.pop(name)  # It may be large, and is needed only once.
        remainder: list[Batch] = []
        for batch in batches:
            extractor.probe(batch)
            if not stage.done:
                with self._checkpoint.report_damage():
                    extractor.load_state(stored.extractor)
            to_skip = stored.done - stage.done
            if to_skip:
                stage.count(*_hashes_and_labels(extractor, suite, batch.take(slice(to_skip)), name == "Suite"))
                extractor.report_progress(name, stage.done, suite.estimate)
            if to_skip < len(batch):
                remainder = [batch.take(slice(to_skip, None))]
                break
        if stage.digest.hexdigest() != stored.digest or (remainder and stored.complete):
            self._checkpoint.require_same_work([f"{_DATA_OF_STAGE[name]} (its inputs, their order or their labels)"])
        with self._checkpoint.report_damage():
            stage.builder.load_state(stored.builder)
        return itertools.chain(remainder, batches)

    def _state(self, extractor: ActivationExtractor) -> Tree:
        """Return the values of a `StoredMeasureCheckpoint`."""
        stages = {
            name: {
                "done": stage.done,
                "digest": stage.digest.hexdigest(),
                "complete": stage.final_extractor_state is not None,
                "extractor": stage.final_extractor_state or extractor.state(),
                "builder": stage.builder.state(),
            }
            for name, stage in self._stages.items()
        }
        return {"origin": self._origin, "stages": stages}


def _hashes_and_labels(
    extractor: ActivationExtractor, suite: Suite, batch: Batch, judges: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and labels that a block of these inputs would have, without running the model."""
    if batch.records is None:
        batch = extractor.runner.encode(batch)
    if judges and extractor.task.has_outcomes:
        return content_hashes(batch), hash_targets(batch.targets, len(batch))
    if extractor.task.classes and extractor.labels_are_usable(suite) and batch.labels is not None:
        return content_hashes(batch), batch.labels.cpu().numpy()
    return content_hashes(batch), np.full(len(batch), NO_LABEL)
