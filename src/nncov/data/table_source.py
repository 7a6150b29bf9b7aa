"""Serve a table as inputs: choose the input columns and the label column, and give the rows in batches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.data.batch import Batch
from nncov.data.cells import parse_integer, typed_column
from nncov.data.classes import Classes
from nncov.data.labels import Labels, labels_from_array, labels_from_names
from nncov.data.records import RESERVED_PREFIX, Records
from nncov.data.source import ReadOptions, Source, chunks
from nncov.data.table import LABEL_COLUMN_NAMES, TEXT_COLUMN_NAMES, DataTable, normalise_column_name
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option

# Texts are sorted by length within a chunk, so a large chunk saves padding.
CHUNK_RECORDS = 512
_SAMPLE_ROWS = 200


class TableSource(Source):
    """This source gives the texts or rows of a table. `labels`, if given, replace those in the table."""

    def __init__(self, table: DataTable, options: ReadOptions, labels: np.ndarray | None = None) -> None:
        super().__init__(table.name, len(table.lines))
        if not table.lines:
            raise NncovError(f"{table.name} has no rows of data. Give at least one input.")
        label_column = _choose_label_column(table, options)
        self._records = _read_records(table, label_column, options)
        self._skipped_rows = self._find_incomplete_rows(table, options)
        self._labels = Labels(None) if label_column is None else _read_labels(table, label_column, options)
        if labels is not None:
            self._labels = labels_from_array(
                labels, len(table.lines), table.name, options.classes, options.model_classes
            )
        self.guessed_classes = self._labels.guessed_classes
        self.columns = None if self._records.is_text else list(self._records.columns)
        self.warnings += map(ResultWarning.of, table.warnings)
        self.assumptions += table.assumptions
        unlabelled = 0 if self._labels.values is None else int((self._labels.values < 0).sum())
        if unlabelled:
            message = f"{table.name} has {format_count(unlabelled, 'row')} without a label."
            self.warnings.append(ResultWarning("unlabelled-rows", message))

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for chunk in chunks(self.clip(rows), max(CHUNK_RECORDS, size or 0)):
            kept_rows = [row for row in chunk if row not in self._skipped_rows]
            if kept_rows:
                batch = Batch.of_records(self._records.take(kept_rows), torch.tensor(kept_rows))
                yield self._labels.attach(batch, kept_rows)

    def _find_incomplete_rows(self, table: DataTable, options: ReadOptions) -> set[int]:
        """Return the rows to skip because an input cell is empty, or raise an error if none may be skipped."""
        records = self._records
        if options.takes_missing_values and not records.is_text:
            return set()
        incomplete = [row for row, values in enumerate(records.rows) if None in values]
        if not incomplete:
            return set()
        if not options.skip_unreadable:
            column = records.columns[records.rows[incomplete[0]].index(None)]
            more = f", as in {len(incomplete) - 1:,} more" if len(incomplete) > 1 else ""
            raise NncovError(
                f"{table.where(incomplete[0])}: {column} has no value{more}. "
                f"Fill it in, or pass {option('skip_unreadable', True)}."
            )
        lines = format_list((table.lines[row] for row in incomplete), 20)
        message = f"Skipped {format_count(len(incomplete), 'row')} of {table.name} with an empty cell: {lines}."
        self.warnings.append(ResultWarning("incomplete-rows-skipped", message))
        return set(incomplete)


def _read_records(table: DataTable, label_column: str | None, options: ReadOptions) -> Records:
    """Choose the input columns, and read them as texts or as typed values."""
    candidates = [name for name in table.columns if name != label_column and not name.startswith(RESERVED_PREFIX)]
    is_text = bool(options.text) or table.is_plain or (options.takes_text and not options.columns)
    if is_text:
        names = _choose_text_columns(table, candidates, options)
    elif options.columns:
        names = [_find_column(table, name, "columns") for name in options.columns]
    else:
        names = candidates
    if label_column in names or not names:
        raise UsageError(
            f"{table.name} needs inputs in other columns than the label's. It has: {_list_columns(table)}."
        )
    if is_text:
        columns = [_read_texts(table, name) for name in names]
    else:
        columns = [typed_column(table, name, may_mix=options.takes_missing_values) for name in names]
    return Records(tuple(names), list(zip(*columns, strict=True)), is_text, label_column or "label")


def _list_columns(table: DataTable) -> str:
    return format_list((name[:40] for name in table.columns), 30)


def _find_column(table: DataTable, name: str, option_name: str) -> str:
    """Return the one column that the user meant by `name` in the option `option_name`."""
    matches = table.match_columns(name)
    if len(matches) != 1:
        problem = f"several columns like '{name}'" if matches else f"no column '{name}'"
        raise NncovError(f"{table.name} has {problem}. Give {option(option_name)} one of: {_list_columns(table)}.")
    return matches[0]


def _choose_label_column(table: DataTable, options: ReadOptions) -> str | None:
    """Return the column that the user named, or else the one with a usual name for labels, if there is one."""
    if options.label is not None:
        if table.is_plain or options.label.lower() == "none":
            return None
        return _find_column(table, options.label, "label")
    input_names = set(map(normalise_column_name, (*options.columns, *options.text)))
    usual_names = set(LABEL_COLUMN_NAMES) - input_names
    matches = [name for name in table.columns if normalise_column_name(name) in usual_names]
    if len(matches) > 1:
        raise NncovError(
            f"The labels of {table.name} could be in {format_list(matches)}. "
            f"Give {option('label')} one of: {_list_columns(table)}."
        )
    return matches[0] if matches else None


def _choose_text_columns(table: DataTable, candidates: list[str], options: ReadOptions) -> list[str]:
    """Return the columns that the user named, or the one with a usual name for text, or the only one with words."""
    if len(options.text) > 2:
        raise UsageError(f"{option('text')} takes one column, or two for pairs of texts.")
    if options.text and not table.is_plain:
        return [_find_column(table, name, "text") for name in options.text]
    matches = [name for name in candidates if normalise_column_name(name) in TEXT_COLUMN_NAMES]
    if not matches:
        matches = [name for name in candidates if any(map(_has_letters, table.columns[name][:_SAMPLE_ROWS]))]
    if len(matches) != 1:
        raise NncovError(
            f"Cannot tell which column of {table.name} holds the text. "
            f"Give {option('text')} one of: {_list_columns(table)}."
        )
    return matches


def _has_letters(cell: Any) -> bool:
    return isinstance(cell, str) and any(map(str.isalpha, cell))


def _read_texts(table: DataTable, name: str) -> list[str | None]:
    """Return a column as strings, with None for a blank cell."""
    cells = table.columns[name]
    row = next((row for row, cell in enumerate(cells) if isinstance(cell, list | dict)), None)
    if row is not None:
        raise NncovError(
            f"{table.where(row)}: {name} holds a {type(cells[row]).__name__}. Give {option('text')} a column of text."
        )
    return [None if cell is None or not str(cell).strip() else str(cell) for cell in cells]


def _read_labels(table: DataTable, name: str, options: ReadOptions) -> Labels:
    """Read a column of class names, class indices, truth values or regression targets."""
    cells = typed_column(table, name)
    if all(cell is None for cell in cells):
        return Labels(None)
    if any(isinstance(cell, list | dict) for cell in cells):
        return Labels(None, has_other_targets=True)
    infinite_row = next((row for row, cell in enumerate(cells) if cell in (math.inf, -math.inf)), None)
    if infinite_row is not None:
        raise NncovError(f"{table.where(infinite_row)}: {name} is infinite. Correct it, or leave it empty.")
    has_text = any(isinstance(cell, str) for cell in cells)
    if not has_text and any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
        return labels_from_array(np.array(cells, dtype=float), len(cells), table.name, None)

    label_names = [_spell_label(cell) for cell in cells]
    truth_values = {"true": "1", "false": "0", "": ""}
    if all(label.lower() in truth_values for label in label_names):
        label_names = [truth_values[label.lower()] for label in label_names]
    if options.model_classes and not options.classes:
        _check_model_knows_labels(table, label_names, options.model_classes)
    labels = labels_from_names(label_names, table.name, options.classes, options.model_classes)
    # Integers may still turn out to be a regression's targets.
    return labels if has_text else replace(labels, targets=np.array(cells, dtype=float))


def _spell_label(cell: Any) -> str:
    if cell is None:
        return ""
    return str(int(cell) if isinstance(cell, bool) else cell)


def _check_model_knows_labels(table: DataTable, label_names: list[str], model_classes: Classes) -> None:
    """Raise an error at the first label that is neither a name nor an index of the model's classes."""
    for row, label in enumerate(label_names):
        if not label or model_classes.index(label) is not None:
            continue
        index = parse_integer(label)
        if index is None or index >= len(model_classes.names):
            raise NncovError(
                f"{table.where(row)} has the label '{label}', and the model has "
                f"{format_list(model_classes.names.values(), 8)}. "
                f"Correct it, or map your names to indices with {option('classes')}."
            )
