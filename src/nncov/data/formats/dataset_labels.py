"""Find what a Dataset tells of its classes and files without a sample being loaded, also inside wrappers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, SequentialSampler, Subset, TensorDataset, default_collate

from nncov.data.items import LABEL_KEYS, Arity, is_number, split_item
from nncov.data.labels import LabelKind, Labels, labels_from_names, read_labels
from nncov.errors import NncovError


@dataclass(frozen=True)
class DatasetView:
    """This is the innermost Dataset of a DataLoader or a Subset, with the rows of it that are read."""

    dataset: Any
    rows: Sequence[int] | None = None
    """None stands for all rows."""
    is_in_order: bool = True
    """Whether the inputs come in the order of `rows`."""
    has_default_collate: bool = True

    @classmethod
    def of(cls, data: Any) -> "DatasetView":
        """Look through a DataLoader and any number of Subsets."""
        is_in_order = True
        has_default_collate = True
        if isinstance(data, DataLoader):
            is_in_order = isinstance(getattr(data.batch_sampler, "sampler", None), SequentialSampler)
            has_default_collate = data.collate_fn is default_collate
            data = data.dataset
        rows = None
        # A subclass may change what it fetches.
        while type(data) is Subset:
            rows = [int(data.indices[row]) for row in (range(len(data)) if rows is None else rows)]
            data = data.dataset
        return cls(data, rows, is_in_order, has_default_collate)

    def labels(self, origin: str, arity: Arity, is_classifier: bool) -> Labels:
        """Return the class names that the Dataset declares, and all its labels if they are in memory as they are."""
        names = self._class_names()
        targets = self._targets(arity) if self.has_default_collate else None
        labels = Labels(None, origin=origin)
        if targets is not None and len(targets):
            labels = read_labels(targets, len(targets), origin, is_classifier)
        if names and labels.kind is LabelKind.NUMBERS:
            labels.kind = LabelKind.CODES
            labels.names = names
        return labels

    def labels_by_name(self, origin: str, arity: Arity) -> Labels | None:
        """Return each input's class name if the parts of a ConcatDataset number their classes differently, or None.

        This happens if one of several ImageFolders lacks a class. The targets that they yield then cannot be used.
        """
        indexed_names = {pair for names in self._part_class_names() for pair in enumerate(names)}
        if len(indexed_names) == len({name for _, name in indexed_names}):
            return None
        names = self._label_names(arity) if self.is_in_order and self.has_default_collate else None
        if names is None:
            raise NncovError(
                f"The parts of {origin} give the same class different indices. Give them one class_to_idx, or pass "
                "the ImageFolders' ConcatDataset itself, or a list of their folders."
            )
        return labels_from_names(names, origin)

    def file_names(self) -> list[str] | None:
        """Return the file of each input of an ImageFolder, relative to its root."""
        if not self.is_in_order or not self._is_image_folder():
            return None
        root = os.path.join(self.dataset.root, "")  # noqa: PTH118 - this adds only the separator.
        return [str(file).removeprefix(root).replace(os.sep, "/") for file, _ in self._select(self.dataset.samples)]

    def _class_names(self) -> list[str]:
        """Return the names from torchvision's `class_to_idx` or `classes`, or from a Hugging Face ClassLabel."""
        if getattr(self.dataset, "target_transform", None) is not None:
            return []
        if self._parts():
            first, *others = self._part_class_names()
            return first if all(other == first for other in others) else []
        names = getattr(self.dataset, "classes", None)
        indices = getattr(self.dataset, "class_to_idx", None)
        features = getattr(self.dataset, "features", None)
        if isinstance(indices, Mapping) and set(indices.values()) == set(range(len(indices))):
            names = sorted(indices, key=indices.__getitem__)
        elif isinstance(indices, Mapping):
            names = None  # The positions in `classes` are then not the labels.
        elif isinstance(features, Mapping):
            key = next((key for key in LABEL_KEYS if key in features), None)
            names = getattr(features.get(key), "names", None)
        if isinstance(names, list | tuple | np.ndarray) and all(isinstance(name, str) for name in names):
            return [str(name) for name in names]
        return []

    def _parts(self) -> list["DatasetView"]:
        """Return the parts of a ConcatDataset. Any other Dataset has none."""
        if type(self.dataset) is not ConcatDataset:
            return []
        return [DatasetView.of(part) for part in self.dataset.datasets]

    def _part_class_names(self) -> list[list[str]]:
        """Return the class names of each Dataset inside any number of ConcatDatasets."""
        if not self._parts():
            return [self._class_names()]
        return [names for part in self._parts() for names in part._part_class_names()]

    def _label_names(self, arity: Arity) -> list[str] | None:
        """Return the class name of each input, or None if samples would have to be loaded for that."""
        if not self._parts():
            names = self._class_names()
            targets = self._targets(arity) if names and self._is_image_folder() else None
            return None if targets is None else [names[target] for target in targets]
        label_names: list[str] = []
        for part in self._parts():
            part_names = part._label_names(arity)
            if part_names is None:
                return None
            label_names += part_names
        return list(self._select(label_names))

    def _targets(self, arity: Arity) -> Any:
        """Return the targets of those Datasets that are known to yield them unchanged, or else None."""
        if self._is_image_folder():
            if self.dataset.target_transform is None:
                return [target for _, target in self._select(self.dataset.samples)]
        elif type(self.dataset) is TensorDataset:
            _, targets = split_item(self.dataset.tensors, arity)
            if isinstance(targets, Tensor) and targets.ndim <= 2:
                return targets if self.rows is None else targets[torch.tensor(self.rows, dtype=torch.long)]
        elif isinstance(self.dataset, list | tuple):
            samples = self._select(self.dataset)
            if all(isinstance(sample, tuple | list) and len(sample) == 2 for sample in samples) and arity.least < 2:
                targets = [target for _, target in samples]
                if all(map(is_number, targets)):
                    return targets
        return None

    def _is_image_folder(self) -> bool:
        """Tell whether torchvision's own code fetches the samples. torchvision is not imported for this."""
        fetch = getattr(type(self.dataset), "__getitem__", None)
        has_root = isinstance(getattr(self.dataset, "root", None), str | Path)
        return has_root and getattr(fetch, "__qualname__", "") == "DatasetFolder.__getitem__"

    def _select(self, items: Sequence[Any]) -> Sequence[Any]:
        return items if self.rows is None else [items[row] for row in self.rows]
