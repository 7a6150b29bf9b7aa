"""Open the data that a user names, and read its sources as one suite of inputs."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from nncov.config.specs import split_column_names
from nncov.data.array_source import open_array_file
from nncov.data.batch import Batch
from nncov.data.class_mapper import ClassMapper
from nncov.data.findings_source import open_findings
from nncov.data.formats.annotated_images import open_annotated_images
from nncov.data.formats.audio_folder import AudioFolderSource, holds_audio
from nncov.data.formats.conll import looks_like_conll, may_be_conll, read_conll
from nncov.data.formats.findings_folder import FINDING_CLIP, FINDINGS, FINDINGS_TABLE, findings_folder
from nncov.data.formats.hugging_face import (
    is_hugging_face_data,
    is_saved_dataset,
    load_saved_dataset,
    open_hugging_face_data,
)
from nncov.data.formats.image_folder import ImageFolderSource
from nncov.data.formats.mask_folder import open_mask_folder
from nncov.data.formats.python import open_python_data
from nncov.data.formats.registry import TABLE_FORMATS, find_array_format, list_formats, read_table_file
from nncov.data.grid import list_lookup_assumptions
from nncov.data.images import is_image_name
from nncov.data.items import is_number
from nncov.data.labels import LabelKind, Labels
from nncov.data.source import ReadOptions, Source
from nncov.data.table_source import TableSource
from nncov.data.targets import classes_to_targets
from nncov.data.waveforms import is_audio_name
from nncov.errors import NncovError, UsageError, option
from nncov.io.files import first_bytes
from nncov.io.user_code import call_factory, load_object

Shard = tuple[int, int]
"""The shard (i, n) is every n-th input, from input i on."""

_PICKLE_START = b"\x80"
# Two characters before the colon, so that a Windows drive letter does not count.
_FACTORY_SPEC = re.compile(r"[^:]{2}:[\w.]+$")
_PATH_OR_FACTORY = re.compile(r"\S*(\w\.\w+|/\S*|\w:\w[\w.]*)")


@dataclass(frozen=True, eq=False)
class Suite:
    """A suite reads several sources as one data set, up to a limit, and perhaps only one shard of it."""

    sources: Sequence[Source]
    limit: int | None = None
    shard: Shard | None = None
    mapper: ClassMapper = field(default_factory=lambda: ClassMapper(None, None))
    """Makes class indices of the stored labels. All suites of one model share it."""
    count_outputs: Callable[[Batch], int | None] = lambda batch: None
    """Returns the number of scores that the model gives for each input of a batch, if that can be told."""
    keeps_targets: Callable[[], bool] = lambda: False
    """Returns whether the task reads the labels itself. That may be known only once the model has run."""
    ignores_labels: bool = False
    """Whether the batches come without labels, whatever the sources hold."""
    sampling_rate: int | None = field(default=None, kw_only=True)
    """If it is set, inputs that are one row of numbers each are waveforms of this rate."""
    _started: Iterator[Batch] | None = None
    """The batches, if reading has begun already."""

    @property
    def names(self) -> list[str]:
        """The names of the sources."""
        return [source.name for source in self.sources]

    @property
    def estimate(self) -> int | None:
        """The likely number of inputs, or None if a source cannot tell."""
        lengths = [source.estimate for source in self.sources]
        if None in lengths:
            return None
        total = sum(length or 0 for length in lengths)
        first, step = self.shard or (0, 1)
        return len(range(first, min(total, self.limit or sys.maxsize), step))

    @property
    def labels(self) -> list[Labels]:
        """The stored labels of each source."""
        return [source.labels for source in self.sources]

    def classes_left_out(self) -> list[str]:
        """Name the classes that have inputs only beyond the limit, as far as the labels are known beforehand."""
        if self.limit is None:
            return []
        remaining = self.limit
        included: set[str] = set()
        excluded: dict[str, None] = {}
        for source in self.sources:
            labels = source.labels
            if labels.values is not None and source.has_label_order:
                included.update(map(labels.describe, labels.values[:remaining].unique().tolist()))
                beyond = [value for value in labels.values[remaining:].unique().tolist() if value >= 0]
                excluded |= dict.fromkeys(map(labels.describe, beyond))
            elif remaining and source.gave_labels:
                return []
            remaining = max(0, remaining - (source.length or 0))
        return [name for name in excluded if name not in included]

    def check_order(self) -> None:
        """Raise an error if a source shuffles. Results that name inputs by their index need a fixed order."""
        shuffled = [source.name for source in self.sources if source.shuffled]
        if shuffled:
            raise UsageError(f"Indices would mean nothing, because {shuffled[0]} shuffles. Use shuffle=False.")

    def peek(self, size: int | None = None) -> tuple["Suite", Batch | None]:
        """Read the first batch. Return a suite that still gives it, even if the data can be read only once, and it."""
        batches = self.batches(size)
        first = next(batches, None)
        if first:
            batches = itertools.chain([first], batches)
        return replace(self, _started=batches), first

    def batches(self, size: int | None) -> Iterator[Batch]:
        """Yield all inputs, with indices that count through all sources. Without a `size`, each source chooses."""
        return self._started or self._read(size)

    def _read(self, size: int | None) -> Iterator[Batch]:
        first, step = self.shard or (0, 1)
        stop = self.limit or sys.maxsize
        offset = 0
        for source in self.sources:
            if offset >= stop:
                return
            for batch in self._read_source(source, range((first - offset) % step, stop - offset, step), size):
                yield replace(batch, indices=batch.indices + offset)
            offset += source.length or 0

    def _read_source(self, source: Source, rows: range, size: int | None) -> Iterator[Batch]:
        """Yield the batches of one source, with class indices for labels."""
        count_outputs = None
        for batch in source.read(rows, size):
            if self.sampling_rate and not batch.sampling_rate and getattr(batch.inputs, "ndim", 0) == 2:
                batch = replace(batch, sampling_rate=self.sampling_rate)
            if self.ignores_labels:
                yield replace(batch, labels=None, targets=None, has_other_targets=False)
                continue
            if self.keeps_targets():
                count_outputs = None
                yield classes_to_targets(batch, source.labels)
                continue
            source.gave_other_targets |= batch.has_other_targets
            if batch.labels is not None:
                source.gave_labels = True
                count_outputs = partial(self.count_outputs, batch)
                indices = self.mapper.to_indices(batch.labels, source.labels, self.labels, count_outputs)
                batch = replace(batch, labels=indices)
            yield batch
        problem = None if count_outputs is None else self.mapper.find_stream_problem(source.labels, count_outputs)
        if problem:
            raise NncovError(problem)


def open_suite(
    data: Any,
    options: ReadOptions,
    labels: Any = None,
    limit: int | None = None,
    shard: str | Shard | None = None,
) -> Suite:
    """Open one source, or a list of paths, as a suite. `labels` has a file or an array for each of them."""
    if limit is not None and limit < 1:
        raise UsageError(f"A limit must be at least 1, not {limit}.")
    parsed_shard = parse_shard(shard)
    is_list_of_paths = isinstance(data, list | tuple) and len(data) > 0 and all(map(_is_path_or_factory, data))
    data_sets = list(data) if is_list_of_paths else [data]
    separate_labels = _list_labels(labels, len(data_sets))
    sources = [
        open_source(data_set, replace(options, labels=its_labels, limit=limit))
        for data_set, its_labels in zip(data_sets, separate_labels, strict=True)
    ]
    for source, its_labels in zip(sources, separate_labels, strict=True):
        source.assumptions += list_lookup_assumptions(its_labels, options.table)
    return Suite(sources, limit, parsed_shard, ClassMapper(options.classes, options.model_classes))


def open_source(data: Any, options: ReadOptions) -> Source:
    """Open a path, a factory such as "data.py:test_set", or a Python object."""
    is_name = isinstance(data, str | Path)
    if is_name and (Path(data).exists() or not _FACTORY_SPEC.search(str(data))):
        return _open_path(Path(data), options)
    if not is_name:
        return _open_object(data, f"the {type(data).__name__} given as {options.role}", options)
    spec = str(data)
    loaded = load_object(spec)
    # A Dataset object may be callable, and a Dataset class may look iterable.
    if isinstance(loaded, type) or (callable(loaded) and not isinstance(loaded, Iterable)):
        loaded = call_factory(spec, loaded)
    return _open_object(loaded, spec, options)


def _open_object(data: Any, name: str, options: ReadOptions) -> Source:
    return (open_hugging_face_data if is_hugging_face_data(data) else open_python_data)(data, name, options)


def require_paths(data: Any) -> None:
    """Raise an error if `data` names a file or folder that does not exist, without opening any of it."""
    items = data if isinstance(data, list | tuple) and all(map(_is_path_or_factory, data)) else [data]
    for item in items:
        if isinstance(item, str | Path) and not Path(item).exists() and not _FACTORY_SPEC.search(str(item)):
            first_bytes(Path(item))


def parse_shard(shard: str | Shard | None) -> Shard | None:
    """Check a shard that is written as "0/4" or (0, 4), and return it as a pair."""
    if shard is None:
        return None
    problem = f"Cannot use shard '{shard}'. Write I/N with I from 0 to N-1, as in 0/4."
    try:
        index, count = map(int, shard.split("/")) if isinstance(shard, str) else shard
    except ValueError:
        raise UsageError(problem) from None
    if not 0 <= index < count:
        raise UsageError(problem)
    return index, count


def _open_path(path: Path, options: ReadOptions) -> Source:
    """Open a folder of findings, whose labels are class indices already, a folder of images, or a file."""
    folder = findings_folder(path)
    if folder is not None and (folder / FINDING_CLIP.format(0)).exists():
        return AudioFolderSource(folder / FINDINGS_TABLE, options)
    if folder is not None:
        if (folder / FINDINGS_TABLE).exists():
            source = _open_file(folder / FINDINGS_TABLE, options)
        else:
            source = open_findings(folder, options) or _open_file(folder / FINDINGS, options)
        if source.labels.kind is not LabelKind.NAMES and options.labels is None:
            source.labels.kind = LabelKind.INDICES
        return source
    if path.is_dir() and is_saved_dataset(path):
        return open_hugging_face_data(load_saved_dataset(path), str(path), options)
    annotated_images = open_annotated_images(path, options)
    if annotated_images is not None:
        return annotated_images
    with_masks = open_mask_folder(path, options)
    if with_masks is not None:
        return with_masks
    if is_audio(path, options):
        return AudioFolderSource(path, options)
    return ImageFolderSource(path, options) if path.is_dir() else _open_file(path, options)


def is_audio(path: Path, options: ReadOptions) -> bool:
    """Tell whether a path is an audio file, a folder of them, or a table that lists them for an audio model."""
    if path.is_dir():
        return options.takes_audio or holds_audio(path)
    is_list = options.takes_audio and path.suffix.lower() in TABLE_FORMATS
    return path.is_file() and (is_list or is_audio_name(path.name))


def _open_file(path: Path, options: ReadOptions) -> Source:
    """Open a file in one of the formats that `formats/registry.py` lists."""
    start = first_bytes(path)
    if options.task == "tokens" and may_be_conll(path) and looks_like_conll(path, options.table):
        return TableSource(read_conll(path, [], options.table), options)
    if path.suffix.lower() in TABLE_FORMATS:
        named_columns = [name for name in (options.label, *options.text, *options.columns) if name]
        if options.keeps_targets and options.label and "," in options.label:
            named_columns += split_column_names(options.label)
        return TableSource(read_table_file(path, named_columns, options.table), options)
    array_format = find_array_format(start)
    if array_format is not None:
        return open_array_file(path, array_format, options)
    if is_image_name(path.name):
        return ImageFolderSource(path, options)
    if start.startswith(_PICKLE_START):
        raise NncovError(
            f"{path} is a pickle, and loading one could run code. If you trust it, load it yourself "
            "and save the arrays with numpy.savez(path, x=inputs, y=labels)."
        )
    if path.suffix == ".py":
        raise UsageError(f"Name the function in {path} that gives the data too, as in {path}:test_data.")
    raise NncovError(
        f"{path} is damaged, or in a format that nncov does not read. "
        f"Use {list_formats()}, a folder of images, or file.py:factory."
    )


def _list_labels(labels: Any, data_sets: int) -> list[Any]:
    """Return for each of the data sets the path of its label file, its labels, or None."""
    if labels is None:
        return [None] * data_sets
    parts = [labels]
    if isinstance(labels, list | tuple) and labels:
        are_files = all(part is None or _is_label_file(part) for part in labels)
        is_one_for_each = len(labels) == data_sets and not any(map(is_number, labels))
        if are_files or is_one_for_each:
            parts = list(labels)
    if len(parts) != data_sets:
        raise UsageError(
            f"There are {len(parts)} label files or arrays for {data_sets} data sets. "
            f"Give {option('labels')} one for each."
        )
    return [_to_path(part) if isinstance(part, str | os.PathLike) else part for part in parts]


def _to_path(name: "str | os.PathLike[str]") -> Path | None:
    return Path(name) if name else None


def _is_label_file(item: Any) -> bool:
    """Tell the name of a file from that of a class, since a list of strings may hold either."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    # Unlike Path.is_file, this raises no error for a text that is too long to be a file name.
    return os.path.isfile(item) or item.lower().endswith((".npy", *TABLE_FORMATS))  # noqa: PTH113


def _is_path_or_factory(item: Any) -> bool:
    """Tell a name of data from a sentence, since a list of strings may hold either."""
    if not isinstance(item, str):
        return isinstance(item, Path)
    # Unlike Path.exists, this raises no error for a sentence that is too long to be a file name.
    return _PATH_OR_FACTORY.fullmatch(item) is not None or os.path.exists(item)  # noqa: PTH110
