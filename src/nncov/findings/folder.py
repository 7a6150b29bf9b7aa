"""Writes and reads the folder in which `fuzz` and `attack` store their findings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from nncov.data.ragged import is_ragged, pack_inputs, unpack_inputs
from nncov.data.records import Records, json_lines
from nncov.errors import NncovError, command, format_list, option
from nncov.findings.clip_files import write_clips
from nncov.findings.schemas import StoredDetails
from nncov.io.files import PathLike, check_writable, read_text, write_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.storage import checksum, read_tree, report_damage, write_tree
from nncov.results import to_json_value
from nncov.version import __version__

REPORT = "report.html"
CHECKPOINT = "checkpoint"
DETAILS = "details.safetensors"
# The inputs of all findings together may take this much memory.
MAX_BYTES = 2**31
MAX_SHOWN = 100


def shown_rows(count: int) -> list[int]:
    """Choose the findings that a report shows. They are a random sample, because the best ones would flatter."""
    rows: list[int] = np.random.default_rng(0).permutation(count)[:MAX_SHOWN].tolist()
    return rows


@dataclass(frozen=True, eq=False)
class FindingDetails:
    """Holds what a task other than classification adds to the inputs, as JSON values and arrays."""

    targets: Sequence[Any]
    """What the task expects for each original, as `target_to_stored` returns it."""
    motions: Sequence[Mapping[str, Any] | None]
    """For each finding, the fields of the `Motion` that moves its original's target, or None."""
    drawings: Mapping[int, Mapping[str, Any]]
    """For each of the `shown_rows` that the task can draw, what `Drawing.to_json` returned."""


@dataclass(frozen=True, eq=False)
class FindingInputs:
    """Holds the failing inputs, with a row for each finding, and the original inputs that they were made from."""

    x: np.ndarray
    """The failing inputs, laid out and typed like the data. If their shapes differ, it is an array of arrays."""
    y: np.ndarray
    """The expected class, or the original's output if that is a row of numbers, or else -1."""
    predicted: np.ndarray
    """The predicted class, or the finding's output if that is a row of numbers, or else -1."""
    source: np.ndarray
    """The index of each finding's original in the data."""
    original_x: np.ndarray
    """Each original that has a finding, once."""
    original_source: np.ndarray
    """The index of each of `original_x` in the data, in ascending order."""
    details: FindingDetails | None = None

    def original_rows(self, rows: Any) -> Any:
        """Return where `original_x` has the original of each of the findings that the NumPy index `rows` selects."""
        return np.searchsorted(self.original_source, self.source[rows])

    def originals(self, rows: Any) -> np.ndarray:
        """Return the original of each of the findings that the NumPy index `rows` selects."""
        return np.asarray(self.original_x[self.original_rows(rows)])

    def files(self) -> dict[str, dict[str, np.ndarray]]:
        """Return the named arrays of each .npz file in the folder."""
        _, first_rows = np.unique(self.source, return_index=True)
        return {
            FINDINGS: {**pack_inputs(self.x), "y": self.y, "predicted": self.predicted, "source": self.source},
            ORIGINALS: {**pack_inputs(self.original_x), "y": self.y[first_rows], "source": self.original_source},
        }


def check_folder_unused(folder: Path, remedy: str | None = None) -> None:
    """Raise an error unless `folder` is absent or empty, and can be written. `remedy` is the error's last sentence."""
    if folder.exists() and not folder.is_dir():
        raise NncovError(f"{folder} is a file, and is kept. Give {option('out')} a folder.")
    check_writable(folder / MANIFEST)
    finish_interrupted_write(folder)
    names = sorted(path.name for path in folder.glob("[!.]*"))
    if names:
        remedy = remedy or f"Choose another {option('out')}."
        raise NncovError(f"{folder} already holds {format_list(names, 3)}, and is kept as it is. {remedy}")


def write_folder(folder: Path, made_by: str, manifest: Mapping[str, Any], inputs: FindingInputs | None) -> None:
    """Write the manifest and the inputs together, so that an interruption cannot leave a mix of old and new files.

    Args:
        folder: The findings folder.
        made_by: The name of the command that made the findings.
        manifest: The content of findings.json, which includes the keys of `StoredManifest`.
        inputs: The failing inputs, or None if they are private.
    """
    files = {} if inputs is None else inputs.files()
    content = {
        "format": FORMATS["findings"],
        "version": __version__,
        "made_by": made_by,
        **manifest,
        "checksums": {name: checksum(arrays) for name, arrays in files.items()},
    }
    with atomic_files(folder) as scratch:
        if inputs is not None and is_ragged(inputs.x):
            content["is_ragged"] = True
        if inputs is not None and inputs.details is not None:
            content["has_details"] = True
            write_tree(scratch / DETAILS, "findings", vars(inputs.details))
        for name, arrays in files.items():
            with (scratch / name).open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
        if inputs is not None and manifest["settings"].get("records"):
            _write_tables(scratch, inputs, manifest)
        if inputs is not None and made_by == "fuzz" and manifest["settings"].get("sampling_rate"):
            _write_clips(scratch, inputs, manifest)
        write_text(scratch / MANIFEST, json.dumps(to_json_value(content), allow_nan=False) + "\n")


def _write_tables(folder: Path, inputs: FindingInputs, manifest: Mapping[str, Any]) -> None:
    """Write findings that are texts or rows, and their originals, as JSON Lines with the columns of the data."""
    template = Records.from_schema(manifest["settings"]["records"])
    labels = (inputs.y.squeeze(1) if inputs.y.shape[1:] == (1,) else inputs.y).tolist()
    extra_columns = {"source": inputs.source.tolist(), "predicted": to_json_value(inputs.predicted)}
    findings = manifest["findings"]
    if inputs.details is not None and (inputs.y.ndim == 1 or "label" in manifest["settings"]["oracles"]):
        labels = [_to_cell(inputs.details.targets[row]) for row in inputs.original_rows(slice(None))]
        extra_columns["expected"] = [finding.get("expected_text") for finding in findings]
        extra_columns["predicted"] = [finding.get("predicted_text") for finding in findings]
    tables = {FINDINGS_TABLE: inputs.x, ORIGINALS_TABLE: inputs.originals(slice(None))}
    for name, json_rows in tables.items():
        rows = template.with_json_rows(json_rows).as_dicts(labels, **extra_columns)
        write_text(folder / name, json_lines(rows))


def _to_cell(stored_target: Any) -> Any:
    """Return an answer, a list, or words with their tags as a label that can be read back. Other targets give None."""
    pairs = stored_target.get("dict", ()) if isinstance(stored_target, dict) else ()
    fields = {str(key): value for key, value in pairs}
    if fields.keys() == {"words", "tags"}:
        return fields
    return to_json_value(stored_target) if isinstance(stored_target, str | list) else None


def _write_clips(folder: Path, inputs: FindingInputs, manifest: Mapping[str, Any]) -> None:
    """Write findings that are audio with their transcripts or classes. Other labels stay in the folder's details."""
    labels: list[Any] = [None] * len(inputs.x)
    if manifest["settings"]["task"] == "transcription":
        labels = [finding.get("expected_text") for finding in manifest["findings"]]
    elif manifest["classes"]:
        labels = inputs.y.tolist()
    originals = inputs.originals(slice(None))
    write_clips(folder, inputs.x, originals, inputs.source.tolist(), labels, manifest["settings"]["sampling_rate"])


def read_folder(path: PathLike) -> tuple[dict[str, Any], FindingInputs | None]:
    """Return the content of findings.json, and the inputs unless they were kept private."""
    folder = findings_folder(path) or Path(path)
    if not (folder / MANIFEST).is_file():
        problem = "is not a folder that fuzz or attack wrote" if folder.exists() else "does not exist"
        remedy = "Check the path"
        if (folder / CHECKPOINT).exists():
            remedy = f"Finish its campaign by giving {option('resume')} to {command('fuzz')}"
        raise NncovError(f"{folder} {problem}: there is no {MANIFEST}. {remedy}.")
    with report_damage("findings folder", folder):
        manifest = json.loads(read_text(folder / MANIFEST))
        check_format(manifest, folder, "findings")
        if not manifest["checksums"]:
            return manifest, None
        findings = _read_verified_arrays(folder / FINDINGS, manifest["checksums"])
        originals = _read_verified_arrays(folder / ORIGINALS, manifest["checksums"])
        inputs = FindingInputs(
            x=unpack_inputs(findings),
            y=findings["y"],
            predicted=findings["predicted"],
            source=findings["source"],
            original_x=unpack_inputs(originals),
            original_source=originals["source"],
        )
        if manifest.get("has_details"):
            inputs = replace(inputs, details=_read_details(folder / DETAILS, inputs))
    return manifest, inputs


def _read_details(path: Path, inputs: FindingInputs) -> FindingDetails:
    stored = StoredDetails.parse(read_tree(path, "findings"))
    if (len(stored.targets), len(stored.motions)) != (len(inputs.original_x), len(inputs.x)):
        raise ValueError(f"{path.name} is not the file that {MANIFEST} describes")
    motions = [None if motion is None else motion.model_dump() for motion in stored.motions]
    return FindingDetails(stored.targets, motions, stored.drawings)


def _read_verified_arrays(path: Path, checksums: Mapping[str, str]) -> dict[str, np.ndarray]:
    arrays = read_arrays(path)
    if checksum(arrays) != checksums[path.name]:
        raise ValueError(f"{path.name} is not the file that {MANIFEST} describes")
    return arrays
