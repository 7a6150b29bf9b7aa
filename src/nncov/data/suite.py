"""Several sources read as one, with a limit and a shard."""

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nncov.data.batch import Batch
from nncov.data.readers import open_source
from nncov.data.source import ReadOptions, Source
from nncov.errors import UsageError

Shard = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Suite:
    sources: Sequence[Source]
    limit: int | None = None
    shard: Shard | None = None
    """(i, n): every n-th input, from input i on."""
    _started: Iterator[Batch] | None = None

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def estimate(self) -> int | None:
        lengths = [source.estimate for source in self.sources]
        if None in lengths:
            return None
        first, step = self.shard or (0, 1)
        return len(range(first, min(sum(filter(None, lengths)), self.limit or sys.maxsize), step))

    def check_order(self) -> None:
        """For results that name inputs by their index."""
        for source in self.sources:
            if source.shuffled:
                raise UsageError(f"Indices would mean nothing, because {source.name} shuffles. Use shuffle=False.")

    def peeked(self) -> tuple["Suite", Batch | None]:
        """The first batch, and a suite that still gives it, even if the data can be read only once."""
        batches = self.batches(None)
        first = next(batches, None)
        return replace(self, _started=itertools.chain([first] if first else [], batches)), first

    def batches(self, size: int | None) -> Iterator[Batch]:
        return self._started or self._read(size)

    def _read(self, size: int | None) -> Iterator[Batch]:
        first, step = self.shard or (0, 1)
        offset, stop = 0, self.limit or sys.maxsize
        for source in self.sources:
            if offset >= stop:
                return
            for batch in source.read(range((first - offset) % step, stop - offset, step), size):
                yield replace(batch, indices=batch.indices + offset)
            offset += source.length or 0


def open_suite(
    data: Any,
    options: ReadOptions,
    labels: Any = None,
    limit: int | None = None,
    shard: str | Shard | None = None,
) -> Suite:
    """`data` is one source, or a list of paths; `labels` likewise."""
    if limit is not None and limit < 1:
        raise UsageError(f"A limit must be at least 1, not {limit}.")
    part = parse_shard(shard)
    several = isinstance(data, list | tuple) and data and all(isinstance(item, str | Path) for item in data)
    several = several and all(map(_names_data, data))
    parts = list(data) if several else [data]
    sheets = list(labels) if isinstance(labels, list | tuple) else [labels] * (len(parts) if labels is None else 1)
    if not all(sheet is None or isinstance(sheet, str | os.PathLike) for sheet in sheets):
        raise UsageError("labels= takes the path of a file. For labels in memory, give the data as (inputs, labels).")
    if len(sheets) != len(parts):
        raise UsageError(f"There are {len(sheets)} label files for {len(parts)} data sets. Give one for each.")
    sources = [
        open_source(item, replace(options, labels=Path(sheet) if sheet else None))
        for item, sheet in zip(parts, sheets, strict=True)
    ]
    return Suite(sources, limit, part)


def _names_data(item: str | Path) -> bool:
    """A list of text is a list of sentences, unless all of it looks like paths or factories."""
    return isinstance(item, Path) or bool(re.fullmatch(r"\S*(\w\.\w+|/\S*|\w:\w[\w.]*)", item)) or os.path.exists(item)  # noqa: PTH110


def parse_shard(shard: str | Shard | None) -> Shard | None:
    if shard is None:
        return None
    try:
        index, count = map(int, shard.split("/")) if isinstance(shard, str) else shard
    except ValueError:
        index = count = 0
    if not 0 <= index < count:
        raise UsageError(f"Cannot use shard '{shard}'. Write I/N with I from 0 to N-1, as in 0/4.")
    return index, count
