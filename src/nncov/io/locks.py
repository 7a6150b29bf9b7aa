"""Keeps two writers from working on one output.

A writer holds the operating system's lock on a hidden file beside its output. That lock ends with the process, so a
file that a killed writer left blocks nobody, and the next writer removes it.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import xxhash

from nncov.errors import NncovError
from nncov.io.files import PathLike

if sys.platform != "win32":
    import fcntl

_scope: ContextVar[ExitStack] = ContextVar("lock_scope")


@contextmanager
def lock_scope() -> Iterator[None]:
    """Release, at the end of the block, the locks that `lock_outputs` takes inside it."""
    with ExitStack() as locks:
        token = _scope.set(locks)
        try:
            yield
        finally:
            _scope.reset(token)


def lock_outputs(paths: Iterable[PathLike]) -> None:
    """Lock files and folders to the end of the current `lock_scope`. Raise an error if another writer has one."""
    targets = {Path(os.path.realpath(path)): path for path in paths}
    for target, path in targets.items():
        # A folder's lock covers what is in it, and a lock file there would keep the folder from being empty.
        in_locked_folder = any(folder in targets for folder in target.parents)
        is_stream = Path(path).is_char_device() or Path(path).is_fifo()
        if in_locked_folder or is_stream:
            continue
        try:
            _scope.get().enter_context(_lock(target))
        except BlockingIOError:
            raise NncovError(
                f"Another nncov process or thread is writing {path}. Wait for it to end, or choose another path."
            ) from None
        except OSError:
            continue  # The file system has no locks, or is not writable there, which writing will report.


@contextmanager
def _lock(target: Path) -> Iterator[None]:
    """Hold the lock of `target` inside the block, and leave no file or empty folder behind."""
    digest = xxhash.xxh3_64_hexdigest(os.fsencode(target.name))
    lock_file = target.parent / f".{target.name[:48]}.{digest}.lock"  # Names are limited to 255 bytes.
    with ExitStack() as cleanup:
        for folder in reversed(target.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
        cleanup.callback(os.close, _open_locked(lock_file))
        if sys.platform != "win32":
            cleanup.callback(lock_file.unlink, missing_ok=True)
        yield


def _open_locked(path: Path) -> int:
    """Create and lock a file, and return its descriptor. Raise BlockingIOError if another writer holds it."""
    if sys.platform == "win32":
        try:
            # Windows deletes such a file when its process ends.
            return os.open(path, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            raise BlockingIOError from None
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o666)
        with ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                path.unlink(missing_ok=True)
                raise
            # The writer before may have removed the file between its opening and its locking.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    on_failure.pop_all()
                    return descriptor


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
