"""A stored array lies in a file, and is read a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nncov.data.archives import report_damage
from nncov.errors import NncovError

MAX_INPUT_BYTES = 2**28
MAX_LOADED_BYTES = 2**31
MAX_LABELS = 2**27

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class StoredArray:
    """This says where an array's values lie in a file, which may be compressed, and reads them."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Opener
    """Opens the unpacked bytes."""
    offset: int
    """Where the values start in the unpacked bytes."""
    is_fortran_order: bool = False
    npy_path: Path | None = None
    """The file, if it is a plain .npy file and can be memory-mapped."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_size(self, available_bytes: int) -> None:
        """Raise an error if the header states more values than the file can hold."""
        if min(self.shape, default=0) < 0 or self.offset + self.nbytes > available_bytes:
            raise NncovError(
                f"{self.name} is truncated: shape {self.shape} needs {self.nbytes:,} bytes, and it holds "
                f"{max(0, available_bytes - self.offset):,}. Save or download it again."
            )

    def whole(self) -> np.ndarray:
        """Read the whole array into memory."""
        if self.nbytes > MAX_LOADED_BYTES:
            raise NncovError(
                f"{self.name} would have to be loaded whole, and is over the limit of {MAX_LOADED_BYTES // 2**30} GiB. "
                "Save it in C order, or in parts."
            )
        with report_damage(self.name), self.open() as file:
            file.seek(self.offset)
            values = np.frombuffer(_read_exactly(file, self.nbytes), self.dtype)
        return values.reshape(self.shape, order="F" if self.is_fortran_order else "C")

    def load_labels(self) -> np.ndarray:
        """Read the whole array as labels. Their number is limited, because each will take eight bytes."""
        if max(self.shape, default=0) > MAX_LABELS:
            raise NncovError(f"{self.name} has shape {self.shape}, over the limit of {MAX_LABELS:,} labels. Split it.")
        return self.whole()

    def read_rows(self, chunks: Iterable[range]) -> Iterator[np.ndarray]:
        """Yield one array for each range of rows. The ranges must ascend."""
        with report_damage(self.name):
            if self.npy_path is not None:
                for rows in chunks:
                    # Each chunk gets a new map, so that the pages already read are released.
                    mapped = np.load(self.npy_path, mmap_mode="r", allow_pickle=False)
                    yield np.array(mapped[rows.start : rows.stop : rows.step], order="C")
            elif self.is_fortran_order:
                array = self.whole()
                yield from (array[rows.start : rows.stop : rows.step] for rows in chunks)
            else:
                yield from self._stream_rows(chunks)

    def _stream_rows(self, chunks: Iterable[range]) -> Iterator[np.ndarray]:
        """Read rows in one pass, seeking only forwards, which is all that a compressed stream does cheaply."""
        with self.open() as file:
            for rows in chunks:
                spans = [(rows.start, len(rows))] if rows.step == 1 else [(row, 1) for row in rows]
                data = bytearray()
                for start, count in spans:
                    file.seek(self.offset + start * self.row_bytes)
                    data += _read_exactly(file, count * self.row_bytes)
                if rows[-1] + rows.step >= self.shape[0]:
                    # Archives verify their checksum only once they are read to the end.
                    file.seek(self.offset + self.nbytes)
                    file.read(1)
                yield np.frombuffer(data, self.dtype).reshape(len(rows), *self.shape[1:])


@dataclass(frozen=True)
class ArrayFile:
    """This is what the reader of an array format finds in a file."""

    inputs: StoredArray
    labels: StoredArray | None = None
    other_names: Sequence[str] = ()
    """The names of the arrays that are neither inputs nor labels."""


def _read_exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise EOFError("it ends early")
    return data
