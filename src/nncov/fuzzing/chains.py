"""A mutant is a seed and a chain of steps. It is always made afresh from the seed, so drift cannot add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nncov.data.mutators.base import DRAWS, BaseMutator
from nncov.errors import NncovError, describe_error
from nncov.fuzzing.seeds import Seeds
from nncov.fuzzing.validity import Validity

DIGITS = 4
# Of the variations of a chain, the share that tune one of its steps; the rest bring in new steps.
TUNING = 0.2
NEW_STEPS = 3


class Step(NamedTuple):
    mutator: int
    strength: float
    draws: tuple[float, ...]


Chain = tuple[Step, ...]


class Mutant(NamedTuple):
    seed: int
    """A row of the seeds."""
    chain: Chain = ()


def chain_from(tree: Any) -> Chain:
    return tuple(Step(mutator, strength, tuple(draws)) for mutator, strength, draws in tree)


@dataclass(frozen=True, eq=False)
class Rendered:
    inputs: Any
    """An array like `Seeds.values`."""
    valid: np.ndarray
    similarities: Callable[[], list[float | None]]


class Workshop(ABC):
    """Varies chains, in the same way under every guide, and turns them into inputs."""

    size = (0, 0)

    def __init__(self, seeds: Seeds, mutators: Sequence[BaseMutator], validity: Validity) -> None:
        self.seeds, self.mutators, self.validity = seeds, mutators, validity
        self._geometric = [mutator.geometric for mutator in mutators]

    def vary(self, parent: Mutant, rng: np.random.Generator) -> Mutant:
        chain = list(parent.chain)
        choice, which, more = rng.random(3).tolist()
        if self.validity.repeats:
            self._add(chain, rng)
        elif chain and choice < TUNING:
            at = int(which * len(chain))
            chain[at] = _tuned(chain[at], rng)
        else:
            for _ in range(1 + int(more * NEW_STEPS) if chain else self.validity.steps):
                self._add(chain, rng)
            chain.sort()
        return Mutant(parent.seed, tuple(chain))

    @abstractmethod
    def render(self, mutants: Sequence[Mutant]) -> Rendered: ...

    def settings(self) -> dict[str, Any]:
        return {
            "mutators": {mutator.name: mutator.params for mutator in self.mutators},
            "validity": self.validity.params,
        }

    def _add(self, chain: list[Step], rng: np.random.Generator) -> None:
        which, victim, strength, *draws = rng.random(3 + DRAWS).tolist()
        mutator = int(which * len(self.mutators))
        moves, repeats = self._geometric[mutator], self.validity.repeats
        chain[:] = [
            s for s in chain if not (self._geometric[s.mutator] if moves else s.mutator == mutator and not repeats)
        ]
        if len(chain) >= self.validity.steps:
            del chain[int(victim * len(chain))]
        # Strong steps find more, and shrinking weakens them afterwards.
        chain.append(Step(mutator, _short(strength if repeats else strength**0.5), tuple(map(_short, draws))))


@contextmanager
def guarded(mutator: BaseMutator) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NncovError(
            f"The mutator {mutator.name} failed: {type(error).__name__}: {describe_error(error)}."
        ) from error


def _tuned(step: Step, rng: np.random.Generator) -> Step:
    strength, *moves = rng.standard_normal(1 + DRAWS).tolist()
    draws = tuple(_short((draw + 0.1 * move) % 1) for draw, move in zip(step.draws, moves, strict=True))
    return Step(step.mutator, _short(min(1, max(0.05, step.strength + 0.1 + 0.2 * strength))), draws)


def _short(number: float) -> float:
    """Cut to the digits that are stored, and never up to 1."""
    return int(number * 10**DIGITS) / float(10**DIGITS)
