"""A sheet as a source: which columns are the inputs, and which the label."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.data.batch import Batch
from nncov.data.cells import typed_column
from nncov.data.labels import Labels, labels_from_array, labels_from_names
from nncov.data.records import Records
from nncov.data.sheets import TEXT_TITLES, Sheet
from nncov.data.source import ReadOptions, Source, chunks
from nncov.data.table import normalise_column_name, whole_number
from nncov.errors import NncovError, UsageError, format_count, format_list

# Texts are sorted by length within a chunk, so it is a large one.
CHUNK_RECORDS = 512
_LABEL_TITLES = ("label", "labels", "target", "class", "y")


class SheetSource(Source):
    def __init__(self, sheet: Sheet, options: ReadOptions, labels: np.ndarray | None = None) -> None:
        """`labels` take the place of the sheet's own."""
        super().__init__(sheet.name, len(sheet.lines))
        if not sheet.lines:
            raise NncovError(f"{sheet.name} has no rows of data. Give at least one input.")
        titles = [title for title in sheet.columns if not title.startswith("nncov_")]
        label = _label_column(sheet, titles, options)
        others = [title for title in titles if title != label]
        is_text = bool(options.text) or sheet.is_plain or (options.takes_text and not options.columns)
        chosen = (
            _text_columns(sheet, others, options)
            if is_text
            else [_column(sheet, t, "--columns") for t in options.columns] or others
        )
        if label in chosen or not chosen:
            raise UsageError(f"{sheet.name} needs inputs in other columns than the label's. It has: {_shown(sheet)}.")
        columns = [
            _texts(sheet, title) if is_text else typed_column(sheet, title, options.takes_gaps) for title in chosen
        ]
        self._records = Records(tuple(chosen), list(zip(*columns, strict=True)), is_text, label or "label")
        self._skipped = self._empty_rows(sheet, options)
        self._labels = Labels(None) if label is None else _labels(sheet, label, options)
        if labels is not None:
            self._labels = labels_from_array(
                labels, len(sheet.lines), sheet.name, options.classes, options.model_classes
            )
        self.guessed_classes, self.columns = self._labels.guessed, None if is_text else chosen
        self.warnings += sheet.warnings
        if self._labels.values is not None and (bare := int((self._labels.values < 0).sum())):
            self.warnings.append(f"{format_count(bare, 'row')} of {sheet.name} without a label.")

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        labels, targets = self._labels.values, self._labels.targets
        for part in chunks(self.clipped(rows), max(CHUNK_RECORDS, size or 0)):
            if at := [row for row in part if row not in self._skipped]:
                batch = Batch.of_records(self._records.take(at), torch.tensor(at))
                yield replace(
                    batch,
                    labels=None if labels is None else labels[at],
                    has_other_targets=self._labels.other_targets,
                    targets=None if targets is None else targets[at],
                )

    def _empty_rows(self, sheet: Sheet, options: ReadOptions) -> set[int]:
        """An empty cell of a table is for the user's encoder to deal with, if there is one."""
        records = self._records
        empty = (
            []
            if options.takes_gaps and not records.is_text
            else [at for at, row in enumerate(records.rows) if None in row]
        )
        if empty and not options.skip_unreadable:
            column, more = (
                records.columns[records.rows[empty[0]].index(None)],
                f", as in {len(empty) - 1:,} more" * (len(empty) > 1),
            )
            raise NncovError(
                f"{sheet.where(empty[0])}: {column} has no value{more}. Fill it in, or pass --skip-unreadable."
            )
        if empty:
            lines = format_list((sheet.lines[row] for row in empty), 20)
            self.warnings.append(
                f"Skipped {format_count(len(empty), 'row')} of {sheet.name} with an empty cell: {lines}."
            )
        return set(empty)


def _shown(sheet: Sheet) -> str:
    return format_list((title[:40] for title in sheet.columns), 30)


def _column(sheet: Sheet, wanted: str, flag: str) -> str:
    found = (
        [wanted]
        if wanted in sheet.columns
        else [t for t in sheet.columns if normalise_column_name(t) == normalise_column_name(wanted)]
    )
    if len(found) != 1:
        problem = f"several columns like '{wanted}'" if found else f"no column '{wanted}'"
        raise NncovError(f"{sheet.name} has {problem}. Give {flag} one of: {_shown(sheet)}.")
    return found[0]


def _label_column(sheet: Sheet, titles: list[str], options: ReadOptions) -> str | None:
    if options.label is not None:
        return None if sheet.is_plain or options.label.lower() == "none" else _column(sheet, options.label, "--label")
    inputs = set(map(normalise_column_name, (*options.columns, *options.text)))
    found = [
        title
        for title in titles
        if normalise_column_name(title) in _LABEL_TITLES and normalise_column_name(title) not in inputs
    ]
    if len(found) > 1:
        raise NncovError(
            f"The labels of {sheet.name} could be in {format_list(found)}. Give --label one of: {_shown(sheet)}."
        )
    return found[0] if found else None


def _text_columns(sheet: Sheet, titles: list[str], options: ReadOptions) -> list[str]:
    if len(options.text) > 2:
        raise UsageError("--text takes one column, or two for pairs of texts.")
    if options.text and not sheet.is_plain:
        return [_column(sheet, title, "--text") for title in options.text]
    worded = [t for t in titles if any(isinstance(c, str) and any(map(str.isalpha, c)) for c in sheet.columns[t][:200])]
    found = [title for title in titles if normalise_column_name(title) in TEXT_TITLES] or worded
    if len(found) != 1:
        raise NncovError(
            f"Cannot tell which column of {sheet.name} holds the text. Give --text one of: {_shown(sheet)}."
        )
    return found


def _texts(sheet: Sheet, title: str) -> list[str | None]:
    cells = sheet.columns[title]
    if odd := [row for row, cell in enumerate(cells) if isinstance(cell, list | dict)]:
        raise NncovError(
            f"{sheet.where(odd[0])}: {title} holds a {type(cells[odd[0]]).__name__}. Give --text a column of text."
        )
    return [None if cell is None or not str(cell).strip() else str(cell) for cell in cells]


def _labels(sheet: Sheet, title: str, options: ReadOptions) -> Labels:
    cells: list[Any] = typed_column(sheet, title)
    if all(cell is None for cell in cells):
        return Labels(None)
    if any(isinstance(cell, list | dict) for cell in cells):
        return Labels(None, other_targets=True)
    if endless := [row for row, cell in enumerate(cells) if cell in (math.inf, -math.inf)]:
        raise NncovError(f"{sheet.where(endless[0])}: {title} is infinite. Correct it, or leave it empty.")
    names = ["" if cell is None else str(int(cell) if isinstance(cell, bool) else cell) for cell in cells]
    if {name.lower() for name in names} <= {"true", "false", ""}:
        names = [{"true": "1", "false": "0"}.get(name.lower(), "") for name in names]
    elif any(isinstance(cell, float) and not cell.is_integer() for cell in cells) and str not in map(type, cells):
        return labels_from_array(np.array(cells, dtype=float), len(cells), sheet.name, None)
    if (known := options.model_classes) and not options.classes:
        for row, name in enumerate(names):
            number = whole_number(name)
            if name and known.index(name) is None and (number is None or number >= len(known.names)):
                raise NncovError(
                    f"{sheet.where(row)} has the label '{name}', and the model has {format_list(known.names.values(), 8)}. "
                    "Correct it, or map your names to indices with --classes FILE."
                )
    labels = labels_from_names(names, sheet.name, options.classes, options.model_classes)
    # Whole numbers may yet be a regression's targets.
    return labels if str in map(type, cells) else replace(labels, targets=np.array(cells, dtype=float))
