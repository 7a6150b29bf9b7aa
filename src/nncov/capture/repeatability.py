"""Checks that a model gives the same output for an input every time, and in every batch."""

from torch import Tensor

from nncov.errors import NncovError

PROBE_INPUTS = 16
# Kernels for different batch sizes round differently by up to this share of the largest output.
_BATCH_ROUNDING = 1e-4


def check_repeatable(model_name: str, first: Tensor, second: Tensor, tolerance: float) -> None:
    """Raise an error if two passes over the same batch gave different outputs."""
    difference = _relative_difference(first, second)
    if difference > tolerance:
        raise NncovError(
            f"{model_name} gives different answers to the same input: they differ by {difference:.2%}. "
            "Switch off its randomness in evaluation mode, such as F.dropout without training=self.training."
        )


def depends_on_batch(together: Tensor, alone: Tensor, tolerance: float) -> bool:
    """Return whether inputs gave other outputs in one batch than they did one at a time."""
    return _relative_difference(together, alone) > max(tolerance, _BATCH_ROUNDING)


def _relative_difference(first: Tensor, second: Tensor) -> float:
    first = first.nan_to_num(0, 0, 0)
    second = second.nan_to_num(0, 0, 0)
    return float((first - second).abs().max() / first.abs().max().clamp(min=1e-30))
