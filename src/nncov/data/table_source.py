"""Serve a table as inputs: choose the input columns and the label column, and give the rows in batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.data.batch import Batch
from nncov.data.cells import parse_integer, typed_column
from nncov.data.chats import Chat
from nncov.data.class_mapper import infer_class_values
from nncov.data.classes import Classes
from nncov.data.label_columns import merge_label_columns, unread_labels_warning
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import LabelKind, Labels, labels_from_names, read_labels
from nncov.data.prompts import read_prompts
from nncov.data.records import RESERVED_PREFIX, Records
from nncov.data.source import ReadOptions, Source, chunks
from nncov.data.table import LABEL_COLUMN_NAMES, TEXT_COLUMN_NAMES, DataTable, normalise_column_name
from nncov.data.tagged_table import has_word_lists, read_sentences
from nncov.data.targets import keep_targets
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option
from nncov.results import Assumption

# Texts are sorted by length within a chunk, so a large chunk saves padding.
CHUNK_RECORDS = 512
_SAMPLE_ROWS = 200
_COUNTER_COLUMN_NAMES = ("", "id", "idx", "index")


class TableSource(Source):
    """This source gives the texts or rows of a table. Labels in the options replace those in the table."""

    def __init__(self, table: DataTable, options: ReadOptions) -> None:
        super().__init__(table.name, len(table.lines))
        if not table.lines:
            raise NncovError(f"{table.name} has no rows of data. Give at least one input.")
        if options.task == "generation":
            table, options = read_prompts(table, options)
        elif options.task == "tokens" or has_word_lists(table, options):
            table, options = read_sentences(table, options)
            self.length = self.estimate = len(table.lines)  # Rows of single words have been joined.
        else:
            table = merge_label_columns(table, options)
        label_column = _choose_label_column(table, options)
        self._records = _read_records(table, label_column, options)
        self._skipped_rows = self._find_incomplete_rows(table, options)
        if options.labels is not None:
            self.labels = read_separate_labels(options, len(table.lines), table.name)
        elif label_column is not None:
            self.labels = _read_labels(table, label_column, options)
        else:
            self._warn_of_unread_columns(table, options)
        self.columns = None if self._records.is_text else list(self._records.columns)
        self.warnings += map(ResultWarning.of, table.warnings)
        self.assumptions += table.assumptions
        self.assumptions += _list_column_guesses(table, label_column, self._records, options)
        unlabelled = _count_unlabelled(self.labels)
        if unlabelled:
            message = f"{table.name} has {format_count(unlabelled, 'row')} without a label."
            self.warnings.append(ResultWarning("unlabelled-rows", message))

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for chunk in chunks(self.clip(rows), max(CHUNK_RECORDS, size or 0)):
            kept_rows = [row for row in chunk if row not in self._skipped_rows]
            if kept_rows:
                batch = Batch.of_records(self._records.take(kept_rows), torch.tensor(kept_rows))
                yield self.labels.attach(batch, kept_rows)

    def order_columns(self, titles: Sequence[str]) -> None:
        if self.columns is None:
            return
        ranks = {title: rank for rank, title in enumerate(titles)}
        keys = column_keys(self.columns)
        order = sorted(range(len(keys)), key=lambda position: ranks.get(keys[position], len(ranks)))
        if order != sorted(order):
            self.columns = [self.columns[position] for position in order]
            rows = [tuple(row[position] for position in order) for row in self._records.rows]
            self._records = replace(self._records, columns=tuple(self.columns), rows=rows)
            message = f"The columns of {self.name} are matched by their titles with those of the other data."
            self.assumptions.append(Assumption("columns", message, "columns"))

    def _warn_of_unread_columns(self, table: DataTable, options: ReadOptions) -> None:
        """Warn if a table is read without labels, although a column that is no input may hold them."""
        if options.label is not None or options.role != "test":
            return
        unread = [
            name
            for name in table.columns
            if name not in self._records.columns
            and not name.startswith(RESERVED_PREFIX)
            and normalise_column_name(name) not in _COUNTER_COLUMN_NAMES
        ]
        if unread:
            self.warnings.append(unread_labels_warning(table.name, unread))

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


def column_keys(titles: Sequence[str]) -> list[str]:
    """Spell column titles so that case and punctuation do not count when tables are compared. Profiles keep these."""
    return [normalise_column_name(title) or title for title in titles]


def _count_unlabelled(labels: Labels) -> int:
    """Count the rows without a label. Beside only 1, the label -1 is the other class."""
    if labels.values is None:
        return sum(target is None for target in labels.targets) if isinstance(labels.targets, list) else 0
    unlabelled = labels.values < 0
    if labels.distinct_values() == {-1, 1}:
        unlabelled &= labels.values != -1
    return int(unlabelled.sum())


def _list_column_guesses(
    table: DataTable, label_column: str | None, records: Records, options: ReadOptions
) -> Iterator[Assumption]:
    """Yield the choices of columns that neither the user nor a plain title made."""
    is_label_guessed = options.label is None and options.labels is None
    if is_label_guessed and label_column and normalise_column_name(label_column) not in ("label", "labels"):
        yield Assumption("label-column", f"The column '{label_column}' holds the labels.", "label")
    if records.is_text and not options.text:
        others = [name for name in table.columns if name not in (label_column, *records.columns)]
        has_other_texts = any(any(map(_has_letters, table.columns[name][:_SAMPLE_ROWS])) for name in others)
        if has_other_texts or normalise_column_name(records.columns[0]) not in TEXT_COLUMN_NAMES:
            yield Assumption("text-column", f"The column '{records.columns[0]}' holds the text.", "text")


def _read_records(table: DataTable, label_column: str | None, options: ReadOptions) -> Records:
    """Choose the input columns, and read them as texts or as typed values."""
    candidates = [name for name in table.columns if name != label_column and not name.startswith(RESERVED_PREFIX)]
    is_text = bool(options.text) or table.is_plain or (options.takes_text and not options.columns)
    if is_text:
        names = _choose_text_columns(table, candidates, options)
    elif options.columns:
        names = [table.find_column(name, "columns") for name in options.columns]
    else:
        names = candidates
    if label_column in names or not names:
        raise UsageError(
            f"{table.name} needs inputs in other columns than the label's. It has: {table.list_columns()}."
        )
    if is_text:
        columns = [_read_texts(table, name) for name in names]
    else:
        columns = [typed_column(table, name, may_mix=options.takes_missing_values) for name in names]
        if not options.takes_missing_values:  # The user's encoder gets the cells as they are written.
            columns = [_parse_booleans(column) for column in columns]
    return Records(tuple(names), list(zip(*columns, strict=True)), is_text, label_column or "label")


def _parse_booleans(cells: list[Any]) -> list[Any]:
    """Read a column of only "True" and "False", as pandas writes its dummy columns. Return any other unchanged."""
    if all(cell is None or (isinstance(cell, str) and cell.lower() in ("true", "false")) for cell in cells):
        return [None if cell is None else cell.lower() == "true" for cell in cells]
    return cells


def _choose_label_column(table: DataTable, options: ReadOptions) -> str | None:
    """Return the column that the user named, or else the one with a usual name for labels, if there is one."""
    if options.label is not None:
        if table.is_plain or options.label.lower() == "none":
            return None
        return table.find_column(options.label, "label")
    input_names = set(map(normalise_column_name, (*options.columns, *options.text)))
    usual_names = set(LABEL_COLUMN_NAMES) - input_names
    matches = [name for name in table.columns if normalise_column_name(name) in usual_names]
    if len(matches) > 1:
        raise NncovError(
            f"The labels of {table.name} could be in {format_list(matches)}. "
            f"Give {option('label')} one of: {table.list_columns()}."
        )
    return matches[0] if matches else None


def _choose_text_columns(table: DataTable, candidates: list[str], options: ReadOptions) -> list[str]:
    """Return the columns that the user named, or the one with a usual name for text, or the only one with words."""
    if len(options.text) > 2:
        raise UsageError(f"{option('text')} takes one column, or two for pairs of texts.")
    if options.text and not table.is_plain:
        return [table.find_column(name, "text") for name in options.text]
    matches = [name for name in candidates if normalise_column_name(name) in TEXT_COLUMN_NAMES]
    if not matches:
        matches = [name for name in candidates if any(map(_has_letters, table.columns[name][:_SAMPLE_ROWS]))]
    if len(matches) != 1:
        raise NncovError(
            f"Cannot tell which column of {table.name} holds the text. "
            f"Give {option('text')} one of: {table.list_columns()}."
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
    texts = [cell if cell is None or isinstance(cell, Chat) else str(cell) for cell in cells]
    return [text if text and text.strip() else None for text in texts]


def _read_labels(table: DataTable, name: str, options: ReadOptions) -> Labels:
    """Read a column of class names, class indices, truth values or regression targets."""
    if options.keeps_targets:
        written = [None if isinstance(cell, str) and not cell.strip() else cell for cell in table.columns[name]]
        if options.types_labels and not any(isinstance(cell, dict) for cell in written):
            written = typed_column(table, name)
        return keep_targets(written, len(written), table.name)
    cells = typed_column(table, name)
    if all(cell is None for cell in cells):
        return Labels(None)
    if any(isinstance(cell, list | dict) for cell in cells):
        return _read_label_rows(cells, table.name, options)
    infinite_row = next((row for row, cell in enumerate(cells) if cell in (math.inf, -math.inf)), None)
    if infinite_row is not None:
        raise NncovError(f"{table.where(infinite_row)}: {name} is infinite. Correct it, or leave it empty.")
    has_text = any(isinstance(cell, str) for cell in cells)
    if not has_text and any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
        return read_labels(np.array(cells, dtype=float), len(cells), table.name)

    label_names = [_spell_label(cell) for cell in cells]
    are_booleans = all(label.lower() in ("true", "false", "") for label in label_names)
    if are_booleans:
        label_names = [{"true": "1", "false": "0", "": ""}[label.lower()] for label in label_names]
    categories = table.categories.get(name, [])
    labels = labels_from_names(label_names, table.name, categories)
    if are_booleans:
        labels.kind = LabelKind.BOOLEANS
    elif labels.kind is LabelKind.NUMERALS and f"{RESERVED_PREFIX}source" in table.columns:
        labels.kind = LabelKind.INDICES  # nncov wrote this table.
    elif labels.kind is LabelKind.NUMERALS and any(parse_integer(category) is None for category in categories):
        labels.kind = LabelKind.CODES
        labels.names = categories
    if options.model_classes and not options.classes:
        _check_model_knows_labels(table, label_names, labels, options.model_classes)
    # Integers may still turn out to be a regression's targets.
    return labels if has_text else replace(labels, targets=np.array(cells, dtype=float))


def _read_label_rows(cells: list[Any], origin: str, options: ReadOptions) -> Labels:
    """Read a column of lists, which are labels if each has one number for every class."""
    are_numbers = all(isinstance(cell, list) and all(isinstance(x, int | float) for x in cell) for cell in cells)
    if are_numbers and len(set(map(len, cells))) == 1 and len(cells[0]) > 1:
        return read_labels(cells, len(cells), origin, options.is_classifier)
    return keep_targets(cells, len(cells), origin)


def _spell_label(cell: Any) -> str:
    if cell is None:
        return ""
    return str(cell)


def _check_model_knows_labels(table: DataTable, label_names: list[str], labels: Labels, model_classes: Classes) -> None:
    """Raise an error at the first label that is neither a name nor an index of the model's classes."""
    numbers = labels.distinct_values() if labels.kind is LabelKind.NUMERALS else set()
    if infer_class_values(numbers, lambda: len(model_classes.names)):
        return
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
