"""Lays out examples that are rows of a table in columns, so that members and non-members can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nncov.diagnosis.results import Diagnosis, Example


@dataclass(frozen=True)
class ExampleTable:
    """This holds the cells of some examples, with the columns that a finding names first."""

    titles: Sequence[str]
    named: int
    """The number of columns that the finding names."""
    sides: Sequence[Sequence[tuple[Example, Sequence[str]]]]
    """The members and then the non-members, each with its cells."""


def build_example_table(
    diagnosis: Diagnosis, sides: Sequence[Sequence[Example]], finding: str = ""
) -> ExampleTable | None:
    """Return the table of these examples, or None if they are not rows of a table. `finding` may name columns."""
    properties = diagnosis.data.test.properties
    if properties is None or properties.kind != "table":
        return None
    columns = list(properties.columns)
    split_sides = [[(example, split_row(example.name or "", columns)) for example in side] for side in sides]
    rows = [cells for side in split_sides for _, cells in side]
    if not rows or not all(rows):
        return None
    stored = [column for column in columns if any(column in cells for cells in rows)]
    named = [column for column in stored if f" {column} " in f" {finding} "]
    titles = list(dict.fromkeys([*named, *stored]))
    ordered_sides = [
        [(example, [cells.get(title, "…") for title in titles]) for example, cells in side] for side in split_sides
    ]
    return ExampleTable(titles, len(named), ordered_sides)


def split_row(text: str, columns: Sequence[str]) -> dict[str, str]:
    """Split a stored row such as "age=39, town=Oslo" into its cells. A run keeps only the start of a long row."""
    if not columns or not text.startswith(f"{columns[0]}="):
        return {}
    cells = {}
    rest = text.removeprefix(f"{columns[0]}=")
    for column, next_column in pairwise(columns):
        cells[column], separator, rest = rest.partition(f", {next_column}=")
        if not separator:
            return cells
    cells[columns[-1]] = rest
    return cells
