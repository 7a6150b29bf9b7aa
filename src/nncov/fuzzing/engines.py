"""Turns mutants into inputs, with one mutation engine each for images, texts and table rows."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.chats import Chat
from nncov.data.image_ops import ssim
from nncov.data.mutators.base import BaseMutator, Mutator, Size
from nncov.data.mutators.geometry import Affine, Motion
from nncov.data.mutators.rows import CategorySwap, ColumnSummary, RowMutator
from nncov.data.mutators.text import TextMutator
from nncov.data.ragged import ragged_array
from nncov.data.records import RecordValues
from nncov.errors import NncovError, describe_error
from nncov.fuzzing.chains import DECIMALS, Chain, Mutant, MutationEngine, RenderedMutants, Step
from nncov.fuzzing.seeds import ImageSeeds, MixedImageSeeds, RecordSeeds
from nncov.fuzzing.validity import UNCHANGED_TOLERANCE, ImageValidity, RowValidity, TextValidity

# If the free columns have no more combinations than this, all are tried.
MAX_CATEGORY_COMBINATIONS = 64


class ImageMutationEngine(MutationEngine):
    """Mutates whole batches of images as tensors."""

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
        originals = self.seeds.images(torch.tensor([mutant.seed for mutant in mutants]))
        # A mutant is compared with its seed after the same geometric step, so that a shift is not a large change.
        geometric_chains = [
            tuple(step for step in mutant.chain if self._is_geometric[step.mutator]) for mutant in mutants
        ]
        moved_seeds = self._apply_chains(originals.clone(), geometric_chains)

        # Most chains start with their geometric step, and can go on from the moved seed.
        remaining_chains = []
        restarted_rows = []
        for row, (mutant, geometric_chain) in enumerate(zip(mutants, geometric_chains, strict=True)):
            if mutant.chain[: len(geometric_chain)] == geometric_chain:
                remaining_chains.append(mutant.chain[len(geometric_chain) :])
            else:
                remaining_chains.append(mutant.chain)
                restarted_rows.append(row)
        images = moved_seeds.clone()
        images[restarted_rows] = originals[restarted_rows]
        images = self.seeds.round_in_place(self._apply_chains(images, remaining_chains))
        moved_seeds = self.seeds.round_in_place(moved_seeds)

        changed = originals.sub_(images).abs_().flatten(1).amax(1) > UNCHANGED_TOLERANCE
        valid = changed & self.validity.holds(images, moved_seeds)
        return RenderedMutants(self.seeds.to_inputs(images), valid.numpy(), lambda: ssim(images, moved_seeds).tolist())

    def _apply_chains(self, images: Tensor, chains: Sequence[Chain]) -> Tensor:
        """Apply a chain to each image, in place. One call of a mutator takes all the images whose next step it is."""
        positions = [0] * len(chains)
        while True:
            next_steps = {row: chain[positions[row]] for row, chain in enumerate(chains) if positions[row] < len(chain)}
            if not next_steps:
                return images
            mutator = min(step.mutator for step in next_steps.values())
            rows = [row for row, step in next_steps.items() if step.mutator == mutator]
            index = torch.tensor(rows)
            steps = [next_steps[row] for row in rows]
            images.index_copy_(0, index, _apply_mutator(self.mutators[mutator], images.index_select(0, index), steps))
            for row in rows:
                positions[row] += 1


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


def _apply_mutator(mutator: Mutator, images: Tensor, steps: list[Step]) -> Tensor:
    """Call a mutator with one step for each image, check what it returns, and clip that to [0, 1]."""
    strengths = torch.tensor([step.strength for step in steps], dtype=torch.float32).view(-1, 1, 1, 1)
    draws = torch.tensor([step.draws for step in steps], dtype=torch.float32)
    with report_mutator_errors(mutator):
        mutated = torch.as_tensor(mutator.apply(images, strengths, draws))
    if mutated.shape != images.shape or not mutated.is_floating_point():
        raise NncovError(
            f"The mutator {mutator.name} turned float images of shape {tuple(images.shape)} into {mutated.dtype} "
            f"of shape {tuple(mutated.shape)}. Return the same shape, as floats from 0 to 1."
        )
    return mutated.to(images).clamp(0, 1).nan_to_num_(0)


class RecordMutationEngine(MutationEngine):
    """Mutates records, which are texts or table rows, one at a time."""

    seeds: RecordSeeds

    def render(self, mutants: Sequence[Mutant]) -> RenderedMutants:
        records = []
        valid = []
        for mutant in mutants:
            original = self.seeds.records.rows[mutant.seed]
            record = original
            for step in mutant.chain:
                record = self._apply_step(record, step)
            is_valid = record != original and self._is_valid(record, original)
            valid.append(is_valid)
            # An invalid record is never run, and may hold values that cannot be encoded.
            records.append(record if is_valid else original)
        return RenderedMutants(self.seeds.to_inputs(records), np.array(valid), lambda: [None] * len(records))

    @abstractmethod
    def _apply_step(self, record: RecordValues, step: Step) -> RecordValues:
        """Return the record after one step."""

    @abstractmethod
    def _is_valid(self, record: RecordValues, original: RecordValues) -> bool:
        """Return whether the record keeps to the validity rules."""


class TextMutationEngine(RecordMutationEngine):
    """Mutates texts. In a pair of texts, a step's last draw chooses which one it changes."""

    mutators: Sequence[TextMutator]
    validity: TextValidity

    def _apply_step(self, record: RecordValues, step: Step) -> RecordValues:
        mutator = self.mutators[step.mutator]
        column = int(step.draws[-1] * len(record))
        with report_mutator_errors(mutator):
            text = mutator.apply(record[column], step.strength, step.draws)
        if not isinstance(text, str):
            raise NncovError(f"The mutator {mutator.name} returned a {type(text).__name__}. Return the changed text.")
        if isinstance(record[column], Chat):
            text = record[column].with_text(text)
        return (*record[:column], text, *record[column + 1 :])

    def _is_valid(self, record: RecordValues, original: RecordValues) -> bool:
        return all(self.validity.holds(text, seed) for text, seed in zip(record, original, strict=True))


class RowMutationEngine(RecordMutationEngine):
    """Mutates the rows of a table."""

    mutators: Sequence[RowMutator]
    validity: RowValidity

    def __init__(
        self,
        seeds: RecordSeeds,
        mutators: Sequence[RowMutator],
        validity: RowValidity,
        columns: dict[str, ColumnSummary],
    ) -> None:
        super().__init__(seeds, mutators, validity)
        self._columns = columns
        for mutator in mutators:
            mutator.columns = columns
        if len(mutators) == 1 and type(mutators[0]) is CategorySwap:
            self.all_chains = self._list_category_swaps()

    def _list_category_swaps(self) -> list[Chain]:
        """Return a chain for each combination of other categories, shortest first, or none if they are too many."""
        free = {
            position: column
            for position, column in enumerate(self._columns.values())
            if column.movable and not column.numeric
        }
        if math.prod(len(column.values) for column in free.values()) > MAX_CATEGORY_COMBINATIONS:
            return []
        steps_by_column = []
        for number, (position, column) in enumerate(free.items()):
            has_empty_cells = any(cell not in column.values for cell in self.seeds.records.column(position))
            choices = len(column.values) if has_empty_cells else len(column.values) - 1
            # `CategorySwap` takes the column from its first draw, and the value from its second.
            column_draw = round((number + 0.5) / len(free), DECIMALS)
            value_draws = [round((choice + 0.5) / choices, DECIMALS) for choice in range(choices)]
            steps_by_column.append([Step(0, 1.0, (column_draw, draw, 0.0, 0.0)) for draw in value_draws])
        chains: list[Chain] = []
        for length in range(1, self.validity.steps + 1):
            for chosen in itertools.combinations(steps_by_column, length):
                chains += itertools.product(*chosen)
        return chains

    def _apply_step(self, record: RecordValues, step: Step) -> RecordValues:
        mutator = self.mutators[step.mutator]
        with report_mutator_errors(mutator):
            mutated = mutator.apply(dict(zip(self._columns, record, strict=True)), step.strength, step.draws)
            return tuple(_to_python_scalar(mutated[name]) for name in self._columns)

    def _is_valid(self, record: RecordValues, original: RecordValues) -> bool:
        return self.validity.holds(record, original, self._columns.values())


def _to_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


@contextmanager
def report_mutator_errors(mutator: BaseMutator) -> Iterator[None]:
    """Report an error inside the block as a failure of the mutator, which may be the user's code."""
    try:
        yield
    except Exception as error:
        raise NncovError(
            f"The mutator {mutator.name} failed: {type(error).__name__}: {describe_error(error)}."
        ) from error
