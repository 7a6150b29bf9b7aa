"""Renders mutants of images as whole batches of tensors, on the model's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nncov.data.image_ops import ssim, to_channels_first
from nncov.data.mutators.base import DRAWS, Mutator, Size
from nncov.data.mutators.geometry import Affine, Motion
from nncov.data.ragged import ragged_array
from nncov.data.tensors import upload
from nncov.errors import NncovError
from nncov.fuzzing.chains import Mutant, MutationEngine, RenderedMutants
from nncov.fuzzing.engines import report_mutator_errors
from nncov.fuzzing.seeds import ImageSeeds, MixedImageSeeds
from nncov.fuzzing.validity import UNCHANGED_TOLERANCE, ImageValidity

# The CPU rounds and checks this many values at a time, so that they stay in its cache.
_CPU_CHUNK_VALUES = 2**19


class MutatorCall(NamedTuple):
    """Holds the arguments of one call of a mutator, which has one step for each of some images."""

    mutator: int
    rows: np.ndarray
    strengths: Tensor
    draws: Tensor


@dataclass(frozen=True, eq=False)
class StepArrays:
    """Holds the steps of a batch of mutants as arrays. The steps of one mutant are consecutive, and in order."""

    rows: np.ndarray
    """The position of each step's mutant in the batch."""
    mutators: np.ndarray
    values: np.ndarray
    """Each step's strength, followed by its draws."""

    @classmethod
    def of(cls, mutants: Sequence[Mutant]) -> "StepArrays":
        steps = [step for mutant in mutants for step in mutant.chain]
        values = np.empty((len(steps), 1 + DRAWS), np.float32)
        values[:, 0] = [step.strength for step in steps]
        values[:, 1:] = np.reshape([draw for step in steps for draw in step.draws], (-1, DRAWS))
        rows = np.repeat(np.arange(len(mutants)), [len(mutant.chain) for mutant in mutants])
        return cls(rows, np.array([step.mutator for step in steps], np.intp), values)

    def where(self, mask: np.ndarray) -> "StepArrays":
        """Return the steps for which `mask` is true."""
        return StepArrays(self.rows[mask], self.mutators[mask], self.values[mask])

    def calls(self) -> Iterator[MutatorCall]:
        """Yield the calls that apply all the steps. Each takes all the images whose next step is of its mutator."""
        waiting = np.arange(len(self.rows))
        while len(waiting):
            rows = self.rows[waiting]
            mutators = self.mutators[waiting]
            is_next = np.ones(len(rows), bool)
            is_next[1:] = rows[1:] != rows[:-1]
            mutator = int(mutators[is_next].min())
            is_called = is_next & (mutators == mutator)
            steps = waiting[is_called]
            strengths = torch.from_numpy(self.values[steps, 0].reshape(-1, 1, 1, 1))
            yield MutatorCall(mutator, rows[is_called], strengths, torch.from_numpy(self.values[steps, 1:]))
            waiting = waiting[~is_called]


class ImageMutationEngine(MutationEngine):
    """Mutates images of one size. The inputs that it returns are on the CPU, wherever they were made."""

    seeds: ImageSeeds
    mutators: Sequence[Mutator]
    validity: ImageValidity

    def __init__(self, seeds: ImageSeeds, mutators: Sequence[Mutator], validity: ImageValidity) -> None:
        super().__init__(seeds, mutators, validity)
        for mutator in mutators:
            mutator.prepare(seeds.images_of_one_size, len(seeds))

    def image_size(self, seed: int) -> Size:
        return self.seeds.image_size(seed)

    def motion(self, mutant: Mutant) -> Motion | None:
        for step in mutant.chain:
            mutator = self.mutators[step.mutator]
            if isinstance(mutator, Affine):
                # Mutators get their strengths and draws in single precision, which may round a shift differently.
                strength, *draws = np.array([step.strength, *step.draws], np.float32).tolist()
                return mutator.motion(strength, draws, self.image_size(mutant.seed))
        return None

    def render(self, mutants: Sequence[Mutant]) -> RenderedMutants:
        seed_inputs = self.seeds.inputs(torch.from_numpy(np.array([mutant.seed for mutant in mutants])))
        # MPS has no float64, and in many versions of torch no sampler that repeats an image's edge.
        originals = seed_inputs if self.model_device.type == "mps" else upload(seed_inputs, self.model_device)
        images, moved_seeds = self._mutate(originals, StepArrays.of(mutants))

        chunk_size = max(1, _CPU_CHUNK_VALUES // images[0].numel()) if images.is_cpu else len(images)
        input_parts = []
        valid_parts = []
        for start in range(0, len(images), chunk_size):
            rows = slice(start, start + chunk_size)
            input_parts.append(self.seeds.round_to_inputs(images[rows]))
            is_changed = self._differ_from_seeds(images[rows], input_parts[-1], originals[rows])
            is_near = self.validity.holds(images[rows], self.seeds.round_in_place(moved_seeds[rows]))
            valid_parts.append(is_changed & is_near)
        inputs = torch.cat(input_parts).cpu()
        valid = torch.cat(valid_parts).cpu().numpy()
        return RenderedMutants(inputs, valid, lambda: ssim(images, moved_seeds).tolist())

    def _mutate(self, originals: Tensor, steps: StepArrays) -> tuple[Tensor, Tensor]:
        """Return the images after all their steps, and the seeds after only the geometric ones.

        A mutant is compared with its moved seed, so that a shift does not count as a large change.
        """
        # With one large allocation, and not two, glibc keeps the memory between rounds and need not map it again.
        shape = to_channels_first(originals, self.seeds.channel_axis).shape
        images, moved_seeds = originals.new_empty((2, *shape), dtype=torch.float32)
        self.seeds.to_images(originals, out=moved_seeds)
        is_geometric = np.array(self._is_geometric)[steps.mutators]
        self._apply_steps(moved_seeds, steps.where(is_geometric))

        # Most chains start with their geometric step, and go on from the moved seed. The others start again.
        is_late = is_geometric[1:] & ~is_geometric[:-1] & (steps.rows[1:] == steps.rows[:-1])
        restarted_rows = steps.rows[1:][is_late]
        images.copy_(moved_seeds)
        if len(restarted_rows):
            index = upload(torch.from_numpy(restarted_rows), images.device)
            images[index] = self.seeds.to_images(originals[index])
        self._apply_steps(images, steps.where(~is_geometric | np.isin(steps.rows, restarted_rows)))
        return images, moved_seeds

    def _apply_steps(self, images: Tensor, steps: StepArrays) -> None:
        """Change the images in place."""
        calls = list(steps.calls())
        if not calls:
            return
        all_rows = upload(torch.from_numpy(np.concatenate([call.rows for call in calls])), images.device)
        for call, rows in zip(calls, all_rows.split([len(call.rows) for call in calls]), strict=True):
            mutated = _call_mutator(self.mutators[call.mutator], images.index_select(0, rows), call)
            images.index_copy_(0, rows, mutated)

    def _differ_from_seeds(self, images: Tensor, inputs: Tensor, originals: Tensor) -> Tensor:
        """Return whether each mutant, which is given both as an image and as an input, differs from its seed."""
        if inputs.dtype == torch.uint8:
            return (inputs ^ originals).flatten(1).amax(1) > 0
        return self.seeds.to_images(originals).sub_(images).abs_().flatten(1).amax(1) > UNCHANGED_TOLERANCE


class MixedImageMutationEngine(ImageMutationEngine):
    """Mutates images of different sizes, each at its own size."""

    seeds: MixedImageSeeds

    def render(self, mutants: Sequence[Mutant]) -> RenderedMutants:
        render_alone = super().render
        images = []
        valid = []
        for mutant in mutants:
            rendered = render_alone([mutant])
            images.append(rendered.inputs[0].numpy())
            valid.append(rendered.valid[0])

        def similarities() -> list[float | None]:
            # Rendering again costs less than keeping large images as floats.
            return [render_alone([mutant]).similarities()[0] for mutant in mutants]

        return RenderedMutants(ragged_array(images), np.array(valid), similarities)


def _call_mutator(mutator: Mutator, images: Tensor, call: MutatorCall) -> Tensor:
    """Call a mutator, which may change the images in place, check what it returns, and clip that to [0, 1]."""
    given = images if mutator.takes_device_images else images.cpu()
    with report_mutator_errors(mutator):
        mutated = torch.as_tensor(mutator.apply(given, call.strengths, call.draws))
    if mutated.shape != images.shape or not mutated.is_floating_point():
        raise NncovError(
            f"The mutator {mutator.name} turned float images of shape {tuple(images.shape)} into {mutated.dtype} "
            f"of shape {tuple(mutated.shape)}. Return the same shape, as floats from 0 to 1."
        )
    # Any other tensor may be one that the mutator keeps, which must not be changed.
    clipped = images.clamp_(0, 1) if mutated is images else mutated.to(images).clamp(0, 1)
    return clipped.nan_to_num_(0)
