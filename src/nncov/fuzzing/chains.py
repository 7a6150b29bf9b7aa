"""Represents a mutant as a seed and a chain of mutation steps, and varies such chains at random.

A mutant's input is always made afresh from its seed, so small changes cannot add up unnoticed.
Resuming a campaign depends on the number and the order of the random draws in this module.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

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
# A new step draws its mutator, the step that it may replace, its strength, and the values for its mutator.
_DRAWS_PER_NEW_STEP = 3 + DRAWS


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

    There is a subclass for each kind of input.
    """

    all_chains: Sequence[Chain] = ()
    """Every way to change a seed, if there are so few that they are tried in turn and not drawn at random."""

    def __init__(self, seeds: Seeds, mutators: Sequence[BaseMutator], validity: Validity) -> None:
        self.seeds = seeds
        self.mutators = mutators
        self.validity = validity
        self.model_device = torch.device("cpu")
        """Where the model runs. An engine may render its mutants there."""
        self._is_geometric = [mutator.geometric for mutator in mutators]

    def vary_all(self, parents: Sequence[Mutant], rng: np.random.Generator) -> list[Mutant]:
        """Return a child of each parent, which has new steps or one adjusted step.

        The random numbers are drawn parent by parent, and then turned into steps as whole arrays.
        """
        uniforms = np.empty((len(parents) * max(MAX_NEW_STEPS, self.validity.steps), _DRAWS_PER_NEW_STEP))
        used = 0
        variations = []
        adjusted_steps = []
        noises = []
        for parent in parents:
            variation = self._choose_variation(parent.chain, rng)
            variations.append(variation)
            new_count, position = variation
            if new_count:
                rng.random(out=uniforms[used : used + new_count])
                used += new_count
            else:
                adjusted_steps.append(parent.chain[position])
                noises.append(rng.standard_normal(1 + DRAWS))
        new_steps = zip(self._make_steps(uniforms[:used]), uniforms[:used, 1].tolist(), strict=True)
        replacements = iter(_adjust_steps(adjusted_steps, np.array(noises)))

        children = []
        for (seed, chain), (new_count, position) in zip(parents, variations, strict=True):
            if new_count:
                children.append(Mutant(seed, self._add_steps(chain, itertools.islice(new_steps, new_count))))
            else:
                children.append(Mutant(seed, (*chain[:position], next(replacements), *chain[position + 1 :])))
        return children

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

    def _choose_variation(self, chain: Chain, rng: np.random.Generator) -> tuple[int, int]:
        """Return how many steps to add to a chain and, if that is 0, the position of the step to adjust."""
        action_draw, position_draw, count_draw = rng.random(3).tolist()
        if self.validity.allows_repeats:
            return 1, 0
        if not chain:
            return self.validity.steps, 0
        if action_draw < ADJUSTMENT_SHARE:
            return 0, int(position_draw * len(chain))
        return 1 + int(count_draw * MAX_NEW_STEPS), 0

    def _make_steps(self, uniforms: np.ndarray) -> list[Step]:
        """Turn each row of uniform random numbers into a step."""
        mutators = (uniforms[:, 0] * len(self.mutators)).astype(int)
        strengths = uniforms[:, 2]
        if not self.validity.allows_repeats:
            strengths = np.sqrt(strengths)  # Strong steps find more, and shrinking weakens them afterwards.
        return _steps_from_arrays(mutators.tolist(), strengths, uniforms[:, 3:])

    def _add_steps(self, chain: Chain, new_steps: Iterable[tuple[Step, float]]) -> Chain:
        """Add steps to a chain, and remove those that may not stay beside them.

        Each new step comes with a uniform draw, which chooses the step that it replaces in a full chain.
        """
        is_geometric = self._is_geometric
        allows_repeats = self.validity.allows_repeats
        steps = list(chain)
        for new_step, removal_draw in new_steps:
            mutator = new_step.mutator
            if is_geometric[mutator]:
                steps = [step for step in steps if not is_geometric[step.mutator]]
            elif not allows_repeats:
                steps = [step for step in steps if step.mutator != mutator]
            if len(steps) >= self.validity.steps:
                del steps[int(removal_draw * len(steps))]
            steps.append(new_step)
        if not allows_repeats:
            steps.sort()  # With all chains in the order of the mutators, a batch needs one call of each mutator.
        return tuple(steps)


def _adjust_steps(steps: Sequence[Step], noises: np.ndarray) -> list[Step]:
    """Add a row of Gaussian noise to each step's strength, which tends to grow, and to its draws."""
    if not steps:
        return []
    mutators, strengths, draws = zip(*steps, strict=True)
    new_strengths = (np.array(strengths) + 0.1 + 0.2 * noises[:, 0]).clip(0.05, 1)
    return _steps_from_arrays(mutators, new_strengths, (np.array(draws) + 0.1 * noises[:, 1:]) % 1)


def _steps_from_arrays(mutators: Sequence[int], strengths: np.ndarray, draws: np.ndarray) -> list[Step]:
    draws_by_step = zip(*_truncate(draws).T.tolist(), strict=True)
    return list(map(Step, mutators, _truncate(strengths).tolist(), draws_by_step))


def _truncate(numbers: np.ndarray) -> np.ndarray:
    """Cut numbers to the stored decimal places. Rounding could take a draw up to 1, which mutators do not expect."""
    truncated: np.ndarray = np.floor(numbers * 10**DECIMALS) / 10**DECIMALS
    return truncated
