"""Holds the fuzzing loop, which is `Search.run_round`, and the state that it builds up."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from nncov.criteria.base import Criterion
from nncov.data.tensors import to_arrays, to_tensors
from nncov.findings.folder import MAX_BYTES
from nncov.findings.schemas import StoredSearch
from nncov.fuzzing.chains import Chain, Mutant, chain_from_stored
from nncov.fuzzing.corpus import Corpus, Feedback
from nncov.fuzzing.executor import Execution, Executor, Failure
from nncov.fuzzing.guide import Guide
from nncov.fuzzing.interrupts import MAX_WAIT_SECONDS, Interrupts, RoundInterrupted

MAX_FINDINGS = 100_000
MAX_CURVE_POINTS = 200
# A search gives up if, after this many proposals, less than this share of them was valid.
PROPOSALS_BEFORE_GIVING_UP = 2000
MIN_VALID_SHARE = 0.01


@dataclass
class FailureRecord:
    """Holds the chain that first showed a distinct failure."""

    chain: Chain
    evaluation: int
    """How many mutants had been run when it was found."""
    steps_found: int
    """The length of the chain before shrinking."""
    shrunk: bool = False


class CurvePoint(NamedTuple):
    """Holds a search's progress at one moment. Checkpoints store the fields in this order."""

    evaluations: int
    distinct_failures: int
    seeds_broken: int
    coverage: Any


@dataclass
class SearchStats:
    """Counts the work of a search. A mutant is proposed, and then either rejected as invalid or evaluated."""

    proposed_by_mutator: list[int]
    """For each mutator, the number of proposals that had a new step of it."""
    rejected_by_mutator: list[int]
    proposals: int = 0
    evaluations: int = 0
    failing_mutants: int = 0
    shrink_evaluations: int = 0
    rounds: int = 0
    seconds: float = 0.0
    curve: list[CurvePoint] = field(default_factory=list)
    rounds_per_point: int = 1


class Search:
    """Runs the fuzzing loop under one guide, a round at a time, and records the distinct failures.

    Args:
        executor: It runs and judges mutants.
        guide: It says which mutants are interesting.
        corpus: It keeps mutants, and chooses parents.
        criterion: The guide's criterion, fitted and holding the coverage of the seeds.
        random_seed: The seed of all random draws.
    """

    def __init__(
        self, executor: Executor, guide: Guide, corpus: Corpus, criterion: Criterion, random_seed: int
    ) -> None:
        self.executor = executor
        self.criterion = criterion
        self.failures: dict[Failure, FailureRecord] = {}
        mutator_count = len(executor.engine.mutators)
        self.stats = SearchStats([0] * mutator_count, [0] * mutator_count)
        self._guide = guide
        self._corpus = corpus
        self._rng = np.random.default_rng(random_seed)
        self._reached_targets: dict[int, list[int]] = {}
        """For each seed that has a failure, the targets of its failures."""
        self._max_failures = min(MAX_FINDINGS, MAX_BYTES // executor.seeds.input_bytes)
        self.stats.curve.append(self._current_point())

    def run_round(self, budget: int | None, seconds: float | None, interrupts: Interrupts) -> None:
        """Run one round: pick parents, mutate them, run the valid mutants, and update the coverage and the corpus.

        A round that ends in `RoundInterrupted` leaves the search as it was, so a resumed search repeats it.
        """
        start = time.perf_counter()
        random_state = self._rng.bit_generator.state
        parents, children = self._propose()
        try:
            with interrupts.interruptible(self.executor.seconds_per_input * len(children)):
                rendered = self.executor.engine.render(children)
                rows = np.flatnonzero(rendered.valid)[: self._max_evaluations(budget, seconds)]
                mutants = [children[row] for row in rows.tolist()]
                execution = self.executor.run(rendered.inputs[rows], mutants) if mutants else None
        except RoundInterrupted:
            self._rng.bit_generator.state = random_state
            if not self.executor.engine.all_chains:
                self._corpus.undo_pick()
            raise
        self._count_proposals(parents, children, rendered.valid, rows)

        if execution is not None:
            reached = self._record_failures(mutants, execution)
            # Every guide adds to the criterion in the same way, so that their curves can be compared.
            gains = torch.cat([self.criterion.admit(part) for part in execution.predictions.activations])
            interesting = self._guide.select_interesting(gains.numpy(), self._rng)
            margins = self._hide_reached_targets(execution)
            self._corpus.update(Feedback(rows, mutants, interesting, execution.failed, margins, reached), self._rng)
            self.stats.evaluations += len(mutants)
            self.stats.failing_mutants += int(execution.failed.sum())

        self.stats.rounds += 1
        self._extend_curve()
        self.stats.seconds += time.perf_counter() - start

    def stop_reason(self, budget: int | None, seconds: float | None) -> str | None:
        """Return why the search has to stop, or None if it can go on."""
        stats = self.stats
        if self.executor.engine.all_chains and not self._next_untried_mutants():
            return "exhausted"
        if budget is not None and stats.evaluations >= budget:
            return "budget"
        if seconds is not None and stats.seconds >= seconds:
            return "time"
        if len(self.failures) >= self._max_failures:
            return "full"
        if stats.proposals >= PROPOSALS_BEFORE_GIVING_UP and stats.evaluations < MIN_VALID_SHARE * stats.proposals:
            return "rejected"
        return None

    def status(self) -> dict[str, Any]:
        """Return the counts that the user's `watch` function gets after each round."""
        return {
            "evaluations": self.stats.evaluations,
            "distinct_failures": len(self.failures),
            "seeds_broken": len(self._reached_targets),
            "coverage": self.stats.curve[-1].coverage,  # Computing the present value can be slow.
            "seconds": self.stats.seconds,
            "criterion": self.criterion.label,
            "kind": self.criterion.kind,
        }

    def curve(self) -> dict[str, list[Any]]:
        """Return the progress from the start until now, as `Campaign.curve` holds it."""
        points = [point for point in self.stats.curve if point.evaluations < self.stats.evaluations]
        points.append(self._current_point())
        return {
            "evaluations": [point.evaluations for point in points],
            "distinct_failures": [point.distinct_failures for point in points],
            "seeds_broken": [point.seeds_broken for point in points],
            "coverage": [point.coverage for point in points],
        }

    def _propose(self) -> tuple[list[Mutant], list[Mutant]]:
        """Return the parents of the next round, and a child of each."""
        engine = self.executor.engine
        if engine.all_chains:
            children = self._next_untried_mutants()
            return [Mutant(child.seed) for child in children], children
        parents = self._corpus.pick(self.executor.round_size, self._rng)
        return parents, engine.vary_all(parents, self._rng)

    def _max_evaluations(self, budget: int | None, seconds: float | None) -> int:
        """Return how many mutants the next round may run, within the budget and without going far past the time."""
        count = self.executor.round_size
        if budget is not None:
            count = min(count, budget - self.stats.evaluations)
        if seconds is not None:
            seconds_left = seconds - self.stats.seconds + MAX_WAIT_SECONDS
            if count * self.executor.seconds_per_input > seconds_left:
                count = max(1, int(seconds_left / self.executor.seconds_per_input))
        return count

    def _next_untried_mutants(self) -> list[Mutant]:
        """Return the next round of a search that tries every chain on every seed."""
        chains = self.executor.engine.all_chains
        seed_count = len(self.executor.seeds)
        stop = min(self.stats.proposals + self.executor.round_size, len(chains) * seed_count)
        return [Mutant(index % seed_count, chains[index // seed_count]) for index in range(self.stats.proposals, stop)]

    def _count_proposals(
        self, parents: list[Mutant], children: list[Mutant], valid: np.ndarray, evaluated_rows: np.ndarray
    ) -> None:
        count = len(children)
        if len(evaluated_rows) < valid.sum():
            count = int(evaluated_rows[-1]) + 1  # The proposals after the search's last mutant were never needed.
        for parent, child, is_valid in zip(parents[:count], children, valid.tolist(), strict=False):
            for mutator in {step.mutator for step in child.chain if step not in parent.chain}:
                self.stats.proposed_by_mutator[mutator] += 1
                if not is_valid:
                    self.stats.rejected_by_mutator[mutator] += 1
        self.stats.proposals += count

    def _record_failures(self, mutants: list[Mutant], execution: Execution) -> list[tuple[Mutant, int]]:
        """Record the new distinct failures, and return the mutant and the target of each that has a target."""
        reached = []
        for row in np.flatnonzero(execution.failed).tolist():
            mutant = mutants[row]
            for failure in execution.failures(row):
                if failure in self.failures or len(self.failures) >= self._max_failures:
                    continue
                self._add_failure(
                    failure, FailureRecord(mutant.chain, self.stats.evaluations + row + 1, len(mutant.chain))
                )
                target = self.executor.target_of(failure)
                if target is not None:
                    reached.append((mutant, target))
        return reached

    def _add_failure(self, failure: Failure, record: FailureRecord) -> None:
        self.failures[failure] = record
        seed_targets = self._reached_targets.setdefault(failure.seed, [])
        target = self.executor.target_of(failure)
        if target is not None:
            seed_targets.append(target)

    def _hide_reached_targets(self, execution: Execution) -> np.ndarray:
        """Return the margins, made infinite in place where the seed has reached the target already."""
        for row, seed in enumerate(execution.seeds):
            if seed in self._reached_targets:
                execution.margins[row, self._reached_targets[seed]] = np.inf
        return execution.margins

    def _current_point(self) -> CurvePoint:
        coverage = self.criterion.value()
        return CurvePoint(self.stats.evaluations, len(self.failures), len(self._reached_targets), coverage)

    def _extend_curve(self) -> None:
        """Add a point if one is due. A full curve loses every second point, and gets new ones half as often."""
        stats = self.stats
        if stats.rounds % stats.rounds_per_point:
            return
        stats.curve.append(self._current_point())
        if len(stats.curve) >= MAX_CURVE_POINTS:
            stats.curve = stats.curve[::2]
            stats.rounds_per_point *= 2

    def state(self) -> dict[str, Any]:
        """Return the values of a `StoredSearch`. They hold chains and coverage, and no inputs."""
        return {
            "found": [(failure, _record_to_tree(record)) for failure, record in self.failures.items()],
            "tally": {
                "proposed": self.stats.proposed_by_mutator,
                "rejected": self.stats.rejected_by_mutator,
                "evaluations": self.stats.evaluations,
                "proposals": self.stats.proposals,
                "failures": self.stats.failing_mutants,
                "rounds": self.stats.rounds,
                "shrink_evaluations": self.stats.shrink_evaluations,
                "seconds": self.stats.seconds,
                "curve": self.stats.curve,
                "curve_rounds": self.stats.rounds_per_point,
            },
            "corpus": self._corpus.state(),
            "criterion": to_arrays(self.criterion.state()),
            "random": self._rng.bit_generator.state,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that was read from a checkpoint."""
        stored = StoredSearch.parse(state)
        for failure, record in stored.found:
            chain = chain_from_stored(record.chain)
            self._add_failure(
                Failure(*failure), FailureRecord(chain, record.evaluation, record.steps_found, record.shrunk)
            )
        self.stats = SearchStats(
            proposed_by_mutator=stored.tally.proposed,
            rejected_by_mutator=stored.tally.rejected,
            proposals=stored.tally.proposals,
            evaluations=stored.tally.evaluations,
            failing_mutants=stored.tally.failures,
            shrink_evaluations=stored.tally.shrink_evaluations,
            rounds=stored.tally.rounds,
            seconds=stored.tally.seconds,
            curve=[CurvePoint._make(point) for point in stored.tally.curve],
            rounds_per_point=stored.tally.curve_rounds,
        )
        self._corpus.load_state(stored.corpus)
        self.criterion.load_state(to_tensors(stored.criterion))
        self._rng.bit_generator.state = stored.random


def _record_to_tree(record: FailureRecord) -> dict[str, Any]:
    return {
        "chain": record.chain,
        "evaluation": record.evaluation,
        "steps_found": record.steps_found,
        "shrunk": record.shrunk,
    }
