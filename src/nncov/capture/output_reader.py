"""Decides which of a model's outputs holds its scores, and what kind of scores those are.

It decides once, from the structure of a trial pass and from the first input, so that no batch can change the answer.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.data_flow import DataFlow
from nncov.config.options import ModelOptions
from nncov.data.batch import Batch, take_targets
from nncov.data.source import Source
from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.models.outputs import SCORE_KEYS, are_distributions, name_tensors, scores_in
from nncov.results import Assumption
from nncov.tasks.base import LabelSummary, ModelOutput, Task

# "ensemble" and "member" hold no embedding, and "pooled_logits" are logits.
_FEATURE_NAME = re.compile(
    r"(feat|emb(?!l|er)|hidden|latent|pool|repr|penult)(?!.*logits?$)|attn|attention|loss|pre_?logit", re.IGNORECASE
)
_AUXILIARY_NAME = re.compile(r"aux", re.IGNORECASE)
_SCORE_NAME = re.compile(r"logit|prob|score|pred|class|main", re.IGNORECASE)
# A task is inferred from this many targets.
_ARRAY_TARGETS = 256
_OTHER_TARGETS = 4


@dataclass(frozen=True, eq=False)
class _OutputCandidate:
    """This is one tensor of a trial pass's output that has a row of numbers for each input."""

    name: str
    tensor: Tensor
    row: Tensor
    """The numbers of the first input that gave finite ones, on the CPU."""

    @property
    def width(self) -> int:
        return len(self.row)

    @property
    def classes(self) -> int:
        return max(2, self.width)

    @property
    def has_unit_length(self) -> bool:
        """Whether the row was normalised as an embedding is. A saturated softmax has that length too."""
        tolerance = 16 * torch.finfo(self.tensor.dtype).eps if self.tensor.is_floating_point() else 0
        is_unit = abs(float(self.row.norm()) - 1) <= min(tolerance, 1e-2)
        return is_unit and float(self.row.abs().max()) < 0.98


class OutputReader:
    """Finds the scores in each output of one model. Call `decide` on a trial pass first."""

    def __init__(self, options: ModelOptions, config: Any) -> None:
        """`config` is the configuration that a model from transformers carries, or else None."""
        if options.scores not in (None, "logits", "probabilities"):
            raise UsageError(f"{option('scores')} is 'logits' or 'probabilities', not '{options.scores}'.")
        self.is_decided = False
        self.rules_out_classes = False
        """Whether the outputs are known not to be scores of which the highest is the prediction."""
        self._options = options
        self._config = config
        self._name = None if options.output is None else str(options.output)
        self._are_probabilities = options.scores == "probabilities"
        self._ended_in_sigmoid = False
        self._labels: LabelSummary | None = None
        self._choice: Assumption | None = None
        self._warnings: list[ResultWarning] = []

    def decide(self, trial: ModelOutput, flow: DataFlow, task: Task) -> None:
        """Choose the tensor with the scores, and find out what they are, for a task that may still be "auto"."""
        self._labels = trial.labels
        self._warnings = []
        if self._name is not None:
            self._name = _resolve_name(self._name, trial.value)
        task_name = task.name
        if task.has_outcomes or (task_name == "auto" and trial.label_summary.has_other_targets):
            self._ended_in_sigmoid = self._are_probabilities or _ends_in_sigmoid(self.select(trial.value), trial, flow)
            self.rules_out_classes = True
        elif task_in_config(self._config) == "multilabel":
            self.rules_out_classes = True
            self._warn_of_multi_label("The model's configuration says that it is multi-label")
        elif task_name != "other":
            candidate = self._choose(trial, flow, may_give_up=task_name != "classification")
            if candidate is None:
                self.rules_out_classes = True
            else:
                self._inspect(candidate, trial, flow)
        self.is_decided = True

    def select(self, output: Any) -> Any:
        """Return the chosen part of what the model returned, or all of it if there was no choice to make."""
        if self._name is None:
            return output
        tensors = name_tensors(output)
        if self._name not in tensors:
            raise NncovError(
                f"The model returns the output '{self._name}' for some inputs only. "
                f"Choose one that it always returns with {option('output')}."
            )
        return tensors[self._name]

    def read(self, output: Any, batch: Batch, task: Task) -> ModelOutput:
        """Describe a pass's output for a task. A task without classes gets all of it, unless the user chose."""
        if task.reads_scores or task.name == "auto" or self._options.output is not None:
            output = self.select(output)
        return ModelOutput(output, batch, self._ended_in_sigmoid, self._are_probabilities, self._labels)

    def assumptions(self, task: Task) -> list[Assumption]:
        """Return what was guessed about the scores, if the task reads any."""
        if task.classes is None:
            return []
        assumptions = [] if self._choice is None else [self._choice]
        if self._are_probabilities and self._options.scores is None:
            assumptions.append(Assumption("scores", "The scores are taken as probabilities, not logits.", "scores"))
        return assumptions

    def warnings(self, task: Task) -> list[ResultWarning]:
        """Return the reasons to doubt that the model gives one class for each input."""
        return [] if self._options.task == "other" or task.has_outcomes else self._warnings

    def _choose(self, trial: ModelOutput, flow: DataFlow, may_give_up: bool) -> _OutputCandidate | None:
        """Return the tensor that holds the class scores, or None if none does."""
        tensors = name_tensors(self.select(trial.value))
        tensors = {name: x for name, x in tensors.items() if x.is_quantized or (x.is_floating_point() and x.ndim)}
        if isinstance(trial.value, list) and trial.value and isinstance(trial.value[0], Mapping):
            return None  # A detector returns a dict for each image.
        if may_give_up:
            tensors = {name: x for name, x in tensors.items() if not _FEATURE_NAME.search(name)}
        tensors = {name: tensors[name] for name in _filter_by_name(list(tensors))}
        candidates = _list_candidates(tensors, len(trial.batch))
        if candidates and candidates[0].name != next(iter(tensors)):
            # Beside a feature map or a sequence, a row may as well be a hidden state or a latent code.
            candidates = [candidate for candidate in candidates if flow.is_head(candidate.tensor)]
        if not candidates:
            return None
        plausible = _filter_by_evidence(candidates, flow, trial.label_summary)
        if len(plausible) > 1:
            self._report_ambiguity(plausible, may_give_up and not trial.label_summary.has_classes)
            return None
        chosen = plausible[0]
        if self._name is None and chosen.name:
            self._name = chosen.name
            if len(tensors) > 1:
                names = format_list(tensors)
                message = f"Of the model's outputs {names}, output {chosen.name} is taken as the class scores."
                self._choice = Assumption("output", message, "output")
        return chosen

    def _report_ambiguity(self, candidates: Sequence[_OutputCandidate], may_go_on: bool) -> None:
        """Stop, or only warn if the run has no labels and can do without predictions."""
        outputs = " and ".join(f"{candidate.name} (of width {candidate.width:,})" for candidate in candidates[:5])
        choices = " or ".join(option("output", candidate.name) for candidate in candidates[:5])
        problem = f"The model's outputs {outputs} could each be its class scores"
        remedy = f"Choose with {choices}, or use {option('task', 'other')} if none is."
        if not may_go_on:
            raise NncovError(f"{problem}. {remedy}")
        self._warnings.append(ResultWarning("output-unclear", f"{problem}, so nothing is predicted. {remedy}"))

    def _inspect(self, scores: _OutputCandidate, trial: ModelOutput, flow: DataFlow) -> None:
        """Find out whether the scores are logits, probabilities, independent sigmoids or an embedding."""
        if flow.is_unchanged_from_last_layer(scores.tensor) or self._options.scores is not None:
            self._ended_in_sigmoid = self._are_probabilities and scores.width == 1
            return
        lineage = flow.lineage(scores.tensor)
        after_sigmoid = trial.ended_in_sigmoid if lineage is None else lineage.after_sigmoid
        self._ended_in_sigmoid = after_sigmoid and bool(((scores.row >= 0) & (scores.row <= 1)).all())
        if scores.width == 1:
            self._are_probabilities = self._ended_in_sigmoid
        elif self._ended_in_sigmoid and not _sums_to_one_exactly(scores):
            self.rules_out_classes = not trial.label_summary.has_classes
            self._warn_of_multi_label("The model ends in a sigmoid over several outputs, as a multi-label one does")
        elif are_distributions(scores.row[None]).item():
            self._are_probabilities = True
        elif scores.has_unit_length:
            self.rules_out_classes = True

    def _warn_of_multi_label(self, finding: str) -> None:
        if self.rules_out_classes and self._options.task == "auto":
            consequence = (
                f"so nothing is predicted. For several classes at once, use {option('task', 'multilabel')}, "
                f"and for one class an input {option('task', 'classification')}."
            )
        else:
            consequence = (
                "and only its highest score counts as the prediction, with a confidence that means little. "
                f"If several classes can hold at once, use {option('task', 'multilabel')}."
            )
        self._warnings.append(ResultWarning("multi-label", f"{finding}, {consequence}"))


def _ends_in_sigmoid(output: Any, trial: ModelOutput, flow: DataFlow) -> bool:
    """Return whether the scores in a trial pass's output are probabilities that a sigmoid has made."""
    tensors = name_tensors(output)
    scores = scores_in(output, len(trial.batch))
    if scores is None or not tensors:
        return False
    tensor = tensors[_filter_by_name(list(tensors))[0]]
    if flow.is_unchanged_from_last_layer(tensor) or bool(((scores < 0) | (scores > 1)).any()):
        return False
    lineage = flow.lineage(tensor)
    return trial.ended_in_sigmoid if lineage is None else lineage.after_sigmoid


def task_in_config(config: Any) -> str | None:
    """Return the task that the configuration of a model from transformers states as its problem type, if any."""
    tasks = {"multi_label_classification": "multilabel", "regression": "regression"}
    return tasks.get(str(getattr(config, "problem_type", None)))


def summarise_labels(sources: Sequence[Source], listed_classes: int) -> LabelSummary:
    """Describe the labels of some data without reading a batch. `listed_classes` is 0 if no list of classes exists."""
    numbers: set[int] = set()
    name_count = 0
    for source in sources:
        if source.labels.values is None:
            continue  # What a stream has shown so far depends on its batches.
        name_count = max(name_count, len(source.labels.names))
        if not source.labels.names:
            numbers |= source.labels.distinct_values()
    counts = set()
    if listed_classes or name_count:
        counts.add(listed_classes or name_count)
    elif numbers:
        counts.add(max(2, max(numbers) + 1))
        if min(numbers) == 1:  # The classes may be numbered from 1.
            counts.add(max(2, max(numbers)))
    return LabelSummary(
        has_classes=bool(numbers or name_count) or any(source.gave_labels for source in sources),
        has_other_targets=any(source.labels.has_other_targets for source in sources),
        class_counts=frozenset(counts),
        targets=next((_first_targets(source) for source in sources if source.labels.targets is not None), None),
    )


def _first_targets(source: Source) -> Any:
    targets = source.labels.targets
    # Other sequences than arrays may read a file for each item.
    return take_targets(targets, slice(_ARRAY_TARGETS if isinstance(targets, np.ndarray) else _OTHER_TARGETS))


def _resolve_name(choice: str, output: Any) -> str | None:
    """Return the name of the tensor that the user chose by its name or by its position."""
    names = list(name_tensors(output))
    if len(names) <= 1:
        return None  # There is nothing to choose, as in a second model that shares the options of the first.
    if choice in names:
        return choice
    if re.fullmatch(r"-?[0-9]+", choice) and -len(names) <= int(choice) < len(names):
        return names[int(choice)]
    raise UsageError(f"{option('output', choice)} is none of the model's outputs. It returns {format_list(names, 12)}.")


def _list_candidates(tensors: dict[str, Tensor], inputs: int) -> list[_OutputCandidate]:
    candidates = []
    for name, tensor in tensors.items():
        scores = scores_in(tensor, inputs)
        if scores is not None and scores.numel():
            rows = scores.detach().cpu().double()
            first_finite = int(rows.isfinite().all(1).int().argmax())
            candidates.append(_OutputCandidate(name, tensor, rows[first_finite]))
    return candidates


def _filter_by_name(names: list[str]) -> list[str]:
    """Return the names that are likeliest to be those of class scores."""
    names = [name for name in names if not _AUXILIARY_NAME.search(name)] or names
    for key in SCORE_KEYS:
        exact = [name for name in names if key in name.split(".")]
        if exact:
            return exact
    names = [name for name in names if not _FEATURE_NAME.search(name)] or names
    return [name for name in names if _SCORE_NAME.search(name)] or names


def _filter_by_evidence(
    candidates: list[_OutputCandidate], flow: DataFlow, labels: LabelSummary
) -> list[_OutputCandidate]:
    """Return the candidates that may be the class scores and differ from each other, in the model's order."""
    conditions: list[Callable[[_OutputCandidate], bool]] = [
        lambda candidate: candidate.classes >= min(labels.class_counts, default=0),
        lambda candidate: flow.is_head(candidate.tensor),
        lambda candidate: candidate.classes in labels.class_counts,
        lambda candidate: not candidate.has_unit_length,
    ]
    for condition in conditions:
        candidates = list(filter(condition, candidates)) or candidates
    if candidates[0].width > 1:  # A single number after the scores is a value, an age or the like.
        candidates = [candidate for candidate in candidates if candidate.width > 1]
    first = candidates[0]
    # Auxiliary heads run before the main one and are returned after it.
    if flow.is_from_last_layer(first.tensor, first.width):
        return [first]
    from_last_layer = [
        candidate for candidate in candidates if flow.is_from_last_layer(candidate.tensor, candidate.width)
    ]
    lineages = {flow.source_layers(candidate.tensor) for candidate in candidates}
    if len(lineages) == 1:  # They come from one head, or from a graph whose inside cannot be seen.
        candidates = from_last_layer or candidates
    first = candidates[0]
    return [first, *(other for other in candidates[1:] if not _are_same_scores(first, other, flow))]


def _are_same_scores(first: _OutputCandidate, second: _OutputCandidate, flow: DataFlow) -> bool:
    """Return whether two outputs are forms of the same scores, as logits and their softmax are."""
    if flow.source_layers(first.tensor) != flow.source_layers(second.tensor) or first.width != second.width:
        return False
    # A softmax may round small scores to the same value, which is no change of order.
    second_follows_first = (second.row[first.row.argsort()].diff() >= 0).all()
    first_follows_second = (first.row[second.row.argsort()].diff() >= 0).all()
    return bool(second_follows_first or first_follows_second)


def _sums_to_one_exactly(scores: _OutputCandidate) -> bool:
    """Return whether sigmoids were made to sum to 1, as in `cat([1 - p, p])`, and did not just learn to."""
    return abs(float(scores.row.sum()) - 1) <= 1e-6 and float(scores.row.max()) < 1
