"""Reduce the activations of each input to the short vector of features that a run stores for diagnosis.

An input's features depend on its own activations and on the model's layers, and on nothing else. So shards that were
measured apart can be joined, and a rule that was found on one data set applies to another.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

MAX_FEATURES = 832  # 1,664 bytes an input, as float16.
MAX_LAYERS = 112  # With more, a layer would be left with fewer than four features for each statistic.
VIEW_NAMES = {1: ("all",), 2: ("early", "late"), 3: ("early", "middle", "late")}

# Values pass almost unchanged below this and logarithmically above it, so that any float32 fits into a float16.
_LINEAR_RANGE = 512
# The share of a layer's mean spread that is added before the logarithm, so that a silent neuron is no outlier.
_SPREAD_FLOOR = 0.01


@dataclass(frozen=True)
class LayerShape:
    """The name and width of a layer, and whether its neurons have a spread over positions (pixels or tokens)."""

    name: str
    neurons: int
    has_spread: bool = False


@dataclass(frozen=True)
class FeatureLayout:
    """Turn activations into stored features, and say which features belong to which layer.

    Narrow layers are stored in full. Wide layers share the remaining room equally: their neurons are added up in
    buckets with fixed random signs (a count sketch; Charikar et al. 2002).

    Args:
        layers: The model's layers, in the order in which they run.

    Example:
        >>> layout = FeatureLayout((LayerShape("hidden", 5000), LayerShape("output", 10)))
        >>> layout.encode({"hidden": np.ones((2, 5000)), "output": np.ones((2, 10))}).shape
        (2, 832)
    """

    layers: tuple[LayerShape, ...]

    @cached_property
    def stored_layers(self) -> tuple[LayerShape, ...]:
        """The layers that `encode` reads: all of them, or evenly spaced ones of a very deep model."""
        count = min(len(self.layers), MAX_LAYERS)
        indices = np.linspace(0, len(self.layers) - 1, count).round().astype(int)
        return tuple(self.layers[index] for index in indices)

    @cached_property
    def columns(self) -> dict[str, slice]:
        """The columns of each stored layer, by its name."""
        columns = {}
        start = 0
        for layer in self.stored_layers:
            stop = start + _count_features(layer, self._buckets)
            columns[layer.name] = slice(start, stop)
            start = stop
        return columns

    @property
    def width(self) -> int:
        """The number of features of an input."""
        return max((columns.stop for columns in self.columns.values()), default=0)

    @cached_property
    def views(self) -> dict[str, slice]:
        """The columns of the first, middle and last third of the layers. One or two layers are a view each."""
        columns = list(self.columns.values())
        names = VIEW_NAMES[min(len(columns), 3)]
        parts = np.array_split(np.arange(len(columns)), len(names))
        return {
            name: slice(columns[part[0]].start, columns[part[-1]].stop) for name, part in zip(names, parts, strict=True)
        }

    @cached_property
    def _buckets(self) -> int:
        """The most features that one statistic of one layer can have within the limit."""
        buckets = MAX_FEATURES
        while sum(_count_features(layer, buckets) for layer in self.stored_layers) > MAX_FEATURES:
            buckets -= 1
        return buckets

    def encode(
        self, means: Mapping[str, NDArray[np.floating]], spreads: Mapping[str, NDArray[np.floating]] | None = None
    ) -> NDArray[np.float16]:
        """Compute the stored features of a batch.

        Args:
            means: By layer, each neuron's mean over positions, with shape (inputs, neurons).
            spreads: The standard deviations over positions, likewise, of the layers that have them.

        Returns:
            Finite values, with shape (inputs, features).
        """
        spreads = spreads or {}
        blocks = []
        with np.errstate(all="ignore"):
            for layer in self.stored_layers:
                blocks.append(_sketch(means[layer.name], self._buckets, layer.name))
                if layer.has_spread:
                    blocks.append(_sketch(_log_spread(spreads[layer.name]), self._buckets, layer.name))
            features = np.nan_to_num(np.hstack(blocks), nan=0, posinf=0, neginf=0)
        compressed: NDArray[np.float32] = _LINEAR_RANGE * np.arcsinh(features / _LINEAR_RANGE)
        return compressed.astype(np.float16)


def _count_features(layer: LayerShape, buckets: int) -> int:
    statistics = 2 if layer.has_spread else 1
    return statistics * min(layer.neurons, buckets)


def _log_spread(spread: NDArray[np.floating]) -> NDArray[np.float32]:
    """Take logarithms, which turn a change of contrast or sharpness into the same shift for every input."""
    values = np.ascontiguousarray(spread, dtype=np.float32)
    floor = _SPREAD_FLOOR * values.mean(axis=1, keepdims=True) + np.finfo(np.float32).tiny
    logarithms: NDArray[np.float32] = np.log(values + floor)
    return logarithms


def _sketch(activations: NDArray[np.floating], buckets: int, layer_name: str) -> NDArray[np.float32]:
    """Add up the neurons in `buckets` sums, with signs that the layer's name fixes."""
    inputs, neurons = activations.shape
    if neurons <= buckets:
        return np.asarray(activations, dtype=np.float32)
    # A hash, because NumPy's generators may change between versions. Plain sums, because the rounding of a matrix
    # product depends on the size of the batch.
    random_bytes = np.frombuffer(hashlib.shake_128(layer_name.encode()).digest(neurons), dtype=np.uint8)
    signs = np.where(random_bytes < 128, np.float32(1), np.float32(-1))
    depth = -(-neurons // buckets)
    padded = np.zeros((inputs, depth * buckets), dtype=np.float32)
    padded[:, :neurons] = activations * signs
    sums: NDArray[np.float32] = padded.reshape(inputs, depth, buckets).sum(axis=1)
    return sums
