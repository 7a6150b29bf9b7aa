"""NeuraL Coverage, which scores the covariance of each layer's neurons."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion, fewer_neurons_advice
from nncov.criteria.numerics.covariance import RunningCovariance, mean_abs_of_each
from nncov.criteria.numerics.statistics import float64_values
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.data.tensors import download_columns, upload
from nncov.errors import NncovError, ResultWarning, format_list, option

MEGABYTE = 2**20
# `_select_by_bound` scores this many candidates at once, and starts again after the first one that it selects.
_LOOKAHEAD = 8


@register
class NeuralCoverage(Criterion):
    """NeuraL Coverage (`nlc`) scores how widely, and how jointly, each layer's neurons vary over the suite.

    It is from Yuan et al., "Revisiting Neuron Coverage for DNN Testing: A Layer-Wise and Distribution-Aware
    Criterion", ICSE 2023. With S the covariance matrix (divisor n) of a layer's m neurons:

        The layer's term is sum |S_ij| / m^2.
        nlc = the sum of the terms of all layers

    By default this exact value is computed. It is independent of the order of the inputs, and can fall as they are
    added.

    Args:
        greedy: Whether to use the authors' form, in which a layer keeps a group of inputs only if its term grows.
            That form never falls, and depends on the order of the inputs.
        step: The number of consecutive inputs in a group of the greedy form, whatever the batch size.
        prior: Whether to start from the state that the reference data leaves.
        memory: The budget for all the matrices, in MB. The widest layers are left out until the others fit.

    Example:
        >>> criterion = NeuralCoverage()
        >>> criterion.update(Activations({"fc": torch.tensor([[0.0, 4.0], [2.0, 0.0]])}))  # S = [[1, -2], [-2, 4]].
        >>> criterion.value()
        2.25
    """

    name = "nlc"
    kind = "score"
    title = "NeuraL Coverage"
    means = "How widely, and how jointly, each layer's neurons vary over the suite."
    caveat = "It has no maximum, can fall as inputs are added, and one layer often rules it."

    def __init__(self, greedy: bool = False, step: int = 100, prior: bool = False, memory: int = 2048) -> None:
        self.greedy = greedy
        self.step = step
        self.prior = prior
        self.memory = memory
        # One input has no covariance, so without a prior the greedy form would never keep a group of one.
        min_step = 2 if greedy and not prior else 1
        self._check("step", min_step, 1_000_000)
        self._check("memory", 1)

        self.needs_reference = prior
        self.needs_prior = prior
        self.order_free = not greedy
        self.monotone = greedy
        self._layers: dict[str, RunningCovariance] = {}
        self._priors: dict[str, RunningCovariance] = {}
        self._incomplete_groups: dict[str, Tensor] = {}  # Only the greedy form has them.
        self._too_wide: dict[str, int] = {}  # The widths of the layers that were left out.

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        needed = _total_bytes(_select_layers_within(widths, self.memory * MEGABYTE).values())
        available = _physical_memory()
        if needed > available:
            raise NncovError(
                f"{self.label} would take {needed // MEGABYTE:,} MB, and this machine has {available // MEGABYTE:,}. "
                f"Lower its memory parameter, or {fewer_neurons_advice()}."
            )

    def require_room_for_each(self, widths: Mapping[str, int]) -> None:
        """Raise an error for a layer that is over the budget by itself, which would otherwise be left out."""
        for name, width in widths.items():
            needed = RunningCovariance.bytes_for(width)
            if needed > self.memory * MEGABYTE:
                raise NncovError(
                    f"With {option('reduce', 'none')}, {name} has {width:,} neurons, and {self.label} would take "
                    f"{needed // MEGABYTE + 1:,} MB for it alone, over its limit of memory={self.memory}. "
                    f"Choose another value for {option('reduce')}, or leave the layer out with {option('layers')}."
                )

    def new_prior(self) -> "NeuralCoverage":
        if self.greedy:
            return NeuralCoverage(greedy=True, step=max(2, self.step), memory=self.memory)
        return NeuralCoverage(memory=self.memory)

    def start_from(self, state: Mapping[str, Any]) -> None:
        on_reference = self.new_prior()
        on_reference.load_state(state)
        self._priors = {name: on_reference._scored_covariance(name) for name in on_reference._layers}
        self._too_wide = on_reference._too_wide
        self._layers = {}
        for name, prior in self._priors.items():
            if self.greedy:
                self._layers[name] = prior.copy()
            else:
                # The suite is kept apart from the prior, or merging two runs would count the prior twice.
                self._layers[name] = RunningCovariance.empty(prior.width, prior.mean.device)

    def result(self) -> Result:
        if self._too_wide and not self._layers:
            return self.undefined(f"every layer is too wide. {self._too_wide_warning()}")
        terms = dict(zip(self._layers, mean_abs_of_each(map(self._scored_covariance, self._layers)), strict=True))
        value = float(sum(terms.values()))
        details: dict[str, Any] = {"left_out": list(self._too_wide)}
        if self.prior:
            prior_value = sum(mean_abs_of_each(self._priors.values()))
            details["prior"] = prior_value
            details["increase"] = value - prior_value
        return self._result(
            value,
            layers={name: LayerResult(term, fraction=term / value if value else 0.0) for name, term in terms.items()},
            details=details,
            warnings=(self._too_wide_warning(),) if self._too_wide else (),
        )

    def state(self) -> dict[str, Any]:
        return {
            "layers": {name: covariance.state() for name, covariance in self._layers.items()},
            "priors": {name: covariance.state() for name, covariance in self._priors.items()},
            "waiting": self._incomplete_groups,
            "too_wide": self._too_wide,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._layers = {name: RunningCovariance.from_state(layer) for name, layer in state["layers"].items()}
        self._priors = {name: RunningCovariance.from_state(prior) for name, prior in state["priors"].items()}
        self._incomplete_groups = dict(state["waiting"])
        self._too_wide = dict(state["too_wide"])

    def _update(self, batch: Activations) -> None:
        self._add_new_layers(batch.widths, batch.device)
        for name, values in batch.layers.items():
            if name not in self._layers:
                continue
            self._layers[name].move_to(values.device)
            if self.greedy:
                self._update_greedily(name, values)
            else:
                self._layers[name].add(float64_values(batch, name))

    def _update_greedily(self, name: str, values: Tensor) -> None:
        """Offer each complete group of `step` inputs to the layer, and keep the remaining inputs for the next batch."""
        left_over = self._incomplete_groups.get(name, values[:0]).to(values.device)
        rows = torch.cat([left_over, values])
        stop = len(rows) - len(rows) % self.step
        for start in range(0, stop, self.step):
            self._layers[name] = _add_if_term_grows(self._layers[name], rows[start : start + self.step])
        self._incomplete_groups[name] = rows[stop:].clone()

    def _gain(self, batch: Activations) -> Tensor:
        """Sum, for each input, the rises of those layers' terms that it would raise."""
        gains = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
        for name, values in batch.layers.items():
            if name in self._layers:
                covariance = self._scored_covariance(name).move_to(values.device)
                gains += (covariance.mean_abs_with_each(values) - covariance.mean_abs()).clamp_(min=0).cpu()
        return gains

    def _admit(self, batch: Activations) -> Tensor:
        """Choose inputs by a lower bound on their gain, which takes one matrix product for each layer.

        The chosen inputs are then added exactly.
        """
        if self.greedy:
            return super()._admit(batch)
        self._add_new_layers(batch.widths, batch.device)
        names = [name for name in batch.layers if name in self._layers]
        if not names:
            return torch.zeros(len(batch))
        deviations = []
        products = []
        counts = []
        terms = []
        for name in names:
            covariance = self._scored_covariance(name).move_to(batch.device)
            layer_deviations, layer_products = covariance.signed_deviations(batch.layers[name])
            deviations.append(layer_deviations)
            products.append(layer_products / covariance.width**2)
            counts.append(float(covariance.count))
            terms.append(covariance.mean_abs_on_device())
        all_deviations, all_products = download_columns([torch.cat(deviations, dim=1), torch.cat(products, dim=1)])
        widths = [layer_deviations.shape[1] for layer_deviations in deviations]
        bounds = _select_by_bound(
            all_deviations, all_products, widths, np.array(counts), torch.stack(terms).cpu().numpy()
        )
        gains = torch.from_numpy(bounds)
        self.update(batch.take(upload(gains.nonzero()[:, 0], batch.device)))
        return gains

    def _merge(self, other: "NeuralCoverage") -> None:
        self._too_wide |= other._too_wide
        for name, covariance in other._layers.items():
            if name in self._layers:
                self._layers[name].merge(covariance)
            else:
                self._layers[name] = covariance.copy()
        self._layers = {name: covariance for name, covariance in self._layers.items() if name not in self._too_wide}

    def _scored_covariance(self, name: str) -> RunningCovariance:
        """Return the covariance that gives the layer's term, which includes the prior or the incomplete group."""
        covariance = self._layers[name]
        if self.greedy:
            group = self._incomplete_groups.get(name)
            if group is not None and len(group):
                return _add_if_term_grows(covariance.move_to(group.device), group)
        elif name in self._priors:
            return covariance.copy().merge(self._priors[name])
        return covariance

    def _add_new_layers(self, widths: Mapping[str, int], device: torch.device) -> None:
        """Start the layers that were not seen before, leaving out the widest until the others fit the budget."""
        new = {name: width for name, width in widths.items() if name not in self._layers and name not in self._too_wide}
        used = _total_bytes(covariance.width for covariance in self._layers.values())
        selected = _select_layers_within(new, self.memory * MEGABYTE - used)
        self._too_wide |= {name: new[name] for name in _sort_widest_first(new) if name not in selected}
        self._layers |= {name: RunningCovariance.empty(width, device) for name, width in selected.items()}

    def _too_wide_warning(self) -> ResultWarning:
        widths = [*self._too_wide.values(), *(covariance.width for covariance in self._layers.values())]
        needed = _total_bytes(widths) // MEGABYTE + 1
        names = format_list(f"{name} ({width:,} neurons)" for name, width in self._too_wide.items())
        return ResultWarning(
            "nlc-layers-too-wide",
            f"Left out to stay within {self.memory:,} MB: {names}. nlc:memory={needed} would fit them.",
        )


def _total_bytes(widths: Iterable[int]) -> int:
    return sum(RunningCovariance.bytes_for(width) for width in widths)


def _sort_widest_first(widths: Mapping[str, int]) -> list[str]:
    return sorted(widths, key=lambda name: -widths[name])


def _select_layers_within(widths: Mapping[str, int], budget: int) -> dict[str, int]:
    """Drop the widest layers until the matrices of the others take at most `budget` bytes."""
    selected = dict(widths)
    needed = _total_bytes(widths.values())
    for name in _sort_widest_first(widths):
        if needed > budget:
            needed -= RunningCovariance.bytes_for(selected.pop(name))
    return selected


def _physical_memory() -> int:
    """Return the machine's memory in bytes."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        # Windows has no sysconf and needs no check, because it refuses an allocation that it cannot back.
        return sys.maxsize


def _add_if_term_grows(covariance: RunningCovariance, group: Tensor) -> RunningCovariance:
    """Return a copy with the group added if that has a larger term, and otherwise the unchanged covariance."""
    with_group = covariance.copy().add(group)
    return with_group if with_group.mean_abs() > covariance.mean_abs() else covariance


def _select_by_bound(
    deviations: Tensor, products: Tensor, widths: Sequence[int], counts: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """Go through the candidates in order, and select each one that raises the lower bound on the value.

    Each selected candidate moves the mean. The sum of their deviations accounts for that without another matrix
    product.

    Args:
        deviations: The first of the layers' `signed_deviations`, side by side, with a row for each candidate.
        products: The second of them, each divided by m^2.
        widths: The number of columns of each layer.
        counts: The number of inputs that each layer has seen.
        terms: Each layer's term.

    Returns:
        By how much each candidate raised the bound, which is 0 if it was not selected.
    """
    u = deviations.detach().numpy()
    u_g = products.detach().numpy()
    starts = np.cumsum([0, *widths[:-1]])
    squares = np.add.reduceat(u_g * u, starts, axis=1)
    gains = np.zeros(len(u))
    selected_sum = np.zeros(u.shape[1])
    among_selected = np.zeros(len(widths))  # The sum of the products of all pairs of selected candidates.
    row = 0
    while row < len(gains):
        rows = slice(row, row + _LOOKAHEAD)
        n = np.maximum(counts, 1)
        cross = np.add.reduceat(u_g[rows] * selected_sum, starts, axis=1)
        squares_from_new_mean = squares[rows] - 2 * cross / n + among_selected / n**2
        new_terms = counts / (counts + 1) * (terms + squares_from_new_mean / (counts + 1))
        rises = (new_terms - terms).sum(1)
        first = int((rises > 0).argmax())
        if not rises[first] > 0:
            row += _LOOKAHEAD
            continue
        row += first
        gains[row] = rises[first]
        terms = new_terms[first]
        counts = counts + 1
        among_selected += 2 * cross[first] + squares[row]
        selected_sum += u[row]
        row += 1
    return gains
