"""Defines the corpora, which keep promising mutants and choose the parents of each round.

Every corpus has a size limit. Resuming a campaign depends on the number and the order of the random draws here.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.findings.schemas import StoredMarginCorpus, StoredPaperCorpus, StoredUniformCorpus
from nncov.fuzzing.chains import Chain, Mutant, chain_from_stored

MAX_MUTANTS_PER_SEED = 8

PAPER_MAX_MUTANTS = 10_000
PAPER_MAX_TRIES = 64

# The constants of `MarginCorpus` were chosen on other seeds than those of the benchmark.
TARGETS_PER_SEED = 4
TEMPERATURE = 0.1
# A mutant that adds coverage counts as being this much nearer to its targets.
COVERAGE_BONUS = 0.03
FAILURE_EXPONENT = 1.5
EXPLORATION_SHARE = 0.5
TRANSFER_SHARE = 0.9
MAX_FAILING_CHAINS = 256
# The same mutant, made twice, must not count as progress because another batch rounded its outputs differently.
MIN_PROGRESS = 1e-4


@dataclass(frozen=True, eq=False)
class Feedback:
    """Tells a corpus what came of the parents that it picked last. It covers only their valid mutants."""

    parent_positions: np.ndarray
    """For each mutant, its parent's position in the list that `pick` returned."""
    mutants: Sequence[Mutant]
    interesting: np.ndarray
    """Whether the guide wants to keep each mutant, for example because it added coverage."""
    failed: np.ndarray
    margins: np.ndarray
    """These are as in `Execution.margins`, but infinite for the targets that the seed has reached already."""
    reached: Sequence[tuple[Mutant, int]]
    """The mutant and the target of each new distinct failure."""


class Corpus(ABC):
    """This is the base class of all corpora."""

    @abstractmethod
    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        """Choose the parents of the next round. An unchanged seed is a mutant with an empty chain."""

    @abstractmethod
    def undo_pick(self) -> None:
        """Go back to the state before the last `pick`, because its round was interrupted."""

    @abstractmethod
    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        """Keep those mutants of a round that are worth varying further."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the corpus as a checkpoint stores it. Its schema is in `findings/schemas.py`."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned."""


class UniformCorpus(Corpus):
    """Picks every seed equally often. Half of the time the parent is the seed itself, and otherwise a kept mutant."""

    def __init__(self, seed_count: int) -> None:
        self._chains: list[list[Chain]] = [[] for _ in range(seed_count)]

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        seeds = rng.integers(len(self._chains), size=count).tolist()
        draws = rng.random(count).tolist()
        return [
            Mutant(seed, _choose_chain(self._chains[seed], draw, probability=0.5))
            for seed, draw in zip(seeds, draws, strict=True)
        ]

    def undo_pick(self) -> None:
        """Do nothing, because picking does not change this corpus."""

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        for row in np.flatnonzero(feedback.interesting & ~feedback.failed).tolist():
            seed, chain = feedback.mutants[row]
            self._chains[seed] = [*self._chains[seed], chain][-MAX_MUTANTS_PER_SEED:]

    def state(self) -> dict[str, Any]:
        return {"kept": self._chains}

    def load_state(self, state: Mapping[str, Any]) -> None:
        stored = StoredUniformCorpus.parse(state)
        self._chains = [[chain_from_stored(chain) for chain in chains] for chains in stored.kept]


@dataclass
class ActiveParent:
    """This is a parent that `PaperCorpus` is trying to get an interesting mutant from."""

    position: int
    """The parent's position in the pool."""
    tries: int


class PaperCorpus(Corpus):
    """Picks parents as the NLC authors' fuzzer does, but for a whole batch of parents at once.

    A parent is drawn with weight max(1 - s/5, 0.01), where s is the number of its mutants that were kept. It is tried
    until it gives an interesting or a failing mutant, and 64 times at most.
    """

    def __init__(self, seed_count: int) -> None:
        self._seed_count = seed_count
        self._pool = [Mutant(seed) for seed in range(seed_count)]
        self._successes = [0] * seed_count
        self._active: list[ActiveParent] = []
        self._active_before_pick = self._active

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        self._active_before_pick = self._active
        kept = [parent for parent in self._active if parent.tries < PAPER_MAX_TRIES][:count]
        weights = np.maximum(1 - np.array(self._successes) / 5, 0.01)
        positions = rng.choice(len(weights), count - len(kept), p=weights / weights.sum())
        self._active = [ActiveParent(parent.position, parent.tries + 1) for parent in kept]
        self._active += [ActiveParent(position, 1) for position in positions.tolist()]
        return [self._pool[parent.position] for parent in self._active]

    def undo_pick(self) -> None:
        self._active = self._active_before_pick

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        for row in np.flatnonzero(feedback.interesting | feedback.failed).tolist():
            parent = self._active[feedback.parent_positions[row]]
            parent.tries = PAPER_MAX_TRIES  # This ends the parent's turn.
            if not feedback.failed[row]:
                self._successes[parent.position] += 1
                self._add(feedback.mutants[row], rng)

    def _add(self, mutant: Mutant, rng: np.random.Generator) -> None:
        """Add a mutant to the pool. In a full pool it replaces a random mutant, but never a seed."""
        if len(self._pool) < self._seed_count + PAPER_MAX_MUTANTS:
            self._pool.append(mutant)
            self._successes.append(0)
        else:
            position = int(rng.integers(self._seed_count, len(self._pool)))
            self._pool[position] = mutant
            self._successes[position] = 0

    def state(self) -> dict[str, Any]:
        active = [(parent.position, parent.tries) for parent in self._active]
        return {"pool": self._pool, "successes": self._successes, "lanes": active}

    def load_state(self, state: Mapping[str, Any]) -> None:
        stored = StoredPaperCorpus.parse(state)
        self._pool = [Mutant(seed, chain_from_stored(chain)) for seed, chain in stored.pool]
        self._successes = stored.successes
        self._active = [ActiveParent(position, tries) for position, tries in stored.lanes]


class MarginCorpus(Corpus):
    """Keeps, for each seed, the mutants that have come nearest to the failures that it has not shown yet.

    Each seed has a few slots. A slot holds a target, such as a wrong class, with the smallest margin to it so far and
    the chain that gave that margin. A slot is picked with weight

        exp(-margin / TEMPERATURE) / (1 + tries) / (1 + the seed's failures) ** FAILURE_EXPONENT

    so effort follows falling margins, and leaves slots that are stuck and seeds that have failed often.
    The share EXPLORATION_SHARE of parents are random seeds instead. The share TRANSFER_SHARE of those get the chain
    of a recent failure, because what broke one seed often breaks others.

    Args:
        targets: The nearest targets of the unchanged seeds, as `nearest_targets` returns them.
        margins: The seeds' margins to those targets.
    """

    def __init__(self, targets: np.ndarray, margins: np.ndarray) -> None:
        seed_count, slot_count = margins.shape
        self._margin_unit = _median_margin(margins)  # This makes the scale of the logits irrelevant.
        self._targets = targets.copy()
        self._margins = margins / self._margin_unit
        self._tries = np.zeros(margins.shape)
        self._tries_before_pick = self._tries
        self._chains: list[list[Chain]] = [[()] * slot_count for _ in range(seed_count)]
        self._failure_counts = np.zeros(seed_count)
        self._failing_chains: list[Chain] = []

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        self._tries_before_pick = self._tries.copy()
        parents = self._pick_from_slots(count, rng)
        random_seeds = rng.integers(len(self._margins), size=count - len(parents)).tolist()
        draws = rng.random(count).tolist()
        for seed, draw in zip(random_seeds, draws, strict=False):
            parents.append(Mutant(seed, _choose_chain(self._failing_chains, draw, TRANSFER_SHARE)))
        return parents

    def undo_pick(self) -> None:
        self._tries = self._tries_before_pick

    def _pick_from_slots(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        """Choose those of a round's `count` parents that follow the margins."""
        log_weights = -self._margins.clip(min=0) / TEMPERATURE - np.log1p(self._tries)
        log_weights = (log_weights - FAILURE_EXPONENT * np.log1p(self._failure_counts)[:, None]).ravel()
        if not np.isfinite(log_weights).any():
            return []
        slot_picks = int(rng.binomial(count, 1 - EXPLORATION_SHARE))
        if not slot_picks:
            return []
        weights = np.exp(log_weights - log_weights.max())
        picked = rng.choice(len(weights), slot_picks, p=weights / weights.sum())
        seeds, slots = np.unravel_index(picked, self._margins.shape)
        np.add.at(self._tries, (seeds, slots), 1)
        return [
            Mutant(seed, self._chains[seed][slot]) for seed, slot in zip(seeds.tolist(), slots.tolist(), strict=True)
        ]

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        for (seed, chain), target in feedback.reached:
            self._failing_chains = [*self._failing_chains, chain][-MAX_FAILING_CHAINS:]
            self._margins[seed, self._targets[seed] == target] = np.inf
            self._failure_counts[seed] += 1
        targets, margins = nearest_targets(feedback.margins)
        margins = margins / self._margin_unit - COVERAGE_BONUS * feedback.interesting[:, None]
        for mutant, mutant_targets, mutant_margins in zip(
            feedback.mutants, targets.tolist(), margins.tolist(), strict=True
        ):
            self._update_slots(mutant, mutant_targets, mutant_margins)

    def _update_slots(self, mutant: Mutant, targets: list[int], margins: list[float]) -> None:
        """Put a mutant into each slot of its seed that it improves. A new target competes for the worst slot."""
        seed = mutant.seed
        slot_targets = self._targets[seed].tolist()
        slot_margins = self._margins[seed].tolist()
        for target, margin in zip(targets, margins, strict=True):
            slot = slot_targets.index(target) if target in slot_targets else slot_margins.index(max(slot_margins))
            if margin < slot_margins[slot] - MIN_PROGRESS:
                slot_targets[slot] = target
                slot_margins[slot] = margin
                self._chains[seed][slot] = mutant.chain
                self._tries[seed, slot] = 0
        self._targets[seed] = slot_targets
        self._margins[seed] = slot_margins

    def state(self) -> dict[str, Any]:
        return {
            "aims": self._targets,
            "gaps": self._margins,
            "tries": self._tries,
            "broken": self._failure_counts,
            "chains": self._chains,
            "donors": self._failing_chains,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        stored = StoredMarginCorpus.parse(state)
        self._targets = stored.aims.copy()
        self._margins = stored.gaps.copy()
        self._tries = stored.tries.copy()
        self._failure_counts = stored.broken.copy()
        self._chains = [[chain_from_stored(chain) for chain in chains] for chains in stored.chains]
        self._failing_chains = [chain_from_stored(chain) for chain in stored.donors]


def nearest_targets(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row of an (inputs, targets) array, the targets with the smallest margins, and those margins."""
    targets = np.argsort(margins, axis=1, kind="stable")[:, :TARGETS_PER_SEED]
    return targets, np.take_along_axis(margins, targets, axis=1).astype(np.float64)


def _median_margin(margins: np.ndarray) -> float:
    """Return the median of the seeds' smallest margins, or 1 if that is not a positive number."""
    smallest = margins.min(1)
    finite = smallest[np.isfinite(smallest)]
    if len(finite) and np.median(finite) > 0:
        return float(np.median(finite))
    return 1.0


def _choose_chain(chains: Sequence[Chain], draw: float, probability: float) -> Chain:
    """Use a uniform draw to return one of `chains` with this probability, and otherwise the empty chain."""
    scaled_draw = draw / probability
    if not chains or scaled_draw >= 1:
        return ()
    return chains[int(scaled_draw * len(chains))]
