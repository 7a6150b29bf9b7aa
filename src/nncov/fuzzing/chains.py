"""A mutant is a seed and a chain of steps. It is always made afresh from the seed, so drift cannot add up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nncov.errors import NncovError, cause
from nncov.fuzzing.mutators.base import DRAWS, Mutator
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
    inputs: Tensor
    """Laid out and typed as the seeds are."""
    pictures: Tensor
    moved_seeds: Tensor
    valid: np.ndarray


class Workshop:
    """Varies chains, in the same way under every guide, and turns them into inputs."""

    def __init__(self, seeds: Seeds, mutators: Sequence[Mutator], validity: Validity) -> None:
        self.seeds, self.mutators, self.validity = seeds, mutators, validity
        self._geometric = [mutator.geometric for mutator in mutators]
        for mutator in mutators:
            mutator.prepare(seeds.pictures, len(seeds))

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

    def render(self, mutants: Sequence[Mutant]) -> Rendered:
        originals = self.seeds.pictures(torch.tensor([mutant.seed for mutant in mutants]))
        moves = [tuple(step for step in mutant.chain if self._geometric[step.mutator]) for mutant in mutants]
        moved = self._run(originals.clone(), moves)
        # Most chains start with their move, which need not be made twice.
        later = torch.tensor([mutant.chain[: len(move)] != move for mutant, move in zip(mutants, moves, strict=True)])
        start = moved.clone()
        start[later] = originals[later]
        rest = [m.chain[0 if late else len(move) :] for m, move, late in zip(mutants, moves, later, strict=True)]
        pictures, moved = (self.seeds.rounded(images) for images in (self._run(start, rest), moved))
        changed = originals.sub_(pictures).abs_().flatten(1).amax(1) > 1e-6
        valid = changed & self.validity.holds(pictures, moved)
        return Rendered(self.seeds.as_inputs(pictures), pictures, moved, valid.numpy())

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

    def _run(self, images: Tensor, chains: Sequence[Chain]) -> Tensor:
        """Each mutator takes all the pictures whose next step it is, so chains in one order need one call each."""
        done = [0] * len(chains)
        while waiting := [row for row, chain in enumerate(chains) if done[row] < len(chain)]:
            number = min(chains[row][done[row]].mutator for row in waiting)
            rows = [row for row in waiting if chains[row][done[row]].mutator == number]
            at = torch.tensor(rows)
            steps = [chains[row][done[row]] for row in rows]
            images.index_copy_(0, at, _applied(self.mutators[number], images.index_select(0, at), steps))
            for row in rows:
                done[row] += 1
        return images


def _applied(mutator: Mutator, images: Tensor, steps: list[Step]) -> Tensor:
    strength = torch.tensor([step.strength for step in steps], dtype=torch.float32).view(-1, 1, 1, 1)
    draws = torch.tensor([step.draws for step in steps], dtype=torch.float32)
    try:
        changed = torch.as_tensor(mutator.apply(images, strength, draws))
    except Exception as error:
        raise NncovError(f"The mutator {mutator.name} failed: {type(error).__name__}: {cause(error)}.") from error
    if changed.shape != images.shape or not changed.is_floating_point():
        raise NncovError(
            f"The mutator {mutator.name} turned float pictures of shape {tuple(images.shape)} into {changed.dtype} "
            f"of shape {tuple(changed.shape)}. Return the same shape, as floats from 0 to 1."
        )
    return changed.to(images).clamp(0, 1).nan_to_num_(0)


def _tuned(step: Step, rng: np.random.Generator) -> Step:
    strength, *moves = rng.standard_normal(1 + DRAWS).tolist()
    draws = tuple(_short((draw + 0.1 * move) % 1) for draw, move in zip(step.draws, moves, strict=True))
    return Step(step.mutator, _short(min(1, max(0.05, step.strength + 0.1 + 0.2 * strength))), draws)


def _short(number: float) -> float:
    """Cut to the digits that are stored, and never up to 1."""
    return int(number * 10**DIGITS) / float(10**DIGITS)
