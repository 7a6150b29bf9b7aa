"""Defines multi-label classification, where any number of the classes may hold for an input."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, format_count, format_list, option
from nncov.models.outputs import scores_in
from nncov.results import Assumption
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.drawings import Drawing, Panel, Span
from nncov.tasks.fuzzing import Change
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.plain_values import name_input

DEFAULT_THRESHOLD = 0.5
# A probability this near the threshold is a toss-up. The fuzzer neither keeps it in a seed nor blames it in a mutant.
FUZZ_SLACK = 0.2
_NOT_KEPT = -1
# A probability that was computed as a difference may lie this far outside its range.
_ROUNDING = 1e-3
_QUOTED = re.compile(r"(['\"])(.*?)\1")
_TRUTH_VALUES = {"true": "1", "false": "0", "1.0": "1", "0.0": "0", "1.": "1", "0.": "0"}


class Multilabel(Task):
    """An output is a vector of probabilities, and a label is a vector of 0 and 1.

    An outcome has a row for each class that is expected or predicted: its index, and whether it is each of the two.
    """

    name = "multilabel"
    metric_kinds = (Metric("f1"), Metric("f1_macro"))
    error_name = "share of wrong labels"
    option_names = ("threshold",)
    reads_scores = True
    tolerance_limits_movement = True
    notes = (
        "The model is multi-label, so an input's confidence is that of its least sure class, not its likeliest one.",
    )
    threshold = DEFAULT_THRESHOLD

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether the labels are rows of 0 and 1 as wide as the output, or lists of names."""
        scores = scores_in(output.value, len(output.batch))
        targets = output.targets
        if scores is None or scores.shape[1] < 2 or targets is None or not output.label_summary.has_other_targets:
            return False
        if isinstance(targets, np.ndarray):
            return targets.shape[1:] == scores.shape[1:] and bool(np.isin(targets, (0, 1)).all())
        lists = [target for target in targets if target is not None]
        return bool(lists) and all(isinstance(each, list) and all(isinstance(x, str) for x in each) for each in lists)

    def prepare(self) -> None:
        if self.options.threshold is not None:
            self.threshold = self.options.threshold
        if not 0 < self.threshold < 1:
            raise UsageError(f"{option('threshold')} is a probability between 0 and 1, not {self.threshold:g}.")

    def decode(self, output: ModelOutput) -> Tensor:
        """Return the probability of each class, as an (inputs, classes) tensor on the CPU."""
        scores = scores_in(output.value, len(output.batch))
        if scores is None:
            raise NncovError(
                "A multi-label model returns (inputs, classes), and this one does not. "
                f"Choose one of its outputs with {option('output')}, or another {option('task')}."
            )
        scores = scores.detach().cpu().to(torch.float64, copy=True)
        self.facts["classes"] = scores.shape[1]
        stated = self.options.scores
        are_probabilities = output.ended_in_sigmoid if stated is None else stated == "probabilities"
        if stated is None:
            kind = "probabilities" if are_probabilities else "logits, to which a sigmoid is applied"
            self.assume(Assumption("scores", f"The scores are taken as {kind}.", "scores"))
        if not are_probabilities:
            return scores.sigmoid()
        if ((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any():
            raise NncovError(
                "The model's scores were taken as probabilities, and some are not from 0 to 1. "
                f"If they are logits, use {option('scores', 'logits')}."
            )
        return scores.clamp(0, 1)

    def read_labels(self, batch: Batch) -> Sequence[np.ndarray | None]:
        """Return each input's classes as a vector of 0 and 1. Call `decode` first, which shows how many there are."""
        targets = batch.targets
        if targets is None:
            return [None] * len(batch)
        if isinstance(targets, np.ndarray) and targets.shape[1:] == (self._width,) and np.isin(targets, (0, 1)).all():
            return list(targets.astype(np.int8))
        if any(target is None for target in targets):
            self.warn("empty-labels", "Inputs with an empty label are left out of the metrics. For no class, write [].")
        return [None if target is None else self._read_label(target, batch, row) for row, target in enumerate(targets)]

    def judge(self, output: Any, label: Any) -> Outcome:
        probabilities = np.asarray(output)
        predicted = probabilities > self.threshold
        is_finite = bool(np.isfinite(probabilities).all())
        # The least sure of the decisions says how sure the model is of the whole set.
        confidence = float(np.where(predicted, probabilities, 1 - probabilities).min())
        scores = {"confidence": confidence, "margin": float(np.abs(probabilities - self.threshold).min())}
        prediction = self._name_classes(predicted) if is_finite else "NaN"
        if label is None:
            return Outcome(prediction, scores=scores)
        expected = label == 1
        wrong = int(np.count_nonzero(expected != predicted)) if is_finite else len(expected)
        (classes,) = (expected | predicted).nonzero()
        rows = np.array([classes, expected[classes], predicted[classes]]).T
        return Outcome(prediction, wrong > 0, wrong / len(expected), scores, rows, self._name_classes(expected))

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Return the F1 scores as scikit-learn does, where a class that is never expected or predicted scores 0."""
        hits, expected, predicted = self._count_by_class(outcomes)
        totals = expected + predicted
        if not totals.any():
            return {"f1": None, "f1_macro": None}
        return {"f1": 2 * hits.sum() / totals.sum(), "f1_macro": (2 * hits / totals.clip(min=1)).mean()}

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        counts = zip(*(column.tolist() for column in self._count_by_class(outcomes)), strict=True)
        rows: list[list[Any]] = [
            [
                self.class_name(index),
                expected,
                _share(hits, predicted),
                _share(hits, expected),
                _share(2 * hits, expected + predicted),
            ]
            for index, (hits, expected, predicted) in enumerate(counts)
        ]
        rows.sort(key=lambda row: 2 if row[-1] is None else row[-1])
        return [MetricTable("By class, the lowest F1 first", ["class", "inputs", "precision", "recall", "f1"], rows)]

    def draw(self, batch: Batch, output: Any, label: Any) -> Drawing:
        probabilities = np.asarray(output)
        predicted = probabilities > self.threshold
        is_wrong = np.zeros_like(predicted) if label is None else (label != _NOT_KEPT) & ((label == 1) != predicted)

        def list_spans(chosen: np.ndarray) -> tuple[Span, ...]:
            spans = []
            for index in np.flatnonzero(chosen).tolist():
                spans += [Span(self.class_name(index), f"{probabilities[index]:.0%}", bool(is_wrong[index])), Span(" ")]
            return tuple(spans[:-1]) or (Span("no class"),)

        image = self.image_of(batch)
        picture = None if image is None else Panel.of_image(image).image
        return Drawing(Panel(() if label is None else list_spans(label == 1), picture), Panel(list_spans(predicted)))

    def describe_label(self, label: Any) -> str:
        return self._name_classes(np.asarray(label) == 1)

    def describe_output(self, output: Any) -> str:
        return self._name_classes(np.asarray(output) > self.threshold)

    def fuzz_target(self, label: Any, output: Any) -> np.ndarray | None:
        """Return the decisions that the model gets clearly right, with -1 for the others."""
        probabilities = np.asarray(output)
        predicted = probabilities > self.threshold
        is_kept = np.abs(probabilities - self.threshold) >= self._slack
        if label is not None:
            is_kept &= predicted == (label == 1)
        return np.where(is_kept, predicted, _NOT_KEPT).astype(np.int8) if is_kept.any() else None

    def compare(self, target: Any, output: Any) -> Change:
        """Fail a mutant for each kept decision that is now clearly the other way."""
        target = np.asarray(target)
        probabilities = np.asarray(output)
        leads = np.where(target == 1, probabilities - self.threshold, self.threshold - probabilities) + self._slack
        leads[target == _NOT_KEPT] = np.inf
        failures = {
            index: f"{'lost' if target[index] else 'added'} {self.class_name(index)}"
            for index in np.flatnonzero(leads <= 0).tolist()
        }
        return Change(failures, float(leads.min()))

    @property
    def _slack(self) -> float:
        return min(FUZZ_SLACK, self.threshold / 2, (1 - self.threshold) / 2)

    @property
    def _width(self) -> int:
        return int(self.facts["classes"])

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name.strip().casefold(): index for index, name in self.class_names.items()}

    def _name_classes(self, chosen: np.ndarray) -> str:
        return ", ".join(map(self.class_name, chosen.nonzero()[0].tolist())) or "no class"

    def _count_by_class(self, outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count for each class the inputs on which it is both expected and predicted, expected, and predicted."""
        classes, expected, predicted = outcomes.rows.reshape(-1, 3).astype(np.int64).T
        hits, expected, predicted = (
            np.bincount(classes[chosen == 1], minlength=self._width)
            for chosen in (expected * predicted, expected, predicted)
        )
        return hits, expected, predicted

    def _read_label(self, target: Any, batch: Batch, row: int) -> np.ndarray:
        """Read a row of 0 and 1, or the names or indices of the classes that hold, from a list or from text."""
        items = self._list_items(target)
        numerals = [_TRUTH_VALUES.get(item.lower(), item) for item in items]
        is_row = set(numerals) <= {"0", "1"}
        if is_row and len(items) == self._width:
            return np.array(numerals).astype(np.int8)
        if isinstance(target, Mapping) or (is_row and len(set(numerals)) < len(items)):
            raise NncovError(
                f"The label of {name_input(batch, row)} has {format_count(len(items), 'value')}, and the model has "
                f"{format_count(self._width, 'class', 'classes')}. Give 0 or 1 for each class, or a list of names."
            )
        label = np.zeros(self._width, np.int8)
        for item in items:
            index = self._indices_by_name.get(item.casefold(), int(item) if item.isdecimal() else self._width)
            if index >= self._width:
                known = format_list(self.class_names.values(), 8) or f"0 to {self._width - 1}"
                raise NncovError(
                    f"The label of {name_input(batch, row)} has the class '{item}', and the model has {known}. "
                    f"Correct it, or list the names of the model's classes in their order with {option('classes')}."
                )
            label[index] = 1
        return label

    def _list_items(self, target: Any) -> list[str]:
        if isinstance(target, Mapping):  # These are several columns of a table.
            self.class_names = self.class_names or dict(enumerate(map(str, target)))
            indices = {name: self._indices_by_name.get(str(name).strip().casefold(), -1) for name in target}
            names = sorted(target, key=indices.__getitem__) if min(indices.values()) >= 0 else list(target)
            return [str(target[name]) for name in names]
        if hasattr(target, "tolist"):
            target = target.tolist()
        if isinstance(target, list | tuple | set | frozenset):
            return [str(item).strip() for item in target]
        text = str(target).strip()
        if text.casefold() in self._indices_by_name:
            return [text]
        text = text.strip("[](){}")
        if text.startswith(("'", '"')):  # pandas writes a list as Python does.
            return [name for _, name in _QUOTED.findall(text)]
        separator = next((mark for mark in "|;," if mark in text), None)
        if separator is None and text.casefold() in self._indices_by_name:
            return [text]
        return [item.strip() for item in text.split(separator) if item.strip()]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
