"""IDX files, the format of MNIST, plain or gzipped."""

import gzip
import re
import struct
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from nncov.data.archives import MAX_DEFLATE_RATIO, check_expansion
from nncov.data.stored import StoredArray, reading
from nncov.errors import NncovError
from nncov.io.files import first_bytes

GZIP = b"\x1f\x8b"
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def looks_like_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and start[3] > 0


def idx_array(path: Path) -> StoredArray:
    packed = first_bytes(path).startswith(GZIP)
    opener = partial(_open, path, packed)
    with reading(path), opener() as file:
        start = file.read(4)
        if not looks_like_idx(start):
            raise NncovError(f"{path} is not an IDX file. Unpack it, and give the npy, npz or IDX file inside.")
        sizes = file.read(4 * start[3])
        if len(sizes) < 4 * start[3]:
            raise EOFError("it ends inside its header")
    shape = struct.unpack(f">{start[3]}I", sizes)
    array = StoredArray(str(path), shape, np.dtype(_TYPES[start[2]]), opener, 4 + len(sizes))
    # A gzip file does not reliably say how much it holds, but there is a most that it can.
    array.check_size(path.stat().st_size * (MAX_DEFLATE_RATIO if packed else 1))
    check_expansion(path, array.bytes)
    return array


def labels_beside_idx(path: Path) -> Path | None:
    name = re.sub(r"idx\d", "idx1", path.name.lower().replace("images", "labels")).removesuffix(".gz")
    matching = (other for other in sorted(path.parent.iterdir()) if other.name.lower().removesuffix(".gz") == name)
    return next(matching, None) if "images" in path.name.lower() else None


def _open(path: Path, packed: bool) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")
