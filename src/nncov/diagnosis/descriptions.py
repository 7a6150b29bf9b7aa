"""Describe a group of inputs by the one or two plain traits that best separate it from the rest."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from nncov.data.properties import InputProperties
from nncov.diagnosis.traits import Trait, TraitSearch, TraitSource, finite_mean, measure_separation
from nncov.runs.proportion import Proportion

NO_DESCRIPTION = "no simple description"
MIN_SEPARATION = 0.5

_MAX_INPUTS = 4000  # Of each side. More would not change a figure of two digits by much.
_MIN_FIRST_SEPARATION = 0.3
_MIN_SECOND_GAIN = 0.04
_MIN_ONLY_SEPARATION = 0.75
_WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")


@dataclass(frozen=True, eq=False)
class Attributes:
    """This is all that is known of some inputs and could describe them. A class is -1 where it is unknown."""

    properties: InputProperties | None
    metadata: Mapping[str, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None
    predicted: np.ndarray | None = None
    confidence: np.ndarray | None = None
    texts: Sequence[str | None] | None = None
    """The inputs' names. Their words are used if the inputs are texts."""
    class_name: Callable[[int], str] = str

    def __len__(self) -> int:
        parts = (self.properties, self.labels, self.predicted, self.confidence, self.texts, *self.metadata.values())
        return next((len(part) for part in parts if part is not None), 0)

    def take(self, rows: np.ndarray) -> "Attributes":
        """Select inputs by their positions or by a mask."""
        rows = np.arange(len(self))[rows] if len(self) else np.zeros(0, dtype=int)
        return replace(
            self,
            properties=None if self.properties is None else self.properties.take(rows),
            metadata={name: values[rows] for name, values in self.metadata.items()},
            labels=None if self.labels is None else self.labels[rows],
            predicted=None if self.predicted is None else self.predicted[rows],
            confidence=None if self.confidence is None else self.confidence[rows],
            texts=None if self.texts is None else [self.texts[row] for row in rows.tolist()],
        )

    def columns(self) -> dict[tuple[TraitSource, str], np.ndarray]:
        """Return every attribute but the words as a column, by its source and its name."""
        columns: dict[tuple[TraitSource, str], np.ndarray] = {}
        for name, values in self.metadata.items():
            columns["metadata", name] = values
        if self.properties is not None and self.properties.kind != "other":
            for name, values in self.properties.columns.items():
                columns[self.properties.kind, name] = values
        if self.labels is not None:
            columns["class", "label"] = self._name_classes(self.labels)
        if self.predicted is not None:
            columns["predicted", "prediction"] = self._name_classes(self.predicted)
        if self.confidence is not None:
            columns["confidence", "confidence"] = self.confidence
        return columns

    def words(self) -> list[set[str]]:
        """Return the distinct words of each input, or an empty list if the inputs are not texts that were kept."""
        if self.texts is None or self.properties is None or self.properties.kind != "text":
            return []
        return [set(_WORD.findall((text or "").lower())) for text in self.texts]

    def _name_classes(self, classes: np.ndarray) -> np.ndarray:
        return np.array([self.class_name(index) if index >= 0 else None for index in classes.tolist()], dtype=object)


@dataclass(frozen=True)
class Description:
    """This says in plain words what sets a group apart. Without traits, its text is `NO_DESCRIPTION`.

    Attributes:
        only: What the group amounts to, if it is no more than a class or the inputs of low confidence.
        image_means: The group's mean of every image property, which the test of causes imitates.
    """

    text: str
    traits: tuple[Trait, ...] = ()
    only: Literal["class", "confidence"] | None = None
    image_means: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class CauseTest:
    """This is the outcome of changing labelled inputs from outside a group as the group's description suggests.

    Attributes:
        mutator: The name of the mutator.
        change: The change in plain words, such as "darkening".
        share_before: How many of the inputs lie in the group as they are.
        share_after: How many lie in it once they are changed.
        is_cause: Whether the change moves many of them into the group.
    """

    mutator: str
    change: str
    inputs: int
    share_before: Proportion
    share_after: Proportion
    accuracy_before: Proportion
    accuracy_after: Proportion
    is_cause: bool


def describe_group(members: Attributes, rest: Attributes) -> Description:
    """Find the one or two traits that best separate a group from the rest. What either side lacks is ignored.

    Example:
        >>> night = Attributes(None, {"time": np.array(["night"] * 20, dtype=object)})
        >>> day = Attributes(None, {"time": np.array(["day"] * 80, dtype=object)})
        >>> describe_group(night, day).text
        'time is night (100% against 0%)'
    """
    members = _take_sample(members)
    rest = _take_sample(rest)
    search = _prepare_search(members, rest)
    is_member = search.is_member
    first = search.find_best(np.ones(len(is_member), dtype=bool), _MIN_FIRST_SEPARATION)
    if first is None:
        return Description(NO_DESCRIPTION)
    traits = [first.trait]
    separation = first.trait.separation
    second = search.find_best(first.holds, MIN_SEPARATION)
    if second is not None:
        joint_separation = measure_separation(first.holds & second.holds, is_member)
        if joint_separation >= separation + _MIN_SECOND_GAIN:
            traits.append(second.trait)
            separation = joint_separation
    if separation < MIN_SEPARATION:
        return Description(NO_DESCRIPTION)

    text = " and ".join(trait.text for trait in traits)
    sources = {trait.source for trait in traits}
    if separation >= _MIN_ONLY_SEPARATION and sources <= {"class", "predicted"}:
        return Description(f"only a class: {text}", tuple(traits), "class")
    if sources == {"confidence"} and first.trait.direction < 0:
        return Description(f"only {text}", tuple(traits), "confidence")
    means = {name: finite_mean(values) for (source, name), values in members.columns().items() if source == "image"}
    return Description(text, tuple(traits), image_means=means)


def _take_sample(attributes: Attributes) -> Attributes:
    if len(attributes) <= _MAX_INPUTS:
        return attributes
    return attributes.take(np.random.default_rng(0).choice(len(attributes), _MAX_INPUTS, replace=False))


def _prepare_search(members: Attributes, rest: Attributes) -> TraitSearch:
    """Join the attributes that both sides have, with the members first."""
    rest_columns = rest.columns()
    columns = {
        key: np.concatenate([values, rest_columns[key]])
        for key, values in members.columns().items()
        if key in rest_columns
    }
    member_words = members.words()
    rest_words = rest.words()
    words = member_words + rest_words if any(member_words) and any(rest_words) else None
    return TraitSearch(np.arange(len(members) + len(rest)) < len(members), columns, words)
