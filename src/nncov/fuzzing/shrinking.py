"""Shrinks each finding to the shortest, then the weakest, chain that still fails in the same way."""

import itertools
from collections.abc import Callable, Generator, Iterator

from nncov.fuzzing.arena import Failure
from nncov.fuzzing.chains import DIGITS, Chain, Mutant
from nncov.fuzzing.search import Search

HALVINGS = 3
EXHAUSTIVE = 4

Shrinker = Generator[Chain, bool, Chain]


def shrink(chain: Chain, graded: Callable[[int], bool] = lambda _: True) -> Shrinker:
    """Yields chains to try, and is sent whether each still fails. `graded` tells the mutators that have a strength."""
    chain = yield from _shortest(chain)
    for at, step in enumerate(chain):
        passing, failing = 0.0, step.strength
        for _ in range(HALVINGS * graded(step.mutator)):
            middle = round((passing + failing) / 2, DIGITS)
            weaker = (*chain[:at], step._replace(strength=middle), *chain[at + 1 :])
            if (yield weaker):
                chain, failing = weaker, middle
            else:
                passing = middle
    return chain


def shrink_all(search: Search) -> Iterator[int]:
    """Many findings advance together, so that the model gets whole batches. Yields how many are done."""
    arena = search.arena
    pending = [failure for failure, found in search.found.items() if not found.shrunk]
    done, waiting = len(search.found) - len(pending), iter(pending)
    active: list[tuple[Failure, Shrinker, Chain]] = []
    while True:
        for failure in itertools.islice(waiting, arena.round_size - len(active)):
            shrinker = shrink(search.found[failure].chain, lambda at: arena.workshop.mutators[at].graded)
            if first := next(shrinker, None):
                active.append((failure, shrinker, first))
            else:
                search.found[failure].shrunk, done = True, done + 1
        if done == len(search.found):
            return
        if not active:
            continue
        mutants = [Mutant(failure[0], chain) for failure, _, chain in active]
        answers, evaluations = arena.still_fail(mutants, [failure for failure, _, _ in active])
        search.tally.shrink_evaluations += evaluations
        tried, active = active, []
        for (failure, shrinker, _), answer in zip(tried, answers, strict=True):
            try:
                active.append((failure, shrinker, shrinker.send(answer)))
            except StopIteration as end:
                search.found[failure].chain, search.found[failure].shrunk = end.value, True
                done += 1
        yield done


def _shortest(chain: Chain) -> Shrinker:
    at = 0
    while len(chain) > EXHAUSTIVE and at < len(chain):
        shorter = chain[:at] + chain[at + 1 :]
        chain, at = (shorter, at) if (yield shorter) else (chain, at + 1)
    for length in range(1, len(chain) if len(chain) <= EXHAUSTIVE else 0):
        for part in itertools.combinations(chain, length):
            if (yield part):
                return part
    return chain
