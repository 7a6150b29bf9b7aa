"""Each neuron's range, mean and spread over a stream of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.tensors import to_device, to_float64

KEPT_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class NeuronStatistics:
    """One layer's statistics, in float64."""

    count: int
    lo: Tensor
    hi: Tensor
    mean: Tensor
    squares: Tensor
    """The sum of squared deviations from the mean."""

    @property
    def sd(self) -> Tensor:
        return (self.squares / self.count).sqrt()

    @classmethod
    def of(cls, batch: Activations, name: str) -> "NeuronStatistics":
        values, exact = batch.layers[name], exact_values(batch, name)
        mean = exact.mean(0)
        return cls(
            len(exact), to_float64(values.amin(0)), to_float64(values.amax(0)), mean, (exact - mean).square_().sum(0)
        )

    def merged(self, other: "NeuronStatistics") -> "NeuronStatistics":
        other = other.to(self.lo.device)
        count = self.count + other.count
        shift = other.mean - self.mean
        return NeuronStatistics(
            count,
            torch.minimum(self.lo, other.lo),
            torch.maximum(self.hi, other.hi),
            self.mean + shift * (other.count / count),
            self.squares + other.squares + shift**2 * (self.count * other.count / count),
        )

    def to(self, device: torch.device) -> "NeuronStatistics":
        return NeuronStatistics(
            self.count, *(to_device(x, device) for x in (self.lo, self.hi, self.mean, self.squares))
        )


def exact_values(batch: Activations, name: str) -> Tensor:
    """A layer's values in float64, converted once for all criteria. Do not change them."""
    values = batch.layers[name]
    return (
        batch.memo(("exact", name), lambda: to_float64(values)) if values.numel() <= KEPT_VALUES else to_float64(values)
    )


def add_statistics(layers: dict[str, NeuronStatistics], batch: Activations) -> None:
    for name in batch.layers:
        new = NeuronStatistics.of(batch, name)
        layers[name] = layers[name].merged(new) if name in layers else new


def statistics_from(tree: Mapping[str, Mapping[str, Any]]) -> dict[str, NeuronStatistics]:
    return {name: NeuronStatistics(**fields) for name, fields in tree.items()}
