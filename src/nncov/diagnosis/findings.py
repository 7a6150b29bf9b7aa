"""Defines each kind of finding that `check` reports. Reading them needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nncov.diagnosis.rule import Rule

if TYPE_CHECKING:
    # It imports SciPy, which the reports of other runs do not need.
    from nncov.diagnosis.descriptions import Description


DataName = Literal["test", "train", "new"]
Interval = tuple[float, float]
"""A 95% Wilson interval."""

DATA_NOUNS = {"test": "the test set", "train": "the training data", "new": "the new data"}


@dataclass(frozen=True)
class Example:
    """This is what a report can show of one input. With `samples=False` it has neither name nor thumbnail."""

    source: DataName
    index: int
    label: int
    """The class, or -1 if the input has no label."""
    predicted: int
    """The predicted class, or -1 if it is not known."""
    name: str | None = None
    """The file name, or the start of the text or row."""
    thumbnail: bytes | None = field(default=None, repr=False)
    """A JPEG file of at most 64 pixels a side."""
    label_text: str | None = None
    """The label in words: the name of a class, or what another task makes of it."""
    predicted_text: str | None = None
    failed: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the thumbnail as plain values."""
        return {
            "source": self.source,
            "index": self.index,
            "label": self.label,
            "predicted": self.predicted,
            "name": self.name,
            "label_text": self.label_text,
            "predicted_text": self.predicted_text,
        }


@dataclass(frozen=True)
class Cause:
    """This is the outcome of applying a change that fits a group's description to labelled inputs outside it."""

    change: str
    """The change in plain words, such as "darkening"."""
    inputs: int
    moved: int
    """How many of the changed inputs fell into the group."""
    accuracy_before: float | None
    accuracy_after: float | None
    reproduces: bool
    """Whether the change moves inputs into the group. For a gap, the changed inputs are then labelled tests."""
    sentence: str

    def to_dict(self) -> dict[str, Any]:
        """Return the outcome as plain values."""
        return {
            "change": self.change,
            "inputs": self.inputs,
            "moved": self.moved,
            "accuracy_before": self.accuracy_before,
            "accuracy_after": self.accuracy_after,
            "reproduces": self.reproduces,
            "sentence": self.sentence,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class ConfirmedGroup:
    """This is what slices and gaps have in common. Their rates come from inputs that played no part in finding them."""

    inputs: np.ndarray = field(repr=False)
    """The indices of all members, ascending."""
    p: float
    """The p-value, corrected for the number of groups that were tried."""
    layers: tuple[str, ...]
    """The layers that show the group best, best first."""
    description: str
    """Such as "darker (mean 0.18 against 0.47)", or "no simple description"."""
    is_described: bool
    confirmed_on: int
    """The number of members from which the rates come."""
    rule: Rule = field(repr=False)
    """The definition of the group, which applies to the stored features of any inputs of the same model."""
    examples: tuple[Example, ...] = field(default=(), repr=False)
    """Typical members."""
    counterexamples: tuple[Example, ...] = field(default=(), repr=False)
    """Typical inputs of the suite that are not members."""
    cause: Cause | None = None
    _description: "Description | None" = field(default=None, repr=False)
    """The traits behind `description`, from which the test of causes chooses a mutator."""

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.inputs)

    def to_dict(self) -> dict[str, Any]:
        """Return the group as plain values."""
        return {
            "description": self.description,
            "size": self.size,
            "p": self.p,
            "confirmed_on": self.confirmed_on,
            "layers": self.layers,
            "cause": self.cause.to_dict() if self.cause else None,
            "examples": [example.to_dict() for example in self.examples],
            "counterexamples": [example.to_dict() for example in self.counterexamples],
            "inputs": self.inputs,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(ConfirmedGroup):
    """A slice is a group of test inputs on which the model fails more often than on the rest."""

    error_rate: float
    """The share of members that fail. For a task such as regression, whose errors are compared, it is their mean."""
    interval: Interval
    rest_error_rate: float
    failure_share: float
    """The share of all failures, or of the total error, that lies in the slice."""
    expected_error_rate: float | None
    """The error rate that the model's own confidence predicts for the slice."""
    is_blind_spot: bool
    """Whether the model is wrong here and sure of itself."""
    only: Literal["class", "low confidence"] | None = None
    """What the slice amounts to, if it is no more than a class or the inputs of low confidence."""
    new_share: float | None = None
    """The share of the new data that falls into the slice."""

    def to_dict(self) -> dict[str, Any]:
        """Return the slice as plain values."""
        return {
            "error_rate": self.error_rate,
            "interval": self.interval,
            "rest_error_rate": self.rest_error_rate,
            "failure_share": self.failure_share,
            "expected_error_rate": self.expected_error_rate,
            "blind_spot": self.is_blind_spot,
            "only": self.only,
            "new_share": self.new_share,
            **super().to_dict(),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Gap(ConfirmedGroup):
    """A gap is a kind of input that is common in the training data or the new data, and rare in the suite."""

    source: Literal["train", "new"]
    """The data that `inputs` refers to. Of large training data, only a sample is searched and listed."""
    share: float
    """The share of that data that lies in the gap."""
    interval: Interval
    test_share: float
    """The share of the suite that lies in the gap."""

    def to_dict(self) -> dict[str, Any]:
        """Return the gap as plain values."""
        return {
            "source": self.source,
            "share": self.share,
            "interval": self.interval,
            "test_share": self.test_share,
            **super().to_dict(),
        }


@dataclass(frozen=True, eq=False)
class UserGroup:
    """These are the test inputs that have one value in a column of `slice_by`."""

    column: str
    value: str
    inputs: np.ndarray = field(repr=False)
    error_rate: float | None
    """It is as for a slice, and None if no member has a label."""
    interval: Interval | None
    rest_error_rate: float | None
    failure_share: float | None
    p: float
    """The p-value of failing more often than the rest, corrected for the number of groups."""
    is_worse: bool
    expected_error_rate: float | None = None

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.inputs)

    def to_dict(self) -> dict[str, Any]:
        """Return the group as plain values."""
        return {
            "column": self.column,
            "value": self.value,
            "size": self.size,
            "error_rate": self.error_rate,
            "interval": self.interval,
            "rest_error_rate": self.rest_error_rate,
            "failure_share": self.failure_share,
            "expected_error_rate": self.expected_error_rate,
            "p": self.p,
            "worse": self.is_worse,
        }


@dataclass(frozen=True)
class Leak:
    """A leak is a test input that equals, or nearly equals, a training input. Both are given by their index."""

    test: int
    train: int
    exact: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the leak as plain values."""
        return {"test": self.test, "train": self.train, "exact": self.exact}


@dataclass(frozen=True)
class Duplicates:
    """These test inputs equal, or nearly equal, each other."""

    inputs: tuple[int, ...]
    labels_conflict: bool


@dataclass(frozen=True)
class SuspectLabel:
    """This test input may have a wrong label."""

    index: int
    label: int
    proposed: int
    score: float
    """A higher score is more suspect."""

    def to_dict(self) -> dict[str, Any]:
        """Return the suspicion as plain values."""
        return {"index": self.index, "label": self.label, "proposed": self.proposed, "score": self.score}


@dataclass(frozen=True)
class ClassFigures:
    """These are the figures of one class. A rate is None where no input defines it."""

    index: int
    name: str
    labelled: int
    recall: float | None
    """The accuracy on the inputs that have this label."""
    interval: Interval | None
    precision: float | None
    too_small: bool
    """Whether the class has too few test inputs to be judged."""


@dataclass(frozen=True)
class NewData:
    """This says how the new data compares with the suite."""

    inputs: int
    differs: bool | None
    """It is None if there were too few inputs to tell."""
    p: float | None
    views: Mapping[str, float]
    """For each part of the network that shows a difference, such as "early", the AUROC of telling the two apart."""
    layers: tuple[str, ...]
    """The layers of those parts."""
    estimated_accuracy: float | None
    """This is a rough warning, never a measurement. Show it together with `estimate_caveat`."""
    estimate_caveat: str

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as plain values."""
        return {
            "inputs": self.inputs,
            "differs": self.differs,
            "p": self.p,
            "views": self.views,
            "layers": self.layers,
            "estimated_accuracy": self.estimated_accuracy,
            "estimate_caveat": self.estimate_caveat,
        }


@dataclass(frozen=True)
class Headline:
    """This is one of the few findings that a report leads with."""

    kind: Literal["slice", "gap", "group", "leaks", "duplicates", "suspect_labels", "shift", "classes"]
    sentence: str
    next_step: str
    examples: tuple[Example, ...] = field(default=(), repr=False)
    counterexamples: tuple[Example, ...] = field(default=(), repr=False)
    """Inputs to show beside them: non-members of a group, or the copy of each example in the same order."""
    position: int | None = None
    """The position of a slice, gap or group in its list."""

    def to_dict(self) -> dict[str, Any]:
        """Return the finding as plain values."""
        return {
            "kind": self.kind,
            "sentence": self.sentence,
            "next_step": self.next_step,
            "position": self.position,
            "examples": [example.to_dict() for example in self.examples],
        }
