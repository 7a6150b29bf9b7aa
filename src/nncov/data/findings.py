"""A folder that `fuzz` or `attack` wrote, as data."""

from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.npy import whole_npz
from nncov.errors import NncovError
from nncov.files import first_bytes

MANIFEST, FINDINGS, ORIGINALS = "findings.json", "findings.npz", "originals.npz"
# Sentences and rows are also written as tables, with a row for each finding in both.
FINDINGS_TABLE, ORIGINALS_TABLE = "findings.jsonl", "originals.jsonl"


def findings_folder(data: Any) -> Path | None:
    """The folder, if `data` names it or its findings."""
    named = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if not isinstance(named, str | Path):
        return None
    folder = Path(named).parent if Path(named).name in (MANIFEST, FINDINGS) else Path(named)
    return folder if (folder / MANIFEST).is_file() else None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    first_bytes(path)
    return whole_npz(path)


def originals_of(folder: Path) -> np.ndarray | Path:
    """For each finding, the input that it came from."""
    if (folder / ORIGINALS_TABLE).exists():
        return folder / ORIGINALS_TABLE
    findings, originals = read_arrays(folder / FINDINGS), read_arrays(folder / ORIGINALS)
    if "source" not in findings or not np.isin(findings["source"], originals.get("source", ())).all():
        raise NncovError(f"The files in {folder} do not belong together. Copy or make the folder again.")
    return np.asarray(originals["x"][np.searchsorted(originals["source"], findings["source"])])
