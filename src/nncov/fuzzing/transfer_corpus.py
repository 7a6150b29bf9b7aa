"""Defines the corpus that tries the chains of recent failures on other seeds. It needs no margins."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nncov.findings.schemas import StoredTransferCorpus
from nncov.fuzzing.chains import Chain, Mutant, chain_from_stored
from nncov.fuzzing.corpus import MAX_FAILING_CHAINS, Corpus, Feedback

# This share of the parents get the chain of a recent failure. The rest start afresh, and can find other causes.
TRANSFERRED_SHARE = 0.5
# A seed that has failed can give another finding only under another oracle, or with another wrong class.
BROKEN_SEED_WEIGHT = 0.1


class TransferCorpus(Corpus):
    """Keeps the chain that first broke each seed, because what broke one seed often breaks others."""

    def __init__(self, seed_count: int) -> None:
        self._is_broken = np.zeros(seed_count, bool)
        self._failing_chains: list[Chain] = []

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        weights = np.where(self._is_broken, BROKEN_SEED_WEIGHT, 1.0)
        seeds = rng.choice(len(weights), count, p=weights / weights.sum()).tolist()
        positions = (rng.random(count) / TRANSFERRED_SHARE * len(self._failing_chains)).astype(int).tolist()
        return [
            Mutant(seed, self._failing_chains[position] if position < len(self._failing_chains) else ())
            for seed, position in zip(seeds, positions, strict=True)
        ]

    def undo_pick(self) -> None:
        """Do nothing, because picking does not change this corpus."""

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        for row in np.flatnonzero(feedback.failed).tolist():
            seed, chain = feedback.mutants[row]
            if not self._is_broken[seed]:
                self._is_broken[seed] = True
                self._failing_chains = [*self._failing_chains, chain][-MAX_FAILING_CHAINS:]

    def state(self) -> dict[str, Any]:
        return {"is_broken": self._is_broken, "failing_chains": self._failing_chains}

    def load_state(self, state: Mapping[str, Any]) -> None:
        stored = StoredTransferCorpus.parse(state)
        self._is_broken = stored.is_broken.copy()
        self._failing_chains = [chain_from_stored(chain) for chain in stored.failing_chains]
