"""Defines the contract that every task keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.data.image_ops import make_thumbnails
from nncov.data.targets import select_row
from nncov.data.tensors import map_leaves
from nncov.errors import NncovError, ResultWarning
from nncov.models.runner import ModelRunner
from nncov.results import Assumption, to_json_dict
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change, FuzzRules
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.plain_values import describe_value

NO_LABEL = -1
"""Stands for a missing label, and for the prediction of an input on which the model gave no usable output."""


@dataclass(frozen=True)
class LabelSummary:
    """Says what is known of the labels before they are matched with a model's outputs."""

    has_classes: bool = False
    has_other_targets: bool = False
    class_counts: frozenset[int] = frozenset()
    """The numbers of classes that all the labels suggest. It is empty for data that is read batch by batch."""
    targets: Any = None
    """The first few targets of the data, if they are known before it is read."""


@dataclass(frozen=True, eq=False)
class ModelOutput:
    """Holds what one forward pass returned, before a task has read it."""

    value: Any
    batch: Batch
    ended_in_sigmoid: bool = False
    """Whether the last operation of the pass was a sigmoid, which shows that one score is a probability."""
    are_probabilities: bool = False
    """Whether the model's scores are probabilities rather than logits."""
    labels: LabelSummary | None = None
    """What is known of the labels of all the data, and not only of this batch."""

    @property
    def label_summary(self) -> LabelSummary:
        """What is known of the labels, from all the data and from this batch."""
        known = self.labels or LabelSummary()
        return LabelSummary(
            known.has_classes or self.batch.labels is not None,
            known.has_other_targets or self.batch.has_other_targets,
            known.class_counts,
            known.targets,
        )

    @property
    def targets(self) -> Any:
        """Some targets, from this batch or else from the rest of the data, or None if there are none."""
        return self.label_summary.targets if self.batch.targets is None else self.batch.targets


class Task(FuzzRules):
    """A task says what a model's output means: the prediction, its error, and whether it is a failure.

    Every command asks the same methods, so they cannot disagree on what has failed. One instance serves one model.
    The shortest task defines only `error`, and an input then fails if its error passes the tolerance.

    Example:
        class Angle(nncov.Task):
            tolerance = 10

            def error(self, output, label):
                return abs((float(output) - label + 180) % 360 - 180)
    """

    name: str = "custom"
    metric_kinds: tuple[Metric, ...] = (Metric("error", higher_is_better=False, is_fraction=False),)
    """The metrics that `summarise` returns, with the main one first."""
    error_name: str = "error"
    """What reports call the mean error of a group of inputs."""
    slices_test_error: bool = False
    """Whether groups of inputs are compared by their error, rather than by their share of failures."""
    has_failures: bool = True
    """Whether an input can fail. It cannot where there is only an error, and no tolerance for it."""
    tolerance: float | None = None
    """The largest error that is no failure, for the default `judge`. The option of this name replaces it."""
    option_names: tuple[str, ...] = ("tolerance",)
    """The options that the task reads. Runs can be combined only if they agree on them."""
    has_outcomes: bool = True
    """Whether inputs go through `judge`. Classification has a faster path, and some outputs are not interpreted."""
    reads_scores: bool = False
    """Whether `decode` gets only the tensor with the scores, if the model returns several."""
    notes: tuple[str, ...] = ()
    """Sentences that every run of this task carries, on how to read its figures."""
    classes: int | None = None
    """The number of classes of a single-label classifier, once the model has run. It is None for other tasks."""

    options: ModelOptions
    runner: ModelRunner
    """The model. Like `options`, it is absent when stored runs are combined."""

    def __init__(self) -> None:
        self.class_names: dict[int, str] = {}
        self.facts: dict[str, Any] = {}
        """JSON values that `summarise` and `tabulate` need of the model. They are stored in runs and checkpoints."""
        self.warnings: list[ResultWarning] = []
        self.assumptions: list[Assumption] = []

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether a model's first output, with the labels, shows that this is its task.

        A task that does not override this is used only when the user or the model's configuration names it.
        """
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the task reads and the user gave, as JSON values. A function is known by its name."""
        given = {name: getattr(self.options, name, None) for name in self.option_names}
        return to_json_dict(
            {
                name: getattr(value, "__name__", "a function") if callable(value) else value
                for name, value in given.items()
                if value is not None
            }
        )

    @property
    def has_own_metrics(self) -> bool:
        """Whether the task has other metrics than the mean error."""
        return type(self).summarise is not Task.summarise or type(self).tabulate is not Task.tabulate

    def attach(self, runner: ModelRunner, options: ModelOptions, class_names: dict[int, str]) -> None:
        """Give the task its model and the user's options."""
        self.runner = runner
        self.options = options
        self.class_names = class_names
        if "tolerance" in self.option_names and options.tolerance is not None:
            self.tolerance = options.tolerance
        if self.tolerance is None and type(self).judge is Task.judge:
            self.has_failures = False
            self.slices_test_error = True
        self.prepare()

    def prepare(self) -> None:
        """Check the options and the model. It is called once, when `options`, `runner` and `class_names` are set."""

    def decode(self, output: ModelOutput) -> Any:
        """Return a list or a tensor with one item for each input. By default, items have the output's own structure."""
        count = len(output.batch)
        value = output.value
        if isinstance(value, list) and len(value) == count and isinstance(value[0], Mapping | str):
            return map_leaves(_to_cpu, value)
        value = map_leaves(_to_cpu, value)
        if isinstance(value, Tensor) and value.shape[:1] == (count,):
            return list(value)
        return [select_row(value, row, count) for row in range(count)]

    def repeatable_part(self, outputs: Any) -> Any:
        """Return the part of what `decode` returned that has to be the same in every pass and every batch."""
        return outputs

    def read_labels(self, batch: Batch) -> Sequence[Any]:
        """Return each input's label as `judge` takes it, or None for an input that has none."""
        if batch.targets is None:
            return [None] * len(batch)
        return [None if _is_missing(target) else target for target in batch.targets]

    def error(self, output: Any, label: Any) -> float:
        """Return how wrong one input's output is, from 0 upwards, for the default `judge`."""
        raise NncovError(f"The task {self.name} scores no input. Give it a method error(self, output, label).")

    def judge(self, output: Any, label: Any) -> Outcome:
        """Return what the output for one input amounts to. `label` is None if the input has none."""
        prediction = self.describe_output(output)
        if label is None:
            return Outcome(prediction)
        error = float(self.error(output, label))
        failed = not np.isfinite(error) or (self.tolerance is not None and error > self.tolerance)
        return Outcome(prediction, failed, error, expected=self.describe_label(label))

    def judge_batch(self, outputs: Any, labels: Sequence[Any]) -> Outcomes:
        """Judge the inputs of a batch. A task whose inputs are many and cheap can do that with arrays instead."""
        outcomes = [self.judge(output, label) for output, label in zip(outputs, labels, strict=True)]
        return Outcomes.of(outcomes, [label is not None for label in labels])

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Return the metrics of some labelled inputs, of which there is at least one. None means undefined."""
        return {"error": outcomes.mean_error if np.isfinite(outcomes.error).all() else None}

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        """Break the metrics of some labelled inputs down, for example by class."""
        return ()

    def draw(self, batch: Batch, output: Any, label: Any) -> Drawing | None:
        """Show the label beside the prediction, for a batch of one input. `label` is None if it has none."""
        outcome = self.judge(output, label)
        expected = outcome.expected
        image = self.image_of(batch)
        panel = Panel.of_text(expected) if image is None else Panel.of_image(image, expected)
        return Drawing(panel, Panel.of_text(outcome.prediction))

    def describe_label(self, label: Any) -> str:
        return describe_value(label)

    def describe_output(self, output: Any) -> str:
        return describe_value(output)

    @property
    def can_compare(self) -> bool:
        has_own_rule = type(self).compare is not Task.compare or type(self).judge is not Task.judge
        return self.has_outcomes and (has_own_rule or self.tolerance is not None)

    def fuzz_target(self, label: Any, output: Any) -> Any:
        """Return the label, or None if `judge` fails the seed. Without a label, the output takes its place."""
        if label is None:
            return output
        return None if self.judge(output, label).failed else label

    def compare(self, target: Any, output: Any) -> Change:
        """Fail a mutant if `judge` does, with the target as its label."""
        outcome = self.judge(output, target)
        failures = {0: f"{self.error_name} {outcome.error:.3g}"} if outcome.failed else {}
        return Change(failures, None if self.tolerance is None else self.tolerance - outcome.error)

    def image_of(self, batch: Batch) -> Image.Image | None:
        """Return the first input of a batch as an RGB image of its own size, or None if it is no image."""
        images = self.runner.as_images(batch)
        if images is None:
            return None
        pixels = make_thumbnails(images[:1], self.options.bounds, max(images.shape[2:]))[0]
        return Image.fromarray(pixels.expand(-1, -1, 3).contiguous().numpy())

    def class_name(self, index: int) -> str:
        """Return the name of a class, or its index as text if it has none."""
        return self.class_names.get(int(index), str(int(index)))

    def warn(self, code: str, message: str) -> None:
        """Add a warning to the result, unless it is there already."""
        if message not in self.warnings:
            self.warnings.append(ResultWarning(code, message))

    def assume(self, assumption: Assumption) -> None:
        """Add a guess to the result, unless it is there already."""
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    # The methods below work on class indices. Only single-label classification overrides them.

    def logits(self, output: ModelOutput) -> Tensor | None:
        """Return the class logits that criteria group inputs by, or None if the task has no classes."""
        return None

    def predict(self, outputs: Any) -> Tensor:
        """Return the predicted class of each input."""
        return torch.full((len(outputs),), NO_LABEL, device=getattr(outputs, "device", "cpu"))

    def expected(self, labels: Tensor | None, outputs: Any) -> Tensor:
        """Return the class that changed copies of these inputs should get, whether or not they have labels."""
        return self.predict(outputs)

    def failed(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return, for each input, whether its predicted class is a failure. An input without a label cannot fail."""
        return torch.zeros_like(predictions, dtype=torch.bool)

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return named scores that say, for each row of logits, how sure the model is."""
        return {}

    def metrics(self, predictions: Tensor, labels: Tensor) -> Mapping[str, float | None]:
        """Return the metrics of the predicted classes of a whole data set. A metric is None where it is undefined."""
        return {}


def _to_cpu(leaf: Any) -> Any:
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def _is_missing(target: Any) -> bool:
    return isinstance(target, float | np.floating) and bool(np.isnan(target))
