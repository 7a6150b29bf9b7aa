"""Read what the user knows about each test input, and match it with the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.cells import parse_integer, typed_column
from nncov.data.formats.audio_folder import AudioFolderSource
from nncov.data.formats.hugging_face import (
    is_hugging_face_data,
    is_saved_dataset,
    load_saved_dataset,
    read_named_columns,
)
from nncov.data.formats.registry import TABLE_FORMATS, read_table_file
from nncov.data.images import is_image_name
from nncov.data.label_files import FileIndex
from nncov.data.properties import format_cell, make_column
from nncov.data.table import DataTable, TableOptions, normalise_column_name, table_from_frame
from nncov.data.waveforms import is_audio_name
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, option

_FILE_COLUMNS = ("file", "filename", "path", "filepath", "image", "imagename", "imagepath", "img")
_INDEX_COLUMNS = ("index", "idx", "row")
_ID_COLUMNS = ("id", "imageid", "name")
_NO_ROW = -1


@dataclass(frozen=True, eq=False)
class Metadata:
    """These columns have a value for each input: floats with NaN, or strings with None, where it has no value."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: tuple[ResultWarning, ...] = ()


@dataclass(frozen=True)
class _Key:
    """A key is a column of the metadata, with the positions of the inputs that each of its cells stands for."""

    column: str
    inputs_by_row: list[list[int]]


def load_metadata(
    metadata: Any,
    index: np.ndarray,
    names: Sequence[str | None] | None,
    table_options: TableOptions | None = None,
    test: Any = None,
) -> Metadata:
    """Read a table of metadata, and match its rows with the inputs by name, by id, by index, or else row for row.

    Args:
        metadata: The path of a table, or a DataFrame.
        index: The position of each input in the test data.
        names: The file name or the text of each input, if they have any.
        table_options: How the files are laid out.
        test: The test data as the user gave it. If it has a column "id", that is matched with the metadata's.

    Returns:
        The columns other than the key, with a warning if some inputs, or all, have no row.
    """
    table = _read_table(metadata, replace(table_options or TableOptions(), holds_inputs=False))
    if table is None:
        raise UsageError(f"{option('metadata')} takes a file or a DataFrame, not a {type(metadata).__name__}.")
    key = _match_names(table, names) or _match_ids(table, index, test, table_options) or _match_indices(table, index)
    if key is None:
        rows, warnings = _match_row_for_row(table, index)
    else:
        rows, warnings = _match_by_key(table, key, index, names)
    columns = {name: _select_cells(table, name, rows) for name in table.columns if key is None or name != key.column}
    return Metadata(columns, (*map(ResultWarning.of, table.warnings), *warnings))


def read_other_columns(
    test: Any, index: np.ndarray, wanted: Sequence[str], table_options: TableOptions | None = None
) -> Metadata:
    """Read the `wanted` columns from the test data itself: from its table, or from the dicts of a Dataset.

    A column that the data does not have is left out.
    """
    if not wanted:
        return Metadata()
    if isinstance(test, str | Path) and is_saved_dataset(Path(test)):
        test = load_saved_dataset(Path(test))
    if is_hugging_face_data(test):
        table: DataTable | None = read_named_columns(test, int(index.max(initial=0)) + 1, wanted)
    else:
        table = _read_test_table(test, table_options)
    rows = index
    if table is None:
        table = _read_dataset_entries(test, index, wanted)
        rows = np.arange(len(index))
    names = [column for name in wanted for column in table.match_columns(name)]
    return Metadata({name: _select_cells(table, name, rows) for name in names})


def read_clip_columns(folders: Sequence[AudioFolderSource], index: np.ndarray) -> Metadata:
    """Return the columns, other than the file names, that the tables of some folders of audio all have."""
    tables = [folder.table for folder in folders if folder.table is not None]
    if not tables or len(tables) < len(folders):
        return Metadata()
    columns = {}
    for name in tables[0].data.columns:
        if name == tables[0].file_column or not all(name in table.data.columns for table in tables):
            continue
        cells = []
        for folder, table in zip(folders, tables, strict=True):
            rows = np.array([table.rows_by_file.get(file, _NO_ROW) for file in folder.files])
            selected = _select_cells(table.data, name, rows).tolist()
            cells += [None if format_cell(cell) is None else cell for cell in selected]
        columns[name] = make_column(cells)[index]
    return Metadata(columns)


def _read_table(source: Any, options: TableOptions | None) -> DataTable | None:
    """Read a file or a DataFrame. Anything else gives None."""
    if isinstance(source, str | Path):
        if not Path(source).is_file():
            raise NncovError(f"There is no file {source}. Give {option('metadata')} the path of a table.")
        return read_table_file(Path(source), [], options)
    if not hasattr(source, "iloc") or not hasattr(source, "columns"):
        return None
    has_key_as_index = source.index.name is not None or source.index.dtype.kind == "O"
    if has_key_as_index and (source.index.name or "name") not in source.columns:
        source = source.rename_axis(source.index.name or "name").reset_index()
    return table_from_frame(source, "The metadata")


def _read_test_table(test: Any, options: TableOptions | None) -> DataTable | None:
    """Read the test data as one table, if it is a table file, a list of them, or a DataFrame with or without labels."""
    if isinstance(test, tuple) and len(test) == 2 and hasattr(test[0], "columns"):
        test = test[0]
    if hasattr(test, "columns"):
        return _read_table(test, options)
    paths = test if isinstance(test, list | tuple) else [test]
    if not paths or not all(map(_is_table_file, paths)):
        return None
    tables = [read_table_file(Path(path), [], options) for path in paths]
    if len(tables) == 1:
        return tables[0]
    shared_names = [name for name in tables[0].columns if all(name in table.columns for table in tables)]
    columns = {name: [cell for table in tables for cell in table.columns[name]] for name in shared_names}
    return DataTable(tables[0].name, columns, [line for table in tables for line in table.lines], tables[0].separator)


def _is_table_file(path: Any) -> bool:
    return isinstance(path, str | Path) and Path(path).suffix.lower() in TABLE_FORMATS and Path(path).is_file()


def _read_dataset_entries(dataset: Any, index: np.ndarray, wanted: Sequence[str]) -> DataTable:
    """Make a table of the `wanted` entries in a Dataset's dicts, with a row for each input."""
    table = DataTable("The test data", {}, list(range(1, len(index) + 1)))
    if not len(index) or not hasattr(dataset, "__getitem__") or isinstance(dataset, str | tuple):
        return table
    wanted_names = set(map(normalise_column_name, wanted))

    def read_entries(position: int) -> dict[str, Any]:
        if isinstance(dataset, Mapping):
            return {name: values[position] for name, values in dataset.items()}
        item = dataset[position]
        parts = item if isinstance(item, tuple | list) else [item]
        return {name: value for part in parts if isinstance(part, Mapping) for name, value in part.items()}

    try:
        names = [name for name in read_entries(int(index[0])) if normalise_column_name(str(name)) in wanted_names]
    except NotImplementedError:  # An IterableDataset inherits a __getitem__ that does not work.
        return table
    if names:
        for entries in map(read_entries, index.tolist()):
            for name in names:
                value: Any = entries.get(name)
                table.columns.setdefault(str(name), []).append(value.tolist() if hasattr(value, "tolist") else value)
    return table


def _select_cells(table: DataTable, name: str, rows: np.ndarray) -> np.ndarray:
    """Return a column's cells in these rows. A row that the table does not have gives a missing value."""
    try:
        cells = typed_column(table, name, may_mix=True)
    except NncovError:  # Numbers whose decimal mark is in doubt still form groups as text.
        cells = table.columns[name]
    return make_column([cells[row] if 0 <= row < len(cells) else None for row in rows.tolist()])


def _find_columns(table: DataTable, usual_names: Sequence[str]) -> list[str]:
    return [name for name in table.columns if normalise_column_name(name) in usual_names]


def _is_file_name(name: str) -> bool:
    return is_image_name(name) or is_audio_name(name)


def _find_file_columns(table: DataTable) -> list[str]:
    """Return the columns whose title or first cell shows that they name files."""
    with_files = [name for name, cells in table.columns.items() if cells and _is_file_name(str(cells[0]))]
    return list(dict.fromkeys(_find_columns(table, _FILE_COLUMNS) + with_files))


def _match_names(table: DataTable, names: Sequence[str | None] | None) -> _Key | None:
    """Find the column that names the inputs' files, or repeats their texts."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names or ()):
        if name is not None:
            positions.setdefault(name, []).append(position)
    if not positions:
        return None
    if not _is_file_name(next(iter(positions))):
        # Texts are a key only if all are there. Long ones are stored cut short, and would be left without a row.
        for column, cells in table.columns.items():
            if positions.keys() <= set(map(str, cells)) and len(positions) == len(names or ()):
                return _Key(column, [positions.get(str(cell), []) for cell in cells])
        return None

    file_index = FileIndex(list(positions))
    file_columns = _find_file_columns(table)
    best_key = None
    # A column of file names is the key even if nothing matches. An id is one only if it matches.
    most_matches = -1 if file_columns else 0
    for column in file_columns or _find_columns(table, _ID_COLUMNS):
        files_by_row = [file_index.find(format_cell(cell) or "") for cell in table.columns[column]]
        matches = sum(map(bool, files_by_row))
        if matches > most_matches:
            most_matches = matches
            best_key = _Key(column, [positions[min(files)] if len(files) == 1 else [] for files in files_by_row])
    return best_key


def _match_ids(table: DataTable, index: np.ndarray, test: Any, options: TableOptions | None) -> _Key | None:
    """Match by a column of ids that the test data has too."""
    for column in _find_columns(table, _ID_COLUMNS + _FILE_COLUMNS):
        for test_ids in read_other_columns(test, index, [column], options).columns.values():
            positions: dict[str | None, list[int]] = {}
            for position, test_id in enumerate(test_ids.tolist()):
                positions.setdefault(format_cell(test_id), []).append(position)
            positions.pop(None, None)
            ids = _select_cells(table, column, np.arange(len(table.lines))).tolist()
            return _Key(column, [positions.get(format_cell(cell), []) for cell in ids])
    return None


def _match_indices(table: DataTable, index: np.ndarray) -> _Key | None:
    """Match by a column that has the inputs' positions in the test data."""
    positions = {input_index: [position] for position, input_index in enumerate(index.tolist())}
    for column in _find_columns(table, _INDEX_COLUMNS) + _find_columns(table, ("id",)):
        numbers = [parse_integer(str(cell)) for cell in table.columns[column]]
        if None in numbers:
            continue
        counts_from_1 = len(numbers) == len(index) and set(numbers) == {number + 1 for number in positions}
        first = 1 if counts_from_1 else 0
        return _Key(column, [positions.get((number or 0) - first, []) for number in numbers])
    return None


def _match_by_key(
    table: DataTable, key: _Key, index: np.ndarray, names: Sequence[str | None] | None
) -> tuple[np.ndarray, list[ResultWarning]]:
    """Return the table's row for each input, and warnings on the inputs that have none or several."""
    rows = np.full(len(index), _NO_ROW)
    repeats = 0
    for row, positions in enumerate(key.inputs_by_row):
        for position in positions:
            if rows[position] == _NO_ROW:
                rows[position] = row
            else:
                repeats += 1
    warnings = []
    unmatched = np.flatnonzero(rows == _NO_ROW)
    if len(unmatched):
        example = f"the one with the index {index[unmatched[0]]}"
        if names and _is_file_name(names[unmatched[0]] or ""):
            example = str(names[unmatched[0]])
        if len(unmatched) == len(index):
            message = (
                f"{table.name} matches no input, and was not used: its column '{key.column}' names none of them, such "
                f"as {example}. Give {option('metadata')} a table with the inputs' file names, or their index from 0."
            )
            warnings.append(ResultWarning("metadata-matches-nothing", message))
        else:
            message = (
                f"{table.name} has no row for {len(unmatched):,} of the {len(index):,} inputs, such as {example}, by "
                f"its column '{key.column}'. Their values count as missing."
            )
            warnings.append(ResultWarning("metadata-incomplete", message))
    if repeats:
        message = (
            f"{table.name} has {format_count(repeats, 'row')} for an input that an earlier row names in the column "
            f"'{key.column}'. The first row of each input was used."
        )
        warnings.append(ResultWarning("metadata-rows-repeated", message))
    return rows, warnings


def _match_row_for_row(table: DataTable, index: np.ndarray) -> tuple[np.ndarray, list[ResultWarning]]:
    """Give each input the row at its own position, if the table is long enough."""
    inputs = int(index.max(initial=-1)) + 1
    sizes = f"{table.name} has {format_count(len(table.lines), 'row')} for {format_count(inputs, 'input')}"
    remedy = "Add a column 'index' with each input's position from 0, or for a folder a column 'file'."
    if len(table.lines) < inputs:
        message = f"{sizes} and no column that says which they are, so it matches no input and was not used. {remedy}"
        return np.full(len(index), _NO_ROW), [ResultWarning("metadata-matches-nothing", message)]
    if len(table.lines) > inputs or _find_file_columns(table):
        message = f"{sizes}, and no column that could be matched with them, so its rows were taken in order. {remedy}"
        return index, [ResultWarning("metadata-matched-by-order", message)]
    return index, []
