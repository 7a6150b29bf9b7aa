"""Tabulates and illustrates what a task made of a run's inputs, without knowing the task."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncov.errors import format_count, shorten_text
from nncov.reports.summary import Section
from nncov.reports.text import format_percent
from nncov.runs.run import Run
from nncov.tasks.drawings import WORST_DRAWINGS, Drawing
from nncov.tasks.outcomes import MetricTable

_MAX_CELL = 60


@dataclass(frozen=True)
class DrawingCard:
    """This is one input as a page shows it, with its label beside its prediction."""

    index: int
    name: str | None
    drawing: Drawing
    caption: str
    failed: bool


def metric_sections(run: Run, max_rows: int) -> list[Section]:
    """Make a section of each of the task's tables."""
    return [_table_section(table, max_rows) for table in run.metric_tables]


def describe_failures(run: Run) -> str:
    """Say how many of the labelled inputs fail."""
    labelled = int(run.table.labelled.sum())
    if not labelled:
        return "The inputs have no labels, so none is judged."
    if not run.has_failures:
        return "No input counts as a failure, because there is no tolerance for the error."
    failures = int(run.table.failed.sum())
    verb = "fails" if failures == 1 else "fail"
    return f"{failures:,} of {format_count(labelled, 'labelled input')} {verb} ({format_percent(failures / labelled)})."


def order_by_error(run: Run, rows: np.ndarray | None = None) -> np.ndarray:
    """Return those of the rows, or of all, whose prediction is not right: the failures first, and the largest error."""
    table = run.table
    if table.outcomes is None:
        return np.zeros(0, np.intp)
    rows = np.arange(len(table)) if rows is None else rows
    error = table.outcomes.error
    rows = rows[table.failed[rows] | (error[rows] > 0)]
    order = np.lexsort([table.hash[rows], -np.nan_to_num(error[rows], nan=np.inf), ~table.failed[rows]])
    return np.asarray(rows[order])


def worst_input_section(run: Run, max_rows: int) -> Section:
    """List the inputs with the largest errors."""
    outcomes = run.table.outcomes
    if outcomes is None or not outcomes.labelled.any():
        return Section()
    rows = []
    for row in order_by_error(run)[:max_rows].tolist():
        texts = [run.table.describe(row), *(text or "" for text in run._describe_row(row))]
        rows.append([*map(shorten_cell, texts), run._format_error(outcomes.error[row])])
    return Section("Largest errors", [describe_failures(run)], ["input", "expected", "predicted", "error"], rows, [3])


def shorten_cell(text: str) -> str:
    """Cut a text to a length that suits a table's cell, on one line."""
    return shorten_text(" ".join(text.split()), _MAX_CELL)


def drawing_cards(run: Run, rows: Sequence[int] | np.ndarray) -> list[DrawingCard]:
    """Make cards, in the same order, for those of the rows of which the run holds a drawing."""
    table = run.table
    if run._task_record is None or table.outcomes is None:
        return []
    drawings = run._task_record.drawings
    rows = np.asarray(rows, np.intp)
    cards = []
    for row in rows[np.isin(table.index[rows], list(drawings))].tolist():
        index = int(table.index[row])
        error = table.outcomes.error[row]
        caption = f"error {run._format_error(error)}" if np.isfinite(error) else ""
        name = table.names[row] if table.names else None
        cards.append(DrawingCard(index, name, drawings[index], caption, bool(table.failed[row])))
    return cards


def group_drawings(run: Run) -> dict[str, list[DrawingCard]]:
    """Sort a run's drawings under headings."""
    wrong = order_by_error(run)
    others = np.setdiff1d(np.arange(run.inputs), wrong)
    groups = {
        "The largest errors": drawing_cards(run, wrong[:WORST_DRAWINGS]),
        "Other errors": drawing_cards(run, wrong[WORST_DRAWINGS:]),
        "Without an error" if run.table.labelled.all() else "Some predictions": drawing_cards(run, others),
    }
    return {heading: cards for heading, cards in groups.items() if cards}


def _table_section(table: MetricTable, max_rows: int) -> Section:
    numeric = [
        column
        for column in range(len(table.columns))
        if not any(isinstance(cell, str) for row in table.rows for cell in row[column : column + 1])
    ]
    rows = [[_format_cell(cell) for cell in row] for row in table.rows[:max_rows]]
    lines = [f"The first {max_rows:,} of {len(table.rows):,} rows:"] if len(table.rows) > max_rows else []
    return Section(table.title, lines, table.columns, rows, numeric)


def _format_cell(cell: str | int | float | None) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int) or abs(cell) >= 1000:
        return f"{cell:,.0f}"
    return f"{cell:.3f}" if abs(cell) >= 0.01 or not cell else f"{cell:.2g}"
