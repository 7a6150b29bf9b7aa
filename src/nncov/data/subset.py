"""Write part of a suite as data that can be read again."""

import csv
import io
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nncov.data.batch import content_hashes
from nncov.data.chats import Chat
from nncov.data.formats.audio_folder import AudioFolderSource
from nncov.data.formats.image_folder import ImageFolderSource
from nncov.data.records import json_lines
from nncov.data.suite import Suite
from nncov.data.table import NUL_SYMBOL, SUBSET_COLUMN
from nncov.errors import NncovError, UsageError
from nncov.io.files import atomic_file, atomic_folder, check_writable, write_text
from nncov.io.spreadsheet import format_csv

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")


def check_destination(path: Path, data: Any) -> None:
    """Raise an error before any work if a subset of `data` cannot go to `path`, or would destroy something there."""
    parts = data if isinstance(data, list | tuple) else [data]
    # A string may be a text. Unlike Path.exists, this raises no error for one that cannot be a file's name.
    paths = [Path(part) for part in parts if isinstance(part, str | Path) and os.path.exists(part)]  # noqa: PTH110
    if any(part.resolve() == path.resolve() for part in paths):
        raise NncovError(f"{path} is the suite itself, and writing it would lose inputs. Choose another name.")
    if path.suffix.lower() in (".npz", *_TABLE_SUFFIXES):
        check_writable(path)
        if path.is_file() and not _is_subset(path):
            raise NncovError(f"{path} exists and is not a subset, so it is kept. Remove it, or choose another name.")
        return
    if len(paths) < len(parts) or not all(part.is_dir() for part in paths):
        raise UsageError(
            f"Only folders of images or audio can be written as a folder. Give a name that ends in .npz, "
            f"or for text and tables in .csv, .tsv or .jsonl, not {path}."
        )
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise NncovError(f"{path} exists and is not empty, so it is kept. Remove it, or choose another name.")
    if any(path.resolve().is_relative_to(part.resolve()) for part in paths):
        raise NncovError(f"{path} is inside the suite, and would become part of it. Choose another place.")
    check_writable(path / "labels.csv")


def write_subset(path: Path, suite: Suite, indices: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> None:
    """Write the inputs at the ascending `indices` in the format that `path` names.

    `labels` and `hashes` belong to those inputs. The hashes show whether the data has changed since it was measured.
    """
    if not len(indices):
        raise NncovError(
            "The suite covers nothing under these criteria, so there is no subset to write. Choose others."
        )
    if path.suffix.lower() in _TABLE_SUFFIXES:
        _write_table(path, suite, indices, labels)
    elif path.suffix.lower() == ".npz":
        _write_arrays(path, suite, indices, labels, hashes)
    elif any(isinstance(source, AudioFolderSource) for source in suite.sources):
        _copy_clips(path, suite, indices, labels)
    else:
        _copy_images(path, suite, indices, labels)


def _is_subset(path: Path) -> bool:
    """Tell whether nncov wrote this file as a subset, so that it may be replaced."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return SUBSET_COLUMN.encode() in path.read_bytes().partition(b"\n")[0]
    try:
        with zipfile.ZipFile(path) as archive:
            return "source.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return not path.stat().st_size


def _write_arrays(path: Path, suite: Suite, indices: np.ndarray, labels: np.ndarray, hashes: np.ndarray) -> None:
    """Write the inputs, their labels and their indices as an .npz file."""
    remedy = "Leave out the output, and pick the inputs at `kept` yourself."
    inputs = []
    targets = []
    hashes_read = []
    for batch in suite.batches(None):
        rows = np.flatnonzero(np.isin(batch.indices.numpy(), indices)).tolist()
        if rows:
            part = batch.take(rows)
            if part.records is not None:
                raise UsageError(f"Text and tables are written as .csv, .tsv or .jsonl, not as {path}.")
            if any(isinstance(source, AudioFolderSource) for source in suite.sources):
                raise UsageError(f"Audio files are copied to a folder, not written as {path}. Name a new folder.")
            if not isinstance(part.inputs, torch.Tensor) or part.time_first:
                raise NncovError(f"Only inputs that are one batch-first array each fit an .npz file. {remedy}")
            x = part.inputs.detach().cpu()
            inputs.append((x.float() if x.dtype == torch.bfloat16 else x).numpy())
            targets.append(part.targets)
            hashes_read += content_hashes(part).tolist()
    if hashes_read != hashes.tolist():
        raise NncovError(f"The data differs on a second reading, as a generator or a shuffling loader does. {remedy}")
    if len({(x.shape[1:], x.dtype) for x in inputs}) > 1:
        raise NncovError(f"The inputs differ in shape or type, and do not fit one array. {remedy}")
    arrays: dict[str, Any] = {"x": np.concatenate(inputs), "source": indices}
    targets_read = [part for part in targets if part is not None]
    if targets_read:
        arrays["y"] = np.concatenate(targets_read)
    if (labels >= 0).any():
        arrays["y"] = labels
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _write_table(path: Path, suite: Suite, indices: np.ndarray, labels: np.ndarray) -> None:
    """Write texts or rows as a table, with their labels and their indices."""
    rows: list[dict[str, Any]] = []
    label_by_index = dict(zip(indices.tolist(), labels.tolist(), strict=True))
    for batch in suite.batches(None):
        part = batch.take([row for row, index in enumerate(batch.indices.tolist()) if index in label_by_index])
        if part.records is None:
            raise UsageError(f"Only text and tables can be written as {path.suffix}. Give a name that ends in .npz.")
        if path.suffix.lower() != ".jsonl" and any(isinstance(row[0], Chat) for row in part.records.rows):
            raise UsageError(f"Chats cannot be written as {path.suffix}. Give a name that ends in .jsonl.")
        row_labels = [label_by_index[index] if label_by_index[index] >= 0 else None for index in part.indices.tolist()]
        if part.targets is not None and labels.max() < 0:
            row_labels = [_to_cell(target) for target in part.targets]
        rows += part.records.as_dicts(row_labels, source=part.indices.tolist())
    if len(rows) != len(indices):
        raise NncovError("The data differs on a second reading, as a generator does. Use the indices in `kept`.")
    if path.suffix.lower() == ".jsonl":
        write_text(path, json_lines(rows))
    else:
        separator = "," if path.suffix.lower() == ".csv" else "\t"
        rows = [{column: _replace_nul(cell) for column, cell in row.items()} for row in rows]
        write_text(path, format_csv(rows, separator, exact=True))


def _to_cell(target: Any) -> Any:
    """Return a target as plain values, with None for a missing one."""
    value = target.tolist() if hasattr(target, "tolist") else target
    return None if isinstance(value, float) and np.isnan(value) else value


def _replace_nul(cell: Any) -> Any:
    """Write each NUL of a text as its symbol. The reader of delimited text undoes this for a subset."""
    return cell.replace("\0", NUL_SYMBOL) if isinstance(cell, str) else cell


def _copy_images(path: Path, suite: Suite, indices: np.ndarray, labels: np.ndarray) -> None:
    """Copy the image files to a new folder, with a table of their labels."""
    folders = [source for source in suite.sources if isinstance(source, ImageFolderSource)]
    files = [
        (folder.root / name, f"{number}/{name}" if len(folders) > 1 else name)
        for number, folder in enumerate(folders)
        for name in folder.files
    ]
    # The table keeps the labels right, although some class folders may have gone.
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["file", "label", "source"])
    with atomic_folder(path) as copy:
        for index, label in zip(indices.tolist(), labels.tolist(), strict=True):
            original, name = files[index]
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, copy / name)
            writer.writerow([f"./{name}", "" if label < 0 else label, index])  # "./" is never a formula.
        (copy / "labels.csv").write_bytes(table.getvalue().encode("utf-8", "replace"))


def _copy_clips(path: Path, suite: Suite, indices: np.ndarray, labels: np.ndarray) -> None:
    """Copy the audio files to a new folder, with a metadata.csv that has their labels and their other columns."""
    folders = [source for source in suite.sources if isinstance(source, AudioFolderSource)]
    clips = [(number, row) for number, folder in enumerate(folders) for row in range(len(folder.files))]
    rows = []
    with atomic_folder(path) as copy:
        for index, label in zip(indices.tolist(), labels.tolist(), strict=True):
            number, row = clips[index]
            folder = folders[number]
            file = folder.files[row]
            name = f"{number}/{file}" if len(folders) > 1 else file
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder.root / file, copy / name)
            cells = {} if folder.table is None else folder.table.other_cells(file)
            if folder.labels.has_other_targets:
                cells[folder.label_title] = folder.labels.targets[row]
            elif folder.labels.values is not None:
                cells["label"] = None if label < 0 else label
            rows.append({"file_name": f"./{name}", **cells, SUBSET_COLUMN: index})
        titles = dict.fromkeys(title for cells in rows for title in cells)
        write_text(copy / "metadata.csv", format_csv([titles | cells for cells in rows], ",", exact=True))
