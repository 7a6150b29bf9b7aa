"""Chooses the reader for a path or an object."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.arrays import ArraySource
from nncov.data.findings_folder import FINDINGS, FINDINGS_TABLE, findings_folder
from nncov.data.folder import FolderSource
from nncov.data.idx import GZIP, idx_array, labels_beside_idx, looks_like_idx
from nncov.data.images import EXTENSIONS
from nncov.data.npy import labels_beside_npy, npy_array, npz_arrays
from nncov.data.python import python_source
from nncov.data.sheets import SUFFIXES, read_sheet
from nncov.data.source import ReadOptions, Source
from nncov.data.table import normalise_column_name, read_rows
from nncov.data.tabular import SheetSource
from nncov.errors import NncovError, UsageError, format_list
from nncov.io.files import first_bytes
from nncov.io.user_code import call_factory, load_object

_NPY = b"\x93NUMPY"
_FROM_NNCOV = ("source", "predicted")
_FORMATS = ".npz, .npy, IDX, a folder of images, .csv, .tsv, .jsonl, .parquet, .txt, or file.py:factory"


def open_source(data: Any, options: ReadOptions) -> Source:
    if isinstance(data, str | Path) and (Path(data).exists() or not re.search(r"[^:]{2}:[\w.]+$", str(data))):
        return _open_path(Path(data), options)
    if options.labels is not None:
        raise UsageError("--labels goes with a file or a folder. Let Python data yield (inputs, labels).")
    if not isinstance(data, str | Path):
        return python_source(data, f"the {type(data).__name__} given as {options.role}", options)
    found = load_object(str(data))
    is_factory = callable(found) and (isinstance(found, type) or not isinstance(found, Iterable))
    return python_source(call_factory(str(data), found) if is_factory else found, str(data), options)


def _open_path(path: Path, options: ReadOptions) -> Source:
    if folder := findings_folder(path):
        path = folder / (FINDINGS_TABLE if (folder / FINDINGS_TABLE).exists() else FINDINGS)
    if path.is_dir():
        return FolderSource(path, options)
    start, labels, y = first_bytes(path), options.labels, None
    unused: list[str] = []
    if path.suffix.lower() in SUFFIXES:
        sheet = read_sheet(path, [*filter(None, [options.label]), *options.text, *options.columns])
        return SheetSource(sheet, options, None if labels is None else _label_array(labels))
    if start.startswith(b"PK"):
        x, y, unused = npz_arrays(path, options.role)
    elif start.startswith(_NPY):
        x, labels = npy_array(path), labels or labels_beside_npy(path)
    elif start.startswith(GZIP) or looks_like_idx(start):
        x, labels = idx_array(path), labels or labels_beside_idx(path)
    elif path.suffix.lower() in EXTENSIONS:
        return FolderSource(path, options)
    elif start.startswith(b"\x80"):
        raise NncovError(
            f"{path} is a pickle, and loading one could run code. If you trust it, load it yourself "
            "and save the arrays with numpy.savez(path, x=inputs, y=labels)."
        )
    elif path.suffix == ".py":
        raise UsageError(f"Name the function in {path} that gives the data too, as in {path}:test_data.")
    else:
        raise NncovError(f"{path} is damaged, or in a format that nncov does not read. Use {_FORMATS}.")
    if labels is not None:
        return ArraySource(str(path), x, _label_array(labels), options, str(labels))
    source = ArraySource(str(path), x, y.as_labels() if y else None, options, y.name if y else "")
    if y is None and options.role == "test" and (unused := [name for name in unused if name not in _FROM_NNCOV]):
        source.warnings.append(
            f"{path} is read without labels. If one of {format_list(unused)} holds them, call it 'y'."
        )
    return source


def _label_array(path: Path) -> np.ndarray:
    start = first_bytes(path)
    if start.startswith(_NPY):
        return npy_array(path).as_labels()
    if start.startswith(GZIP) or looks_like_idx(start):
        return idx_array(path).as_labels()
    rows = read_rows(path)
    titles = ("label", "labels", "class", "target", "y")
    found = [
        (at, c)
        for at, row in enumerate(rows[:20])
        for c, cell in enumerate(row.cells)
        if normalise_column_name(cell) in titles
    ]
    if not found and len(rows[0].cells) > 1:
        raise NncovError(f"{path} has several columns. Give the one with the labels the title 'label'.")
    header, column = found[0] if found else (-1, 0)
    return np.array([row[column] for row in rows[header + 1 :]], dtype=str)
