"""Shrinks each failing chain to the shortest, and then the weakest, chain that still shows the same failure."""

import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nncov.data.batch import content_hashes
from nncov.fuzzing.chains import DECIMALS, Chain, Mutant
from nncov.fuzzing.executor import Execution, Executor, Failure
from nncov.fuzzing.interrupts import Interrupts
from nncov.fuzzing.search import FailureRecord, Search

BISECTIONS = 3
# For a chain up to this length, every subset of its steps is tried.
MAX_EXHAUSTIVE_LENGTH = 4

Shrinker = Generator[Chain, bool, Chain]
"""A shrinker yields chains to try, is sent whether each still fails, and returns the smallest chain that does.

It is a generator so that the candidates of many shrinkers can go through the model as one batch.
"""


@dataclass(eq=False)
class ShrinkJob:
    """This is a failure that is being shrunk, with the chain that its shrinker wants to have tried next."""

    failure: Failure
    record: FailureRecord
    shrinker: Shrinker
    candidate: Chain
    verdicts: dict[Hashable, bool] = field(default_factory=dict)
    """Whether each input so far shows the failure. Chains often give the same input, such as the same shift."""

    def advance(self, still_fails: bool) -> None:
        """Tell the shrinker what came of the candidate, and take its next one or its result."""
        try:
            self.candidate = self.shrinker.send(still_fails)
        except StopIteration as stop:
            self.record.chain = stop.value
            self.record.shrunk = True


class CandidateBatch:
    """Renders the candidates of some jobs when it is created. Only the valid and new ones go through the model."""

    def __init__(self, executor: Executor, jobs: Sequence[ShrinkJob]) -> None:
        self.jobs = jobs
        self._executor = executor
        mutants = [Mutant(job.failure.seed, job.candidate) for job in jobs]
        rendered = executor.engine.render(mutants)
        self._valid = rendered.valid.tolist()
        self._keys = _identify_inputs(executor, rendered.inputs, mutants)

        # Jobs share an input if one mutant had several failures, such as two objects that were missed.
        rows_by_key: dict[Hashable, int] = {}
        for row, (job, key) in enumerate(zip(jobs, self._keys, strict=True)):
            if job.candidate is job.record.chain:
                job.verdicts[key] = True
            elif self._valid[row] and key not in job.verdicts:
                rows_by_key.setdefault(key, row)
        rows = list(rows_by_key.values())
        self.evaluations = len(rows)
        self._positions = {key: position for position, key in enumerate(rows_by_key)}
        self._inputs = rendered.inputs[rows]
        self._mutants = [mutants[row] for row in rows]

    def start(self) -> None:
        """Hand the inputs to the model."""
        if self.evaluations:
            with self._executor.extractor.outputs_only():
                self._finish = self._executor.start(self._inputs, self._mutants)

    def wait(self) -> Execution | None:
        """Return what came of the inputs, or None if there were none to run."""
        return self._finish() if self.evaluations else None

    def advance_jobs(self, execution: Execution | None) -> None:
        """Give each job the verdict on its candidate."""
        for job, key, is_valid in zip(self.jobs, self._keys, self._valid, strict=True):
            if execution is not None and key in self._positions:
                job.verdicts.setdefault(key, job.failure in execution.failures(self._positions[key]))
            job.advance(is_valid and job.verdicts[key])


def _identify_inputs(executor: Executor, inputs: Any, mutants: Sequence[Mutant]) -> list[Hashable]:
    """Return a key for each mutant. Mutants with equal keys have the same seed, input and moved labels."""
    hashes = np.concatenate([content_hashes(batch) for batch in executor.seeds.make_batches(inputs)])
    keys: list[Hashable] = []
    for mutant, content in zip(mutants, hashes.tolist(), strict=True):
        motion = executor.engine.motion(mutant) if executor.task.moves_labels else None
        keys.append((mutant.seed, content, None if motion is None else tuple(np.ravel(motion.inverse))))
    return keys


def shrink_failures(search: Search, interrupts: Interrupts) -> Iterator[int]:
    """Shrink the search's failures in place. After each batch, yield how many are finished.

    Two groups of jobs take turns, so that one's candidates are prepared while an accelerator runs the other's.
    """
    executor = search.executor
    finished = sum(record.shrunk for record in search.failures.values())
    waiting = _create_jobs(search)
    ready: list[ShrinkJob] = []
    running: CandidateBatch | None = None
    while finished < len(search.failures):
        jobs = [*ready, *itertools.islice(waiting, executor.round_size - len(ready))]
        with interrupts.interruptible(executor.seconds_per_input * executor.round_size):
            prepared = CandidateBatch(executor, jobs) if jobs else None
            execution = running.wait() if running else None
            if prepared:
                prepared.start()
        ready = []
        if running:
            running.advance_jobs(execution)
            search.stats.shrink_evaluations += running.evaluations
            ready = [job for job in running.jobs if not job.record.shrunk]
            finished += len(running.jobs) - len(ready)
            yield finished
        running = prepared


def _create_jobs(search: Search) -> Iterator[ShrinkJob]:
    """Yield a job for each failure that is not shrunk. Its first candidate is the chain that is known to fail."""
    mutators = search.executor.engine.mutators

    def shrink(chain: Chain) -> Shrinker:
        yield chain  # This is rendered and not run, so that a candidate with the same input need not be run either.
        return (yield from shrink_chain(chain, lambda mutator: mutators[mutator].graded))

    for failure, record in search.failures.items():
        if not record.shrunk:
            shrinker = shrink(record.chain)
            yield ShrinkJob(failure, record, shrinker, next(shrinker))


def shrink_chain(chain: Chain, has_strength: Callable[[int], bool] = lambda mutator: True) -> Shrinker:
    """Remove the steps that a failure does not need, and lower the strength of each other step by bisection."""
    chain = yield from _remove_steps(chain)
    for position, step in enumerate(chain):
        if not has_strength(step.mutator):
            continue
        passing_strength = 0.0
        failing_strength = step.strength
        for _ in range(BISECTIONS):
            strength = round((passing_strength + failing_strength) / 2, DECIMALS)
            candidate = (*chain[:position], step._replace(strength=strength), *chain[position + 1 :])
            still_fails = yield candidate
            if still_fails:
                chain = candidate
                failing_strength = strength
            else:
                passing_strength = strength
    return chain


def _remove_steps(chain: Chain) -> Shrinker:
    """Drop single steps from a long chain. Once it is short, try all subsets of its steps, the smallest first."""
    position = 0
    while len(chain) > MAX_EXHAUSTIVE_LENGTH and position < len(chain):
        candidate = chain[:position] + chain[position + 1 :]
        still_fails = yield candidate
        if still_fails:
            chain = candidate
        else:
            position += 1
    if len(chain) > MAX_EXHAUSTIVE_LENGTH:
        return chain
    for length in range(1, len(chain)):
        for candidate in itertools.combinations(chain, length):
            still_fails = yield candidate
            if still_fails:
                return candidate
    return chain
