"""Reads class scores out of whatever a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, suggest_choice
from nncov.data.tensors import tensors_in

TASKS = ("auto", "classification", "other")
_KEYS = ("logits", "logit", "scores", "probs", "probabilities", "output", "out", "pred", "prediction")


class Head:
    """Decides on the first batch whether the model is a classifier, and keeps to that."""

    def __init__(self, task: str = "auto") -> None:
        if task not in TASKS:
            raise UsageError(f"Unknown task '{task}'. {suggest_choice(task, TASKS)}")
        self.task = task
        self.classes: int | None = None
        self.probabilities = False
        """The latest batch's scores were probabilities."""

    def logits(self, output: Any, batch: Batch, ended_in_sigmoid: bool) -> Tensor | None:
        """(inputs, classes), such that their softmax is the model's probabilities."""
        if self.task == "other":
            return None
        scores = scores_in(output, len(batch))
        if self.task == "auto":
            self.task = (
                "classification" if scores is not None and _classifies(scores, batch, ended_in_sigmoid) else "other"
            )
            return self.logits(output, batch, ended_in_sigmoid)
        if scores is None or self.classes not in (None, max(2, scores.shape[1])):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(output)) or "no tensor"
            raise NncovError(f"A classifier returns (inputs, classes), and this model gave {shapes}. Use --task other.")
        self.classes = max(2, scores.shape[1])
        scores = scores.detach().to(torch.float64 if scores.dtype == torch.float64 else torch.float32, copy=True)
        if scores.shape[1] == 1:
            self.probabilities = ended_in_sigmoid
        else:
            finite = scores[scores.isfinite().all(1)]
            self.probabilities = bool(len(finite) and (finite >= 0).all() and ((finite.sum(1) - 1).abs() < 5e-3).all())
        return as_logits(scores, self.probabilities)


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """One score is that of the second of two classes."""
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if probabilities else torch.zeros_like(scores), scores], dim=1)
    return scores.clamp(min=torch.finfo(torch.float32).tiny).log() if probabilities else scores


def scores_in(output: Any, inputs: int) -> Tensor | None:
    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        return None  # Detections.
    if isinstance(output, Mapping):
        output = next((output[key] for key in _KEYS if key in output), output)
    elif hasattr(output, "logits"):
        output = output.logits
    for tensor in tensors_in(output):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        if not tensor.is_floating_point() or (tensor.ndim == 0 and tensor is not output):
            continue  # A loss, or predicted labels.
        # Axes of length one do not count: squeeze() removes the batch axis of a single input.
        sizes = [size for size in tensor.shape if size != 1]
        if inputs > 1 and sizes[:1] != [inputs]:
            return None
        return tensor.reshape(inputs, -1) if len(sizes) <= 1 + (inputs > 1) else None
    return None


def _classifies(scores: Tensor, batch: Batch, ended_in_sigmoid: bool) -> bool:
    if batch.has_other_targets:
        return False
    if scores.shape[1] > 1:
        return True
    return ended_in_sigmoid if batch.labels is None else bool((batch.labels <= 1).all())
