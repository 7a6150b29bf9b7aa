"""Reads the files that users name, and writes files so that half of one is never left behind.

An output is written in a hidden scratch folder before it takes its place, and the writer holds a lock on that folder.
A folder that a killed process left is removed when that output is next written.
"""

import codecs
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from nncov.errors import NncovError, UsageError, describe_error, option

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 2**28
# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_WORD_WITH_HIGH_BYTE = re.compile(rb"(?<![A-Za-z\x80-\xff])[A-Za-z]*[\x80-\xff][A-Za-z\x80-\xff]*")
# This is a byte that Windows-1252 has for neither ASCII nor common punctuation, such as quote marks and the euro.
_HIGH_BYTE = rb"[^\x00-\x80\x84\x85\x91-\x97\xa0\xab\xb0\xbb]"
# Western languages put an accent here and there among plain letters. Other alphabets do not.
_FOREIGN_PATTERNS = (
    # Cyrillic, Greek, Arabic and Chinese give words without a plain letter, or long runs of accents.
    rb"^(?=[\x80-\xff]+$).*?" + _HIGH_BYTE + rb"{2}",
    _HIGH_BYTE + rb"{6}",
    # Japanese, Polish and the encodings of DOS and old Macs give symbols and rare capitals inside words.
    rb"[\x82\x83\x86-\x8b\x98\xa4-\xa8\xac\xaf\xb3\xb8\xb9\xbc\xbe].",
    rb"[a-z]([\x8a\x8c\x8e\x9f\xb9]|\xbf[a-z])",
    # This is UTF-8, in a file with a stray byte elsewhere.
    rb"\xc3[\x80-\xbf]|\xe2\x80",
)
_FOREIGN_BYTES = re.compile(b"|".join(_FOREIGN_PATTERNS))
_MAX_FOREIGN_SHARE = 0.2
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

if sys.platform != "win32":
    import fcntl

_LOCK_FILE = ".lock"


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

    The file may be in UTF-8 or UTF-16. Any other is in `encoding` or, without one, in Windows-1252.
    """
    return read_text_and_guess(path, encoding)[0]


def read_text_and_guess(path: Path, encoding: str | None = None) -> tuple[str, str | None]:
    """Return what `read_text` does and, if the encoding had to be guessed, a sentence that states the guess."""
    start = first_bytes(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise NncovError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text file. Split it.")
    if start.startswith(_WORKBOOK_SIGNATURES):
        raise NncovError(f"{path} is a workbook or an archive. Save the sheet as CSV, or under a name ending in .xlsx.")
    data = path.read_bytes()
    guess = None
    known_encoding = _recognise_encoding(data, encoding)
    if known_encoding is None:
        text, guess = _decode_as_western(data, path)
    else:
        try:
            text = data.decode(known_encoding)
        except UnicodeError:
            raise NncovError(
                f"{path} is not text in {known_encoding}. Name its encoding with {option('encoding')}, "
                "or save it as UTF-8."
            ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NncovError(f"{path} is not text: line {line} holds a NUL byte. Remove it, or check the path.")
    # Some Windows programs end a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text).removeprefix("\ufeff").rstrip("\x1a"), guess


def _recognise_encoding(data: bytes, user_encoding: str | None) -> str | None:
    """Return the encoding that the bytes show, or else the user's.

    The bytes come first, because one option serves all the files of a call, and some of those may be in UTF-8.
    """
    if user_encoding is not None:
        try:
            "a".encode(user_encoding)
        except (LookupError, ValueError):
            raise UsageError(f"Unknown encoding '{user_encoding}'. Give a name such as utf-8 or cp1252.") from None
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return user_encoding or ("utf-16-be" if data[0] == 0 else "utf-16-le")
    if data.isascii():  # Some encodings, such as ISO-2022-JP, have only such bytes.
        return user_encoding or "utf-8"
    try:
        data.decode("utf-8")
    except UnicodeError:
        return user_encoding
    return "utf-8"


def _decode_as_western(data: bytes, path: Path) -> tuple[str, str]:
    """Decode bytes as Windows-1252, or raise an error if that gives words that no Western language has."""
    from charset_normalizer import from_bytes

    # The default threshold rejects short files that are full of symbols, such as "€5;ü", as implausible text.
    match = from_bytes(data, cp_isolation=["cp1252"], threshold=float("inf")).best()
    words = _WORD_WITH_HIGH_BYTE.findall(data)
    foreign_words = [word for word in words if _FOREIGN_BYTES.search(word)]
    example = b"".join((foreign_words or words)[:1]).decode("cp1252", "replace")[:30]
    if match is None or len(foreign_words) > _MAX_FOREIGN_SHARE * len(words):
        raise NncovError(
            f"{path} is not text in UTF-8 or UTF-16, and Windows-1252 would give words such as '{example}'. "
            f"Save it as UTF-8, or name its encoding, as in {option('encoding', 'cp1251')}."
        )
    return str(match), f"{path} is in Windows-1252, which gives '{example}'."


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


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yield an unused path on the file system of `target`, and create the folder of `target` if need be.

    The path lies in a folder of its own, because libraries put their own scratch files beside what they write.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(target)
    folder, lock = _create_locked_folder(target)
    try:
        with lock:
            yield folder / "new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _create_locked_folder(target: Path) -> tuple[Path, IO[bytes]]:
    """Create a scratch folder and lock it. Until then it looks abandoned, so another writer may force a retry."""
    while True:
        folder = target.parent / f"{_folder_prefix(target)}{os.urandom(4).hex()}.partial"
        folder.mkdir()
        try:
            lock = (folder / _LOCK_FILE).open("ab")
        except OSError:
            if not folder.exists():
                continue
            folder.rmdir()
            raise
        _acquire_lock(lock, wait=True)
        if (folder / _LOCK_FILE).exists():
            return folder, lock
        lock.close()


def remove_abandoned(target: Path) -> None:
    """Remove the scratch folders of `target` that no process has locked.

    Those of other outputs are left, because on some clusters the locks of other machines cannot be seen.
    """
    for folder in target.parent.glob(f"{glob.escape(_folder_prefix(target))}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if folder.is_symlink() or (folder / _LOCK_FILE).is_symlink():
                continue
            with (folder / _LOCK_FILE).open("ab") as lock:
                if _acquire_lock(lock, wait=False):
                    shutil.rmtree(folder)


def _folder_prefix(target: Path) -> str:
    return f".{target.name[:48]}."  # Names are limited to 255 bytes.


def _acquire_lock(file: IO[bytes], wait: bool) -> bool:
    """Lock a file until it is closed or its process dies, and return whether that succeeded.

    On a system without locks it never succeeds, so nothing counts as abandoned there.
    """
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
