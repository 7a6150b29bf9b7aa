"""Match the labels of all data sets with a model's outputs, so that one class has one index everywhere.

The user's list of classes decides first, then the model's, then the training data, and last the data set itself.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nncov.data.batch import UNLABELLED
from nncov.data.cells import parse_integer
from nncov.data.classes import Classes, normalise_class_name
from nncov.data.labels import MISSING, LabelKind, Labels
from nncov.errors import NncovError, ResultWarning, format_list, option
from nncov.results import Assumption

CountOutputs = Callable[[], int | None]
"""Returns the number of scores that the model gives for an input, or None. It may have to run the model."""

_NAMED_KINDS = (LabelKind.NAMES, LabelKind.CATEGORIES, LabelKind.CODES)
_NUMBERED_KINDS = (LabelKind.NUMBERS, LabelKind.NUMERALS, LabelKind.NUMBERED_FOLDERS)
TRAINING_DATA = "the training data"


@dataclass(frozen=True)
class ClassOrder:
    """This is what some data shows of the order of a model's classes. A profile keeps that of its training data."""

    names: Classes | None = None
    is_alphabetical: bool = False
    """Whether the order of `names` is only a guess."""
    values: list[int] | None = None
    """The number that labels each class, if the numbers are not the indices."""
    starts_at_zero: bool = False
    """Whether the number 0 is a label, which shows that numbers are indices."""


class _Lookup(NamedTuple):
    """This turns the stored values of one source into class indices."""

    indices: Mapping[int, int] | None = None
    """By stored value. None if the values are the indices."""
    order: ClassOrder | None = None
    """The data's own order, if nothing else decided. It holds only for a model with that many classes."""


class ClassMapper:
    """Turns stored labels into the indices of a model's outputs, and keeps what it had to guess on the way."""

    def __init__(self, user_classes: Classes | None, model_classes: Classes | None) -> None:
        self._user_classes = user_classes
        self._model_classes = model_classes
        self.training_labels: Sequence[Labels] = ()
        """The labels of each source of the training data. Set them before any data is read."""
        self.training_order: ClassOrder | None = None
        """The order from a profile, or from `training_labels` once it has been needed."""
        self.warnings: list[ResultWarning] = []
        self.assumptions: list[Assumption] = []
        self._lookups: dict[Labels, _Lookup] = {}
        self._lookup_states: dict[Labels, tuple[LabelKind, int]] = {}
        self._streamed_values: dict[Labels, set[int]] = {}

    def to_indices(
        self, values: Tensor, labels: Labels, peers: Sequence[Labels], count_outputs: CountOutputs
    ) -> Tensor:
        """Return the class index of each of `values`, which come from `labels`. `peers` are those of its suite."""
        if self.training_order is None and self.training_labels:
            self.training_order = self._find_training_order(count_outputs)
        is_stream = labels.values is None
        # A stream shows its kind with its first label, and may bring further names with any batch.
        state = (labels.kind, len(labels.names))
        if self._lookup_states.get(labels) != state:
            self._lookups[labels] = self._choose_lookup(labels, peers, count_outputs)
            self._lookup_states[labels] = state
        if labels.assumption is not None:
            self._assume(labels.assumption)
        indices = self._lookups[labels].indices
        if indices is None:
            if is_stream and labels.kind in _NUMBERED_KINDS:
                self._streamed_values.setdefault(labels, set()).update(values.unique().tolist())
            return values.clamp(min=UNLABELLED)
        distinct, positions = values.unique(return_inverse=True)
        unknown = [value for value in distinct.tolist() if value >= 0 and value not in indices]
        if unknown:
            raise NncovError(
                f"{labels.origin} has labels that are none of the classes: {format_list(unknown)}. "
                f"Correct them, or list every class with {option('classes')}."
            )
        table = [indices.get(value, UNLABELLED) for value in distinct.tolist()]
        return torch.tensor(table, dtype=torch.long, device="cpu")[positions]

    def own_order(self, labels: Labels) -> ClassOrder | None:
        """Return the order of names that the data itself gave to these labels, if nothing else decided."""
        return self._lookups.get(labels, _Lookup()).order

    def find_stream_problem(self, labels: Labels, count_outputs: CountOutputs) -> str | None:
        """Describe a stream whose numbers were taken as indices, and which has by its end shown that they are not."""
        numbers = self._streamed_values.get(labels, set()) - {MISSING}
        is_settled = self.training_order is not None and self.training_order.starts_at_zero
        has_user_indices = self._user_classes is not None and self._user_classes.are_values
        values = None if is_settled or has_user_indices else infer_class_values(numbers, count_outputs)
        if values is None:
            return None
        return (
            f"The labels of {labels.origin} are {format_list(values)}, which may be the model's classes in this order, "
            f"or indices from 0. List the label of each output with {option('classes')}, as in "
            f"[{format_list(values)}] or [{format_list(range(len(values)))}]."
        )

    def _choose_lookup(self, labels: Labels, peers: Sequence[Labels], count_outputs: CountOutputs) -> _Lookup:
        if labels.kind in _NAMED_KINDS:
            return self._look_up_names(labels, peers, count_outputs)
        if labels.kind in _NUMBERED_KINDS:
            return _Lookup(self._look_up_numbers(labels, peers, count_outputs))
        if labels.kind is LabelKind.BOOLEANS:
            for classes in self._known_classes():
                indices = _find_names(["false", "true"], classes)
                if len(indices) == 2:
                    return _Lookup(indices)
        return _Lookup()

    def _known_classes(self) -> list[Classes]:
        """Return the lists of classes that apply, the one that decides first."""
        if self._user_classes is not None:
            return [self._user_classes]
        training_classes = self.training_order.names if self.training_order else None
        return [classes for classes in (self._model_classes, training_classes) if classes is not None]

    def _find_training_order(self, count_outputs: CountOutputs) -> ClassOrder:
        """Work out the order from the training data alone, so that a profile gives the same as its data."""
        numbers = _numbers_of(self.training_labels)
        if self._user_classes is not None and self._user_classes.are_values:
            return ClassOrder(self._user_classes, values=list(self._user_classes.indices_by_number()))
        if self._user_classes is not None:
            order = ClassOrder(self._user_classes)
        else:
            order = _order_names(self.training_labels, TRAINING_DATA, count_outputs)
            names = list(order.names.names.values()) if order.names else []
            if self._model_classes is not None and _find_names(names, self._model_classes):
                order = ClassOrder()  # The model's own list decides on these names.
        values = _order_numbers(self.training_labels, count_outputs)
        return replace(order, values=values, starts_at_zero=0 in numbers)

    def _look_up_names(self, labels: Labels, peers: Sequence[Labels], count_outputs: CountOutputs) -> _Lookup:
        """Find names in the first list of classes that has them, and else number them in the data's own order."""
        needed = labels.distinct_values() & set(range(len(labels.names))) or set(range(len(labels.names)))
        training = self.training_order or ClassOrder()
        for classes in self._known_classes():
            indices = _find_names(labels.names, classes)
            is_training = classes is training.names
            if needed <= indices.keys():
                if is_training:
                    return self._follow_training_order(labels, indices, training)
                return _Lookup(None if _keeps_order(indices) and labels.kind is LabelKind.CODES else indices)
            unknown = format_list(f"'{labels.names[value]}'" for value in sorted(needed - indices.keys()))
            if classes is self._user_classes:
                if labels.kind is LabelKind.CODES and _keeps_order(indices):
                    return _Lookup()  # The user has other names for the same indices.
                raise NncovError(
                    f"{labels.origin} has classes that {classes.origin} does not list, or lists twice: {unknown}. "
                    "Add them, or correct the names."
                )
            if is_training and len(classes.names) != count_outputs():
                continue  # The training data lacks classes itself, so it shows no order.
            fits_in_own_order = len(labels.names) == len(classes.names) and _keeps_order(indices)
            if indices and (is_training or not fits_in_own_order):
                self._warn_of_unknown_names(labels, classes, unknown, "These inputs count as unlabelled")
                return _Lookup(dict.fromkeys(needed, UNLABELLED) | indices)
            if len(labels.names) == len(classes.names):
                self._warn_of_unknown_names(labels, classes, unknown, "They are matched by their position")
        return self._use_own_order(labels, peers, count_outputs)

    def _follow_training_order(self, labels: Labels, indices: dict[int, int], training: ClassOrder) -> _Lookup:
        """Number names as in the training data, unless that order is a guess and these labels are indices."""
        assert training.names is not None
        declares_all = labels.kind is not LabelKind.NAMES and len(labels.names) == len(training.names.names)
        if training.is_alphabetical and declares_all and not _keeps_order(indices):
            keeps_codes = labels.kind is LabelKind.CODES
            message = (
                f"{labels.origin} orders its classes as {format_list(labels.names)}, and {TRAINING_DATA} has them "
                f"alphabetically. {'Each keeps its order' if keeps_codes else 'The alphabetical order is used'}. "
                f"Give the model's order with {option('classes')}."
            )
            self._warn(ResultWarning("class-orders-differ", message))
            if keeps_codes:
                return _Lookup()
        if labels.kind is LabelKind.CODES and _keeps_order(indices):
            return _Lookup(None, training)
        return _Lookup(indices, training)

    def _use_own_order(self, labels: Labels, peers: Sequence[Labels], count_outputs: CountOutputs) -> _Lookup:
        """Number names in the order that their suite declares, or else alphabetically."""
        if labels.kind is LabelKind.NAMES and labels.values is None:
            # One batch does not show all the names, so their alphabetical order would mean nothing.
            raise NncovError(f"{labels.origin} has class names for labels. Give their order with {option('classes')}.")
        if labels.kind is LabelKind.NAMES:
            _refuse_words_among_numbers(labels)
        order = _order_names(peers, labels.origin, count_outputs)
        assert order.names is not None
        indices = _find_names(labels.names, order.names)
        if labels.kind is LabelKind.CODES and (_keeps_order(indices) or order.is_alphabetical):
            return _Lookup(None, _order_names([labels], labels.origin, count_outputs))
        return _Lookup(indices, order)

    def _look_up_numbers(
        self, labels: Labels, peers: Sequence[Labels], count_outputs: CountOutputs
    ) -> dict[int, int] | None:
        """Return the index of the class that each number stands for, or None if the numbers are the indices."""
        numbers = _numbers_of(peers)
        for classes in self._known_classes():
            if self._numbers_are_names(labels, numbers, classes):
                return classes.indices_by_number()
        if self._user_classes is not None and self._user_classes.are_values:
            return self._user_classes.indices_by_number()

        training = self.training_order or ClassOrder()
        values = training.values
        if values is not None and not {number for number in numbers if number >= 0} <= set(values):
            self._warn_of_other_numbering(labels, numbers, format_list(values))
            values = None
        if values is None:
            values = _order_numbers(peers, count_outputs)
        if values is not None and training.starts_at_zero:
            self._warn_of_other_numbering(labels, numbers, "indices from 0")
            values = None
        if values is None:
            self._check_indices(labels, numbers, training)
            return None
        if labels.kind is LabelKind.NUMBERED_FOLDERS and values[0] >= 0 and values != sorted(values, key=str):
            raise NncovError(
                f"The folders of {labels.origin} may be in the order of their numbers ({format_list(values)}), or of "
                f"their names, as ImageFolder has it ({format_list(sorted(values, key=str))}). "
                f"Give the model's order with {option('classes')}."
            )
        self._assume_order(f"The labels {format_list(values)} are the model's classes, in this order.")
        return {value: index for index, value in enumerate(values)}

    def _numbers_are_names(self, labels: Labels, numbers: set[int], classes: Classes) -> bool:
        """Tell whether numbers are the names in a list of classes, rather than indices into it."""
        by_number = classes.indices_by_number()
        labelled = {number for number in numbers if number >= 0 or number in by_number}
        if not by_number or not labelled <= by_number.keys():
            return False
        if classes.are_values or not labelled <= classes.names.keys():
            return True
        if labelled and all(by_number[number] == number for number in labelled):
            return False
        are_names = labels.kind is not LabelKind.NUMBERS and classes is not self._model_classes
        if labelled:
            reading = "names in" if are_names else "indices into"
            self._assume_order(f"The labels of {labels.origin} are {reading} the classes of {classes.origin}.")
        return are_names

    def _check_indices(self, labels: Labels, numbers: set[int], training: ClassOrder) -> None:
        """Note what is doubtful about taking numbers as class indices."""
        indices = sorted(number for number in labels.distinct_values() if number >= 0)
        is_named = self._user_classes is not None
        if labels.kind is not LabelKind.NUMBERS and self._user_classes is not None:
            unknown = [f"'{index}'" for index in indices if index not in self._user_classes.names]
            if unknown:
                raise NncovError(
                    f"{labels.origin} has classes that {self._user_classes.origin} does not list, or lists twice: "
                    f"{format_list(unknown)}. Add them, or correct the names."
                )
        if labels.kind is LabelKind.NUMBERED_FOLDERS and not is_named and indices != sorted(indices, key=str):
            self._assume_order("A folder's number is its class index, although ImageFolder puts 10 before 2.")
        elif indices[:2] == [1, 2] and 0 not in numbers and not training.starts_at_zero:
            self._assume_order(f"The labels of {labels.origin} count from 0, although none of them is 0.")

    def _warn_of_unknown_names(self, labels: Labels, classes: Classes, unknown: str, outcome: str) -> None:
        message = (
            f"{labels.origin} has classes that {classes.origin} lacks: {unknown}. {outcome}. "
            f"Correct the names, or map them to indices with {option('classes')}."
        )
        self._warn(ResultWarning("unknown-classes", message))

    def _warn_of_other_numbering(self, labels: Labels, numbers: set[int], training_numbers: str) -> None:
        message = (
            f"{labels.origin} has the labels {format_list(sorted(numbers))}, and {TRAINING_DATA} has "
            f"{training_numbers}. Number both alike, or list the label of each output with {option('classes')}."
        )
        self._warn(ResultWarning("class-numbers-differ", message))

    def _assume_order(self, message: str) -> None:
        self._assume(Assumption("class-order", message, "classes"))

    def _assume(self, assumption: Assumption) -> None:
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    def _warn(self, warning: ResultWarning) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def infer_class_values(numbers: Collection[int], count_outputs: CountOutputs) -> list[int] | None:
    """Return the number that labels each class, if these numbers cannot be the indices and fit in another way.

    These are -1 and +1 for two classes, 1 to n for n classes, or as many other numbers as there are classes.
    """
    if set(numbers) == {-1, 1}:
        return [-1, 1] if count_outputs() in (1, 2) else None
    labelled = sorted(number for number in numbers if number >= 0)
    if len(labelled) < 2 or labelled[0] == 0:
        return None
    outputs = count_outputs()
    if labelled[0] == 1 and labelled[-1] == outputs:
        return list(range(1, labelled[-1] + 1))
    return labelled if len(labelled) == outputs else None


def _order_numbers(peers: Sequence[Labels], count_outputs: CountOutputs) -> list[int] | None:
    """Return the number that labels each class of a suite, in the order of its categories if it has any."""
    values = infer_class_values(_numbers_of(peers), count_outputs)
    for labels in peers:
        if values is not None and sorted(labels.numeric_categories) == values:
            return labels.numeric_categories
    return values


def _order_names(peers: Sequence[Labels], origin: str, count_outputs: CountOutputs) -> ClassOrder:
    """Return the declared order that holds all the names of a suite, or else their alphabetical order."""
    named = [labels for labels in peers if labels.kind in _NAMED_KINDS and labels.names]
    names = sorted({name for labels in named for name in labels.names})
    if not names:
        return ClassOrder()
    for labels in sorted(named, key=lambda labels: len(labels.names), reverse=True):
        if labels.kind is not LabelKind.NAMES:
            declared = Classes.from_names(labels.names, origin)
            if labels.names == sorted(set(labels.names)) and labels.kind is LabelKind.CATEGORIES:
                continue  # pandas sorts the categories that it finds, which declares nothing.
            if len(named) == 1 or len(_find_names(names, declared)) == len(names):
                return ClassOrder(declared)
    classes = _group_spellings(named, partial(unicodedata.normalize, "NFC"))
    caseless_classes = _group_spellings(named, normalise_class_name)
    # "Dog" and "dog" are one class, unless the model has an output for each, as for capital and small letters.
    if len(caseless_classes) < len(classes) and len(classes) != count_outputs():
        classes = caseless_classes
    return ClassOrder(Classes.from_rows(dict(enumerate(classes)), origin), is_alphabetical=True)


def _group_spellings(peers: Sequence[Labels], normalise: Callable[[str], str]) -> list[list[str]]:
    """Return the spellings of each class, with the most frequent first, and the classes sorted by that one.

    A few labels that are spelt differently then leave the order as it would be without them.
    """
    counts: Counter[str] = Counter()
    for labels in peers:
        counts.update(dict.fromkeys(labels.names, 0))
        if labels.values is not None:
            values, frequencies = labels.values.unique(return_counts=True)
            for value, frequency in zip(values.tolist(), frequencies.tolist(), strict=True):
                if 0 <= value < len(labels.names):
                    counts[labels.names[value]] += frequency
    spellings: dict[str, list[str]] = {}
    # Of equally frequent spellings, the one that sorts last is in small letters and has composed accents.
    for name in sorted(counts, key=lambda name: (counts[name], name), reverse=True):
        spellings.setdefault(normalise(name), []).append(name)
    return sorted(spellings.values())


def _find_names(names: Sequence[str], classes: Classes) -> dict[int, int]:
    """Return, by position, the class index of each name that `classes` has."""
    indices = {position: classes.index(name) for position, name in enumerate(names)}
    return {position: index for position, index in indices.items() if index is not None}


def _keeps_order(indices: Mapping[int, int]) -> bool:
    return all(position == index for position, index in indices.items())


def _numbers_of(peers: Sequence[Labels]) -> set[int]:
    return {number for labels in peers if labels.kind in _NUMBERED_KINDS for number in labels.distinct_values()}


def _refuse_words_among_numbers(labels: Labels) -> None:
    words = [f"'{name}'" for name in labels.names if parse_integer(name) is None]
    if 2 * len(words) < len(labels.names):
        raise NncovError(
            f"{labels.origin} has labels that are not class indices like the rest: {format_list(words)}. Correct them."
        )
