"""Feeds blocks to the criteria, and makes a run of what they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.skipped_layers import skipped_layers
from nncov.criteria.base import Criterion
from nncov.criteria.statistics import NeuronStatistics, add_statistics, statistics_from
from nncov.data.suite import Shard
from nncov.data.tensors import to_arrays, to_tensors
from nncov.runs.activity import LayerActivity
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import fit_criteria
from nncov.runs.run import Run
from nncov.runs.samples import worth_keeping
from nncov.runs.table import InputTable
from nncov.runs.thumbnail_store import ThumbnailStore


class RunBuilder:
    def __init__(
        self, extractor: ActivationExtractor, criteria: Sequence[Criterion], profile: Profile | None, strict: bool
    ) -> None:
        """With `strict`, a criterion that cannot be fitted is an error; without, it is undefined."""
        self._extractor, self._criteria, self._profile = extractor, criteria, profile
        self._undefined = fit_criteria(extractor, profile, criteria, strict) if profile else {}
        self.defined = [criterion for at, criterion in enumerate(criteria) if at not in self._undefined]
        self._statistics: dict[str, NeuronStatistics] = {}
        self._tables: list[InputTable] = []
        self._pictured = InputTable.join([])
        self._album = ThumbnailStore()
        self.without_originals = 0
        """Inputs, less the originals that were given for them."""

    def add_originals(self, block: ActivationBlock) -> None:
        self.without_originals -= len(block)
        for criterion in self.defined:
            if criterion.needs_originals:
                criterion.add_originals(block.activations)

    def add(self, block: ActivationBlock) -> None:
        self.without_originals += len(block)
        batch = block.activations.only_finite()
        finite = block.activations.finite.cpu().numpy()
        scores: dict[str, torch.Tensor] = {}
        predicted = np.full(len(block), -1, np.int64)
        if len(batch):
            add_statistics(self._statistics, batch)
            if batch.outputs is not None:
                predicted[finite] = self._extractor.task.predict(batch.outputs).cpu().numpy()
                scores = self._extractor.task.uncertainty(batch.outputs)
            for criterion in self.defined:
                criterion.update(batch)
                scores |= criterion.scores(batch)
        columns = {key: np.full(len(block), np.nan) for key in scores}
        for key, values in scores.items():
            columns[key][finite] = values.cpu().numpy()
        names = block.names if any(block.names) else None
        table = InputTable(block.indices.numpy(), block.labels.numpy(), predicted, finite, block.hashes, columns, names)
        self._tables.append(table)
        candidates = InputTable.join([self._pictured, table])
        self._pictured = candidates.take(worth_keeping(candidates))
        self._album.keep(self._pictured.index.tolist(), block)

    def state(self) -> dict[str, Any]:
        return {
            "criteria": [to_arrays(criterion.state()) for criterion in self.defined],
            "statistics": {name: to_arrays(vars(layer)) for name, layer in self._statistics.items()},
            "table": vars(InputTable.join(self._tables)),
            "pictured": vars(self._pictured),
            "album": self._album.state(),
            "without_originals": self.without_originals,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        for criterion, own in zip(self.defined, state["criteria"], strict=True):
            criterion.load_state(to_tensors(own))
        statistics = statistics_from(to_tensors(state["statistics"]))
        self._statistics = {name: layer.to(self._extractor.runner.device) for name, layer in statistics.items()}
        self._tables, self._pictured = [InputTable(**state["table"])], InputTable(**state["pictured"])
        self._album.load_state(state["album"])
        self.without_originals = state["without_originals"]

    def finish(self, sources: Sequence[str], shard: Shard | None = None) -> Run:
        extractor, profile = self._extractor, self._profile
        results, states = [], []
        for at, criterion in enumerate(self._criteria):
            reason = self._undefined.get(at)
            results.append(criterion.result() if reason is None else criterion.undefined(reason))
            states.append(None if reason else {"params": criterion.params, "state": to_arrays(criterion.state())})
        shown = profile is not None and extractor.options.samples
        return Run(
            criteria=tuple(results),
            layers=tuple(self._activity(name, width) for name, width in extractor.widths.items()),
            skipped=tuple(skipped_layers(extractor)) if extractor.has_plan else (),
            table=InputTable.join(self._tables),
            origin=replace(Origin.of(extractor), reference=profile.origin.reference if profile else None),
            sources=tuple(sources),
            shards=(shard,) if shard else (),
            classes=extractor.task.classes,
            class_names=extractor.reader.class_names,
            trace=str(extractor.trace) if extractor.trace else None,
            notes=tuple(extractor.notes()),
            _warnings=tuple(dict.fromkeys([*(profile.warnings if profile else ()), *extractor.warnings()])),
            _samples=self._album.samples(),
            _reference_samples=profile._samples if profile and shown else {},
            _states=tuple(states),
        )

    def _activity(self, name: str, width: int) -> LayerActivity:
        extractor, profile = self._extractor, self._profile
        types = {**(profile._types if profile else {}), **(extractor.plan.kinds if extractor.has_plan else {})}
        own, reference = self._statistics.get(name), profile._reference.layers.get(name) if profile else None
        return LayerActivity(name, types[name], width, own.count if own else 0, _range(own), _range(reference))


def _range(neurons: NeuronStatistics | None) -> np.ndarray | None:
    return None if neurons is None else torch.stack([neurons.lo, neurons.hi]).cpu().numpy()
