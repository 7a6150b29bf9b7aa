"""Finds the class scores in whatever a model returns, and compares the outputs of two passes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.tensors import MAX_NESTING, leaves, tensors_in
from nncov.errors import NncovError

SCORE_KEYS = ("logits", "logit", "scores", "probs", "probabilities", "output", "out", "pred", "prediction")
# Kernels for different batch sizes round differently by up to this share of the largest output.
_BATCH_ROUNDING = 1e-4
# Probabilities in half precision sum to 1 only within this.
_PROBABILITY_SUM_TOLERANCE = 5e-3


def name_tensors(output: Any, depth: int = 0) -> dict[str, Tensor]:
    """Return each tensor of an output under a name such as "logits", "1" or "heads.0". A bare tensor is named ""."""
    if isinstance(output, Tensor):
        return {"": output}
    if depth > MAX_NESTING:
        return {}
    tensors = {}
    for key, part in _list_parts(output):
        for name, tensor in name_tensors(part, depth + 1).items():
            tensors[f"{key}.{name}" if name else str(key)] = tensor
    return tensors


def _list_parts(output: Any) -> list[tuple[Any, Any]]:
    """Return the key or position, and the value, of each item of a container."""
    if isinstance(output, Mapping):
        return list(output.items())
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return list(zip(output._fields, output, strict=True))
    if isinstance(output, tuple | list):
        return list(enumerate(output))
    if dataclasses.is_dataclass(output):
        return [(field.name, getattr(output, field.name, None)) for field in dataclasses.fields(output)]
    return [("logits", output.logits)] if hasattr(output, "logits") else []


def are_distributions(scores: Tensor) -> Tensor:
    """Return, for each row of scores, whether none is negative and they sum to 1."""
    return (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < _PROBABILITY_SUM_TOLERANCE)


def scores_in(output: Any, inputs: int) -> Tensor | None:
    """Return the output's (inputs, scores) tensor, or None if it does not have one row of scores for each input."""
    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        return None  # A detector returns a dict for each image.
    if isinstance(output, Mapping):
        output = next((output[key] for key in SCORE_KEYS if key in output), output)
    elif hasattr(output, "logits"):
        output = output.logits
    for tensor in tensors_in(output):
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if not tensor.is_floating_point() or (tensor.ndim == 0 and tensor is not output):
            continue  # These are predicted labels, or a loss.
        # Axes of length one do not count, because squeeze() removes the batch axis of a single input.
        sizes = [size for size in tensor.shape if size != 1]
        if inputs > 1:
            if sizes[:1] != [inputs]:
                return None
            sizes = sizes[1:]
        return tensor.reshape(inputs, -1) if len(sizes) <= 1 else None
    return None


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """Convert scores to logits. A single score is that of the second of two classes."""
    if scores.shape[1] == 1:
        first_class = 1 - scores if probabilities else torch.zeros_like(scores)
        scores = torch.cat([first_class, scores], dim=1)
    if probabilities:
        return scores.clamp(min=torch.finfo(torch.float32).tiny).log()
    return scores


def outputs_agree(first: Any, second: Any) -> bool:
    """Return whether two outputs of a model hold the same tensors, apart from rounding."""
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    return all(torch.allclose(a.double(), b.double(), rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs)


def check_repeatable(model_name: str, first: Any, second: Any, tolerance: float) -> None:
    """Raise an error if two passes over the same batch gave different outputs."""
    difference = _relative_difference(first, second)
    if difference > tolerance:
        raise NncovError(
            f"{model_name} gives different answers to the same input: they differ by {difference:.2%}. "
            "Switch off its randomness in evaluation mode, such as F.dropout without training=self.training."
        )


def depends_on_batch(together: Any, alone: Any, tolerance: float) -> bool:
    """Return whether inputs gave other outputs in one batch than they did one at a time."""
    return _relative_difference(together, alone) > max(tolerance, _BATCH_ROUNDING)


def _relative_difference(first: Any, second: Any) -> float:
    """Return the largest difference between two decoded outputs. It is 1 if their texts, integers or shapes differ."""
    first_leaves = leaves(first)
    second_leaves = leaves(second)
    if len(first_leaves) != len(second_leaves):
        return 1.0
    return max(map(_leaf_difference, first_leaves, second_leaves), default=0.0)


def _leaf_difference(first: Any, second: Any) -> float:
    if isinstance(first, str | int):
        return float(first != second)
    if not isinstance(first, Tensor | np.ndarray | float):
        return 0.0
    a, b = (torch.as_tensor(leaf).nan_to_num(0, 0, 0) for leaf in (first, second))
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return float(not torch.equal(a, b))
    return float((a - b).abs().max() / a.abs().max().clamp(min=1e-30))
