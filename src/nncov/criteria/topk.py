"""Criteria on the k largest neurons of each layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.growth import growth
from nncov.criteria.hits import Hits
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.criteria.sampling import scramble
from nncov.criteria.share import ShareCriterion

# Up to so many, taking the maximum again and again is faster than torch's topk.
FEW = 3


def largest(values: Tensor, k: int) -> Tensor:
    """The indices of each row's k largest values, in any order. Ties go to the lower index."""
    if k >= values.shape[1]:
        return torch.arange(values.shape[1], device=values.device).expand(len(values), -1)
    if k <= FEW:
        found = [values.max(1, keepdim=True).indices]
        while len(found) < k:
            values = values.scatter(1, found[-1], -torch.inf)
            found.append(values.max(1, keepdim=True).indices)
        return torch.cat(found, dim=1)
    top, indices = values.topk(k + 1)
    tied = top[:, k - 1] == top[:, k]
    indices[tied] = values[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return indices[:, :k]


@register
class TopKCoverage(ShareCriterion):
    """The share of neurons that were among their layer's k largest for some input."""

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
            yield name, Hits.at(largest(values, self.k), values.shape[1])


class Tally:
    """How often each hash was seen. New hashes wait in a list, so that adding takes no sort."""

    def __init__(self, parts: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self._parts = parts or []
        self._waiting = 0

    def add(self, hashes: Tensor, counts: Tensor) -> None:
        self._parts.append((hashes, counts))
        self._waiting += len(hashes)
        if self._waiting > len(self._parts[0][0]):
            self.settled()

    def settled(self) -> tuple[Tensor, Tensor]:
        """The distinct hashes, ascending, and their counts."""
        if not self._parts:
            return (torch.zeros(0, dtype=torch.long, device="cpu"),) * 2
        if self._waiting:
            device = self._parts[-1][0].device
            hashes, counts = (torch.cat([part[i].to(device) for part in self._parts]) for i in (0, 1))
            distinct, inverse = hashes.unique(return_inverse=True)
            self._parts = [(distinct, torch.zeros_like(distinct).index_add_(0, inverse, counts))]
            self._waiting = 0
        return self._parts[0]


@register
class TopKPatterns(Criterion):
    """The number of distinct patterns; a pattern is the tuple of every layer's top-k set.

    A pattern is kept as the 64-bit sum of one random key per neuron in it.
    """

    name = "tknp"
    kind = "count"
    title = "Top-k patterns"
    means = "Distinct combinations of each layer's strongest neurons."
    caveat = "In a deep model nearly every input is a new pattern, so it mostly counts inputs."

    def __init__(self, k: int = 1) -> None:
        self.k = k
        self._check("k", 1, 1_000_000)
        self._patterns = Tally()
        self._layers: dict[str, Tally] = {}
        self._keys: dict[str, Tensor] = {}

    def _hashes(self, batch: Activations) -> tuple[Tensor, dict[str, Tensor]]:
        whole, parts = torch.zeros(len(batch), dtype=torch.long, device=batch.device), {}
        for name, values in batch.layers.items():
            if name not in self._keys:
                keys = scramble(np.arange(values.shape[1]), xxhash.xxh3_64_intdigest(name.encode()))
                self._keys[name] = torch.from_numpy(keys).to(values.device)
            parts[name] = self._keys[name][largest(values, self.k)].sum(1)
            whole += parts[name]
        return whole, parts

    def _update(self, batch: Activations) -> None:
        whole, parts = self._hashes(batch)
        once = torch.ones_like(whole)
        self._patterns.add(whole, once)
        for name, hashes in parts.items():
            self._layers.setdefault(name, Tally()).add(hashes, once)

    def _gain(self, batch: Activations) -> Tensor:
        return ~torch.isin(self._hashes(batch)[0], self._patterns.settled()[0].to(batch.device))

    def _merge(self, other: "TopKPatterns") -> None:
        self._patterns.add(*other._patterns.settled())
        for name, tally in other._layers.items():
            self._layers.setdefault(name, Tally()).add(*tally.settled())

    def result(self) -> Result:
        counts = self._patterns.settled()[1].cpu()
        layers = {name: LayerResult(len(tally.settled()[0])) for name, tally in self._layers.items()}
        curve = growth(counts.bincount().numpy(), int(counts.sum()), None)
        return self._result(len(counts), layers=layers, details={"growth": curve})

    def state(self) -> dict[str, Any]:
        layers = {name: list(tally.settled()) for name, tally in self._layers.items()}
        return {"patterns": list(self._patterns.settled()), "layers": layers}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._patterns = Tally([tuple(state["patterns"])])
        self._layers = {name: Tally([tuple(pair)]) for name, pair in state["layers"].items()}
