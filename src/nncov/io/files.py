"""Checks on the files that users name, and writes that never leave half a file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from nncov.errors import NncovError, describe_error
from nncov.io.scratch import scratch_beside

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 2**28


def first_bytes(path: Path, count: int = 16) -> bytes:
    """The start of a file that must exist, be readable and hold something."""
    try:
        # A pipe would lose these bytes to the check, and a device may never end.
        if _is_stream(path):
            raise NncovError(f"{path} is a pipe or a device. Save its content to a file first.")
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise NncovError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise NncovError(f"Cannot read {path}: {describe_error(error)}. Check the path.") from error
    if not start:
        raise NncovError(f"{path} is empty. Save or download it again.")
    if start.startswith(b"version https://"):
        raise NncovError(f"{path} is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
    return start


def read_text(path: Path) -> str:
    start = first_bytes(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise NncovError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text file. Split it.")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise NncovError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    data = path.read_bytes()
    encodings = ["utf-8-sig", "cp1252"]
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        encodings = ["utf-16"]
    elif b"\0" in start[:2]:
        encodings = ["utf-16-be" if start[0] == 0 else "utf-16-le"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
        if encoding == "utf-8-sig":
            line = text.count("\n", 0, text.index("\0")) + 1
            raise NncovError(f"{path} is not text: line {line} holds a NUL byte. Remove it, or check the path.")
    raise NncovError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def check_writable(path: PathLike) -> None:
    """Fail now on an output that would fail after the work is done."""
    target = Path(path)
    if target.is_dir():
        raise NncovError(f"{target} is a folder. Give a file name.")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not (os.access(folder, os.W_OK) or _is_stream(target)):
        raise NncovError(f"Cannot write {target}: {folder} is not a writable folder. Choose another path.")


def check_document(path: PathLike) -> None:
    """A report may replace text, but never a run, weights or data named by a slip."""
    check_writable(path)
    if Path(path).is_file():
        with Path(path).open("rb") as file:
            if b"\0" in file.read(512):
                raise NncovError(f"{path} exists and is not text, so it is kept. Choose another name.")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    with writing(path), scratch_beside(target) as scratch:
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        _flush(scratch)
        scratch.chmod(mode)
        if _is_stream(Path(path)):
            raise NncovError(f"{path} is not a regular file. Give a file name.")
        scratch.replace(target)


@contextmanager
def atomic_folder(path: Path, of: Path | None = None) -> Iterator[Path]:
    """A scratch folder that becomes `path`, which is absent or empty, if the block ends without an error.

    Messages name `of`, if `path` is only a step on the way there.
    """
    target = Path(os.path.realpath(path))
    with writing(of or path), scratch_beside(target) as scratch:
        scratch.mkdir()
        try:
            yield scratch
        except NncovError as error:
            raise type(error)(str(error).replace(str(scratch), str(of or path))) from error
        for file in filter(Path.is_file, scratch.rglob("*")):
            _flush(file)
        if target.exists():
            target.rmdir()
        scratch.rename(target)


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NncovError(f"Cannot write {what}: {describe_error(error)}. Any earlier file is unchanged.") from error


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    if _is_stream(Path(path)):
        with writing(path):
            Path(path).write_bytes(data)
        return
    with atomic_file(path) as scratch:
        scratch.write_bytes(data)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout: renaming over it would destroy it."""
    return path.is_char_device() or path.is_fifo()


def file_hash(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            state.update(block)
    return state.hexdigest()
