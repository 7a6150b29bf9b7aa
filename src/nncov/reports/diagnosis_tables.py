"""Builds the tables of a diagnosis page: the confusion matrix, examples that are rows of a table, and CSV files.

The CSV files are packed into the page, whose script unpacks and saves them without any request.
"""

import base64
import gzip
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from nncov.diagnosis.findings import Example
from nncov.diagnosis.results import Diagnosis
from nncov.io.spreadsheet import format_csv

MAX_CLASSES = 20
MAX_MISTAKES = 5

# These keep a page small, whatever the data. They count characters before compression.
MAX_PAGE_CHARACTERS = 6_000_000
MAX_FILE_CHARACTERS = 2_000_000
MIN_FILE_CHARACTERS = 20_000


@dataclass(frozen=True)
class ConfusionMatrix:
    """This counts the test inputs by their label, in rows, and their predicted class, in columns."""

    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    is_complete: bool
    """Whether every class that is a label or a prediction has its row."""
    largest_mistake: int
    """The largest count off the diagonal."""
    common_mistakes: Sequence[str]


def build_confusion_matrix(diagnosis: Diagnosis) -> ConfusionMatrix | None:
    """Return the matrix of a diagnosis, or None if there is nothing to show."""
    cells = Counter({(label, predicted): count for label, predicted, count in diagnosis.confusions})
    mistakes = [(pair, count) for pair, count in cells.most_common() if pair[0] != pair[1]]
    classes = {index for pair in cells for index in pair}
    is_complete = len(classes) <= MAX_CLASSES
    if not is_complete:
        classes = set()
        for pair, count in mistakes:
            # Among many classes, a mistake that was made once is no pattern.
            if count == 1 or len(classes.union(pair)) > MAX_CLASSES:
                break
            classes.update(pair)
    if not classes:
        return None
    order = sorted(classes)
    return ConfusionMatrix(
        names=[diagnosis.class_name(index) for index in order],
        counts=[[cells[label, predicted] for predicted in order] for label in order],
        is_complete=is_complete,
        largest_mistake=mistakes[0][1] if mistakes else 0,
        common_mistakes=[
            f"{diagnosis.class_name(label)} taken for {diagnosis.class_name(predicted)} ({count:,} times)"
            for (label, predicted), count in mistakes[:MAX_MISTAKES]
            if count > 1
        ],
    )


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


@dataclass(frozen=True)
class CsvFile:
    """This is a list of inputs that the reader of a page can save."""

    name: str
    """The file's name without its suffix, which is also its identifier in the page."""
    packed: str
    """The text, compressed with gzip and written in base64."""
    rows: int
    all_rows: int
    """The length of the whole list. It exceeds `rows` if the list was too long for the page."""


class CsvPacker:
    """Collects the files of one page. If they do not all fit, those that were added first get the room."""

    def __init__(self) -> None:
        self.files: dict[str, CsvFile] = {}
        self._room = MAX_PAGE_CHARACTERS

    def add(self, name: str, rows: Iterable[Mapping[str, Any]], count: int) -> None:
        """Pack as many of the `count` rows as fit. Rows beyond those are never read. No rows give no file."""
        limit = min(max(self._room, MIN_FILE_CHARACTERS), MAX_FILE_CHARACTERS)
        kept = []
        characters = 0
        for row in rows:
            kept.append(row)
            characters += sum(len(str(value)) + 1 for value in row.values())
            if characters >= limit:
                break
        if not kept:
            return
        self._room -= characters
        # Without a time stamp, the same result always gives the same page.
        compressed = gzip.compress(format_csv(kept).encode(errors="backslashreplace"), mtime=0)
        self.files[name] = CsvFile(name, base64.b64encode(compressed).decode(), len(kept), count)
