"""Reads the files that users name, and writes files so that half of one is never left behind."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from nncov.errors import NncovError, UsageError, describe_error
from nncov.io.scratch import scratch_beside

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 2**28
# With more candidates than these, short Windows-1252 files are misread.
_TEXT_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def first_bytes(path: Path, count: int = 16) -> bytes:
    """Return the start of a file, after checking that it exists, is readable and is not empty."""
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


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the text of a file, with a newline for every kind of line end.

    Without an `encoding`, the file may be in UTF-8, UTF-16 or Windows-1252.
    """
    start = first_bytes(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise NncovError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text file. Split it.")
    if start.startswith(_WORKBOOK_SIGNATURES):
        raise NncovError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    text = _decode(path.read_bytes(), encoding)
    if text is None:
        raise NncovError(f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as UTF-8.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NncovError(f"{path} is not text: line {line} holds a NUL byte. Remove it, or check the path.")
    # Some Windows programs end a file with Ctrl-Z.
    return re.sub(r"\r+\n?", "\n", text).removeprefix("\ufeff").rstrip("\x1a")


def _decode(data: bytes, encoding: str | None) -> str | None:
    """Convert bytes to text, or return None if they are not in `encoding` or in any of the usual encodings."""
    if encoding is None and b"\0" in data[:2]:  # This is UTF-16 without a byte order mark.
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    # Valid UTF-8 is never guessed at, because the guess can prefer "aÂ°" in Windows-1252 to "a°".
    try:
        return data.decode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"Unknown encoding '{encoding}'. Give a name such as utf-8 or cp1252.") from None
    except UnicodeError:
        if encoding is not None:
            return None
    from charset_normalizer import from_bytes

    # The default threshold rejects short files that are full of symbols, such as "€5;ü", as implausible text.
    match = from_bytes(data, cp_isolation=_TEXT_ENCODINGS, threshold=float("inf")).best()
    return None if match is None else str(match)


def file_hash(path: Path) -> str:
    """Return a fingerprint of a file's content."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def check_writable(path: PathLike) -> None:
    """Raise an error at once if writing `path` would fail after the work is done."""
    target = Path(path)
    if target.is_dir():
        raise NncovError(f"{target} is a folder. Give a file name.")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not (os.access(folder, os.W_OK) or _is_stream(target)):
        raise NncovError(f"Cannot write {target}: {folder} is not a writable folder. Choose another path.")


def check_document(path: PathLike) -> None:
    """Check that a report may be written to `path`. It may replace text, but never a run, weights or data."""
    check_writable(path)
    if Path(path).is_file():
        with Path(path).open("rb") as file:
            if b"\0" in file.read(512):
                raise NncovError(f"{path} exists and is not text, so it is kept. Choose another name.")


def write_text(path: PathLike, text: str) -> None:
    """Write text as UTF-8, atomically."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    """Write bytes atomically, or directly if `path` is a pipe or a device."""
    if _is_stream(Path(path)):
        with report_write_errors(path):
            Path(path).write_bytes(data)
        return
    with atomic_file(path) as scratch:
        scratch.write_bytes(data)


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file that replaces `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    with report_write_errors(path), scratch_beside(target) as scratch:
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
    """Yield a scratch folder that becomes `path` if the block ends without an error.

    `path` must be absent or empty. If it is only a step on the way to the folder `of`, messages name that instead.
    """
    target = Path(os.path.realpath(path))
    with report_write_errors(of or path), scratch_beside(target) as scratch:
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
def report_write_errors(target: object) -> Iterator[None]:
    """Report an operating system error inside the block as a failure to write `target`."""
    try:
        yield
    except OSError as error:
        raise NncovError(f"Cannot write {target}: {describe_error(error)}. Any earlier file is unchanged.") from error


def _flush(path: Path) -> None:
    """Force a file onto the disk, because some file systems report a full disk only then."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, such as /dev/stdout, which renaming over it would destroy."""
    return path.is_char_device() or path.is_fifo()
