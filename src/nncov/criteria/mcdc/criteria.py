"""The four MC/DC criteria: `ss`, `sv`, `vs` and `vv`."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.mcdc.rule import ObligationRule, co_occur, hamming_distances
from nncov.criteria.mcdc.solver import find_met_obligations, find_witness
from nncov.criteria.mcdc.store import Chunk, LayerPair, NeuronValueStore, join_chunks, make_chunk, select_chunks
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result, ValueKind
from nncov.errors import NncovError, UsageError, command, format_list, option, suggest_choice

MAX_OBLIGATIONS = 2**28
MAX_STORED_VALUES = 2**29


class MCDCCriterion(Criterion):
    """MC/DC is the share of pairs of neurons in adjacent layers that some pair of inputs changed together.

    It is from Sun et al., "Structural Test Coverage Criteria for Deep Neural Networks", ACM TECS 2019. For a neuron
    with the values a and b on two inputs:

        A sign change is (a > 0) != (b > 0).
        A value change is no sign change, with max(|a|, |b|) >= ratio min(|a|, |b|) and max(|a|, |b|) > 0.

    An obligation is a condition neuron and a decision neuron of the layer that runs next. The value is the share of
    obligations that some pair of inputs meets, and each of the four subclasses says what meets one.

    Args:
        flips: For `ss` and `sv`, how many neurons of the condition layer may change their sign, the condition
            included. Below 1, it is a share of the layer.
        ratio: The factor by which a magnitude must grow to count as a value change.
        pairs: "all" for every pair of the suite's inputs, or "given" to pair each input only with its original.
    """

    kind: ClassVar[ValueKind] = "share"
    caveat = "Many obligations can never be met, and it is no evidence for certification."
    condition_by_sign: ClassVar[bool]
    decision_by_sign: ClassVar[bool]

    def __init__(self, flips: float = 1.0, ratio: float = 2.0, pairs: str = "all") -> None:
        self.flips = flips
        self.ratio = ratio
        self.pairs = pairs
        if not (0 < flips < 1 or (flips >= 1 and float(flips).is_integer())):
            raise UsageError(f"{self.name}: flips must be a whole number from 1, or a share below 1, not {flips}.")
        if not ratio > 1:
            raise UsageError(f"{self.name}: ratio must be above 1, not {ratio}.")
        if pairs not in ("all", "given"):
            raise UsageError(f"{self.name}: pairs is 'all' or 'given', not '{pairs}'.")
        self.needs_originals = pairs == "given"
        self.rule = ObligationRule(self.condition_by_sign, self.decision_by_sign, flips, ratio)
        self.store = NeuronValueStore()
        self._originals = NeuronValueStore()
        self._solution: dict[LayerPair, np.ndarray] | None = None  # `_solve` keeps its answer here.

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        obligations = sum(m * n for m, n in itertools.pairwise(widths.values()))
        inputs = inputs or 0
        self._check_limits(obligations, inputs, inputs * sum(widths.values()))

    def add_originals(self, batch: Activations) -> None:
        batch = batch.only_finite()
        if len(batch):
            self._add_chunks(self._originals, [make_chunk(batch, self._originals.num_inputs)])

    def renumber(self, offset: int) -> None:
        for store in (self.store, self._originals):
            store.chunks = [{**chunk, "indices": chunk["indices"] + offset} for chunk in store.chunks]

    def result(self) -> Result:
        pairs = []
        covered_by_layer: Counter[str] = Counter()
        total_by_layer: Counter[str] = Counter()
        for (condition, decision), met in self._solve().items():
            num_met = int(met.sum())
            pairs.append({"condition": condition, "decision": decision, "covered": num_met, "total": met.size})
            covered_by_layer[condition] += num_met
            total_by_layer[condition] += met.size
        layers = {
            name: LayerResult(covered_by_layer[name] / obligations, covered_by_layer[name], obligations)
            for name, obligations in total_by_layer.items()
        }
        covered = covered_by_layer.total()
        total = total_by_layer.total()
        details = {"pairs": pairs}
        return self._result(covered / max(1, total), covered=covered, total=total, layers=layers, details=details)

    def witness(self, layer: str, condition: int, decision: int) -> tuple[int, int] | None:
        """Find two inputs that meet an obligation.

        Args:
            layer: The name of the condition layer.
            condition: The index of the condition neuron in that layer.
            decision: The index of the decision neuron in the next layer.

        Returns:
            The indices of the two inputs, or None if the obligation is not met.
        """
        shapes = {pair: shape for pair, shape in self.store.shapes.items() if pair[0] == layer}
        if not shapes:
            suggestion = suggest_choice(layer, [name for name, _ in self.store.shapes])
            raise UsageError(f"'{layer}' is no condition layer of {self.label}. {suggestion}")
        # Where a model branches, one layer can have several next layers.
        layer_pairs = [pair for pair, (m, n) in shapes.items() if 0 <= condition < m and 0 <= decision < n]
        if not layer_pairs:
            raise UsageError(f"The obligations of {layer} run over {format_list(shapes.values())} neurons, from 0.")
        for pair in layer_pairs:
            indices = self._find_witness_in(pair, condition, decision)
            if indices is not None:
                return indices
        return None

    def state(self) -> dict[str, Any]:
        counts = {" to ".join(pair): torch.from_numpy(met.reshape(-1)) for pair, met in self._solve().items()}
        return {"chunks": self.store.chunks, "originals": self._originals.chunks, "counts": counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.store = NeuronValueStore(state["chunks"])
        self._originals = NeuronValueStore(state["originals"])
        stored = zip(self.store.shapes.items(), state["counts"].values(), strict=True)
        self._solution = {pair: met.numpy().reshape(shape) for (pair, shape), met in stored}

    def _update(self, batch: Activations) -> None:
        self._add_chunks(self.store, [make_chunk(batch, self.store.num_inputs)])

    def _merge(self, other: "MCDCCriterion") -> None:
        self._add_chunks(self.store, other.store.chunks)
        self._add_chunks(self._originals, other._originals.chunks)

    def _gain(self, batch: Activations) -> Tensor:
        return self._evaluate_candidates(batch, admit=False)

    def _admit(self, batch: Activations) -> Tensor:
        return self._evaluate_candidates(batch, admit=True)

    def _add_chunks(self, store: NeuronValueStore, chunks: list[Chunk]) -> None:
        store.extend(chunks)
        self._solution = None
        obligations = sum(m * n for m, n in store.shapes.values())
        if store.chunks and not obligations:
            names = format_list(store.chunks[0]["layers"]) or "none"
            raise NncovError(f"{self.label} relates each layer to the next, so it needs two. Measured: {names}.")
        self._check_limits(obligations, store.num_inputs, store.num_values)

    def _check_limits(self, obligations: int, inputs: int, values: int) -> None:
        advice = f"Select fewer layers with {option('layers')}; {command('layers')} lists them."
        if obligations > MAX_OBLIGATIONS:
            raise NncovError(
                f"{self.label} has {obligations:,} obligations here, and {MAX_OBLIGATIONS:,} fit. {advice}"
            )
        if values > MAX_STORED_VALUES:
            raise NncovError(
                f"{self.label} keeps every neuron's value, and {inputs:,} inputs pass the limit of "
                f"{MAX_STORED_VALUES:,} values. Use fewer, with {option('limit')}. {advice}"
            )

    def _solve(self) -> dict[LayerPair, np.ndarray]:
        """Return for each pair of layers the obligations that are met, as (conditions, decisions) booleans."""
        if self._solution is None:
            self._solution = {pair: self._solve_layer_pair(pair) for pair in self.store.shapes}
        return self._solution

    def _solve_layer_pair(self, pair: LayerPair) -> np.ndarray:
        if self.pairs == "given":
            _, conditions, decisions, originals, derived = self._match_originals(pair)
            return self.rule.met_by_pairs(conditions, decisions, originals, derived)
        _, conditions, decisions = self.store.arrays(pair)
        return find_met_obligations(self.rule, conditions, decisions)

    def _match_originals(self, pair: LayerPair) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Join the originals and the suite, and match each input with the original that has the same index.

        Returns:
            The joined indices, conditions and decisions, and for each match the rows of the original and the input.
        """
        num_originals = sum(len(chunk["indices"]) for chunk in select_chunks(self._originals.chunks, pair))
        indices, conditions, decisions = join_chunks([*self._originals.chunks, *self.store.chunks], pair)
        _, originals, derived = np.intersect1d(indices[:num_originals], indices[num_originals:], return_indices=True)
        return indices, conditions, decisions, originals, derived + num_originals

    def _find_witness_in(self, pair: LayerPair, condition: int, decision: int) -> tuple[int, int] | None:
        if self.pairs == "given":
            indices, conditions, decisions, originals, derived = self._match_originals(pair)
            column = decisions[:, [decision]]
            matches = self.rule.find_meeting_pairs(
                (conditions[originals], conditions[derived]), (column[originals], column[derived]), condition
            )
            rows = (originals[matches[0]], derived[matches[0]]) if len(matches) else None
        else:
            indices, conditions, decisions = self.store.arrays(pair)
            rows = find_witness(self.rule, conditions, decisions[:, [decision]], condition)
        if rows is None:
            return None
        return int(indices[rows[0]]), int(indices[rows[1]])

    def _evaluate_candidates(self, batch: Activations, admit: bool) -> Tensor:
        """Return the share of new obligations that each candidate meets with the stored inputs.

        With `admit`, a candidate that meets any is stored, and the later candidates are paired with it too.
        """
        if self.pairs == "given":
            raise UsageError(f"{self.label} cannot judge single inputs. Drop pairs=given.")
        met = dict(self._solve())
        chunk = make_chunk(batch, self.store.num_inputs)
        pools = {}
        for pair, shape in NeuronValueStore([chunk]).shapes.items():
            met.setdefault(pair, np.zeros(shape, bool))
            _, conditions, decisions = join_chunks([*self.store.chunks, chunk], pair)
            pools[pair] = _CandidatePool(self.rule, conditions, decisions, len(batch))

        gains = np.zeros(len(batch))
        for candidate in range(len(batch)):
            for pair, pool in pools.items():
                met_by_candidate = pool.find_met_obligations(candidate)
                if met_by_candidate is not None:
                    gains[candidate] += (met_by_candidate & ~met[pair]).sum()
                    if admit:
                        met[pair] = met[pair] | met_by_candidate
            if admit and gains[candidate]:
                for pool in pools.values():
                    pool.accept(candidate)

        if admit and gains.any():
            self._update(batch.take(torch.from_numpy(gains > 0).to(batch.device)))
            self._solution = {pair: met[pair] for pair in self.store.shapes}
        total = sum(obligations.size for obligations in met.values())
        return torch.from_numpy(gains / max(1, total))


class _CandidatePool:
    """Pairs candidates with the stored inputs, for one pair of layers. The last rows are the candidates."""

    def __init__(self, rule: ObligationRule, conditions: np.ndarray, decisions: np.ndarray, candidates: int) -> None:
        self._rule = rule
        self._conditions = conditions
        self._decisions = decisions
        self._num_stored = len(conditions) - candidates
        self._is_stored = np.arange(len(conditions)) < self._num_stored
        signs = conditions > 0
        self._may_pair = rule.allows(hamming_distances(signs[self._num_stored :], signs), conditions.shape[1])

    def find_met_obligations(self, candidate: int) -> np.ndarray | None:
        """Return the obligations that a candidate meets with the stored inputs, or None if it pairs with none."""
        partners = np.flatnonzero(self._may_pair[candidate] & self._is_stored)
        if not len(partners):
            return None
        row = self._num_stored + candidate
        return co_occur(
            self._rule.changes(self._conditions[partners], self._conditions[row], self._rule.condition_by_sign),
            self._rule.changes(self._decisions[partners], self._decisions[row], self._rule.decision_by_sign),
        )

    def accept(self, candidate: int) -> None:
        """Treat a candidate as stored from here on."""
        self._is_stored[self._num_stored + candidate] = True


@register
class SignSign(MCDCCriterion):
    """Sign-sign coverage (`ss`) asks for a sign change of the condition with a sign change of the decision.

    At most `flips` neurons of the condition layer may change their sign.
    `ConditionDecision` gives the paper, the definitions and the arguments.

    Example:
        >>> criterion = SignSign()
        >>> conditions = torch.tensor([[1.0], [-1.0]])
        >>> criterion.update(Activations({"fc1": conditions, "fc2": torch.tensor([[1.0, 1.0], [-1.0, 1.0]])}))
        >>> criterion.value()
        0.5
    """

    name = "ss"
    title = "MC/DC, sign to sign"
    means = "Neuron pairs where one flipping its sign, nearly alone, went with a flip in the next layer."
    condition_by_sign = True
    decision_by_sign = True


@register
class SignValue(MCDCCriterion):
    """Sign-value coverage (`sv`) asks for a sign change of the condition with a value change of the decision.

    At most `flips` neurons of the condition layer may change their sign.
    `ConditionDecision` gives the paper, the definitions and the arguments.

    Example:
        >>> criterion = SignValue()
        >>> conditions = torch.tensor([[1.0], [-1.0]])
        >>> criterion.update(Activations({"fc1": conditions, "fc2": torch.tensor([[1.0, 1.0], [3.0, 1.0]])}))
        >>> criterion.value()
        0.5
    """

    name = "sv"
    title = "MC/DC, sign to value"
    means = "Neuron pairs where one flipping its sign, nearly alone, went with a large change in the next layer."
    condition_by_sign = True
    decision_by_sign = False


@register
class ValueSign(MCDCCriterion):
    """Value-sign coverage (`vs`) asks for a value change of the condition with a sign change of the decision.

    No neuron of the condition layer may change its sign.
    `ConditionDecision` gives the paper, the definitions and the arguments.

    Example:
        >>> criterion = ValueSign()
        >>> conditions = torch.tensor([[1.0], [2.0]])
        >>> criterion.update(Activations({"fc1": conditions, "fc2": torch.tensor([[1.0, 1.0], [-1.0, 1.0]])}))
        >>> criterion.value()
        0.5
    """

    name = "vs"
    title = "MC/DC, value to sign"
    means = "Neuron pairs where a large change, with no flip in its layer, went with a flip in the next."
    condition_by_sign = False
    decision_by_sign = True


@register
class ValueValue(MCDCCriterion):
    """Value-value coverage (`vv`) asks for a value change of the condition with a value change of the decision.

    No neuron of the condition layer may change its sign.
    `ConditionDecision` gives the paper, the definitions and the arguments.

    Example:
        >>> criterion = ValueValue()
        >>> conditions = torch.tensor([[1.0], [2.0]])
        >>> criterion.update(Activations({"fc1": conditions, "fc2": torch.tensor([[1.0, 1.0], [3.0, 1.0]])}))
        >>> criterion.value()
        0.5
    """

    name = "vv"
    title = "MC/DC, value to value"
    means = "Neuron pairs where a large change, with no flip in its layer, went with a large change in the next."
    condition_by_sign = False
    decision_by_sign = False
