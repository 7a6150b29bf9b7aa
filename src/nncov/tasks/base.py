"""Defines the contract that every task keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from nncov.data.batch import Batch

NO_LABEL = -1
"""Stands for a missing label, and for the prediction of an input on which the model gave no usable output."""


@dataclass(frozen=True)
class LabelSummary:
    """Says what is known of the labels before they are matched with a model's outputs."""

    has_classes: bool = False
    has_other_targets: bool = False
    class_counts: frozenset[int] = frozenset()
    """The numbers of classes that all the labels suggest. It is empty for data that is read batch by batch."""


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
        )


class Task(ABC):
    """A task decodes a model's output, makes predictions of it, and says which of them are failures.

    Measuring, fuzzing, attacks and replay all ask the same methods, so they cannot disagree on what has failed.
    `outputs` is always what `decode` returned, with one row for each input. One instance serves one model.
    """

    name: ClassVar[str]
    classes: int | None = None
    """The number of classes, once the model has run. It stays None for a task without classes."""

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether a model's first output, with the batch's labels, shows that this is its task.

        A task that does not override this is used only when the user or the model's configuration names it.
        """
        return False

    @abstractmethod
    def decode(self, output: ModelOutput) -> Tensor:
        """Return the numbers on which predictions rest, as an (inputs, values) tensor."""

    def logits(self, output: ModelOutput) -> Tensor | None:
        """Return the class logits that criteria group inputs by, or None if the task has no classes."""
        return None

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Return the prediction for each input."""

    @abstractmethod
    def expected(self, labels: Tensor | None, outputs: Tensor) -> Tensor:
        """Return what changed copies of these inputs should be predicted as, whether or not they have labels."""

    @abstractmethod
    def failed(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return, for each input, whether its prediction is a failure. An input without a label cannot fail."""

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return named scores that say, for each input, how sure the model is."""
        return {}

    def metrics(self, predictions: Tensor, labels: Tensor) -> Mapping[str, float | None]:
        """Return the task's metrics over a whole data set. A metric is None where it is undefined."""
        return {}
