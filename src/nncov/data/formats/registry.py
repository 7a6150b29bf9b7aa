"""This is the list of the file formats that nncov reads.

To add a format, write its reader as one file in this package, and add a line below:

- A format of rows and columns goes into `TABLE_FORMATS`. Its reader returns a table, most easily through a
  DataFrame, as `parquet.py` does.
- A format of numeric arrays goes into `ARRAY_FORMATS`. Its reader says where the values lie in the file, as
  `idx.py` does, so that they can be streamed.

Data that is not a single file is recognised by `suite.open_source`. See `image_folder.py`, `findings_folder.py`
and `python.py` for those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nncov.data.formats import conll, delimited, idx, json_lines, npy, parquet, plain_text
from nncov.data.stored_array import ArrayFile
from nncov.data.table import DataTable, TableOptions

TableReader = Callable[[Path, list[str], TableOptions], DataTable]
"""Reads a file. The second argument has the column names that the user gave, which may help to find the header."""

TABLE_FORMATS: dict[str, TableReader] = {
    ".csv": delimited.read_delimited,
    ".tsv": delimited.read_delimited,
    ".tab": delimited.read_delimited,
    ".xlsx": delimited.read_delimited,
    ".xlsm": delimited.read_delimited,
    ".jsonl": json_lines.read_json_lines,
    ".ndjson": json_lines.read_json_lines,
    ".json": json_lines.read_json_lines,
    ".parquet": parquet.read_parquet,
    ".txt": plain_text.read_plain_text,
    **dict.fromkeys(conll.SUFFIXES, conll.read_conll),
}


@dataclass(frozen=True)
class ArrayFormat:
    """A format of numeric arrays is recognised by a file's first bytes, because IDX files have no fixed suffix."""

    name: str
    matches: Callable[[bytes], bool]
    read: Callable[[Path, str], ArrayFile]
    """Reads a file's headers. The second argument, 'test' or 'train', chooses among the arrays of an archive."""
    find_label_file: Callable[[Path], Path | None] | None = None
    """Finds the labels beside a file of inputs. It is None for an archive, which holds its own labels."""


ARRAY_FORMATS = (
    ArrayFormat(".npz", npy.is_npz, npy.read_npz),
    ArrayFormat(".npy", npy.is_npy, npy.read_npy, npy.find_label_file),
    ArrayFormat("IDX", idx.is_idx_or_gzip, idx.read_idx, idx.find_label_file),
)


def read_table_file(path: Path, wanted: list[str], options: TableOptions | None = None) -> DataTable:
    """Read a table in the format that its suffix names, or as delimited text if the suffix is unknown.

    `wanted` has the column names that the user gave, which help to find the header.
    """
    reader = TABLE_FORMATS.get(path.suffix.lower(), delimited.read_delimited)
    return reader(path, wanted, options or TableOptions())


def find_array_format(first_bytes: bytes) -> ArrayFormat | None:
    """Return the array format whose files start with these bytes, if there is one."""
    return next((array_format for array_format in ARRAY_FORMATS if array_format.matches(first_bytes)), None)


def list_formats() -> str:
    """Name all the file formats, for an error message."""
    return ", ".join([*(array_format.name for array_format in ARRAY_FORMATS), *TABLE_FORMATS])
