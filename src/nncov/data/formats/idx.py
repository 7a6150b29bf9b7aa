"""Read IDX files, the format of MNIST, plain or gzipped."""

import gzip
import re
import struct
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from nncov.data.archives import MAX_DEFLATE_RATIO, check_expansion, report_damage
from nncov.data.stored_array import ArrayFile, StoredArray
from nncov.errors import NncovError
from nncov.io.files import first_bytes

_GZIP_START = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx_or_gzip(start: bytes) -> bool:
    """Tell whether a file with these first bytes may be IDX. It is the only format that is read gzipped."""
    return start.startswith(_GZIP_START) or _is_idx(start)


def read_idx(path: Path, role: str) -> ArrayFile:
    """Open an IDX file of inputs."""
    return ArrayFile(idx_array(path))


def idx_array(path: Path) -> StoredArray:
    """Read the header of an IDX file, and check that the file can hold what it states."""
    is_gzipped = first_bytes(path).startswith(_GZIP_START)
    opener = partial(_open, path, is_gzipped)
    with report_damage(path), opener() as file:
        magic = file.read(4)
        if not _is_idx(magic):
            raise NncovError(f"{path} is not an IDX file. Unpack it, and give the table or the arrays inside.")
        type_code, axes = magic[2:]
        sizes = file.read(4 * axes)
        if len(sizes) < 4 * axes:
            raise EOFError("it ends inside its header")
    shape = struct.unpack(f">{axes}I", sizes)
    array = StoredArray(str(path), shape, np.dtype(_DTYPES[type_code]), opener, offset=len(magic) + len(sizes))
    # A gzip file does not reliably say how much it holds, but there is a most that it can.
    array.check_size(path.stat().st_size * (MAX_DEFLATE_RATIO if is_gzipped else 1))
    check_expansion(path, array.nbytes)
    return array


def find_label_file(path: Path) -> Path | None:
    """Find t10k-labels-idx1-ubyte beside t10k-images-idx3-ubyte, and the like."""
    name = path.name.lower().removesuffix(".gz")
    if "images" not in name:
        return None
    label_name = re.sub(r"idx\d", "idx1", name.replace("images", "labels"))
    siblings = sorted(path.parent.iterdir())
    return next((file for file in siblings if file.name.lower().removesuffix(".gz") == label_name), None)


def _is_idx(start: bytes) -> bool:
    """An IDX file starts with two zeros, a code for its type, and its number of axes."""
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _DTYPES and start[3] > 0


def _open(path: Path, is_gzipped: bool) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")
