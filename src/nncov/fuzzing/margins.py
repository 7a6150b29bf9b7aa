"""The corpus of the margin guide: for each seed, the mutants nearest to failures that it has not shown yet."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nncov.fuzzing.chains import Chain, Mutant, chain_from
from nncov.fuzzing.corpus import Corpus, Round, drawn

AIMS = 4
# Gaps are measured in the median gap of the seeds, so that the scale of the logits does not matter.
TEMPERATURE = 0.1
NOVELTY = 0.03
BROKEN = 1.5
EXPLORATION = 0.5
TRANSFER = 0.9
DONORS = 256
# The same mutant, made twice, must not count as progress because its batch rounded otherwise.
ROUNDING = 1e-4


class MarginCorpus(Corpus):
    """A slot holds one aim of a seed, such as a wrong class, with the chain that has come nearest to it.

    A slot is picked with weight exp(-gap / TEMPERATURE) / (1 + tries) / (1 + the seed's failures)^BROKEN, so effort
    follows falling margins and leaves those that are stuck. An aim that has been reached is dropped. The share
    EXPLORATION of parents are random seeds, mostly under the chain of a recent finding: what broke one seed often
    breaks others. The constants were chosen on other seeds than the benchmark's.
    """

    def __init__(self, nearest: np.ndarray, gaps: np.ndarray) -> None:
        """Each seed's own nearest aims, as `nearest_aims` gives them."""
        known = gaps.min(1)[np.isfinite(gaps.min(1))]
        self._unit = float(np.median(known)) if len(known) and np.median(known) > 0 else 1.0
        self._aims, self._gaps = nearest.copy(), gaps / self._unit
        self._tries = np.zeros(gaps.shape)
        self._broken = np.zeros(len(gaps))
        self._donors: list[Chain] = []
        self._chains: list[list[Chain]] = [[()] * gaps.shape[1] for _ in gaps]

    def pick(self, count: int, rng: np.random.Generator) -> list[Mutant]:
        keys = -self._gaps.clip(min=0) / TEMPERATURE - np.log1p(self._tries)
        keys = (keys - BROKEN * np.log1p(self._broken)[:, None]).ravel()
        aimed = int(rng.binomial(count, 1 - EXPLORATION)) if np.isfinite(keys).any() else 0
        slots: list[int] = []
        if aimed:
            weights = np.exp(keys - keys.max())
            slots = rng.choice(len(keys), aimed, p=weights / weights.sum()).tolist()
            np.add.at(self._tries.reshape(-1), slots, 1)
        places = (divmod(slot, self._gaps.shape[1]) for slot in slots)
        fresh = zip(rng.integers(len(self._gaps), size=count - aimed).tolist(), rng.random(count), strict=False)
        return [Mutant(seed, self._chains[seed][slot]) for seed, slot in places] + [
            Mutant(seed, drawn(self._donors, draw / TRANSFER)) for seed, draw in fresh
        ]

    def learn(self, played: Round, rng: np.random.Generator) -> None:
        for (seed, chain), aim in played.reached:
            self._donors = [*self._donors, chain][-DONORS:]
            self._gaps[seed, self._aims[seed] == aim] = np.inf
            self._broken[seed] += 1
        aims, gaps = nearest_aims(played.gaps)
        gaps = gaps / self._unit - NOVELTY * played.valued[:, None]
        for (seed, chain), own_aims, own_gaps in zip(played.mutants, aims.tolist(), gaps.tolist(), strict=True):
            held_aims, held_gaps = self._aims[seed].tolist(), self._gaps[seed].tolist()
            for aim, gap in zip(own_aims, own_gaps, strict=True):
                slot = held_aims.index(aim) if aim in held_aims else held_gaps.index(max(held_gaps))
                if gap < held_gaps[slot] - ROUNDING:
                    held_aims[slot], held_gaps[slot], self._chains[seed][slot] = aim, gap, chain
                    self._tries[seed, slot] = 0
            self._aims[seed], self._gaps[seed] = held_aims, held_gaps

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, f"_{key}") for key in ("aims", "gaps", "tries", "broken", "chains", "donors")}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._aims, self._gaps, self._tries, self._broken = (
            np.array(state[key]) for key in ("aims", "gaps", "tries", "broken")
        )
        self._donors = [chain_from(chain) for chain in state["donors"]]
        self._chains = [[chain_from(chain) for chain in chains] for chains in state["chains"]]


def nearest_aims(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the columns of the smallest gaps, and those gaps."""
    aims = np.argsort(gaps, axis=1, kind="stable")[:, :AIMS]
    return aims, np.take_along_axis(gaps, aims, axis=1).astype(np.float64)
