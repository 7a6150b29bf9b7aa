"""Read a folder that `fuzz` or `attack` wrote as data, and replace its files all at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.formats.npy import load_npz
from nncov.data.ragged import is_ragged, unpack_inputs
from nncov.errors import NncovError, describe_error
from nncov.io.files import atomic_folder, first_bytes

MANIFEST = "findings.json"
FINDINGS = "findings.npz"
ORIGINALS = "originals.npz"
# Texts and rows are also written as tables, with a row for each finding in both.
FINDINGS_TABLE = "findings.jsonl"
ORIGINALS_TABLE = "originals.jsonl"
# Audio is also written as files, which those tables list. They are numbered by finding, and by the seed's index.
FINDING_CLIP = "finding-{}.wav"
ORIGINAL_CLIP = "seed-{}.wav"
_INCOMING = ".nncov-incoming"


def findings_folder(data: Any) -> Path | None:
    """Return the findings folder that `data` names, directly or by one of its files, or else None."""
    path = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if not isinstance(path, str | Path):
        return None
    folder = Path(path).parent if Path(path).name in (MANIFEST, FINDINGS) else Path(path)
    finish_interrupted_write(folder)
    return folder if (folder / MANIFEST).is_file() else None


@contextmanager
def atomic_files(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files replace those in `folder`: all of them, or none after an error or a kill.

    No system renames several files in one step. So they arrive together as a hidden folder, and if the
    process dies while it moves them out of that, the next reader does the rest.
    """
    finish_interrupted_write(folder)
    with atomic_folder(folder / _INCOMING, of=folder) as scratch:
        yield scratch
    finish_interrupted_write(folder)


def finish_interrupted_write(folder: Path) -> None:
    """Move files that have arrived into their places, the manifest last."""
    incoming = folder / _INCOMING
    if not incoming.is_dir() or incoming.is_symlink():
        return
    try:
        # A reader may be doing the same at the same time.
        with suppress(FileNotFoundError):
            for file in sorted(incoming.iterdir(), key=lambda file: file.name == MANIFEST):
                with suppress(FileNotFoundError):
                    file.replace(folder / file.name)
            incoming.rmdir()
    except OSError as error:
        raise NncovError(
            f"Cannot finish the interrupted writing of {folder}: {describe_error(error)}. Make it writable."
        ) from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Check that an .npz file exists, and read all its arrays."""
    first_bytes(path)
    return load_npz(path)


def originals_of(folder: Path) -> np.ndarray | list[np.ndarray] | Path:
    """Return the input that each finding came from, as an array, a list of arrays or the path of a table."""
    if (folder / ORIGINALS_TABLE).exists():
        return folder / ORIGINALS_TABLE
    findings = read_arrays(folder / FINDINGS)
    originals = read_arrays(folder / ORIGINALS)
    if "source" not in findings or not np.isin(findings["source"], originals.get("source", ())).all():
        raise NncovError(f"The files in {folder} do not belong together. Copy or make the folder again.")
    x = unpack_inputs(originals)[np.searchsorted(originals["source"], findings["source"])]
    return list(x) if is_ragged(x) else np.asarray(x)
