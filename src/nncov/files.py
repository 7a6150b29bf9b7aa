"""Checks on the files that users name, and writes that never leave half a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nncov.errors import NncovError, cause

PathLike = str | os.PathLike[str]


def first_bytes(path: Path, count: int = 16) -> bytes:
    """The start of a file that must exist, be readable and hold something."""
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise NncovError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise NncovError(f"Cannot read {path}: {cause(error)}. Check the path.") from error
    if not start:
        raise NncovError(f"{path} is empty. Save or download it again.")
    if start.startswith(b"version https://"):
        raise NncovError(f"{path} is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
    return start


def check_writable(path: PathLike) -> None:
    """Fail now on an output that would fail after the work is done."""
    target = Path(path)
    if target.is_dir():
        raise NncovError(f"{target} is a folder. Give a file name.")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not (os.access(folder, os.W_OK) or _is_stream(target)):
        raise NncovError(f"Cannot write {target}: {folder} is not a writable folder. Choose another path.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        if _is_stream(Path(path)):
            raise NncovError(f"{path} is not a regular file. Give a file name.")
        scratch.replace(target)
    except OSError as error:
        raise NncovError(f"Cannot write {path}: {cause(error)}. Any earlier file is unchanged.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    if _is_stream(Path(path)):
        Path(path).write_bytes(data)
        return
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout: renaming over it would destroy it."""
    return path.is_char_device() or path.is_fifo()
