"""The folder that `fuzz` and `attack` leave: the findings, their originals, and a manifest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.formats.findings_folder import (
    FINDINGS,
    FINDINGS_TABLE,
    MANIFEST,
    ORIGINALS,
    ORIGINALS_TABLE,
    atomic_files,
    findings_folder,
    finish_interrupted_write,
    read_arrays,
)
from nncov.data.records import Records, json_lines
from nncov.errors import NncovError, format_list
from nncov.io.files import PathLike, check_writable, read_text, write_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.storage import checksum, damaged_file_error
from nncov.results import to_json_value
from nncov.version import __version__

REPORT = "report.html"
CHECKPOINT = "checkpoint"
MAX_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class FindingInputs:
    """A row for each finding, and one for each original that has a finding."""

    x: np.ndarray
    y: np.ndarray
    """The expected class, or for a model without classes the original's output."""
    predicted: np.ndarray
    source: np.ndarray
    original_x: np.ndarray
    original_source: np.ndarray
    """Ascending."""

    def originals(self, rows: Any) -> np.ndarray:
        return np.asarray(self.original_x[np.searchsorted(self.original_source, self.source[rows])])

    def files(self) -> dict[str, dict[str, np.ndarray]]:
        first = np.unique(self.source, return_index=True)[1]
        return {
            FINDINGS: {"x": self.x, "y": self.y, "predicted": self.predicted, "source": self.source},
            ORIGINALS: {"x": self.original_x, "y": self.y[first], "source": self.original_source},
        }


def check_folder_unused(folder: Path, remedy: str = "Choose another --out.") -> None:
    if folder.exists() and not folder.is_dir():
        raise NncovError(f"{folder} is a file, and is kept. Give --out a folder.")
    check_writable(folder / MANIFEST)
    finish_interrupted_write(folder)
    if held := sorted(path.name for path in folder.glob("[!.]*")):
        raise NncovError(f"{folder} already holds {format_list(held, 3)}, and is kept as it is. {remedy}")


def write_folder(folder: Path, made_by: str, manifest: Mapping[str, Any], inputs: FindingInputs | None) -> None:
    """The manifest names the arrays that go with it."""
    with atomic_files(folder) as scratch:
        _write_files(scratch, made_by, manifest, inputs)


def _write_files(folder: Path, made_by: str, manifest: Mapping[str, Any], inputs: FindingInputs | None) -> None:
    files = inputs.files() if inputs else {}
    for name, arrays in files.items():
        with (folder / name).open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    if inputs and (form := manifest["settings"].get("records")):
        y = inputs.y.squeeze(1) if inputs.y.shape[1:] == (1,) else inputs.y
        more = {"source": inputs.source.tolist(), "predicted": to_json_value(inputs.predicted)}
        for name, x in {FINDINGS_TABLE: inputs.x, ORIGINALS_TABLE: inputs.originals(slice(None))}.items():
            write_text(
                folder / name, json_lines(Records.from_schema(form).with_json_rows(x).as_dicts(y.tolist(), **more))
            )
    head = {"format": FORMATS["findings"], "version": __version__, "made_by": made_by}
    sums = {name: checksum(arrays) for name, arrays in files.items()}
    write_text(
        folder / MANIFEST, json.dumps(to_json_value({**head, **manifest, "checksums": sums}), allow_nan=False) + "\n"
    )


def read_folder(path: PathLike) -> tuple[dict[str, Any], FindingInputs | None]:
    """The manifest, and the inputs unless they were withheld with --no-samples."""
    folder = findings_folder(path) or Path(path)
    if not (folder / MANIFEST).is_file():
        problem = "is not a folder that fuzz or attack wrote" if folder.exists() else "does not exist"
        remedy = "Finish its campaign with fuzz --resume" if (folder / CHECKPOINT).exists() else "Check the path"
        raise NncovError(f"{folder} {problem}: there is no {MANIFEST}. {remedy}.")
    try:
        manifest = json.loads(read_text(folder / MANIFEST))
        check_format(manifest, folder, "findings")
        files = {name: read_arrays(folder / name) for name in (FINDINGS, ORIGINALS) if manifest["checksums"]}
        for name, arrays in files.items():
            if checksum(arrays) != manifest["checksums"][name]:
                raise ValueError(f"{name} is not the file that {MANIFEST} describes")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_file_error(folder, "findings folder", error) from error
    if not files:
        return manifest, None
    originals = files[ORIGINALS]
    return manifest, FindingInputs(**files[FINDINGS], original_x=originals["x"], original_source=originals["source"])
