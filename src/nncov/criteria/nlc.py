"""NeuraL Coverage (Yuan et al.)."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.covariance import Covariance
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.criteria.statistics import exact_values
from nncov.errors import NncovError, format_list


@register
class NeuralCoverage(Criterion):
    """The sum over layers of sum |S_ij| / m^2, S being the covariance of a layer's m neurons (divisor n).

    `greedy` is the authors' form: a layer keeps each group of `step` inputs only if its term grows.
    `prior` starts from the state that the reference data leaves. `memory` is the budget, in MB, for
    all the matrices.
    """

    name = "nlc"
    kind = "score"
    title = "NeuraL Coverage"
    means = "How widely, and how jointly, each layer's neurons vary over the suite."
    caveat = "It has no maximum, can fall as inputs are added, and one layer often rules it."

    def __init__(self, greedy: bool = False, step: int = 100, prior: bool = False, memory: int = 2048) -> None:
        self.greedy, self.step, self.prior, self.memory = greedy, step, prior, memory
        self._check("step", 2 if greedy and not prior else 1, 1_000_000)
        self._check("memory", 1)
        self.needs_reference = self.needs_prior = prior
        self.order_free, self.monotone = not greedy, greedy
        self._layers: dict[str, Covariance] = {}
        self._waiting: dict[str, Tensor] = {}  # The greedy form's unfinished group.
        self._priors: dict[str, Covariance] = {}
        self._too_wide: dict[str, int] = {}

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        needed = sum(map(Covariance.bytes_for, _fitting(widths, self.memory * 2**20).values()))
        if needed > (present := _machine_bytes()):
            raise NncovError(
                f"{self.label} would take {needed // 2**20:,} MB, and this machine has {present // 2**20:,}. "
                "Lower memory=, or measure fewer neurons with --layers or --reduce."
            )

    def require_room_for_each(self, widths: Mapping[str, int]) -> None:
        """Refuse a layer that is over the budget by itself, rather than leave it out."""
        for name, width in widths.items():
            if (needed := Covariance.bytes_for(width)) > self.memory * 2**20:
                raise NncovError(
                    f"With --reduce none, {name} has {width:,} neurons, and {self.label} would take "
                    f"{needed // 2**20 + 1:,} MB for it alone, over its limit of memory={self.memory}. "
                    "Use another --reduce, or leave the layer out with --layers."
                )

    def new_prior(self) -> "NeuralCoverage":
        if self.greedy:
            return NeuralCoverage(greedy=True, step=max(2, self.step), memory=self.memory)
        return NeuralCoverage(memory=self.memory)

    def start_from(self, state: Mapping[str, Any]) -> None:
        left = self.new_prior()
        left.load_state(state)
        self._priors = {name: left._current(name) for name in left._layers}
        self._too_wide = left._too_wide
        # The exact form keeps the suite apart from the prior, or merging would count the prior twice.
        self._layers = {
            name: prior.copy() if self.greedy else Covariance.empty(len(prior.mean), prior.mean.device)
            for name, prior in self._priors.items()
        }

    def _update(self, batch: Activations) -> None:
        self._start_layers(batch.widths, batch.device)
        for name, values in batch.layers.items():
            if name not in self._layers:
                continue
            layer = self._layers[name].move(values.device)
            if not self.greedy:
                layer.add(exact_values(batch, name))
                continue
            rows = torch.cat([self._waiting.get(name, values[:0]).to(values.device), values])
            whole = len(rows) - len(rows) % self.step
            for start in range(0, whole, self.step):
                layer = _better(layer, rows[start : start + self.step])
            self._layers[name], self._waiting[name] = layer, rows[whole:].clone()

    def _gain(self, batch: Activations) -> Tensor:
        gains = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
        for name, values in batch.layers.items():
            if name in self._layers:
                layer = self._current(name).move(values.device)
                gains += (layer.terms_with(values) - layer.term()).clamp_(min=0).cpu()
        return gains

    def _admit(self, batch: Activations) -> Tensor:
        """Chooses by a lower bound, which is one matrix product a layer. What is chosen is added exactly."""
        if self.greedy:
            return super()._admit(batch)
        self._start_layers(batch.widths, batch.device)
        layers = {name: self._current(name).move(batch.device) for name in batch.layers if name in self._layers}
        if not layers:
            return torch.zeros(len(batch))
        products = [layer.signed_products(batch.layers[n]).cpu() / len(layer.mean) ** 2 for n, layer in layers.items()]
        counts, terms = np.array([(layer.count, layer.term()) for layer in layers.values()]).T
        credits = torch.from_numpy(_rising(torch.stack(products).numpy(), counts, terms))
        self.update(batch.take((credits > 0).to(batch.device)))
        return credits

    def _merge(self, other: "NeuralCoverage") -> None:
        self._too_wide |= other._too_wide
        for name, theirs in other._layers.items():
            self._layers[name] = self._layers[name].merge(theirs) if name in self._layers else theirs.copy()
        self._layers = {name: layer for name, layer in self._layers.items() if name not in self._too_wide}

    def result(self) -> Result:
        if self._too_wide and not self._layers:
            return self.undefined(f"every layer is too wide. {self._width_warning()}")
        terms = {name: self._current(name).term() for name in self._layers}
        value = float(sum(terms.values()))
        details: dict[str, Any] = {"left_out": list(self._too_wide)}
        if self.prior:
            start = sum(prior.term() for prior in self._priors.values())
            details |= {"prior": start, "increase": value - start}
        return self._result(
            value,
            layers={name: LayerResult(term, fraction=term / value if value else 0.0) for name, term in terms.items()},
            details=details,
            warnings=(self._width_warning(),) if self._too_wide else (),
        )

    def state(self) -> dict[str, Any]:
        return {
            "layers": {name: vars(layer) for name, layer in self._layers.items()},
            "priors": {name: vars(layer) for name, layer in self._priors.items()},
            "waiting": self._waiting,
            "too_wide": self._too_wide,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._layers = {name: Covariance.from_tree(tree) for name, tree in state["layers"].items()}
        self._priors = {name: Covariance.from_tree(tree) for name, tree in state["priors"].items()}
        self._waiting, self._too_wide = dict(state["waiting"]), dict(state["too_wide"])

    def _current(self, name: str) -> Covariance:
        layer = self._layers[name]
        if self.greedy:
            waiting = self._waiting.get(name)
            return layer if waiting is None or not len(waiting) else _better(layer.move(waiting.device), waiting)
        return layer.copy().merge(self._priors[name]) if name in self._priors else layer

    def _start_layers(self, widths: Mapping[str, int], device: torch.device) -> None:
        """Start the layers not seen before, leaving out the widest until the rest fit the budget."""
        new = {name: w for name, w in widths.items() if name not in self._layers and name not in self._too_wide}
        room = self.memory * 2**20 - sum(Covariance.bytes_for(len(c.mean)) for c in self._layers.values())
        kept = _fitting(new, room)
        self._too_wide |= {name: new[name] for name in sorted(new, key=lambda name: -new[name]) if name not in kept}
        self._layers |= {name: Covariance.empty(width, device) for name, width in kept.items()}

    def _width_warning(self) -> str:
        widths = [*self._too_wide.values(), *(len(layer.mean) for layer in self._layers.values())]
        needed = sum(map(Covariance.bytes_for, widths)) // 2**20 + 1
        names = format_list(f"{name} ({width:,} neurons)" for name, width in self._too_wide.items())
        return f"Left out to stay within {self.memory:,} MB: {names}. nlc:memory={needed} would fit them."


def _fitting(widths: Mapping[str, int], room: int) -> dict[str, int]:
    kept, needed = dict(widths), sum(map(Covariance.bytes_for, widths.values()))
    for name in sorted(widths, key=lambda name: -widths[name]):
        if needed > room:
            needed -= Covariance.bytes_for(kept.pop(name))
    return kept


def _machine_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows refuses an allocation that it cannot back.
        return sys.maxsize


def _better(layer: Covariance, group: Tensor) -> Covariance:
    grown = layer.copy().add(group)
    return grown if grown.term() > layer.term() else layer


def _rising(products: np.ndarray, counts: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Takes candidates in turn if they raise the bound, and gives each one's rise. The first axis is the layers.

    Each taken candidate moves the mean, which the products of pairs account for without another pass.
    """
    rises = np.zeros(products.shape[1])
    with_taken, among_taken = np.zeros(products.shape[:2]), np.zeros(len(products))
    for row in range(len(rises)):
        n, own, mixed = np.maximum(counts, 1), products[:, row, row], with_taken[:, row]
        squared = own - 2 * mixed / n + among_taken / n**2
        grown = counts / (counts + 1) * (terms + squared / (counts + 1))
        if (rise := (grown - terms).sum()) > 0:
            rises[row], terms, counts = rise, grown, counts + 1
            among_taken = among_taken + 2 * mixed + own
            with_taken += products[:, row]
    return rises
