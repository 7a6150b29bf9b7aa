"""Turn the batches and samples that a user's code gives into `Batch` objects."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from nncov.data.annotations import has_boxes
from nncov.data.batch import Batch, count_inputs, first_tensor, index_range, time_first_leaves, transpose_leaves
from nncov.data.formats.dataset_labels import DatasetView
from nncov.data.images import is_greyscale, to_pixels
from nncov.data.items import Arity, as_tensor, is_number, split_item
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import Labels, read_labels
from nncov.data.records import Records
from nncov.data.source import ReadOptions, Source
from nncov.data.targets import keep_targets
from nncov.data.tensors import leaves, map_leaves, tensors_in
from nncov.errors import NncovError, UsageError, describe_error, option

_COUNTER_KEYS = ("id", "idx", "index")


class PythonSource(Source):
    """This base class turns the batches and samples that a user's code gives into `Batch` objects."""

    def __init__(self, name: str, length: int | None, options: ReadOptions) -> None:
        super().__init__(name, length)
        self._options = options
        self._batch_axis = options.batch_axis
        self._has_separate_labels = False
        self._file_names: list[str] | None = None

    @abstractmethod
    def _read(self, rows: range, size: int | None) -> Iterator[Batch]:
        """Yield the inputs at `rows` with the labels that the data itself has."""

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for batch in self._read(rows, size):
            positions = batch.indices.tolist()
            if self._file_names is not None:
                batch = replace(batch, names=[self._file_names[position] for position in positions])
            yield self.labels.attach(batch, positions) if self._has_separate_labels else batch

    def use_separate_labels(self) -> None:
        """Label the inputs with the labels in the options."""
        if self.estimate is None or self.shuffled:
            raise UsageError(
                f"{option('labels')} needs data of a known length and order. Let {self.name} yield (inputs, labels)."
            )
        self.labels = read_separate_labels(self._options, self.estimate, self.name)
        self.has_label_order = True
        self._has_separate_labels = True

    def _inspect(self, data: Any) -> None:
        """Take over what a Dataset tells of its classes and files."""
        view = DatasetView.of(data)
        self.labels = view.labels(self.name, self._options.arity, self._options.is_classifier)
        named_labels = None
        if self._options.labels is None:
            named_labels = view.labels_by_name(self.name, self._options.arity)
        if named_labels is not None:
            self.labels = named_labels
            self._has_separate_labels = True
        self.has_label_order = view.is_in_order
        self._file_names = view.file_names() if view.has_default_collate else None

    def _make_batch(self, inputs: Any, targets: Any, first_index: int) -> Batch:
        """Make a batch of inputs and targets that are already stacked."""
        inputs = self._pick_texts(inputs)
        if is_texts(inputs):
            labelled = self._make_batch(make_placeholder(len(inputs)), targets, first_index)
            records = Records.of_texts(inputs)
            return replace(labelled, inputs=None, names=records.descriptions(), records=records)
        made_for_model = not isinstance(inputs, np.ndarray)
        inputs = map_leaves(_convert_array, inputs)
        first = first_tensor(inputs, self.name)
        if not self._options.keeps_targets:
            targets = _targets_to_array(targets)
        if self._batch_axis is None and isinstance(first, Tensor) and isinstance(targets, np.ndarray):
            self._batch_axis = _find_batch_axis(first, targets)
        time_first = time_first_leaves(inputs) if self._batch_axis == 1 else ()
        if time_first:
            inputs = transpose_leaves(inputs, time_first)
        count = count_inputs(inputs, self.name)
        indices = index_range(range(first_index, first_index + count))
        batch = Batch(inputs, indices, made_for_model=made_for_model, time_first=time_first)
        return self._read_labels(targets, count).attach(batch, slice(None))

    def _pick_texts(self, inputs: Any) -> Any:
        """Return the texts of a dict that has one text column and no tensors, and any other inputs unchanged."""
        if not isinstance(inputs, Mapping):
            return inputs
        if tensors_in([value for key, value in inputs.items() if key not in _COUNTER_KEYS]):
            return inputs
        text_columns = {key: list(values) for key, values in inputs.items() if is_texts(values)}
        keys = [key for key in self._options.text or text_columns if key in text_columns]
        return text_columns[keys[0]] if len(keys) == 1 else inputs

    def _read_labels(self, targets: Any, count: int) -> Labels:
        """Read the targets of one batch."""
        if self._has_separate_labels:
            return Labels(None)
        is_list = isinstance(targets, list | tuple) and len(targets) == count
        if targets is not None and count and (self._options.keeps_targets or is_list):
            return self._note_labels(keep_targets(targets, count, self.name))
        if not (isinstance(targets, np.ndarray) or hasattr(targets, "iloc")) or not count:
            return Labels(None, has_other_targets=targets is not None)
        if targets.ndim > 1 and len(targets) != count:
            return Labels(None, has_other_targets=True)
        # Once rows have been read as votes, a later batch of one row is read so too.
        is_classifier = self._options.is_classifier or self.labels.assumption is not None
        return self._note_labels(read_labels(targets, count, self.name, is_classifier))

    def _note_labels(self, labels: Labels) -> Labels:
        """Add the labels of one batch to what is known of the source's, and return them as batches carry them."""
        return self.labels.absorb(labels)

    def _collate(self, samples: list[Any], rows: list[int]) -> Iterator[Batch]:
        """Stack samples into batches. Only neighbours of one shape share a batch, so sequences need no padding."""
        has_objects = any(isinstance(sample, tuple | list) and has_boxes(sample[-1]) for sample in samples)
        if has_objects and not self._options.keeps_targets:
            self._options = replace(self._options, task="detection")  # Boxes are never classes.
        samples = [self._name_mask(sample) for sample in samples]
        has_masks = bool(samples) and self._options.arity.least == 1 and _has_mask(samples[0])
        splits_first = bool(samples) and (self._options.keeps_targets or has_masks)
        own_targets = None
        if splits_first:  # Boxes, masks and lists of names are not stacked.
            pairs = [_split_sample(sample, self._options.arity) for sample in samples]
            samples = [inputs for inputs, _ in pairs]
            own_targets = [target for _, target in pairs] if any(target is not None for _, target in pairs) else None
        sizes = [image.size for image in samples if has_masks and isinstance(image, Image.Image)]
        samples = [map_leaves(self._convert_leaf, sample) for sample in samples]
        start = 0
        for _, group in itertools.groupby(samples, lambda sample: [np.shape(leaf) for leaf in leaves(sample)]):
            same_shape = list(group)
            try:
                item = default_collate(same_shape)
            except (TypeError, RuntimeError) as error:
                raise NncovError(
                    f"Cannot batch the samples of {self.name}: {describe_error(error)}. Pass a DataLoader."
                ) from error
            self._batch_axis = 0
            if splits_first:
                inputs, targets = item, own_targets and own_targets[start : start + len(same_shape)]
            else:
                inputs, targets = split_item(item, self._options.arity)
            batch = self._make_batch(inputs, targets, 0)
            if len(sizes) == len(samples):
                batch = replace(batch, image_sizes=np.array(sizes[start : start + len(same_shape)]))
            yield replace(batch, indices=torch.tensor(rows[start : start + len(same_shape)]))
            start += len(same_shape)

    def _name_mask(self, item: Any) -> Any:
        """Make a segmenter's {"image": ..., "mask": ...} a pair. For other models, a mask is an input."""
        is_pair = self._options.task == "segmentation" and isinstance(item, Mapping) and {"image", "mask"} <= set(item)
        return (item["image"], item["mask"]) if is_pair else item

    def _convert_leaf(self, leaf: Any) -> Any:
        """Turn a PIL image or a numeric array into a tensor."""
        if isinstance(leaf, Image.Image):
            channels = self._options.channels or (1 if is_greyscale(leaf) else 3)
            leaf = to_pixels(leaf, channels, self._options.resize, self._options.pixel_range)
        return _convert_array(leaf)


def _split_sample(sample: Any, arity: Arity) -> tuple[Any, Any]:
    """Split one sample into its inputs and its target, also if the input is a text."""
    if isinstance(sample, tuple | list) and len(sample) == 2 and isinstance(sample[0], str):
        return sample[0], sample[1]
    return split_item(sample, arity)


def _has_mask(sample: Any) -> bool:
    """Tell whether a sample is a PIL image with a map of labels, which must not be converted and resized as it is."""
    if not isinstance(sample, tuple | list) or len(sample) != 2 or not isinstance(sample[0], Image.Image):
        return False
    return isinstance(sample[1], Image.Image) or getattr(sample[1], "ndim", 0) > 1


def _targets_to_array(targets: Any) -> Any:
    """Convert a tensor or a list of scalars to an array, and leave other targets unchanged."""
    if isinstance(targets, Tensor):
        if targets.is_floating_point():
            targets = targets.float()
        return targets.detach().cpu().numpy()
    if isinstance(targets, list | tuple) and all(np.isscalar(target) for target in targets):
        return np.asarray(targets)
    if isinstance(targets, list) and all(_is_row(target, targets[0]) for target in targets):
        return np.array(targets)
    if isinstance(targets, list | tuple) and all(_is_label(target) for target in targets):
        return np.array(targets, dtype=object)
    return targets


def _is_row(target: Any, first: Any) -> bool:
    """Tell whether a target is a plain list of numbers that is as long as the first."""
    return isinstance(target, list) and len(target) == len(first) and all(isinstance(x, int | float) for x in target)


def _is_label(target: Any) -> bool:
    return target is None or isinstance(target, str) or is_number(target)


def _find_batch_axis(inputs: Tensor, targets: np.ndarray) -> int:
    """Return 1 for sequences whose second axis, and not their first, matches the labels. Otherwise return 0."""
    matches_second_axis = targets.ndim == 1 and len(inputs) != len(targets) and inputs.shape[1:2] == targets.shape
    return 1 if matches_second_axis and inputs.ndim <= 3 else 0


def make_placeholder(count: int) -> Tensor:
    """Make a tensor without values that stands in for `count` inputs while their labels are read."""
    return torch.empty(count, 0, device="cpu")


def _convert_array(leaf: Any) -> Any:
    return as_tensor(leaf) if is_numeric_array(leaf) else leaf


def is_texts(value: Any) -> bool:
    """Tell whether a value is a list, tuple or vector of one or more strings."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and all(isinstance(item, str) for item in value)


def is_numeric_array(leaf: Any) -> bool:
    """Tell whether a value is a NumPy array of numbers or truth values."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buif"
