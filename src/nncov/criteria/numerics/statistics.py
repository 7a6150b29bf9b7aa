"""Computes each neuron's range, mean and standard deviation over a stream of batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.tensors import to_device, to_float64

# The float64 copy of a larger layer is made again when it is needed, and not kept with the batch.
MAX_CACHED_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class NeuronStatistics:
    """The statistics of one layer. Each tensor is in float64 and has one value for each neuron.

    Args:
        count: The number of inputs.
        lo: The minimum.
        hi: The maximum.
        mean: The mean.
        squares: The sum of the squared deviations from the mean.
    """

    count: int
    lo: Tensor
    hi: Tensor
    mean: Tensor
    squares: Tensor

    @property
    def sd(self) -> Tensor:
        """The standard deviation, with divisor n."""
        return (self.squares / self.count).sqrt()

    @classmethod
    def from_batch(cls, batch: Activations, name: str) -> "NeuronStatistics":
        """Compute the statistics of the layer `name` over one batch."""
        values = float64_values(batch, name)
        mean = values.mean(0)
        return cls(
            count=len(values),
            lo=to_float64(batch.layers[name].amin(0)),
            hi=to_float64(batch.layers[name].amax(0)),
            mean=mean,
            squares=(values - mean).square_().sum(0),
        )

    def combine(self, other: "NeuronStatistics") -> "NeuronStatistics":
        """Return the statistics of both sets of inputs together, by the pairwise formula of Chan et al."""
        other = other.to(self.lo.device)
        count = self.count + other.count
        shift = other.mean - self.mean
        return NeuronStatistics(
            count=count,
            lo=torch.minimum(self.lo, other.lo),
            hi=torch.maximum(self.hi, other.hi),
            mean=self.mean + shift * (other.count / count),
            squares=self.squares + other.squares + shift**2 * (self.count * other.count / count),
        )

    def to(self, device: torch.device) -> "NeuronStatistics":
        """Return the same statistics on `device`."""
        tensors = (to_device(tensor, device) for tensor in (self.lo, self.hi, self.mean, self.squares))
        return NeuronStatistics(self.count, *tensors)


def float64_values(batch: Activations, name: str) -> Tensor:
    """Return a layer's values in float64. All criteria share the tensor, so it must not be changed in place."""
    values = batch.layers[name]
    if values.numel() > MAX_CACHED_VALUES:
        return to_float64(values)
    return batch.memo(("float64", name), lambda: to_float64(values))


def add_statistics(layers: dict[str, NeuronStatistics], batch: Activations) -> None:
    """Update the statistics of each layer with a batch, in place."""
    for name in batch.layers:
        statistics = NeuronStatistics.from_batch(batch, name)
        if name in layers:
            statistics = layers[name].combine(statistics)
        layers[name] = statistics


def statistics_to_state(layers: Mapping[str, NeuronStatistics]) -> dict[str, dict[str, Any]]:
    """Return the statistics of each layer as profiles and checkpoints store them."""
    return {
        name: {"count": layer.count, "lo": layer.lo, "hi": layer.hi, "mean": layer.mean, "squares": layer.squares}
        for name, layer in layers.items()
    }


def statistics_from_state(state: Mapping[str, Mapping[str, Any]]) -> dict[str, NeuronStatistics]:
    """Read what `statistics_to_state` returned."""
    return {
        name: NeuronStatistics(layer["count"], layer["lo"], layer["hi"], layer["mean"], layer["squares"])
        for name, layer in state.items()
    }
