"""Hidden folders in which outputs are made. One that a killed process left goes when that output is next written."""

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_LOCK = ".lock"


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A path that does not exist yet, on the file system of `target`, whose folder is made if need be.

    It lies in a folder of its own, because libraries put scratch files of theirs beside what they write.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(target)
    folder, lock = _claim(target)
    try:
        with lock:
            yield folder / "new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _claim(target: Path) -> tuple[Path, IO[bytes]]:
    """Until it is locked a new folder looks abandoned, so another writer may remove it."""
    while True:
        folder = target.parent / f"{_stem(target)}{os.urandom(4).hex()}.partial"
        folder.mkdir()
        try:
            lock = (folder / _LOCK).open("ab")
        except OSError:
            if not folder.exists():
                continue
            folder.rmdir()
            raise
        _lock(lock, wait=True)
        if (folder / _LOCK).exists():
            return folder, lock
        lock.close()


def remove_abandoned(target: Path) -> None:
    """Only those of `target`: on some clusters, the locks of other machines cannot be seen."""
    for folder in target.parent.glob(f"{glob.escape(_stem(target))}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if not folder.is_symlink() and not (folder / _LOCK).is_symlink():
                with (folder / _LOCK).open("ab") as lock:
                    if _lock(lock, wait=False):
                        shutil.rmtree(folder)


def _stem(target: Path) -> str:
    return f".{target.name[:48]}."  # Names are limited to 255 bytes.


def _lock(file: IO[bytes], wait: bool) -> bool:
    """The system frees a lock when its owner dies. Where there are no locks, nothing counts as abandoned."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
