"""What a run or a profile holds for `check`: the features and properties of each input. Reading it needs no torch."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nncov.data.properties import InputProperties
from nncov.io.formats import Tree
from nncov.io.schemas import StoredDiagnosisData, StoredInputSet
from nncov.runs.features import FeatureLayout, LayerShape
from nncov.runs.table import InputTable

# While `check` works it has this many thumbnails of a data set at hand: those of the inputs with the lowest hashes.
THUMBNAILS_IN_MEMORY = 1000
# A file has this much room for thumbnails that no finding shows, so that combined shards still have some examples.
_THUMBNAIL_BYTES_PER_INPUT = 64

Columns = Mapping[str, np.ndarray]
"""Named columns with a value for each input."""


@dataclass(frozen=True, eq=False)
class InputSet:
    """This holds what diagnosis needs of one data set. Each array but `features` has a row for each row of `table`."""

    table: InputTable
    layout: FeatureLayout
    has_features: np.ndarray
    """It is false for an input that gave NaN or infinity, and for a training input outside the sample."""
    features: np.ndarray
    """A row of float16 for each input that has features."""
    properties: InputProperties | None
    label_probability: np.ndarray
    """The probability that the model gives to each input's label, or NaN."""
    thumbnails: Mapping[int, bytes] = field(default_factory=dict)
    """The JPEG files of a few inputs, by index."""
    shown: frozenset[int] = frozenset()
    """The indices of the inputs that findings show. Their thumbnails are always stored."""

    @property
    def feature_rows(self) -> np.ndarray:
        """For each row of `features`, its row in `table`."""
        return np.flatnonzero(self.has_features)

    @classmethod
    def without_features(cls, table: InputTable) -> "InputSet":
        """Return what a table alone tells, as for a run that `measure` wrote."""
        unknown = np.full(len(table), np.nan)
        confidence = table.scores.get("confidence", unknown)
        # The label of a failure is at most as probable as the second class.
        second_probability = confidence - table.scores.get("margin", unknown)
        label_probability = np.where(table.label >= 0, np.where(table.failed, second_probability, confidence), np.nan)
        features = np.zeros((0, 0), np.float16)
        return cls(table, FeatureLayout(()), np.zeros(len(table), bool), features, None, label_probability)

    def without_samples(self) -> "InputSet":
        """Return a copy that has no pixels, text, table values or file names."""
        properties = None if self.properties is None else self.properties.without_samples()
        return replace(self, table=self.table.without_samples(), properties=properties, thumbnails={})

    def renumber(self, offset: int) -> "InputSet":
        """Return a copy with `offset` added to every index."""
        thumbnails = {index + offset: file for index, file in self.thumbnails.items()}
        table = replace(self.table, index=self.table.index + offset)
        return replace(self, table=table, thumbnails=thumbnails, shown=frozenset())

    @staticmethod
    def join(parts: Sequence["InputSet"]) -> "InputSet":
        """Return the inputs of several sets, sorted by index. They must have one layout and no index in common."""
        parts = [part for part in parts if len(part.table)] or parts[:1]
        order = np.concatenate([part.table.index for part in parts]).argsort(kind="stable")
        feature_order = np.concatenate([part.table.index[part.has_features] for part in parts]).argsort(kind="stable")
        properties = [part.properties for part in parts if part.properties is not None]
        joined = InputSet(
            table=InputTable.join([part.table for part in parts]),
            layout=parts[0].layout,
            has_features=np.concatenate([part.has_features for part in parts])[order],
            features=np.concatenate([part.features for part in parts])[feature_order],
            properties=InputProperties.join(properties).take(order) if len(properties) == len(parts) else None,
            label_probability=np.concatenate([part.label_probability for part in parts])[order],
            thumbnails={index: file for part in parts for index, file in part.thumbnails.items()},
        )
        kept = joined._thumbnails_by_hash()[:THUMBNAILS_IN_MEMORY]
        return replace(joined, thumbnails={index: joined.thumbnails[index] for index in kept})

    def to_tree(self, with_table: bool = True) -> Tree:
        """Return the values of a `StoredInputSet`. The table of a suite is left out, because its run stores it."""
        indices = self._stored_thumbnails()
        files = [self.thumbnails[index] for index in indices]
        return {
            "table": self.table.to_tree() if with_table else None,
            "layers": layout_to_tree(self.layout),
            "has_features": self.has_features,
            "features": self.features,
            "properties": None if self.properties is None else self.properties.to_tree(),
            "label_probability": self.label_probability,
            "thumbnail_indices": indices,
            "thumbnail_sizes": [len(file) for file in files],
            "thumbnails": np.frombuffer(b"".join(files), np.uint8),
        }

    @classmethod
    def from_stored(cls, stored: StoredInputSet, table: InputTable | None = None) -> "InputSet":
        """Rebuild a set from a file. `table` is that of a suite, which is stored apart."""
        if stored.table is not None:
            table = InputTable.from_stored(stored.table)
        layout = layout_from_tree(stored.layers)
        properties = None if stored.properties is None else InputProperties.from_tree(stored.properties)
        if table is None or len(table) != len(stored.has_features):
            raise ValueError("the features must belong to the inputs of a table")
        if properties is not None and len(properties) != len(table):
            raise ValueError("each input must have properties")
        if len(stored.features) and stored.features.shape[1] != layout.width:
            raise ValueError("the features must be as wide as their layers")
        files = io.BytesIO(stored.thumbnails.tobytes())
        sizes = zip(stored.thumbnail_indices, stored.thumbnail_sizes, strict=True)
        thumbnails = {index: files.read(size) for index, size in sizes}
        return cls(
            table=table,
            layout=layout,
            has_features=stored.has_features,
            features=stored.features,
            properties=properties,
            label_probability=stored.label_probability,
            thumbnails=thumbnails,
            shown=frozenset(thumbnails),
        )

    def _thumbnails_by_hash(self) -> list[int]:
        """Return the indices of the inputs that have a thumbnail, lowest hash first."""
        rows = np.flatnonzero(np.isin(self.table.index, list(self.thumbnails)))
        indices: list[int] = self.table.index[rows[self.table.hash[rows].argsort(kind="stable")]].tolist()
        return indices

    def _stored_thumbnails(self) -> list[int]:
        """Return the indices of the thumbnails that findings show, and of as many others as there is room for."""
        indices = [index for index in self.thumbnails if index in self.shown]
        room = len(self.table) * _THUMBNAIL_BYTES_PER_INPUT
        room -= sum(len(self.thumbnails[index]) for index in indices)
        for index in self._thumbnails_by_hash():
            if index not in self.shown:
                room -= len(self.thumbnails[index])
                if room < 0:
                    break
                indices.append(index)
        return sorted(indices)


@dataclass(frozen=True, eq=False)
class DiagnosisData:
    """This is all that a run holds for `check`, so that its findings can be made again without the model."""

    test: InputSet
    train: InputSet | None = None
    new: InputSet | None = None
    seed: int = 0
    metadata: Columns = field(default_factory=dict)
    """The user's further facts about each test input."""
    slice_by: tuple[str, ...] = ()
    causes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The outcomes of the tests of causes, which need the model, by a hash of each group's members."""

    @property
    def input_sets(self) -> dict[str, InputSet]:
        """The data sets that are present, under the names "test", "train" and "new"."""
        input_sets = {"test": self.test, "train": self.train, "new": self.new}
        return {name: input_set for name, input_set in input_sets.items() if input_set is not None}

    def with_input_sets(self, input_sets: Mapping[str, InputSet]) -> "DiagnosisData":
        """Return a copy in which these data sets replace those of the same names."""
        merged = self.input_sets | dict(input_sets)
        return replace(self, test=merged["test"], train=merged.get("train"), new=merged.get("new"))

    def without_samples(self) -> "DiagnosisData":
        """Return a copy that has no pixels, text, table values or file names."""
        private = {name: input_set.without_samples() for name, input_set in self.input_sets.items()}
        return replace(self.with_input_sets(private), metadata={}, slice_by=())

    def to_tree(self) -> Tree:
        """Return the values of a `StoredDiagnosisData`."""
        metadata = {
            name: values if values.dtype.kind in "biuf" else values.tolist() for name, values in self.metadata.items()
        }
        return {
            "test": self.test.to_tree(with_table=False),
            "train": None if self.train is None else self.train.to_tree(),
            "new": None if self.new is None else self.new.to_tree(),
            "seed": self.seed,
            "metadata": metadata,
            "slice_by": self.slice_by,
            "causes": self.causes,
        }

    @classmethod
    def from_stored(cls, stored: StoredDiagnosisData, table: InputTable) -> "DiagnosisData":
        """Rebuild the data from the file of the run that has this table."""
        metadata = {
            name: np.array(values, dtype=object) if isinstance(values, list) else values
            for name, values in stored.metadata.items()
        }
        if any(values.shape != (len(table),) for values in metadata.values()):
            raise ValueError("the metadata must have a value for each input")
        return cls(
            test=InputSet.from_stored(stored.test, table),
            train=None if stored.train is None else InputSet.from_stored(stored.train),
            new=None if stored.new is None else InputSet.from_stored(stored.new),
            seed=stored.seed,
            metadata=metadata,
            slice_by=tuple(stored.slice_by),
            causes={key: dict(cause) for key, cause in stored.causes.items()},
        )


def layout_to_tree(layout: FeatureLayout) -> list[tuple[str, int, bool]]:
    """Return the stored form of a layout: the name and width of each layer, and whether it has a spread."""
    return [(layer.name, layer.neurons, layer.has_spread) for layer in layout.layers]


def layout_from_tree(layers: Sequence[Sequence[Any]]) -> FeatureLayout:
    """Rebuild what `layout_to_tree` returned."""
    return FeatureLayout(tuple(LayerShape(name, neurons, has_spread) for name, neurons, has_spread in layers))
