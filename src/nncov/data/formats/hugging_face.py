"""Read the objects of Hugging Face's `datasets` library, which is imported only once the user has given one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.data.formats.hugging_face_media import MediaSource, find_media_columns, name_classes
from nncov.data.formats.python import open_python_data
from nncov.data.items import LABEL_KEYS
from nncov.data.source import ReadOptions, Source
from nncov.data.table import LABEL_COLUMN_NAMES, MAX_CELLS, DataTable, normalise_column_name, table_from_frame
from nncov.data.table_source import TableSource
from nncov.errors import NncovError, UsageError, describe_error, format_list, option
from nncov.io.user_code import import_extra
from nncov.results import Assumption

MAX_STREAMED_ROWS = 1_000_000

_MODEL_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")
_COUNTER_NAMES = ("id", "idx", "index")


def is_hugging_face_data(data: Any) -> bool:
    """Tell whether this is a Dataset or an IterableDataset, or a dict of them."""
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return any(base.__module__.startswith("datasets.") and base.__name__ in kinds for base in type(data).__mro__)


def is_saved_dataset(folder: Path) -> bool:
    """Tell whether `save_to_disk` wrote this folder."""
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / "dataset_dict.json").is_file()


def load_saved_dataset(folder: Path) -> Any:
    """Open the Arrow files that `save_to_disk` wrote, without reading them into memory."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(str(path) for path in folder.iterdir() if is_saved_dataset(path))
        raise UsageError(f"{folder} holds several splits. Name the folder of one: {format_list(splits)}.")
    datasets = import_extra("datasets", "datasets")
    try:
        return datasets.load_from_disk(str(folder.resolve()))
    except Exception as error:  # Arrow, JSON and the library each have their own errors.
        raise NncovError(f"{folder} is damaged ({describe_error(error)}). Save the data set again.") from error


def open_hugging_face_data(dataset: Any, name: str, options: ReadOptions) -> Source:
    """Read images and audio row by row, tensors as any other Dataset, and all else as a table."""
    if isinstance(dataset, Mapping):
        example = options.role if options.role in dataset else next(iter(dataset), "test")
        raise UsageError(
            f'Choose one split of {name}, as in data["{example}"]. It holds {format_list(map(str, dataset))}.'
        )
    layout = _format_of(dataset)
    if layout == "custom":  # The user's transform makes the model's inputs.
        return open_python_data(dataset, name, options)
    plain = _without_decoding(dataset)
    first = next(iter_rows(plain, name), None)
    if first is None:
        raise NncovError(f"{name} has no rows. Give at least one input.")
    features = dict(dataset.features or {})
    has_text = options.takes_text and any(_is_text(cell) for key, cell in first.items() if key not in LABEL_KEYS)
    if not first.keys().isdisjoint(_MODEL_INPUTS) and (layout == "torch" or not has_text):
        return _open_tensors(dataset, first, name, options)
    media = find_media_columns(first, features)
    if media:
        return MediaSource(plain, name, options, media, list(first), lambda: iter_rows(plain, name))
    has_arrays = layout in ("torch", "numpy") or any(map(_is_matrix, first.values()))
    if has_arrays and not has_text and not options.columns and not options.text and options.label is None:
        return open_python_data(dataset if layout else dataset.with_format("torch"), name, options)
    table = read_dataset_table(plain, name, None if options.labels is not None else options.limit)
    return TableSource(*_choose_columns(table, features, options))


def iter_rows(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield the rows, and turn an error in the library or in the user's code into one that names the data."""
    try:
        yield from dataset
    except Exception as error:
        raise NncovError(f"Reading {name} failed: {type(error).__name__}: {describe_error(error)}.") from error


def read_dataset_table(dataset: Any, name: str, limit: int | None, wanted: Sequence[str] | None = None) -> DataTable:
    """Make a table of the first rows, or of their `wanted` columns, with the names of each ClassLabel."""
    import pandas

    dataset = _without_decoding(dataset)
    first = next(iter_rows(dataset, name), {})
    keys = None if wanted is None else set(map(normalise_column_name, wanted))
    names = [key for key in first if keys is None or normalise_column_name(key) in keys]
    if not names:
        return DataTable(name, {}, [])
    most = MAX_CELLS // len(names)
    if hasattr(dataset, "__len__"):
        count = min(len(dataset), limit or len(dataset))
        columns = dataset.select_columns(names)[:count] if count <= most else {}
    else:
        most = min(most, MAX_STREAMED_ROWS)
        stream = itertools.islice(iter_rows(dataset, name), min(limit or most + 1, most + 1))
        rows = [[row.get(key) for key in names] for row in stream]
        count = len(rows)
        columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    if count > most:
        raise NncovError(f"{name} is over the limit of {most:,} rows. Take fewer with {option('limit')}.")
    table = table_from_frame(pandas.DataFrame(columns, dtype=object), name)
    for key, feature in (dataset.features or {}).items():
        class_names = getattr(getattr(feature, "feature", feature), "names", None)
        if class_names and key in table.columns:
            table.categories[key] = list(class_names)
    return table


def read_named_columns(dataset: Any, rows: int, wanted: Sequence[str]) -> DataTable:
    """Make a table of the `wanted` columns, in which a ClassLabel is its name."""
    table = read_dataset_table(dataset, "The test data", rows, wanted)
    for key in table.categories:
        table.columns[key] = [name_classes(cell, dataset.features[key]) for cell in table.columns[key]]
    return table


def _choose_columns(table: DataTable, features: dict[str, Any], options: ReadOptions) -> tuple[DataTable, ReadOptions]:
    """Use what the features say of the columns: a ClassLabel holds labels, and a lone column of strings the text."""
    labels = [key for key in table.columns if normalise_column_name(key) in LABEL_COLUMN_NAMES]
    class_columns = [key for key in table.categories if hasattr(features[key], "names")]
    is_classified = options.task in ("auto", "classification") and options.label is None and options.labels is None
    if is_classified and not labels and len(class_columns) == 1 and class_columns[0] not in options.columns:
        labels = class_columns
        options = replace(options, label=labels[0])
        table.assumptions.append(Assumption("label-column", f"The column '{labels[0]}' holds the labels.", "label"))
    inputs = [key for key in table.columns if key not in (*labels, options.label, *_COUNTER_NAMES)]
    if (
        len(inputs) == 1
        and isinstance(table.columns[inputs[0]][0], str)
        and not (options.columns or options.takes_text)
    ):
        options = replace(options, text=options.text or inputs)
    if options.classes or options.model_classes:
        for key in table.categories.keys() - set(class_columns):
            del table.categories[key]
            table.columns[key] = [name_classes(cell, features[key]) for cell in table.columns[key]]
    return table, options


def _open_tensors(dataset: Any, first: dict[str, Any], name: str, options: ReadOptions) -> Source:
    """Read what a tokenizer or a processor has made, without the columns that it was made from."""
    if _format_of(dataset) == "torch" and not any(map(_is_text, first.values())):
        return open_python_data(dataset, name, options)
    endings = ("_ids", "_mask", "_values", "_features")
    kept = [key for key in first if key.endswith(endings)]
    label = options.label if options.label in first else next((key for key in LABEL_KEYS if key in first), None)
    dataset = dataset.select_columns(kept if label is None else [*kept, label])
    if label is not None and label not in LABEL_KEYS:
        dataset = dataset.rename_column(label, "labels")
    return open_python_data(dataset.with_format("torch"), name, options)


def _format_of(dataset: Any) -> str | None:
    """Return "torch", "custom" or the like, or None for a data set that gives plain Python values."""
    if hasattr(dataset, "__len__"):
        layout: str | None = dataset.format["type"]
        return layout
    return getattr(getattr(dataset, "_formatting", None), "format_type", None)


def _without_decoding(dataset: Any) -> Any:
    """Return a view with plain values, in which images and audio are still files. Decoding audio would need FFmpeg."""
    columns = dataset.format["columns"] if hasattr(dataset, "__len__") and dataset.format["type"] != "custom" else None
    plain = dataset.with_format(None)
    if columns and not dataset.format["output_all_columns"] and dataset.format["type"]:
        plain = plain.select_columns(columns)
    for key, feature in (plain.features or {}).items():
        if type(feature).__name__ in ("Image", "Audio") and feature.decode:
            plain = plain.cast_column(key, replace(feature, decode=False))
    return plain


def _is_text(cell: Any) -> bool:
    """Tell whether a cell is a text, a list of words or a chat."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, str) or (isinstance(cell, list) and isinstance(first, dict))


def _is_matrix(cell: Any) -> bool:
    return getattr(cell, "ndim", 0) > 1 or (isinstance(cell, list) and bool(cell) and isinstance(cell[0], list))
