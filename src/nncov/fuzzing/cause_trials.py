"""Applies a suspected trigger to seeds that did not suggest it, and compares it with a control on the same seeds."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nncov.data.mutators.base import DRAWS
from nncov.data.source import chunks
from nncov.fuzzing.chains import Chain, Mutant, Step
from nncov.fuzzing.executor import Executor
from nncov.fuzzing.triggers import Hypothesis

RANDOM_STEPS_PER_SEED = 4
# A step may be out of bounds on a seed, or may not change it. This many are tried for each one that is needed.
ATTEMPTS = 4

Failed = frozenset[int]
"""The positions of the oracles that a mutant fails."""


@dataclass(frozen=True, eq=False)
class TriggerTrial:
    """Holds the outcome of testing one hypothesis. Each array has a value for each seed that it could be applied to."""

    seeds: np.ndarray
    broken: np.ndarray
    control: str
    control_runs: np.ndarray
    """The number of control mutants of each seed."""
    control_failures: np.ndarray

    @property
    def control_rate(self) -> float:
        """The share of the control mutants that failed, with equal weight for each seed that has any."""
        has_runs = self.control_runs > 0
        return float((self.control_failures[has_runs] / self.control_runs[has_runs]).mean())

    @property
    def p(self) -> float:
        """The exact one-sided p-value for the trigger being no worse than the control.

        If it is no worse, each of a seed's mutants is as likely as any other to be among those that fail. So seeds
        that every change breaks, or none, are no evidence.
        """
        chances = (self.broken + self.control_failures) / (1 + self.control_runs)
        distribution = np.ones(1)
        for chance in chances:
            distribution = np.convolve(distribution, [1 - chance, chance])
        return min(1.0, float(distribution[int(self.broken.sum()) :].sum()))


class TrialRunner:
    """Runs the mutants that hypotheses and their controls need. No mutant is run twice."""

    def __init__(self, executor: Executor, rng: np.random.Generator) -> None:
        self._executor = executor
        self._rng = rng
        self._outcomes: dict[Mutant, Failed | None] = {}
        """The outcome of each mutant so far, which is None for an invalid one."""
        self._random_steps: dict[int, list[Step]] = {}

    @property
    def evaluations(self) -> int:
        """The number of mutants that have been run through the model."""
        return sum(outcome is not None for outcome in self._outcomes.values())

    def run(self, hypothesis: Hypothesis, seeds: Sequence[int]) -> TriggerTrial | None:
        """Test a hypothesis with one mutant of each seed. Return None if it gives no valid mutant of any."""
        oracle = hypothesis.trigger.oracle
        candidates = {seed: self._sample_chains(hypothesis.chains) for seed in seeds}
        mutants = [valid[0] for valid in self._run_until_valid(candidates, 1).values() if valid]
        if not mutants:
            return None
        tested = [mutant.seed for mutant in mutants]
        if len(hypothesis.trigger.kinds) > 1:
            control = "parts"
            controls = self._run_parts(mutants, oracle)
        else:
            control = "random"
            controls = self._run_random_steps(hypothesis, tested)
        if not any(controls):  # No other change is allowed. Every seed passes unchanged, or it would be no seed.
            control = "unchanged"
            controls = [[False]] * len(tested)
        return TriggerTrial(
            seeds=np.array(tested),
            broken=np.array([self._fails(mutant, oracle) for mutant in mutants]),
            control=control,
            control_runs=np.array([len(outcomes) for outcomes in controls]),
            control_failures=np.array([sum(outcomes) for outcomes in controls]),
        )

    def _sample_chains(self, chains: Sequence[Chain]) -> list[Chain]:
        return [chains[position] for position in self._rng.permutation(len(chains))[:ATTEMPTS]]

    def _run_parts(self, mutants: Sequence[Mutant], oracle: int) -> list[list[bool]]:
        """Return for each mutant, as its only control, whether it still fails with any one step left out."""
        parts = [
            [Mutant(seed, part) for part in itertools.combinations(chain, len(chain) - 1)] for seed, chain in mutants
        ]
        self._run(itertools.chain.from_iterable(parts))
        return [[any(self._fails(part, oracle) for part in of_mutant)] for of_mutant in parts]

    def _run_random_steps(self, hypothesis: Hypothesis, seeds: Sequence[int]) -> list[list[bool]]:
        """Return for each seed whether it fails under each of a few random steps that the hypothesis does not cover."""
        engine = self._executor.engine
        candidates: dict[int, list[Chain]] = {}
        for seed in seeds:
            # All hypotheses draw on the same steps, so that most of their control mutants are run only once.
            if seed not in self._random_steps:
                draws = self._rng.random((RANDOM_STEPS_PER_SEED * ATTEMPTS, 2 + DRAWS), np.float32).tolist()
                count = len(engine.mutators)
                self._random_steps[seed] = [Step(int(row[0] * count), row[1], tuple(row[2:])) for row in draws]
            candidates[seed] = [(step,) for step in self._random_steps[seed] if not hypothesis.covers(engine, step)]
        valid = self._run_until_valid(candidates, RANDOM_STEPS_PER_SEED)
        return [[self._fails(mutant, hypothesis.trigger.oracle) for mutant in valid[seed]] for seed in seeds]

    def _run_until_valid(self, candidates: Mapping[int, Sequence[Chain]], count: int) -> dict[int, list[Mutant]]:
        """Run the chains of each seed in order, until `count` of them are valid, and return those mutants."""
        waiting = {seed: iter(chains) for seed, chains in candidates.items()}
        valid: dict[int, list[Mutant]] = {seed: [] for seed in candidates}
        while True:
            mutants = [
                Mutant(seed, chain)
                for seed, chains in waiting.items()
                for chain in itertools.islice(chains, count - len(valid[seed]))
            ]
            if not mutants:
                return valid
            self._run(mutants)
            for mutant in mutants:
                if self._outcomes[mutant] is not None:
                    valid[mutant.seed].append(mutant)

    def _run(self, mutants: Iterable[Mutant]) -> None:
        executor = self._executor
        new_mutants = [mutant for mutant in dict.fromkeys(mutants) if mutant not in self._outcomes]
        for chunk in chunks(range(len(new_mutants)), executor.round_size):
            batch = new_mutants[chunk.start : chunk.stop]
            self._outcomes |= dict.fromkeys(batch)
            rendered = executor.engine.render(batch)
            rows = np.flatnonzero(rendered.valid).tolist()
            if not rows:
                continue
            execution = executor.run(rendered.inputs[rows], [batch[row] for row in rows])
            for position, row in enumerate(rows):
                self._outcomes[batch[row]] = frozenset(failure.oracle for failure in execution.failures(position))

    def _fails(self, mutant: Mutant, oracle: int) -> bool:
        return oracle in (self._outcomes[mutant] or ())
