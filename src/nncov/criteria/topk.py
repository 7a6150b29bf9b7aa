"""The criteria of DeepGauge on the k largest neurons of each layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.growth import growth_curve
from nncov.criteria.numerics.reservoir import splitmix64
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.criteria.share import ShareCriterion

# Up to this k, taking the maximum k times is faster than torch's topk.
MAX_K_FOR_REPEATED_MAX = 3


@register
class TopKCoverage(ShareCriterion):
    """Top-k neuron coverage (`tknc`) is the share of neurons that were among the largest of their layer.

    It is from Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems", ASE 2018.

        tknc = (neurons among their layer's k largest for some input) / (all neurons)

    Args:
        k: How many neurons of each layer an input covers. Ties go to the lower index.

    Example:
        >>> criterion = TopKCoverage(k=2)
        >>> criterion.update(Activations({"fc": torch.tensor([[4.0, 3.0, 2.0, 1.0], [4.0, 2.0, 3.0, 1.0]])}))
        >>> criterion.value()
        0.75
    """

    name = "tknc"
    title = "Top-k neuron coverage"
    means = "Neurons that were among the strongest of their layer for some input."
    caveat = "Many neurons can never lead their layer, so 100% is out of reach."
    cells_per_neuron = 1

    def __init__(self, k: int = 2) -> None:
        super().__init__()
        self.k = k
        self._check("k", 1, 1_000_000)

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for name, values in batch.layers.items():
            yield name, Hits.at(top_k_indices(values, self.k), values.shape[1])


@register
class TopKPatterns(Criterion):
    """Top-k neuron patterns (`tknp`) counts the distinct combinations of each layer's largest neurons.

    It is from Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems", ASE 2018.

        An input's pattern is the tuple of every layer's set of k largest neurons.
        tknp = the number of distinct patterns

    A pattern is kept as a 64-bit hash: the sum of one pseudo-random key for each neuron in it.

    Args:
        k: How many neurons of each layer are in a pattern. Ties go to the lower index.

    Example:
        >>> criterion = TopKPatterns(k=2)
        >>> criterion.update(Activations({"fc": torch.tensor([[3.0, 2.0, 0.0], [2.0, 3.0, 0.0], [0.0, 2.0, 3.0]])}))
        >>> criterion.value()
        2
    """

    name = "tknp"
    kind = "count"
    title = "Top-k patterns"
    means = "Distinct combinations of each layer's strongest neurons."
    caveat = "In a deep model nearly every input is a new pattern, so it mostly counts inputs."

    def __init__(self, k: int = 1) -> None:
        self.k = k
        self._check("k", 1, 1_000_000)
        self._patterns = HashCounter()
        self._layer_patterns: dict[str, HashCounter] = {}
        self._neuron_keys: dict[str, Tensor] = {}

    def result(self) -> Result:
        counts = self._patterns.unique()[1].cpu()
        layers = {name: LayerResult(len(counter.unique()[0])) for name, counter in self._layer_patterns.items()}
        growth = growth_curve(counts.bincount().numpy(), int(counts.sum()), total=None)
        return self._result(len(counts), layers=layers, details={"growth": growth})

    def state(self) -> dict[str, Any]:
        layers = {name: list(counter.unique()) for name, counter in self._layer_patterns.items()}
        return {"patterns": list(self._patterns.unique()), "layers": layers}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._patterns = HashCounter.from_unique(*state["patterns"])
        self._layer_patterns = {name: HashCounter.from_unique(*pair) for name, pair in state["layers"].items()}

    def _update(self, batch: Activations) -> None:
        hashes, hashes_by_layer = self._hash_patterns(batch)
        ones = torch.ones_like(hashes)
        self._patterns.add(hashes, ones)
        for name, layer_hashes in hashes_by_layer.items():
            self._layer_patterns.setdefault(name, HashCounter()).add(layer_hashes, ones)

    def _gain(self, batch: Activations) -> Tensor:
        hashes, _ = self._hash_patterns(batch)
        seen, _ = self._patterns.unique()
        return ~torch.isin(hashes, seen.to(batch.device))

    def _merge(self, other: "TopKPatterns") -> None:
        self._patterns.add(*other._patterns.unique())
        for name, counter in other._layer_patterns.items():
            self._layer_patterns.setdefault(name, HashCounter()).add(*counter.unique())

    def _hash_patterns(self, batch: Activations) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the hash of each input's pattern, and for each layer the hash of its part of the pattern."""
        hashes = torch.zeros(len(batch), dtype=torch.long, device=batch.device)
        hashes_by_layer = {}
        for name, values in batch.layers.items():
            if name not in self._neuron_keys:
                keys = splitmix64(np.arange(values.shape[1]), seed=xxhash.xxh3_64_intdigest(name.encode()))
                self._neuron_keys[name] = torch.from_numpy(keys).to(values.device)
            hashes_by_layer[name] = self._neuron_keys[name][top_k_indices(values, self.k)].sum(1)
            hashes += hashes_by_layer[name]
        return hashes, hashes_by_layer


class HashCounter:
    """Counts how often each hash was seen. New hashes wait in a list, so that most additions need no sort."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []  # Each part holds hashes and their counts.
        self._num_unsorted = 0

    @classmethod
    def from_unique(cls, hashes: Tensor, counts: Tensor) -> "HashCounter":
        """Rebuild a counter from what `unique` returned."""
        counter = cls()
        counter._parts = [(hashes, counts)]
        return counter

    def add(self, hashes: Tensor, counts: Tensor) -> None:
        """Count each hash so many more times."""
        self._parts.append((hashes, counts))
        self._num_unsorted += len(hashes)
        first_hashes, _ = self._parts[0]
        if self._num_unsorted > len(first_hashes):
            self._join_parts()

    def unique(self) -> tuple[Tensor, Tensor]:
        """Return the distinct hashes in ascending order, and their counts."""
        if not self._parts:
            empty = torch.zeros(0, dtype=torch.long, device="cpu")
            return empty, empty
        if self._num_unsorted:
            self._join_parts()
        return self._parts[0]

    def _join_parts(self) -> None:
        device = self._parts[-1][0].device
        all_hashes = torch.cat([hashes.to(device) for hashes, _ in self._parts])
        all_counts = torch.cat([counts.to(device) for _, counts in self._parts])
        distinct, inverse = all_hashes.unique(return_inverse=True)
        self._parts = [(distinct, torch.zeros_like(distinct).index_add_(0, inverse, all_counts))]
        self._num_unsorted = 0


def top_k_indices(values: Tensor, k: int) -> Tensor:
    """Return the indices of each row's k largest values, in any order. Ties go to the lower index."""
    if k >= values.shape[1]:
        return torch.arange(values.shape[1], device=values.device).expand(len(values), -1)
    if k <= MAX_K_FOR_REPEATED_MAX:
        columns = [values.max(1, keepdim=True).indices]
        while len(columns) < k:
            values = values.scatter(1, columns[-1], -torch.inf)
            columns.append(values.max(1, keepdim=True).indices)
        return torch.cat(columns, dim=1)
    # topk breaks ties arbitrarily, so the rows with a tie for the last place get a stable sort.
    largest, indices = values.topk(k + 1)
    tied = largest[:, k - 1] == largest[:, k]
    indices[tied] = values[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return indices[:, :k]
