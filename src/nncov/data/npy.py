"""NumPy's .npy and .npz files."""

import io
import re
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from nncov.data.archives import zip_sizes
from nncov.data.stored import Opener, StoredArray, reading
from nncov.errors import NncovError, format_list

MAX_HEADER_BYTES = 10_000
_INPUT_KEYS = ("x", "images", "image", "imgs", "inputs", "input", "data", "features", "samples", "arr0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr1")
_SPLITS = {"test": ("test",), "train": ("train", "training")}
_OTHER_SPLITS = ("test", "val", "valid", "train")


def npy_array(path: Path) -> StoredArray:
    return _array(str(path), lambda: path.open("rb"), path.stat().st_size, path)


def labels_beside_npy(path: Path) -> Path | None:
    """y_test.npy beside x_test.npy, test_labels.npy beside test_images.npy, and the like."""
    word = re.compile(rf"(?<![a-z])({'|'.join(_INPUT_KEYS)})(?![a-z])")
    stem = path.stem.lower()
    names = [word.sub(key, stem, count=1) for key in _LABEL_KEYS] + [f"{stem}_labels", f"{stem}_y"]
    there = {other.name.lower(): other for other in path.parent.iterdir()}
    return next((there[f"{name}.npy"] for name in names if name != stem and f"{name}.npy" in there), None)


def npz_arrays(path: Path, role: str) -> tuple[StoredArray, StoredArray | None, list[str]]:
    """The inputs, the labels if the file has them, and the names of its other arrays."""
    sizes = _sizes(path)
    if not sizes:
        raise NncovError(
            f"{path} holds no NumPy arrays. A file from torch.save or pickle is not loaded, since that could "
            "run code: save the data with numpy.savez(path, x=inputs, y=labels)."
        )
    members = {re.sub(r"[\W_]", "", name[:-4].lower()): name for name in sizes}

    def find(keys: tuple[str, ...], split: str) -> str | None:
        options = (name for key in keys for name in (key + split, split + key))
        return next((members[name] for name in options if name in members), None)

    def member(name: str) -> StoredArray:
        return _member(path, name, sizes[name])

    splits = [split for split in (*_SPLITS[role], "") if find(_INPUT_KEYS, split)][:1]
    splits = splits or [split for split in _OTHER_SPLITS if find(_INPUT_KEYS, split)]
    x = find(_INPUT_KEYS, splits[0]) if len(splits) == 1 else None
    y = find(_LABEL_KEYS, splits[0] if splits else "")
    if x is None:
        rest = [name for name in sizes if name != y]
        if len(rest) != 1:
            raise NncovError(
                f"Cannot tell which array of {path} holds the inputs: it has {format_list((n[:-4] for n in sizes), 10)}. "
                "Save them with numpy.savez(path, x=inputs, y=labels)."
            )
        x = rest[0]
    return member(x), None if y is None else member(y), [name[:-4] for name in sizes if name not in (x, y)]


def whole_npz(path: Path) -> dict[str, np.ndarray]:
    return {name[:-4]: _member(path, name, size).whole() for name, size in _sizes(path).items()}


def _sizes(path: Path) -> dict[str, int]:
    return {name: size for name, size in zip_sizes(path).items() if name.endswith(".npy")}


def _member(path: Path, name: str, size: int) -> StoredArray:
    return _array(f"{path} ({name[:-4]})", partial(_open_member, path, name), size, None)


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _array(name: str, opener: Opener, available: int, mappable: Path | None) -> StoredArray:
    with reading(name), opener() as file:
        # NumPy would read a header of any stated length before it objects to that length.
        start = io.BytesIO(file.read(MAX_HEADER_BYTES))
        major, _ = np.lib.format.read_magic(start)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        try:
            shape, fortran, dtype = read_header(start)
        except (tokenize.TokenError, SyntaxError, TypeError) as error:
            raise ValueError("its header cannot be read") from error
        array = StoredArray(name, shape, dtype, opener, start.tell(), fortran, mappable)
    if dtype.hasobject:
        raise NncovError(
            f"{name} holds pickled Python objects, and loading those could run code. "
            "Save a plain numeric array instead, for example with numpy.stack."
        )
    array.check_size(available)
    return array
