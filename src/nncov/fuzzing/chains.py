"""Represents a mutant as a seed and a chain of mutation steps, and varies such chains at random.

A mutant's input is always made afresh from its seed, so small changes cannot add up unnoticed.
Resuming a campaign depends on the number and the order of the random draws in this module.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nncov.data.mutators.base import DRAWS, BaseMutator, Size
from nncov.data.mutators.geometry import Motion
from nncov.findings.schemas import StoredChain
from nncov.fuzzing.seeds import Seeds
from nncov.fuzzing.validity import Validity

# Strengths and draws have this many decimal places, so that they are stored exactly.
DECIMALS = 4
# This share of the variations of a chain adjust one of its steps. The rest add new steps.
ADJUSTMENT_SHARE = 0.2
MAX_NEW_STEPS = 3


class Step(NamedTuple):
    """A step is one application of a mutator. Checkpoints store the fields in this order."""

    mutator: int
    """The mutator's position in `MutationEngine.mutators`."""
    strength: float
    draws: tuple[float, ...]
    """Uniform random values, from which the mutator takes its direction, its place and so on."""


Chain = tuple[Step, ...]


class Mutant(NamedTuple):
    """A mutant is a seed and the steps that change it. Checkpoints store the fields in this order."""

    seed: int
    """The seed's position among the seeds."""
    chain: Chain = ()


def chain_from_stored(stored: StoredChain) -> Chain:
    """Rebuild a chain from a checkpoint."""
    return tuple(Step(*step) for step in stored)


@dataclass(frozen=True, eq=False)
class RenderedMutants:
    """Holds the model inputs that some mutants stand for."""

    inputs: Any
    """A tensor or an array like `Seeds.values`, with a row for each mutant."""
    valid: np.ndarray
    """Whether each mutant differs from its seed and keeps to the validity rules."""
    similarities: Callable[[], list[float | None]]
    """Computes each image's SSIM to its seed, and None for other inputs. Only findings are worth that cost."""


class MutationEngine(ABC):
    """Varies chains, in the same way under every guide, and turns them into inputs.

    `engines.py` has a subclass for each kind of input.
    """

    all_chains: Sequence[Chain] = ()
    """Every way to change a seed, if there are so few that they are tried in turn and not drawn at random."""

    def __init__(self, seeds: Seeds, mutators: Sequence[BaseMutator], validity: Validity) -> None:
        self.seeds = seeds
        self.mutators = mutators
        self.validity = validity
        self._is_geometric = [mutator.geometric for mutator in mutators]

    def vary(self, parent: Mutant, rng: np.random.Generator) -> Mutant:
        """Return a child of `parent`, which has new steps or one adjusted step."""
        chain = list(parent.chain)
        action_draw, position_draw, count_draw = rng.random(3).tolist()
        if self.validity.allows_repeats:
            chain = self._add_step(chain, rng)
        elif chain and action_draw < ADJUSTMENT_SHARE:
            position = int(position_draw * len(chain))
            chain[position] = _adjust_step(chain[position], rng)
        else:
            new_steps = 1 + int(count_draw * MAX_NEW_STEPS) if chain else self.validity.steps
            for _ in range(new_steps):
                chain = self._add_step(chain, rng)
            # With all chains in the order of the mutators, a batch needs one call of each mutator.
            chain.sort()
        return Mutant(parent.seed, tuple(chain))

    @abstractmethod
    def render(self, mutants: Sequence[Mutant]) -> RenderedMutants:
        """Apply each mutant's chain to its seed, and check the results against the validity rules."""

    def image_size(self, seed: int) -> Size:
        """Return the height and width of the seed at this position. Both are 0 if it is not an image."""
        return 0, 0

    def motion(self, mutant: Mutant) -> Motion | None:
        """Return how a mutant's chain moves the content of its image, or None if it does not."""
        return None

    def describe(self, step: Step, seed: int) -> dict[str, Any]:
        """Return a step on the seed at this position as `Finding.steps` holds it."""
        mutator = self.mutators[step.mutator]
        return {
            "mutator": mutator.name,
            "strength": step.strength,
            "draws": list(step.draws),
            "text": str(mutator.describe(step.strength, step.draws, self.image_size(seed))),
        }

    def _add_step(self, chain: list[Step], rng: np.random.Generator) -> list[Step]:
        """Return the chain with a random step at its end, and without the steps that may not stay beside that."""
        mutator_draw, removal_draw, strength, *draws = rng.random(3 + DRAWS).tolist()
        mutator = int(mutator_draw * len(self.mutators))
        if self._is_geometric[mutator]:
            chain = [step for step in chain if not self._is_geometric[step.mutator]]
        elif not self.validity.allows_repeats:
            chain = [step for step in chain if step.mutator != mutator]
        if len(chain) >= self.validity.steps:
            del chain[int(removal_draw * len(chain))]
        if not self.validity.allows_repeats:
            strength **= 0.5  # Strong steps find more, and shrinking weakens them afterwards.
        return [*chain, Step(mutator, _truncate(strength), tuple(map(_truncate, draws)))]


def _adjust_step(step: Step, rng: np.random.Generator) -> Step:
    """Add Gaussian noise to a step's draws and to its strength, which tends to grow."""
    strength_noise, *draw_noises = rng.standard_normal(1 + DRAWS).tolist()
    strength = min(1, max(0.05, step.strength + 0.1 + 0.2 * strength_noise))
    draws = tuple(_truncate((draw + 0.1 * noise) % 1) for draw, noise in zip(step.draws, draw_noises, strict=True))
    return Step(step.mutator, _truncate(strength), draws)


def _truncate(number: float) -> float:
    """Cut a number to the stored decimal places. Rounding could take a draw up to 1, which mutators do not expect."""
    return int(number * 10**DECIMALS) / float(10**DECIMALS)
