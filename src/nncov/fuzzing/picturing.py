"""The workshop for pictures: whole batches are changed as tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nncov.data.image_ops import ssim
from nncov.data.mutators.base import Mutator
from nncov.errors import NncovError
from nncov.fuzzing.chains import Chain, Mutant, Rendered, Step, Workshop, guarded
from nncov.fuzzing.seeds import PictureSeeds
from nncov.fuzzing.validity import PictureValidity


class PictureWorkshop(Workshop):
    seeds: PictureSeeds
    mutators: Sequence[Mutator]
    validity: PictureValidity

    def __init__(self, seeds: PictureSeeds, mutators: Sequence[Mutator], validity: PictureValidity) -> None:
        super().__init__(seeds, mutators, validity)
        self.size = seeds.size
        for mutator in mutators:
            mutator.prepare(seeds.pictures, len(seeds))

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
        return Rendered(self.seeds.as_inputs(pictures), valid.numpy(), lambda: ssim(pictures, moved).tolist())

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
    with guarded(mutator):
        changed = torch.as_tensor(mutator.apply(images, strength, draws))
    if changed.shape != images.shape or not changed.is_floating_point():
        raise NncovError(
            f"The mutator {mutator.name} turned float pictures of shape {tuple(images.shape)} into {changed.dtype} "
            f"of shape {tuple(changed.shape)}. Return the same shape, as floats from 0 to 1."
        )
    return changed.to(images).clamp(0, 1).nan_to_num_(0)
