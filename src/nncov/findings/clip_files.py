"""Writes findings that are audio as WAV files, which can be played and read as data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.formats.findings_folder import FINDING_CLIP, FINDINGS_TABLE, ORIGINAL_CLIP, ORIGINALS_TABLE
from nncov.data.records import json_lines
from nncov.data.table import SUBSET_COLUMN
from nncov.io.files import write_text
from nncov.io.user_code import import_extra


def write_clips(
    folder: Path, clips: np.ndarray, originals: np.ndarray, sources: Sequence[int], labels: Sequence[Any], rate: int
) -> None:
    """Write each finding and each seed, and two tables that list them. All arguments have an item for each finding."""
    soundfile = import_extra("soundfile", "audio")
    finding_names = [FINDING_CLIP.format(row) for row in range(len(clips))]
    original_names = [ORIGINAL_CLIP.format(source) for source in sources]
    for table, names, waveforms in (
        (FINDINGS_TABLE, finding_names, clips),
        (ORIGINALS_TABLE, original_names, originals),
    ):
        for name, samples in dict(zip(names, waveforms, strict=True)).items():
            soundfile.write(folder / name, samples, rate, subtype="FLOAT")  # Rounding could undo a failure.
        rows = (
            {"file_name": name, "transcription" if isinstance(label, str) else "label": label, SUBSET_COLUMN: source}
            for name, label, source in zip(names, labels, sources, strict=True)
        )
        write_text(folder / table, json_lines(rows))
