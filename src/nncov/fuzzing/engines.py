"""Turns mutants into inputs, with one mutation engine each for texts and table rows."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nncov.data.chats import Chat
from nncov.data.mutators.base import BaseMutator
from nncov.data.mutators.rows import CategorySwap, ColumnSummary, RowMutator
from nncov.data.mutators.text import TextMutator
from nncov.data.records import RecordValues
from nncov.errors import NncovError, describe_error
from nncov.fuzzing.chains import DECIMALS, Chain, Mutant, MutationEngine, RenderedMutants, Step
from nncov.fuzzing.seeds import RecordSeeds
from nncov.fuzzing.validity import RowValidity, TextValidity

# If the free columns have no more combinations than this, all are tried.
MAX_CATEGORY_COMBINATIONS = 64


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
