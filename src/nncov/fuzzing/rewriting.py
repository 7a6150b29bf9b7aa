"""The workshops for texts and for rows of a table."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nncov.data.mutators.rows import ColumnSummary, RowMutator
from nncov.data.mutators.text import TextMutator
from nncov.data.records import RecordValues
from nncov.errors import NncovError
from nncov.fuzzing.chains import Mutant, Rendered, Step, Workshop, guarded
from nncov.fuzzing.seeds import RecordSeeds
from nncov.fuzzing.validity import RowValidity, TextValidity


class RecordWorkshop(Workshop):
    seeds: RecordSeeds

    def render(self, mutants: Sequence[Mutant]) -> Rendered:
        rows, valid = [], []
        for seed, chain in mutants:
            row = original = self.seeds.records.rows[seed]
            for step in chain:
                row = self._applied(row, step)
            valid.append(row != original and self._holds(row, original))
            rows.append(row if valid[-1] else original)
        return Rendered(self.seeds.as_inputs(rows), np.array(valid), lambda: [None] * len(rows))

    @abstractmethod
    def _applied(self, row: RecordValues, step: Step) -> RecordValues: ...

    @abstractmethod
    def _holds(self, row: RecordValues, seed: RecordValues) -> bool: ...


class TextWorkshop(RecordWorkshop):
    mutators: Sequence[TextMutator]
    validity: TextValidity

    def _applied(self, row: RecordValues, step: Step) -> RecordValues:
        mutator, at = self.mutators[step.mutator], int(step.draws[-1] * len(row))
        with guarded(mutator):
            text = mutator.apply(row[at], step.strength, step.draws)
        if not isinstance(text, str):
            raise NncovError(f"The mutator {mutator.name} returned a {type(text).__name__}. Return the changed text.")
        return *row[:at], text, *row[at + 1 :]

    def _holds(self, row: RecordValues, seed: RecordValues) -> bool:
        return all(map(self.validity.holds, row, seed))


class RowWorkshop(RecordWorkshop):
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

    def _applied(self, row: RecordValues, step: Step) -> RecordValues:
        mutator = self.mutators[step.mutator]
        with guarded(mutator):
            changed = mutator.apply(dict(zip(self._columns, row, strict=True)), step.strength, step.draws)
            return tuple(_plain(changed[title]) for title in self._columns)

    def _holds(self, row: RecordValues, seed: RecordValues) -> bool:
        return self.validity.holds(row, seed, self._columns.values())


def observed_columns(seeds: RecordSeeds, free: Collection[str], frozen: Collection[str]) -> dict[str, ColumnSummary]:
    records = seeds.records
    return {
        title: ColumnSummary.of(title, records.column(at), free, frozen) for at, title in enumerate(records.columns)
    }


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
