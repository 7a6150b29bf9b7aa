"""Defines single-label classification, where the prediction is the class with the highest score."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nncov.data.tensors import tensors_in, to_float64
from nncov.errors import NncovError, option
from nncov.models.outputs import as_logits, scores_in
from nncov.tasks.base import NO_LABEL, ModelOutput, Task
from nncov.tasks.outcomes import Metric

# A probability that was computed as a difference may lie this far below zero.
_ROUNDING = 1e-3


class Classification(Task):
    """The model returns logits or probabilities for each class, or one score for the second of two classes."""

    name = "classification"
    metric_kinds = (Metric("accuracy"),)
    option_names = ()
    has_outcomes = False
    reads_scores = True

    def __init__(self) -> None:
        super().__init__()
        self.returns_probabilities = False
        """Whether the model's scores are probabilities."""

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether this output, with the batch's labels, looks like a classifier's."""
        batch = output.batch
        scores = scores_in(output.value, len(batch))
        labels = output.label_summary
        if scores is None or labels.has_other_targets:
            return False
        if scores.shape[1] > 1:
            return True
        if not labels.has_classes:
            return output.ended_in_sigmoid
        if labels.class_counts:
            return min(labels.class_counts) <= 2
        return batch.labels is None or bool((batch.labels <= 1).all())

    def decode(self, output: ModelOutput) -> Tensor:
        """Return (inputs, classes) logits whose softmax is the model's probabilities."""
        scores = scores_in(output.value, len(output.batch))
        if scores is None or self.classes not in (None, max(2, scores.shape[1])):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(output.value)) or "no tensor"
            raise NncovError(
                f"A classifier returns (inputs, classes), and this model gave {shapes}. "
                f"If it is not a classifier, use {option('task', 'other')}."
            )
        self.classes = max(2, scores.shape[1])
        dtype = torch.promote_types(scores.dtype, torch.float32)
        scores = scores.detach().to(dtype, copy=True)
        self.returns_probabilities = output.are_probabilities or (scores.shape[1] == 1 and output.ended_in_sigmoid)
        if self.returns_probabilities and (scores < -_ROUNDING).any():
            raise NncovError(
                "The model's scores were taken as probabilities, and some are negative. "
                f"If they are logits, use {option('scores', 'logits')}."
            )
        return as_logits(scores, self.returns_probabilities)

    def logits(self, output: ModelOutput) -> Tensor:
        return self.decode(output)

    def predict(self, outputs: Tensor) -> Tensor:
        """Return the top class, or NO_LABEL where a logit is NaN."""
        return outputs.argmax(1).masked_fill(outputs.isnan().any(1), NO_LABEL)

    def expected(self, labels: Tensor | None, outputs: Tensor) -> Tensor:
        """Return the labels, with the model's own top class where there is none."""
        top_class = outputs.argmax(1)
        return top_class if labels is None else torch.where(labels == NO_LABEL, top_class, labels)

    def failed(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (labels != NO_LABEL) & (predictions != labels)

    def uncertainty(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the top probability, the Gini impurity, the lead over the second class, and the entropy."""
        probabilities = to_float64(outputs).softmax(1)
        first, second = probabilities.topk(2).values.unbind(1)
        return {
            "confidence": first,
            "gini": 1 - probabilities.square().sum(1),
            "margin": first - second,
            "entropy": torch.special.entr(probabilities).sum(1),
        }

    def metrics(self, predictions: Tensor, labels: Tensor) -> Mapping[str, float | None]:
        """Return the accuracy over the inputs that have a label."""
        labelled = int((labels != NO_LABEL).sum())
        correct = labelled - int(self.failed(predictions, labels).sum())
        return {"accuracy": correct / labelled if labelled else None}

    def is_decisive(self, outputs: Tensor, least_lead: Tensor | float) -> Tensor:
        """Return whether the top class leads by at least `least_lead` in logits.

        A smaller lead could be undone by another batch size or device, so searchers do not report it as a failure.
        """
        first, second = outputs.topk(2).values.unbind(1)
        return first - second >= least_lead

    def margins(self, outputs: Tensor) -> Tensor:
        """Return, as (inputs, classes), how far each class is behind the best other class."""
        top = outputs.topk(2).values
        is_top = torch.arange(outputs.shape[1], device=outputs.device) == outputs.argmax(1, keepdim=True)
        best_other = torch.where(is_top, top[:, 1:], top[:, :1])
        return best_other - outputs
