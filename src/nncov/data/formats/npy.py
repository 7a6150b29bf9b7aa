"""Read NumPy's .npy and .npz files. Unlike `numpy.load`, this streams the arrays of an archive."""

import io
import re
import tokenize
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from nncov.data.archives import report_damage, zip_sizes
from nncov.data.stored_array import ArrayFile, Opener, StoredArray
from nncov.errors import NncovError, format_list

MAX_HEADER_BYTES = 10_000
_INPUT_KEYS = ("x", "images", "image", "imgs", "inputs", "input", "data", "features", "samples", "arr0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr1")
# The splits that each role prefers. "" stands for a key without a split, such as "x".
_PREFERRED_SPLITS = {"test": ("test", ""), "train": ("train", "training", "")}
_OTHER_SPLITS = ("test", "val", "valid", "train")


def is_npy(start: bytes) -> bool:
    return start.startswith(b"\x93NUMPY")


def is_npz(start: bytes) -> bool:
    return start.startswith(b"PK")


def read_npy(path: Path, role: str) -> ArrayFile:
    """Open a .npy file of inputs."""
    return ArrayFile(_read_header(str(path), lambda: path.open("rb"), path.stat().st_size, path))


def find_label_file(path: Path) -> Path | None:
    """Find y_test.npy beside x_test.npy, test_labels.npy beside test_images.npy, and the like."""
    input_key = re.compile(rf"(?<![a-z])({'|'.join(_INPUT_KEYS)})(?![a-z])")
    stem = path.stem.lower()
    label_stems = [input_key.sub(key, stem, count=1) for key in _LABEL_KEYS] + [f"{stem}_labels", f"{stem}_y"]
    siblings = {file.name.lower(): file for file in path.parent.iterdir()}
    for label_stem in label_stems:
        if label_stem != stem and f"{label_stem}.npy" in siblings:
            return siblings[f"{label_stem}.npy"]
    return None


def read_npz(path: Path, role: str) -> ArrayFile:
    """Open an .npz file, and find the inputs and labels for `role` by their keys."""
    sizes = _read_array_sizes(path)
    if not sizes:
        raise NncovError(
            f"{path} holds no NumPy arrays. A file from torch.save or pickle is not loaded, since that could "
            "run code: save the data with numpy.savez(path, x=inputs, y=labels)."
        )
    input_key, label_key = _choose_keys(sizes, role)
    if input_key is None:
        raise NncovError(
            f"Cannot tell which array of {path} holds the inputs: it has {format_list(sizes, 10)}. "
            "Save them with numpy.savez(path, x=inputs, y=labels)."
        )
    return ArrayFile(
        inputs=_read_member_header(path, input_key, sizes[input_key]),
        labels=None if label_key is None else _read_member_header(path, label_key, sizes[label_key]),
        other_names=[key for key in sizes if key not in (input_key, label_key)],
    )


def load_npz(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of an .npz file into memory, within the limits on their size."""
    return {key: _read_member_header(path, key, size).whole() for key, size in _read_array_sizes(path).items()}


def _choose_keys(keys: Collection[str], role: str) -> tuple[str | None, str | None]:
    """Return the keys of the inputs and of the labels. Each is None if it cannot be told."""
    keys_by_spelling = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}

    def find_key(words: tuple[str, ...], split: str) -> str | None:
        spellings = (spelling for word in words for spelling in (word + split, split + word))
        return next((keys_by_spelling[spelling] for spelling in spellings if spelling in keys_by_spelling), None)

    for split in _PREFERRED_SPLITS[role]:
        if find_key(_INPUT_KEYS, split):
            return find_key(_INPUT_KEYS, split), find_key(_LABEL_KEYS, split)
    splits = [split for split in _OTHER_SPLITS if find_key(_INPUT_KEYS, split)]
    label_key = find_key(_LABEL_KEYS, splits[0] if splits else "")
    if len(splits) == 1:
        return find_key(_INPUT_KEYS, splits[0]), label_key
    other_keys = [key for key in keys if key != label_key]
    return other_keys[0] if len(other_keys) == 1 else None, label_key


def _read_array_sizes(path: Path) -> dict[str, int]:
    """Return the unpacked size of each array in an archive, by its key."""
    return {name.removesuffix(".npy"): size for name, size in zip_sizes(path).items() if name.endswith(".npy")}


def _read_member_header(path: Path, key: str, size: int) -> StoredArray:
    return _read_header(f"{path} ({key})", partial(_open_member, path, key), size, None)


@contextmanager
def _open_member(path: Path, key: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        yield file


def _read_header(name: str, opener: Opener, available_bytes: int, npy_path: Path | None) -> StoredArray:
    """Read the header of one array, and check that it holds no pickles and fits in its file."""
    with report_damage(name), opener() as file:
        # NumPy would read a header of any stated length before it objects to that length.
        header = io.BytesIO(file.read(MAX_HEADER_BYTES))
        version, _ = np.lib.format.read_magic(header)
        parse_header = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
        try:
            shape, is_fortran_order, dtype = parse_header(header)
        except (tokenize.TokenError, SyntaxError, TypeError) as error:
            raise ValueError("its header cannot be read") from error
    if dtype.hasobject:
        raise NncovError(
            f"{name} holds pickled Python objects, and loading those could run code. "
            "Save a plain numeric array instead, for example with numpy.stack."
        )
    array = StoredArray(name, shape, dtype, opener, header.tell(), is_fortran_order, npy_path)
    array.check_size(available_bytes)
    return array
