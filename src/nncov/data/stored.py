"""Arrays in files, read a few rows at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nncov.errors import NncovError, describe_error

MAX_INPUT_BYTES = 2**28
MAX_WHOLE_BYTES = 2**31
MAX_LABELS = 2**27

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        zipfile.BadZipFile,
        NotImplementedError,
        RuntimeError,
    ) as error:
        raise NncovError(
            f"{name} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error


@dataclass(frozen=True)
class StoredArray:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Opener
    offset: int
    """Where the values start in what `open` gives."""
    fortran: bool = False
    mappable: Path | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_size(self, available: int) -> None:
        if min(self.shape, default=0) < 0 or self.offset + self.bytes > available:
            raise NncovError(
                f"{self.name} is truncated: shape {self.shape} needs {self.bytes:,} bytes, and it holds "
                f"{max(0, available - self.offset):,}. Save or download it again."
            )

    def whole(self) -> np.ndarray:
        if self.bytes > MAX_WHOLE_BYTES:
            raise NncovError(
                f"{self.name} would have to be loaded whole, and is over the limit of {MAX_WHOLE_BYTES // 2**30} GiB. "
                "Save it in C order, or in parts."
            )
        with reading(self.name), self.open() as file:
            file.seek(self.offset)
            values = np.frombuffer(_exactly(file, self.bytes), self.dtype)
        return values.reshape(self.shape, order="F" if self.fortran else "C")

    def as_labels(self) -> np.ndarray:
        # Each becomes eight bytes, however few it is stored in.
        if max(self.shape, default=0) > MAX_LABELS:
            raise NncovError(f"{self.name} has shape {self.shape}, over the limit of {MAX_LABELS:,} labels. Split it.")
        return self.whole()

    def rows(self, wanted: Iterable[range]) -> Iterator[np.ndarray]:
        """One array for each range. The ranges must ascend."""
        with reading(self.name):
            if self.mappable is not None:
                for rows in wanted:
                    # A map of its own for each chunk, so that the pages already read are let go.
                    mapped = np.load(self.mappable, mmap_mode="r", allow_pickle=False)
                    yield np.array(mapped[rows.start : rows.stop : rows.step], order="C")
            elif self.fortran:
                whole = self.whole()
                yield from (whole[rows.start : rows.stop : rows.step] for rows in wanted)
            else:
                yield from self._streamed(wanted)

    def _streamed(self, wanted: Iterable[range]) -> Iterator[np.ndarray]:
        with self.open() as file:
            for rows in wanted:
                runs = [(rows.start, len(rows))] if rows.step == 1 else [(row, 1) for row in rows]
                data = bytearray()
                for start, count in runs:
                    file.seek(self.offset + start * self.row_bytes)
                    data += _exactly(file, count * self.row_bytes)
                if rows[-1] + rows.step >= self.shape[0]:
                    # Archives verify their checksum only once they are read to the end.
                    file.seek(self.offset + self.bytes)
                    file.read(1)
                yield np.frombuffer(data, self.dtype).reshape(len(rows), *self.shape[1:])


def _exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise EOFError("it ends early")
    return data
