"""The criteria ss, sv, vs and vv."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.mcdc.rule import Rule, flips_between, together
from nncov.criteria.mcdc.solving import find_witness, meeting, obligations_met
from nncov.criteria.mcdc.store import Chunk, LayerPair, Store, chunk_of
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result, ValueKind
from nncov.errors import NncovError, UsageError, format_list, suggest_choice

MAX_OBLIGATIONS = 2**28
MAX_VALUES = 2**29
_FEWER = "Select fewer layers with --layers GLOB; 'nncov layers' lists them."


class ConditionDecision(Criterion):
    """An obligation is a condition neuron and a decision neuron of the next layer. A pair of inputs meets it if
    both change as the name says, by sign (s) or by value (v), and few enough other conditions change their sign.
    """

    kind: ClassVar[ValueKind] = "share"
    caveat = "Many obligations can never be met, and it is no evidence for certification."

    def __init__(self, flips: float = 1.0, ratio: float = 2.0, pairs: str = "all") -> None:
        self.flips, self.ratio, self.pairs = flips, ratio, pairs
        if not (0 < flips < 1 or (flips >= 1 and float(flips).is_integer())):
            raise UsageError(f"{self.name}: flips must be a whole number from 1, or a share below 1, not {flips}.")
        if not ratio > 1:
            raise UsageError(f"{self.name}: ratio must be above 1, not {ratio}.")
        if pairs not in ("all", "given"):
            raise UsageError(f"{self.name}: pairs is 'all' or 'given', not '{pairs}'.")
        self.needs_originals = pairs == "given"
        self.rule = Rule(self.name[0] == "s", self.name[1] == "s", flips, ratio)
        self.store, self._originals = Store(), Store()
        self._known: dict[LayerPair, np.ndarray] | None = None

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        obligations = sum(m * n for m, n in itertools.pairwise(widths.values()))
        self._check_limits(obligations, inputs or 0, (inputs or 0) * sum(widths.values()))

    def add_originals(self, batch: Activations) -> None:
        if len(batch := batch.only_finite()):
            self._keep(self._originals, [chunk_of(batch, self._originals.inputs)])

    def renumber(self, offset: int) -> None:
        for store in (self.store, self._originals):
            store.chunks = [{**chunk, "indices": chunk["indices"] + offset} for chunk in store.chunks]

    def _update(self, batch: Activations) -> None:
        self._keep(self.store, [chunk_of(batch, self.store.inputs)])

    def _merge(self, other: "ConditionDecision") -> None:
        self._keep(self.store, other.store.chunks)
        self._keep(self._originals, other._originals.chunks)

    def _gain(self, batch: Activations) -> Tensor:
        return self._judge(batch, commit=False)

    def _admit(self, batch: Activations) -> Tensor:
        return self._judge(batch, commit=True)

    def result(self) -> Result:
        pairs = [
            {"condition": condition, "decision": decision, "covered": int(met.sum()), "total": met.size}
            for (condition, decision), met in self._met().items()
        ]
        sums: dict[Any, np.ndarray] = {}
        for pair in pairs:
            sums[pair["condition"]] = sums.get(pair["condition"], 0) + np.array([pair["covered"], pair["total"]])
        layers = {name: LayerResult(float(met / total), int(met), int(total)) for name, (met, total) in sums.items()}
        covered, total = sum(sums.values(), np.zeros(2, int)).tolist()
        return self._result(
            covered / max(1, total), covered=covered, total=total, layers=layers, details={"pairs": pairs}
        )

    def witness(self, layer: str, condition: int, decision: int) -> tuple[int, int] | None:
        shapes = {pair: shape for pair, shape in self.store.shapes.items() if pair[0] == layer}
        if not shapes:
            known = [pair[0] for pair in self.store.shapes]
            raise UsageError(f"'{layer}' is no condition layer of {self.label}. {suggest_choice(layer, known)}")
        fitting = [pair for pair, (m, n) in shapes.items() if 0 <= condition < m and 0 <= decision < n]
        if not fitting:
            raise UsageError(f"The obligations of {layer} run over {format_list(shapes.values())} neurons, from 0.")
        for pair in fitting:
            indices, conditions, decisions, first, second = self._arrays(pair)
            after = decisions[:, [decision]]
            if self.pairs == "given":
                rows = meeting(self.rule, conditions[first], conditions[second], after[first], after[second], condition)
                found = (first[rows[0]], second[rows[0]]) if len(rows) else None
            else:
                found = find_witness(self.rule, conditions, after, condition)
            if found:
                return int(indices[found[0]]), int(indices[found[1]])
        return None

    def state(self) -> dict[str, Any]:
        counts = {" to ".join(pair): torch.from_numpy(met.reshape(-1)) for pair, met in self._met().items()}
        return {"chunks": self.store.chunks, "originals": self._originals.chunks, "counts": counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.store, self._originals = Store().extend(state["chunks"]), Store().extend(state["originals"])
        stored = zip(self.store.shapes.items(), state["counts"].values(), strict=True)
        self._known = {pair: met.numpy().reshape(shape) for (pair, shape), met in stored}

    def _keep(self, store: Store, chunks: list[Chunk]) -> None:
        store.extend(chunks)
        self._known, obligations = None, sum(m * n for m, n in store.shapes.values())
        if store.chunks and not obligations:
            names = format_list(store.chunks[0]["layers"]) or "none"
            raise NncovError(f"{self.label} relates each layer to the next, so it needs two. Measured: {names}.")
        self._check_limits(obligations, store.inputs, store.values)

    def _check_limits(self, obligations: int, inputs: int, values: int) -> None:
        if obligations > MAX_OBLIGATIONS:
            raise NncovError(
                f"{self.label} has {obligations:,} obligations here, and {MAX_OBLIGATIONS:,} fit. {_FEWER}"
            )
        if values > MAX_VALUES:
            raise NncovError(
                f"{self.label} keeps every neuron's value, and {inputs:,} inputs pass the limit of "
                f"{MAX_VALUES:,} values. Use fewer, with --limit. {_FEWER}"
            )

    def _arrays(self, pair: LayerPair) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Indices, conditions and decisions, and the rows of the given pairs."""
        own, before = self.store.arrays(pair), self._originals.arrays(pair)
        _, first, second = np.intersect1d(before[0], own[0], return_indices=True)
        indices, conditions, decisions = map(np.concatenate, zip(before, own, strict=True)) if len(first) else own
        return indices, conditions, decisions, first, second + len(before[0])

    def _met(self) -> dict[LayerPair, np.ndarray]:
        if self._known is None:
            self._known = {}
            for pair in self.store.shapes:
                _, conditions, decisions, first, second = self._arrays(pair)
                self._known[pair] = (
                    self.rule.met_by(conditions, decisions, first, second)
                    if self.pairs == "given"
                    else obligations_met(self.rule, conditions, decisions)
                )
        return self._known

    def _judge(self, batch: Activations, commit: bool) -> Tensor:
        """Pairs each candidate with the stored inputs and, when committing, with the candidates kept before it."""
        if self.pairs == "given":
            raise UsageError(f"{self.label} cannot judge single inputs. Drop pairs=given.")
        rule, gains = self.rule, np.zeros(len(batch))
        known, chunk = dict(self._met()), chunk_of(batch, self.store.inputs)
        pools = []
        for pair, shape in Store().extend([chunk]).shapes.items():
            known.setdefault(pair, np.zeros(shape, bool))
            _, conditions, decisions = Store([*self.store.chunks, chunk]).arrays(pair)
            allowed = rule.allows(flips_between(conditions[-len(batch) :] > 0, conditions > 0), shape[0])
            pools.append(
                (pair, conditions, decisions, allowed, np.arange(len(conditions)) < len(conditions) - len(batch))
            )
        for row in range(-len(batch), 0):
            for pair, conditions, decisions, allowed, kept in pools:
                if len(others := np.flatnonzero(allowed[row] & kept)):
                    caused = rule.changes(conditions[others], conditions[row], rule.by_sign)
                    new = together(caused, rule.changes(decisions[others], decisions[row], rule.to_sign)) & ~known[pair]
                    gains[row] += new.sum()
                    known[pair] = known[pair] | new if commit else known[pair]
            for *_, kept in pools if commit and gains[row] else ():
                kept[row] = True
        if commit and gains.any():
            self._update(batch.take(torch.from_numpy(gains > 0).to(batch.device)))
            self._known = {pair: known[pair] for pair in self.store.shapes}
        return torch.from_numpy(gains / max(1, sum(met.size for met in known.values())))


@register
class SignSign(ConditionDecision):
    name = "ss"
    title = "MC/DC, sign to sign"
    means = "Neuron pairs where one flipping its sign, nearly alone, went with a flip in the next layer."


@register
class SignValue(ConditionDecision):
    name = "sv"
    title = "MC/DC, sign to value"
    means = "Neuron pairs where one flipping its sign, nearly alone, went with a large change in the next layer."


@register
class ValueSign(ConditionDecision):
    name = "vs"
    title = "MC/DC, value to sign"
    means = "Neuron pairs where a large change, with no flip in its layer, went with a flip in the next."


@register
class ValueValue(ConditionDecision):
    name = "vv"
    title = "MC/DC, value to value"
    means = "Neuron pairs where a large change, with no flip in its layer, went with a large change in the next."
