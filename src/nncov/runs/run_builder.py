"""Feeds blocks of a suite to the task and the criteria, and makes a run of what they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.judging import report_task_errors
from nncov.capture.skipped_layers import skipped_layers
from nncov.criteria.base import Criterion
from nncov.criteria.names import MISSING_FROM_FORMAT_1
from nncov.criteria.numerics.statistics import (
    NeuronStatistics,
    add_statistics,
    statistics_from_state,
    statistics_to_state,
)
from nncov.data.suite import Shard
from nncov.data.tensors import to_arrays, to_tensors
from nncov.io.schemas import StoredDrawing, StoredTable
from nncov.results import merge_assumptions
from nncov.runs.activity import LayerActivity
from nncov.runs.input_set import DiagnosisData
from nncov.runs.input_set_builder import InputSetBuilder, fill_with_nan, tabulate_block
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import fit_criteria
from nncov.runs.run import Run
from nncov.runs.samples import ThumbnailStore, choose_sample_rows
from nncov.runs.table import InputTable
from nncov.runs.task_record import TaskRecord, drawings_from_stored, drawings_to_tree, keep_best_drawings
from nncov.tasks.drawings import Drawing


class RunBuilder:
    """Is given the blocks of a suite with `add`, and makes the run with `finish`."""

    def __init__(
        self, extractor: ActivationExtractor, criteria: Sequence[Criterion], profile: Profile | None, strict: bool
    ) -> None:
        """Fit the criteria on the profile. One that cannot be fitted is an error if `strict`, and else undefined."""
        self._extractor = extractor
        self._criteria = criteria
        self._profile = profile
        self._reasons_undefined = fit_criteria(extractor, profile, criteria, strict) if profile else {}
        self.defined = [criterion for index, criterion in enumerate(criteria) if index not in self._reasons_undefined]
        """The criteria that could be fitted."""
        self.without_originals = 0
        """The number of inputs, less the number of originals that were given for them."""
        self._statistics: dict[str, NeuronStatistics] = {}
        self._tables: list[InputTable] = []
        self._thumbnail_rows = InputTable.join([])
        self._thumbnails = ThumbnailStore()
        self._drawn_rows = InputTable.join([])
        self._drawings: dict[int, Drawing] = {}
        self._training_set = profile._input_set if profile else None
        layout = self._training_set.layout if self._training_set else None
        self._input_set = InputSetBuilder(extractor, layout) if extractor.diagnoses else None

    def add(self, block: ActivationBlock) -> None:
        """Add a block of the suite. Inputs that gave NaN or infinity get a row in the table and nothing else."""
        self.without_originals += len(block)
        table = tabulate_block(self._extractor.task, block)
        activations = block.activations.only_finite()
        scores = dict(table.scores)
        if len(activations):
            add_statistics(self._statistics, activations)
            for criterion in self.defined:
                criterion.update(activations)
                for name, values in criterion.scores(activations).items():
                    scores[name] = fill_with_nan(values, table.finite)
        table = replace(table, scores=scores)
        self._tables.append(table)
        if block.judgement is not None and block.judgement.drawings:
            self._keep_drawings(table, block.judgement.drawings)
        candidates = InputTable.join([self._thumbnail_rows, replace(table, outcomes=None)])
        self._thumbnail_rows = candidates.take(choose_sample_rows(candidates))
        self._thumbnails.keep(self._thumbnail_rows.index.tolist(), block)
        if self._input_set is not None:
            self._input_set.add(block)

    def add_originals(self, block: ActivationBlock) -> None:
        """Add a block of the inputs from which the suite was derived, for the criteria that compare pairs."""
        self.without_originals -= len(block)
        for criterion in self.defined:
            if criterion.needs_originals:
                criterion.add_originals(block.activations)

    def state(self) -> dict[str, Any]:
        """Return all that has been gathered. The keys are part of the checkpoint format."""
        state = {
            "criteria": [to_arrays(criterion.state()) for criterion in self.defined],
            "statistics": to_arrays(statistics_to_state(self._statistics)),
            "table": InputTable.join(self._tables).to_tree(),
            "thumbnail_rows": self._thumbnail_rows.to_tree(),
            "thumbnails": self._thumbnails.state(),
            "without_originals": self.without_originals,
        }
        if self._drawings:
            state["drawings"] = drawings_to_tree(self._drawings)
        if self._input_set is not None:
            state["inputs"] = self._input_set.state()
        return state

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned."""
        if len(state["criteria"]) < len(self.defined) and self.defined[-1].label == MISSING_FROM_FORMAT_1:
            position = self._criteria.index(self.defined.pop())
            self._reasons_undefined[position] = "the checkpoint is of a release without it; measure the suite again"
        for criterion, criterion_state in zip(self.defined, state["criteria"], strict=True):
            criterion.load_state(to_tensors(criterion_state))
        statistics = statistics_from_state(to_tensors(state["statistics"]))
        self._statistics = {name: layer.to(self._extractor.runner.device) for name, layer in statistics.items()}
        self._tables = [InputTable.from_stored(StoredTable.parse(state["table"]))]
        self._thumbnail_rows = InputTable.from_stored(StoredTable.parse(state["thumbnail_rows"]))
        self._thumbnails.load_state(state["thumbnails"])
        drawings = drawings_from_stored([StoredDrawing.parse(drawing) for drawing in state.get("drawings", ())])
        self._keep_drawings(self._tables[0], drawings)
        self.without_originals = state["without_originals"]
        if self._input_set is not None:
            self._input_set.load_state(state["inputs"])

    def finish(self, sources: Sequence[str], shard: Shard | None = None) -> Run:
        """Return the run of all blocks so far, whose files or other sources have these names."""
        extractor = self._extractor
        profile = self._profile
        results = []
        states: list[Mapping[str, Any] | None] = []
        for index, criterion in enumerate(self._criteria):
            if index in self._reasons_undefined:
                results.append(criterion.undefined(self._reasons_undefined[index]))
                states.append(None)
            else:
                results.append(criterion.result())
                states.append({"params": criterion.params, "state": to_arrays(criterion.state())})
        table = InputTable.join(self._tables)
        profile_warnings = profile.warnings if profile else ()
        task = extractor.task
        metrics = task.metrics(torch.from_numpy(table.predicted), torch.from_numpy(table.label))
        record = None
        if task.has_outcomes:
            with report_task_errors(task):
                metrics, record = TaskRecord.of(task).summarise(task, table, self._drawings)
        return Run(
            criteria=tuple(results),
            layers=tuple(self._layer_activities()),
            skipped=tuple(skipped_layers(extractor)) if extractor.has_plan else (),
            table=table,
            origin=replace(Origin.of(extractor), reference=profile.origin.reference if profile else None),
            sources=tuple(sources),
            shards=(shard,) if shard else (),
            task=extractor.task.name,
            metrics=metrics,
            classes=extractor.task.classes,
            class_names=task.class_names if task.has_outcomes else extractor.reader.class_names,
            trace=str(extractor.trace) if extractor.trace else None,
            notes=(*extractor.task.notes, *extractor.notes()),
            assumptions=merge_assumptions(extractor.assumptions(), profile.assumptions if profile else ()),
            _warnings=tuple(dict.fromkeys([*profile_warnings, *extractor.warnings()])),
            _samples=self._thumbnails.samples(),
            _reference_samples=profile._samples if profile and extractor.options.samples else {},
            _states=tuple(states),
            _diagnosis_data=self._diagnosis_data(table),
            _task_record=record,
        )

    def _keep_drawings(self, table: InputTable, drawings: Mapping[int, Drawing]) -> None:
        """Add the drawings of some of a table's inputs, and drop those that are no longer among the best."""
        candidates = InputTable.join(
            [self._drawn_rows, table.take(np.flatnonzero(np.isin(table.index, list(drawings))))]
        )
        self._drawings = keep_best_drawings(candidates, {**self._drawings, **drawings})
        self._drawn_rows = candidates.take(np.flatnonzero(np.isin(candidates.index, list(self._drawings))))

    def _diagnosis_data(self, table: InputTable) -> DiagnosisData | None:
        if self._input_set is None:
            return None
        options = self._extractor.options
        train = self._training_set
        if train is not None and not options.samples:
            train = train.without_samples()
        return DiagnosisData(replace(self._input_set.finish(), table=table), train, seed=options.seed)

    def _layer_activities(self) -> list[LayerActivity]:
        """Describe each layer, including those that only the reference data reached."""
        types = dict(self._profile._types) if self._profile else {}
        if self._extractor.has_plan:
            types |= self._extractor.plan.type_names
        reference = self._profile._reference.layers if self._profile else {}
        activities = []
        for name, width in self._extractor.widths.items():
            statistics = self._statistics.get(name)
            inputs = statistics.count if statistics else 0
            bounds = _bounds_of(statistics)
            activities.append(LayerActivity(name, types[name], width, inputs, bounds, _bounds_of(reference.get(name))))
        return activities


def _bounds_of(statistics: NeuronStatistics | None) -> np.ndarray | None:
    return None if statistics is None else torch.stack([statistics.lo, statistics.hi]).cpu().numpy()
