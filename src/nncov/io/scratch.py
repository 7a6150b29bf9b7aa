"""Makes the hidden scratch folders in which outputs are written before they take their place.

A writer holds a lock on its folder. A folder that a killed process left is removed when that output is next written.
"""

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

_LOCK_FILE = ".lock"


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
