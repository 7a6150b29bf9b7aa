"""Serves stored findings as data where they are more than one array of inputs with their classes."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nncov.data.batch import Batch, index_range
from nncov.data.formats.findings_folder import FINDINGS, MANIFEST, read_arrays
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import LabelKind, read_labels
from nncov.data.ragged import unpack_inputs
from nncov.data.rebatching import make_batches
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.errors import NncovError, ResultWarning, command
from nncov.io.files import read_text
from nncov.io.storage import report_damage


def open_findings(folder: Path, options: ReadOptions) -> Source | None:
    """Open findings that differ in shape or that have a task's targets. Return None for any others."""
    with report_damage("findings folder", folder):
        manifest = json.loads(read_text(folder / MANIFEST))
        if not (manifest.get("has_details") or manifest.get("is_ragged")):
            return None
        return FindingsSource(folder, manifest["settings"].get("sampling_rate"), bool(manifest["classes"]), options)


class FindingsSource(Source):
    """This source holds the inputs of findings.npz in memory."""

    def __init__(self, folder: Path, sampling_rate: int | None, has_classes: bool, options: ReadOptions) -> None:
        arrays = read_arrays(folder / FINDINGS)
        self._x = unpack_inputs(arrays)
        if not len(self._x):
            raise NncovError(f"{folder} holds no findings. Give at least one input.")
        super().__init__(str(folder), len(self._x))
        self._template = Batch(None, index_range(range(0)), sampling_rate=sampling_rate)
        if options.labels is not None:
            self.labels = read_separate_labels(options, len(self._x), self.name)
        elif has_classes:
            self.labels = read_labels(arrays["y"], len(self._x), self.name, options.is_classifier)
            self.labels.kind = LabelKind.INDICES
        else:
            message = (
                f"{folder} is read without labels, because its targets hold only what the model got right on each "
                f"seed. To judge a model on the findings, use {command('replay')}."
            )
            self.warnings.append(ResultWarning("labels-not-found", message))

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for chunk in chunks(self.clip(rows), size or default_chunk_size(self._x[0].nbytes)):
            for batch in make_batches(self._template, self._x[list(chunk)]):
                indices = index_range(chunk)[batch.indices]
                yield self.labels.attach(replace(batch, indices=indices), indices.tolist())
