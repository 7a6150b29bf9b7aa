"""Gathers from blocks of activations the table of a data set, and what `check` needs of each input."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.capture.activations import Activations
from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.numerics.reservoir import Reservoir, splitmix64
from nncov.data.properties import InputProperties
from nncov.data.tensors import download_columns, to_arrays, to_tensors
from nncov.io.schemas import StoredTable
from nncov.runs.features import FeatureLayout, LayerShape
from nncov.runs.input_set import THUMBNAILS_IN_MEMORY, InputSet, layout_from_tree, layout_to_tree
from nncov.runs.samples import ThumbnailStore
from nncov.runs.table import InputTable
from nncov.tasks.base import NO_LABEL, Task

# The features of at most this many training inputs are kept. Leaks are looked for among all of them.
TRAINING_SAMPLE = 20_000


class InputSetBuilder:
    """Is given the blocks of a data set with `add`, and makes its `InputSet` with `finish`."""

    def __init__(
        self, extractor: ActivationExtractor, layout: FeatureLayout | None = None, is_training: bool = False
    ) -> None:
        """Prepare to store features in `layout`, or else in that of the layers that the first block ran."""
        self._extractor = extractor
        self._layout = layout
        self._is_training = is_training
        self._tables: list[InputTable] = []
        self._properties: list[InputProperties] = []
        self._label_probabilities = [np.zeros(0, np.float32)]
        self._features = Reservoir(TRAINING_SAMPLE if is_training else sys.maxsize)
        self._thumbnail_rows = InputTable.join([])
        self._thumbnails = ThumbnailStore()

    def add(self, block: ActivationBlock) -> None:
        """Add a block of inputs."""
        assert block.properties is not None, "The extractor must be made with diagnose=True."
        if self._layout is None:
            self._layout = _find_layout(self._extractor, block.activations)
        table = tabulate_block(self._extractor.task, block)
        confidence = {name: scores.astype(np.float32) for name, scores in table.scores.items() if name == "confidence"}
        table = replace(table, scores=confidence, outcomes=None)
        self._tables.append(table)
        self._properties.append(block.properties)
        self._label_probabilities.append(_label_probabilities(block))
        # A profile chooses its thumbnails by the same priorities, so they are of inputs in this sample.
        priorities = splitmix64(block.hashes[table.finite], self._extractor.options.seed)
        features = encode_features(self._layout, block.activations.only_finite())
        self._features.add(*map(torch.from_numpy, (priorities, table.index[table.finite], features)))
        if not self._is_training:
            candidates = InputTable.join([self._thumbnail_rows, replace(table, names=None, scores={})])
            lowest_hashes = candidates.hash.argsort(kind="stable")[:THUMBNAILS_IN_MEMORY]
            self._thumbnail_rows = candidates.take(np.sort(lowest_hashes))
            self._thumbnails.keep(self._thumbnail_rows.index.tolist(), block)

    def state(self) -> dict[str, Any]:
        """Return all that has been gathered. The keys are part of the checkpoint format."""
        return {
            "layers": None if self._layout is None else layout_to_tree(self._layout),
            "table": InputTable.join(self._tables).to_tree(),
            "properties": [part.to_tree() for part in self._properties],
            "label_probability": np.concatenate(self._label_probabilities),
            "features": to_arrays(self._features.state()),
            "thumbnail_rows": self._thumbnail_rows.to_tree(),
            "thumbnails": self._thumbnails.state(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned."""
        self._layout = None if state["layers"] is None else layout_from_tree(state["layers"])
        self._tables = [InputTable.from_stored(StoredTable.parse(state["table"]))]
        self._properties = [InputProperties.from_tree(part) for part in state["properties"]]
        self._label_probabilities = [state["label_probability"]]
        self._features = Reservoir.from_state(to_tensors(state["features"]), torch.device("cpu"))
        self._thumbnail_rows = InputTable.from_stored(StoredTable.parse(state["thumbnail_rows"]))
        self._thumbnails.load_state(state["thumbnails"])

    def finish(self) -> InputSet:
        """Return the inputs of all blocks so far."""
        table = InputTable.join(self._tables)
        if self._layout is None or not len(table):
            return InputSet.without_features(table)
        indices, features = (column.numpy() for column in self._features.columns())
        samples = self._thumbnails.samples()
        input_set = InputSet(
            table=table,
            layout=self._layout,
            has_features=np.isin(table.index, indices),
            features=features[indices.argsort()],
            properties=InputProperties.join(self._properties),
            label_probability=np.concatenate(self._label_probabilities),
            thumbnails={index: sample.thumbnail for index, sample in samples.items() if sample.thumbnail},
        )
        return input_set if self._extractor.options.samples else input_set.without_samples()


def tabulate_block(task: Task, block: ActivationBlock) -> InputTable:
    """Return a row for each input of a block, with the task's prediction and scores."""
    activations = block.activations.only_finite()
    finite = block.activations.finite.cpu().numpy()
    scores: dict[str, torch.Tensor] = {}
    predicted = np.full(len(block), NO_LABEL, np.int64)
    if len(activations) and activations.outputs is not None:
        predicted[finite] = task.predict(activations.outputs).cpu().numpy()
        scores = task.uncertainty(activations.outputs)
    table = InputTable(
        index=block.indices.numpy(),
        label=block.labels.numpy(),
        predicted=predicted,
        failed=task.failed(torch.from_numpy(predicted), block.labels).numpy(),
        finite=finite,
        hash=block.hashes,
        scores={name: fill_with_nan(values, finite) for name, values in scores.items()},
        names=block.names if any(block.names) else None,
    )
    if block.judgement is None:
        return table
    outcomes = block.judgement.outcomes
    return replace(table, failed=outcomes.failed, scores=outcomes.scores, outcomes=replace(outcomes, scores={}))


def fill_with_nan(scores: torch.Tensor, finite: np.ndarray) -> np.ndarray:
    """Spread the scores of a block's finite inputs over all its rows."""
    column = np.full(len(finite), np.nan)
    column[finite] = scores.cpu().numpy()
    return column


def encode_features(layout: FeatureLayout, activations: Activations) -> np.ndarray:
    """Return the stored features of some inputs. A layer that they did not reach counts as zeros."""
    if not layout.layers or not len(activations):
        return np.zeros((len(activations), layout.width), np.float16)

    def read(tensors: Mapping[str, torch.Tensor], layers: Sequence[LayerShape]) -> dict[str, np.ndarray]:
        reached = [layer.name for layer in layers if layer.name in tensors]
        values = dict(zip(reached, download_columns([tensors[name].float() for name in reached]), strict=True))
        return {
            layer.name: values[layer.name].numpy()
            if layer.name in values
            else np.zeros((len(activations), layer.neurons), np.float32)
            for layer in layers
        }

    means = read(activations.layers, layout.stored_layers)
    spreads = read(activations.spreads, [layer for layer in layout.stored_layers if layer.has_spread])
    return layout.encode(means, spreads)


def _find_layout(extractor: ActivationExtractor, activations: Activations) -> FeatureLayout:
    widths = extractor.plan.widths() | activations.widths
    with_positions = extractor.plan.layers_with_positions()
    return FeatureLayout(tuple(LayerShape(name, width, name in with_positions) for name, width in widths.items()))


def _label_probabilities(block: ActivationBlock) -> np.ndarray:
    """Return the probability that the model gives to each input's label, or NaN where there is none."""
    outputs = block.activations.outputs
    if outputs is None:
        return np.full(len(block), np.nan, np.float32)
    labels = block.labels.to(outputs.device)
    is_class = (labels >= 0) & (labels < outputs.shape[1])
    probabilities = outputs.float().softmax(1).gather(1, (labels * is_class)[:, None])[:, 0]
    return probabilities.masked_fill(~is_class, torch.nan).cpu().numpy()
