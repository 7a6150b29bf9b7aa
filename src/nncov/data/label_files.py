"""Read labels that are kept in a file of their own, either in the inputs' order or by image file name."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from nncov.data.formats.registry import find_array_format
from nncov.data.grid import read_lookup_rows
from nncov.data.images import is_image_name
from nncov.data.labels import Labels, read_labels
from nncov.data.source import ReadOptions
from nncov.data.table import LABEL_COLUMN_NAMES, TableOptions, normalise_column_name
from nncov.data.targets import keep_targets
from nncov.errors import NncovError, format_list
from nncov.io.files import first_bytes

_IMAGE_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "category", "classname", "classid", "labelid")
_FILE_COLUMN_NAMES = ("file", "filename", "path", "filepath", "image", "imagename", "imageid", "img", "id", "name")
_HEADER_CANDIDATES = 20
_SAMPLE_ROWS = 1000


def read_separate_labels(options: ReadOptions, inputs: int, data_name: str) -> Labels:
    """Read the labels that the user gave apart from the data `data_name`, in a file or in memory."""
    if options.keeps_targets:
        if not isinstance(options.labels, Path):
            return keep_targets(options.labels, inputs, data_name)
        y = read_label_array(options.labels, options.table)
        cells = [cell or None for cell in y.tolist()] if y.dtype.kind == "U" and y.ndim == 1 else y
        return keep_targets(cells, inputs, str(options.labels))
    if isinstance(options.labels, Path):
        y = read_label_array(options.labels, options.table)
        return read_labels(y, inputs, str(options.labels), options.is_classifier)
    return read_labels(options.labels, inputs, data_name, options.is_classifier)


def read_label_array(path: Path, options: TableOptions) -> np.ndarray:
    """Read one label for each input, in order, from an array file or from a column of delimited text."""
    array_format = find_array_format(first_bytes(path))
    if array_format is not None and array_format.find_label_file is not None:
        return array_format.read(path, "test").inputs.load_labels()
    rows = list(read_lookup_rows(path, options).values())
    for header_row, header in enumerate(rows[:_HEADER_CANDIDATES]):
        for column, name in enumerate(header):
            if normalise_column_name(name) in LABEL_COLUMN_NAMES:
                return np.array([row[column] for row in rows[header_row + 1 :]], dtype=str)
    if len(rows[0]) > 1:
        raise NncovError(f"{path} has several columns. Give the one with the labels the title 'label'.")
    return np.array([row[0] for row in rows], dtype=str)


def read_image_labels(path: Path, image_files: Sequence[str], options: TableOptions) -> dict[str, str]:
    """Read a table of file names and labels, and return the label of each of `image_files` that it lists."""
    rows = read_lookup_rows(path, options)
    first_row = next(iter(rows.values()))
    header_line = next((line for line in list(rows)[:_HEADER_CANDIDATES] if _is_header(rows[line])), None)
    names = [""] * len(first_row)
    if header_line is not None:
        header = rows[header_line]
        names = [normalise_column_name(cell) for cell in header]
        rows = {line: row for line, row in rows.items() if line > header_line and row != header}

    file_index = FileIndex(image_files)
    file_column = _choose_file_column(list(rows.values())[:_SAMPLE_ROWS], names, file_index)
    if file_column is None:
        raise NncovError(f"No column of {path} names images of the folder, such as {image_files[0]}. Check the table.")
    label_column = _choose_label_column(names, file_column)
    if label_column is None:
        raise NncovError(
            f"Cannot tell which column of {path} holds the labels: its first row is {format_list(first_row, 8)}. "
            "Give that column the title 'label'."
        )

    labels: dict[str, str] = {}
    last_line = max(rows)
    for line, row in rows.items():
        cell = row[file_column]
        label = row[label_column]
        matches = file_index.find(cell)
        if not matches and not is_image_name(cell):
            is_title_or_header = header_line is None and not labels
            is_footer = line == last_line and not (cell and label)
            if is_title_or_header or is_footer:
                continue
        if len(matches) != 1:
            problem = f"could be {format_list(sorted(matches), 2)}" if matches else "is not an image in the folder"
            raise NncovError(f"{path}, line {line}: '{cell}' {problem}. Correct or remove the row.")
        (file,) = matches
        if labels.setdefault(file, label) != label:
            raise NncovError(
                f"{path}, line {line}: {file} is labelled '{label}', and '{labels[file]}' above. Keep one."
            )
    return labels


class FileIndex:
    """This index finds a file by its path, name or stem, in any letter case and with either slash."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = set(files)
        self._files_by_key: dict[str, set[str]] = {}
        for file in files:
            path = PurePosixPath(_normalise_path(file))
            for key in (str(path), path.name, path.stem, str(path.with_suffix(""))):
                self._files_by_key.setdefault(key, set()).add(file)

    def find(self, cell: str) -> set[str]:
        """Return the files that a cell could mean. Leading folders are dropped until something matches."""
        if cell in self._files:
            return {cell}
        parts = _normalise_path(cell).split("/")
        for start in range(len(parts)):
            key = "/".join(parts[start:])
            if key in self._files_by_key:
                return self._files_by_key[key]
        return set()


def _choose_file_column(rows: list[list[str]], names: list[str], file_index: FileIndex) -> int | None:
    """Return the column that most likely names the images, or None if no cell names one."""
    named_columns = [names.index(name) for name in _FILE_COLUMN_NAMES if name in names]
    matching_cells = [[row[column] for row in rows if file_index.find(row[column])] for column in range(len(names))]

    def evidence(column: int) -> tuple[int, ...]:
        # Beside files called 0.png, 1.png and so on, a row counter and the labels match files too.
        cells = matching_cells[column]
        with_suffix = sum(map(is_image_name, cells))
        is_label_column = names[column] in _IMAGE_LABEL_NAMES
        return bool(cells), with_suffix, not is_label_column, column in named_columns, len(set(cells))

    best_column = max([*named_columns, *range(len(names))], key=evidence)
    return best_column if matching_cells[best_column] else None


def _choose_label_column(names: list[str], file_column: int) -> int | None:
    """Return the column with a usual name for labels, or else the only one beside the file names."""
    for name in _IMAGE_LABEL_NAMES:
        if name in names and names.index(name) != file_column:
            return names.index(name)
    other_columns = [column for column in range(len(names)) if column != file_column]
    return other_columns[0] if len(other_columns) == 1 else None


def _is_header(row: list[str]) -> bool:
    names = {normalise_column_name(cell) for cell in row} - {""}
    return len(names) > 1 and not names.isdisjoint(_IMAGE_LABEL_NAMES) and not any(map(is_image_name, row))


def _normalise_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").casefold()
