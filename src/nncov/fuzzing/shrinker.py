"""Shrinks each failing chain to the shortest, and then the weakest, chain that still shows the same failure."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from nncov.fuzzing.chains import DECIMALS, Chain, Mutant
from nncov.fuzzing.executor import Failure
from nncov.fuzzing.interrupts import Interrupts
from nncov.fuzzing.search import Search

BISECTIONS = 3
# For a chain up to this length, every subset of its steps is tried.
MAX_EXHAUSTIVE_LENGTH = 4

Shrinker = Generator[Chain, bool, Chain]
"""A shrinker yields chains to try, is sent whether each still fails, and returns the smallest chain that does.

It is a generator so that the candidates of many shrinkers can go through the model as one batch.
"""


class ShrinkJob(NamedTuple):
    """This is a failure that is being shrunk, with the chain that its shrinker wants to have tried next."""

    failure: Failure
    shrinker: Shrinker
    candidate: Chain


def shrink_failures(search: Search, interrupts: Interrupts) -> Iterator[int]:
    """Shrink the search's failures in place. After each batch, yield how many are finished."""
    executor = search.executor
    mutators = executor.engine.mutators
    unshrunk = [failure for failure, record in search.failures.items() if not record.shrunk]
    finished = len(search.failures) - len(unshrunk)
    waiting = iter(unshrunk)
    jobs: list[ShrinkJob] = []
    while finished < len(search.failures):
        for failure in itertools.islice(waiting, executor.round_size - len(jobs)):
            record = search.failures[failure]
            shrinker = shrink_chain(record.chain, lambda mutator: mutators[mutator].graded)
            candidate = next(shrinker, None)
            if candidate is None:
                record.shrunk = True
                finished += 1
            else:
                jobs.append(ShrinkJob(failure, shrinker, candidate))
        if not jobs:
            continue

        mutants = [Mutant(job.failure.seed, job.candidate) for job in jobs]
        with interrupts.interruptible(executor.seconds_per_input * len(jobs)):
            reproduced, evaluations = executor.reproduce(mutants, [job.failure for job in jobs])
        search.stats.shrink_evaluations += evaluations

        unfinished_jobs = []
        for job, still_fails in zip(jobs, reproduced, strict=True):
            try:
                unfinished_jobs.append(job._replace(candidate=job.shrinker.send(still_fails)))
            except StopIteration as stop:
                record = search.failures[job.failure]
                record.chain = stop.value
                record.shrunk = True
                finished += 1
        jobs = unfinished_jobs
        yield finished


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
