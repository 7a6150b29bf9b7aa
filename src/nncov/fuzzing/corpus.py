"""Which mutants are kept, and which become parents. Every corpus is capped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.fuzzing.chains import Chain, Mutant, chain_from

PER_SEED = 8
PAPER_CAP, PAPER_TRIES = 10_000, 64


@dataclass(frozen=True, eq=False)
class Round:
    """The valid mutants of the parents that were picked last, and what came of them."""

    picks: np.ndarray
    """For each mutant, its parent's position among those picked."""
    mutants: Sequence[Mutant]
    valued: np.ndarray
    """The guide values it: it added coverage, or the control drew it."""
    failed: np.ndarray
    gaps: np.ndarray
    """Infinite for the ways in which the seed has failed already."""
    reached: Sequence[tuple[Mutant, int]]
    """The mutant and aim of each new distinct failure."""


class Corpus(ABC):
    @abstractmethod
    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]: ...

    @abstractmethod
    def learn(self, played: Round, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None: ...


class EvenCorpus(Corpus):
    """Every seed is as likely as any other. Half of the time it is the parent itself, else a mutant kept of it."""

    def __init__(self, seeds: int) -> None:
        self._kept: list[list[Chain]] = [[] for _ in range(seeds)]

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        picks = zip(rng.integers(len(self._kept), size=count).tolist(), rng.random(count).tolist(), strict=True)
        return [Mutant(seed, drawn(self._kept[seed], 2 * draw)) for seed, draw in picks]

    def learn(self, played: Round, rng: np.random.Generator) -> None:
        for row in np.flatnonzero(played.valued & ~played.failed).tolist():
            seed, chain = played.mutants[row]
            self._kept[seed] = [*self._kept[seed], chain][-PER_SEED:]

    def state(self) -> dict[str, Any]:
        return {"kept": self._kept}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._kept = [[chain_from(chain) for chain in kept] for kept in state["kept"]]


class PaperCorpus(Corpus):
    """A parent is drawn with weight max(1 - s/5, 0.01), s being how often it gave a kept mutant.

    It is tried until it gives one or a failure, 64 times at most. A whole batch of parents is under way at once.
    """

    def __init__(self, seeds: int) -> None:
        self._seeds = seeds
        self._pool = [Mutant(seed) for seed in range(seeds)]
        self._successes = [0] * seeds
        self._lanes: list[list[int]] = []  # A parent's place in the pool, and its tries so far.

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        self._lanes = [lane for lane in self._lanes if lane[1] < PAPER_TRIES][:count]
        weights = np.maximum(1 - np.array(self._successes) / 5, 0.01)
        places = rng.choice(len(weights), count - len(self._lanes), p=weights / weights.sum())
        self._lanes += [[place, 0] for place in places.tolist()]
        for lane in self._lanes:
            lane[1] += 1
        return [self._pool[place] for place, _ in self._lanes]

    def learn(self, played: Round, rng: np.random.Generator) -> None:
        for row in np.flatnonzero(played.valued | played.failed).tolist():
            lane = self._lanes[played.picks[row]]
            lane[1] = PAPER_TRIES
            if played.failed[row]:
                continue
            self._successes[lane[0]] += 1
            full = len(self._pool) >= self._seeds + PAPER_CAP
            place = int(rng.integers(self._seeds, len(self._pool))) if full else len(self._pool)
            self._pool[place : place + 1], self._successes[place : place + 1] = [played.mutants[row]], [0]

    def state(self) -> dict[str, Any]:
        return {"pool": self._pool, "successes": self._successes, "lanes": self._lanes}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._pool = [Mutant(seed, chain_from(chain)) for seed, chain in state["pool"]]
        self._successes, self._lanes = state["successes"], state["lanes"]


def drawn(chains: Sequence[Chain], draw: float) -> Chain:
    """One of the chains for a draw below 1; else, or if there are none, the empty chain."""
    return chains[int(draw * len(chains))] if chains and draw < 1 else ()
