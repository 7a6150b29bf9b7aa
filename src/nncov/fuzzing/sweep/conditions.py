"""Lists the conditions of a sweep. A condition is one change, such as fog at a strength of 0.4, made to every input."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from nncov.data.chats import Chat
from nncov.data.mutators.base import DRAWS
from nncov.data.mutators.geometry import Motion
from nncov.data.mutators.rows import CategorySwap, ColumnSummary, NumericStep
from nncov.data.mutators.text import TextEdit, TextMutator
from nncov.data.mutators.text_content import AddedSentence, WordSwap, count_for_share
from nncov.data.records import RecordValues
from nncov.errors import NncovError, UsageError, option
from nncov.fuzzing.chains import DECIMALS, Mutant, MutationEngine, Step
from nncov.fuzzing.engines import report_mutator_errors
from nncov.fuzzing.seeds import RecordSeeds
from nncov.fuzzing.sweep.results import STRENGTHS

MAX_CATEGORIES = 200
MAX_COMBINATIONS = 256


class Condition(ABC):
    """A condition changes each seed in one way. What it makes of a seed does not depend on the model or the batch."""

    strength: float | None = None
    category: str | None = None
    """The value that a column is set to, as text."""

    @abstractmethod
    def render(self, rows: Sequence[int]) -> tuple[Any, np.ndarray]:
        """Return the changed seeds at these positions in the form of `Seeds.values`, and which of them differ."""

    def motion(self, row: int) -> Motion | None:
        """Return how the content of one image moves, or None if it does not."""
        return None

    def describe(self, row: int) -> str:
        """Put the change to one seed into words."""
        return ""


@dataclass(frozen=True, eq=False)
class ConditionSeries:
    """A series is the conditions of one mutator: its strengths in order, or the values of one column."""

    mutator: str
    column: str | None
    conditions: Sequence[Condition]
    takes_worst: bool = False
    """Whether the conditions are reported as one, with each input's worst outcome under any of them."""


class StepCondition(Condition):
    """Applies one step to each image, clip or row, with the seed's own draws."""

    def __init__(self, engine: MutationEngine, mutator: int, strength: float, draws: np.ndarray) -> None:
        self.strength = strength
        self._engine = engine
        self._mutator = mutator
        self._draws = draws

    def render(self, rows: Sequence[int]) -> tuple[Any, np.ndarray]:
        rendered = self._engine.render([self._mutant(row) for row in rows])
        return rendered.inputs, rendered.valid

    def motion(self, row: int) -> Motion | None:
        return self._engine.motion(self._mutant(row))

    def describe(self, row: int) -> str:
        return str(self._engine.describe(self._mutant(row).chain[0], row)["text"])

    def _mutant(self, row: int) -> Mutant:
        assert self.strength is not None
        return Mutant(row, (Step(self._mutator, self.strength, tuple(self._draws[row].tolist())),))


class RecordCondition(Condition):
    """This is the base of the conditions that change texts or rows one at a time."""

    def __init__(self, seeds: RecordSeeds) -> None:
        self._seeds = seeds

    def render(self, rows: Sequence[int]) -> tuple[Any, np.ndarray]:
        originals = self._seeds.records.rows
        records = [self._change(originals[row], row) for row in rows]
        changed = [record != originals[row] for record, row in zip(records, rows, strict=True)]
        return self._seeds.to_inputs(records), np.array(changed)

    @abstractmethod
    def _change(self, record: RecordValues, row: int) -> RecordValues:
        """Return the changed record of the seed at this position."""


class TextCondition(RecordCondition):
    """Applies a mutator to each text. For an edit, such as a typo, the strength is the share of places that get it."""

    strength: float

    def __init__(self, seeds: RecordSeeds, mutator: TextMutator, strength: float, draws: np.ndarray) -> None:
        super().__init__(seeds)
        self.strength = strength
        self._mutator = mutator
        self._draws = draws

    def _change(self, record: RecordValues, row: int) -> RecordValues:
        mutator = self._mutator
        draws = self._draws[row].tolist()
        with report_mutator_errors(mutator):
            if isinstance(mutator, WordSwap):
                texts = mutator.apply_together(record, self.strength, draws)
            elif isinstance(mutator, TextEdit):
                texts = [edit_share(mutator, text, self.strength, draws) for text in record]
            elif isinstance(mutator, AddedSentence):
                # A sentence that is added to a hypothesis would no longer follow from the premise.
                texts = [mutator.apply(record[0], self.strength, draws), *record[1:]]
            else:
                texts = [mutator.apply(text, self.strength, draws) for text in record]
        if not all(isinstance(text, str) for text in texts):
            raise NncovError(f"The mutator {mutator.name} did not return a text. Return the changed text.")
        return tuple(
            old.with_text(new) if isinstance(old, Chat) else new for old, new in zip(record, texts, strict=True)
        )


def edit_share(edit: TextEdit, text: str, share: float, draws: Sequence[float]) -> str:
    """Make an edit in a share of the places where it fits, rounded up. A larger share keeps the edits of a smaller."""
    generator = random.Random(repr(list(draws)))
    places = [(match, [generator.random() for _ in range(DRAWS)]) for match in edit.find_matches(text)]
    # An edit takes its place from the first draw, and its form from the others.
    chosen = sorted(places, key=lambda place: place[1][0])[: count_for_share(share, len(places))]
    for match, own_draws in sorted(chosen, key=lambda place: -place[0].start()):
        text = text[: match.start()] + edit.replacement(match[0], own_draws) + text[match.end() :]
    return text


class CategoryCondition(RecordCondition):
    """Gives some columns the same values in every row."""

    def __init__(self, seeds: RecordSeeds, values: Mapping[str, Any]) -> None:
        super().__init__(seeds)
        self.category = ", ".join(map(str, values.values()))
        self._values = values

    def _change(self, record: RecordValues, row: int) -> RecordValues:
        cells = zip(self._seeds.records.columns, record, strict=True)
        return tuple(self._values.get(column, cell) for column, cell in cells)


def list_series(engine: MutationEngine, seed: int) -> list[ConditionSeries]:
    """Return the series of each of an engine's mutators. A table has one for each column that may change."""
    seeds = engine.seeds
    series: list[ConditionSeries] = []
    for position, mutator in enumerate(engine.mutators):
        draws = _draw(seed, mutator.name, len(seeds))
        strengths = STRENGTHS if mutator.graded or isinstance(mutator, TextEdit) else STRENGTHS[-1:]
        conditions: list[Condition]
        if isinstance(seeds, RecordSeeds) and type(mutator) is CategorySwap:
            series += _category_series(seeds, mutator)
        elif type(mutator) is NumericStep:
            names = _movable_columns(mutator.columns, numeric=True)
            for number, name in enumerate(names):
                own_draws = _draw(seed, f"{mutator.name} {name}", len(seeds))
                own_draws[:, 0] = (number + 0.5) / len(names)  # The mutator takes its column from the first draw.
                conditions = [StepCondition(engine, position, strength, own_draws) for strength in strengths]
                series.append(ConditionSeries(mutator.name, name, conditions))
        elif isinstance(seeds, RecordSeeds) and isinstance(mutator, TextMutator):
            conditions = [TextCondition(seeds, mutator, strength, draws) for strength in strengths]
            series.append(ConditionSeries(mutator.name, None, conditions))
        else:
            conditions = [StepCondition(engine, position, strength, draws) for strength in strengths]
            series.append(ConditionSeries(mutator.name, None, conditions))
    return series


def _draw(seed: int, name: str, count: int) -> np.ndarray:
    """Return each input's draws. All strengths share them, and they do not depend on the other mutators."""
    generator = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(name.encode())])
    return np.asarray(generator.integers(10**DECIMALS, size=(count, DRAWS)) / 10**DECIMALS)


def _movable_columns(columns: Mapping[str, ColumnSummary], numeric: bool) -> list[str]:
    return [name for name, column in columns.items() if column.movable and column.numeric == numeric]


def _category_series(seeds: RecordSeeds, mutator: CategorySwap) -> list[ConditionSeries]:
    """Return a series with every value of each free column, and one for the worst of all their combinations."""
    values = {name: mutator.columns[name].values for name in _movable_columns(mutator.columns, numeric=False)}
    series = []
    for name, choices in values.items():
        if len(choices) > MAX_CATEGORIES:
            raise UsageError(
                f"The column {name} has {len(choices):,} values, and a sweep tries at most {MAX_CATEGORIES} on all "
                f"rows. Leave it out of {option('free')}."
            )
        series.append(ConditionSeries(mutator.name, name, [CategoryCondition(seeds, {name: each}) for each in choices]))
    if values and math.prod(map(len, values.values())) <= MAX_COMBINATIONS:
        combinations = (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
        conditions = [CategoryCondition(seeds, combination) for combination in combinations]
        series.append(ConditionSeries(mutator.name, ", ".join(values), conditions, takes_worst=True))
    return series
