"""The loop: pick parents, mutate, drop the invalid, run once, and learn from verdicts and gains."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nncov.criteria.base import Criterion
from nncov.data.tensors import to_arrays, to_tensors
from nncov.findings.folder import MAX_BYTES
from nncov.findings.oracles import PASSED
from nncov.fuzzing.arena import Arena, Failure, Judgement
from nncov.fuzzing.chains import Chain, Mutant, chain_from
from nncov.fuzzing.corpus import Corpus, Round

CONTROL_KEEPS = 0.1
CURVE_POINTS = 200
CURVE = ("evaluations", "distinct_failures", "seeds_broken", "coverage")
MAX_FINDINGS = 100_000
HOPELESS_PROPOSALS, HOPELESS_SHARE = 2000, 0.01


@dataclass
class Found:
    chain: Chain
    evaluation: int
    steps_found: int
    shrunk: bool = False


@dataclass
class Tally:
    proposed: list[int]
    """For each mutator, the mutants in which a step of it was new."""
    rejected: list[int]
    evaluations: int = 0
    proposals: int = 0
    failures: int = 0
    rounds: int = 0
    shrink_evaluations: int = 0
    seconds: float = 0.0
    curve: list[list[Any]] = field(default_factory=list)
    curve_rounds: int = 1


class Search:
    def __init__(self, arena: Arena, corpus: Corpus, criterion: Criterion, values: str, seed: int) -> None:
        """`values` says which mutants the guide values: those that add "coverage", "random" ones, or "none"."""
        self.arena, self.criterion = arena, criterion
        self.found: dict[Failure, Found] = {}
        self.tally = Tally([0] * len(arena.workshop.mutators), [0] * len(arena.workshop.mutators))
        self._corpus, self._values, self._rng = corpus, values, np.random.default_rng(seed)
        self._reached: dict[int, list[int]] = defaultdict(list)
        self._room = min(MAX_FINDINGS, MAX_BYTES // arena.seeds.input_bytes)
        self.tally.curve.append(self.point())

    @property
    def seeds_broken(self) -> int:
        return len(self._reached)

    def point(self) -> list[Any]:
        return [self.tally.evaluations, len(self.found), self.seeds_broken, self.criterion.value()]

    def curve(self) -> dict[str, list[Any]]:
        points = [point for point in self.tally.curve if point[0] < self.tally.evaluations] + [self.point()]
        return {name: [point[column] for point in points] for column, name in enumerate(CURVE)}

    def stop_reason(self, budget: int | None, seconds: float | None) -> str | None:
        tally = self.tally
        reasons = {
            "budget": budget is not None and tally.evaluations >= budget,
            "time": seconds is not None and tally.seconds >= seconds,
            "full": len(self.found) >= self._room,
            "rejected": tally.proposals >= HOPELESS_PROPOSALS and tally.evaluations < HOPELESS_SHARE * tally.proposals,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def play(self, budget: int | None) -> None:
        """One round."""
        start, tally, workshop, rng = time.perf_counter(), self.tally, self.arena.workshop, self._rng
        parents = self._corpus.pick(self.arena.round_size, rng)
        children = [workshop.vary(parent, rng) for parent in parents]
        rendered = workshop.render(children)
        rows = np.flatnonzero(rendered.valid)[: None if budget is None else budget - tally.evaluations]
        self._count_proposals(parents, children, rendered.valid, rows)
        if len(rows):
            mutants = [children[row] for row in rows]
            judged = self.arena.judge(rendered.inputs[rows], [mutant.seed for mutant in mutants])
            reached = self._record(mutants, judged)
            gaps, failed = judged.gaps, (judged.ways != PASSED).any(1)
            for row, mutant in enumerate(mutants):
                gaps[row, self._reached.get(mutant.seed, [])] = np.inf
            self._corpus.learn(Round(rows, mutants, self._valued(judged), failed, gaps, reached), rng)
            tally.evaluations += len(rows)
            tally.failures += int(failed.sum())
        tally.rounds += 1
        if tally.rounds % tally.curve_rounds == 0:
            tally.curve.append(self.point())
            if len(tally.curve) >= CURVE_POINTS:
                tally.curve, tally.curve_rounds = tally.curve[::2], 2 * tally.curve_rounds
        tally.seconds += time.perf_counter() - start

    def state(self) -> dict[str, Any]:
        return {
            "found": [[failure, vars(found)] for failure, found in self.found.items()],
            "tally": vars(self.tally),
            "corpus": self._corpus.state(),
            "criterion": to_arrays(self.criterion.state()),
            "random": self._rng.bit_generator.state,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        for (seed, oracle, way), found in state["found"]:
            self._add((seed, oracle, way), Found(**{**found, "chain": chain_from(found["chain"])}))
        self.tally = Tally(**state["tally"])
        self._corpus.load_state(state["corpus"])
        self.criterion.load_state(to_tensors(state["criterion"]))
        self._rng.bit_generator.state = state["random"]

    def _valued(self, judged: Judgement) -> np.ndarray:
        """Every guide adds to the criterion in the same way, so that their curves can be compared."""
        credits = torch.cat([self.criterion.admit(part) for part in judged.answers.activations]).numpy()
        if self._values == "random":
            return self._rng.random(len(credits)) < CONTROL_KEEPS
        return (credits > 0) & (self._values == "coverage")

    def _record(self, mutants: list[Mutant], judged: Judgement) -> list[tuple[Mutant, int]]:
        reached = []
        for row in np.flatnonzero((judged.ways != PASSED).any(1)).tolist():
            seed, chain = mutants[row]
            for failure in judged.failures(row, seed):
                if failure not in self.found and len(self.found) < self._room:
                    aim = self._add(failure, Found(chain, self.tally.evaluations + row + 1, len(chain)))
                    reached += [] if aim is None else [(mutants[row], aim)]
        return reached

    def _add(self, failure: Failure, found: Found) -> int | None:
        self.found[failure], aim = found, self.arena.aim(failure)
        self._reached[failure[0]] += [] if aim is None else [aim]
        return aim

    def _count_proposals(
        self, parents: list[Mutant], children: list[Mutant], valid: np.ndarray, used: np.ndarray
    ) -> None:
        # Proposals after the budget's last mutant were never needed.
        count = len(children) if len(used) == valid.sum() else used[-1] + 1
        for parent, child, accepted in zip(parents[:count], children, valid.tolist(), strict=False):
            for mutator in {step.mutator for step in child.chain if step not in parent.chain}:
                self.tally.proposed[mutator] += 1
                self.tally.rejected[mutator] += not accepted
        self.tally.proposals += int(count)
