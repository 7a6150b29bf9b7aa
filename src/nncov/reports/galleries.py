"""Chooses the inputs that a page shows, and prepares their images, captions and marked changes."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal

import numpy as np
from markupsafe import Markup
from PIL import Image

from nncov.data.records import Records, RecordValues
from nncov.data.waveforms import is_mp3
from nncov.reports.task_sections import shorten_cell
from nncov.reports.text import format_percent
from nncov.runs.run import Run
from nncov.runs.samples import Sample, top_indices

MAX_FAILURES = 48
MAX_SURPRISES = 24
MAX_INPUTS_PER_GAP = 12
MAX_CONFUSIONS = 6
MAX_LOSSLESS_SIDE = 64
MAX_IMAGE_SIDE = 160
CONTEXT_CHARACTERS = 120

# The scores that say how surprising an input is, in order of preference, and what a high one means.
_SURPRISE_SCORES = {
    "dsa": "far from their own class, measured against its distance to the next (DSA)",
    "lsa": "least likely under the training traces of their class (LSA)",
    "mdsa": "farthest from the centre of their class (MDSA)",
    "gini": "those that the model is least sure of (Gini), since no surprise criterion was measured",
}

TextSpan = tuple[Literal["same", "old", "new"], str]
"""A piece of text, and whether it was kept, removed or added."""


@dataclass(frozen=True)
class InputCard:
    """One input of a run, as a gallery shows it."""

    index: int
    name: str | None
    image: str | None
    """A JPEG file, or for a clip an MP3 file, in base64."""
    lines: list[str]
    failed: bool = False

    @property
    def is_clip(self) -> bool:
        return self.image is not None and is_mp3(base64.b64decode(self.image[:4]))


def reference_cards(run: Run, indices: Iterable[int], limit: int = MAX_INPUTS_PER_GAP) -> list[InputCard]:
    """Make cards for training inputs. If the run stores samples of any of them, only those are shown."""
    samples = run._reference_samples
    candidates = list(indices)
    sampled = [index for index in candidates if index in samples]
    cards = []
    for index in (sampled or candidates)[:limit]:
        sample = samples.get(index)
        lines = [run.class_name(sample.label)] if sample and sample.label >= 0 else []
        cards.append(_make_card(index, sample, None, lines))
    return cards


def failure_cards(run: Run, rows: np.ndarray) -> list[InputCard]:
    """Make cards for the most confident of these failures, after any that gave NaN."""
    confidence = run.table.scores.get("confidence", np.full(run.inputs, np.nan))
    worst_first = rows[top_indices(np.nan_to_num(confidence[rows], nan=2), len(rows))].tolist()
    sampled = [row for row in worst_first if int(run.table.index[row]) in run._samples]
    return _suite_cards(run, (sampled or worst_first)[:MAX_FAILURES], "confidence")


def surprise_cards(run: Run) -> tuple[str, list[InputCard]]:
    """Return what "surprising" means for this run, and cards for its most surprising inputs."""
    for score, meaning in _SURPRISE_SCORES.items():
        rows = top_indices(run.table.scores.get(score, np.zeros(0)), MAX_SURPRISES)
        if len(rows):
            return meaning, _suite_cards(run, rows.tolist(), score)
    return "", []


def _suite_cards(run: Run, rows: Iterable[int], score: str) -> list[InputCard]:
    """Make cards for rows of the run's table, with the label, any other prediction, and the named score."""
    table = run.table
    failed = table.failed
    cards = []
    for row in rows:
        index = int(table.index[row])
        label, predicted = run._describe_row(row)
        lines = [f"label: {shorten_cell(label)}"] if label else []
        if table.finite[row]:
            if predicted and (predicted != label or failed[row]):
                lines.append(f"model: {shorten_cell(predicted)}")
            value = table.scores[score][row] if score in table.scores else np.nan
            if not np.isnan(value):
                lines.append(f"{format_percent(value, 0)} sure" if score == "confidence" else f"{score} {value:.3g}")
        else:
            lines.append("gives NaN")
        name = table.names[row] if table.names else None
        cards.append(_make_card(index, run._samples.get(index), name, lines, bool(failed[row])))
    return cards


def _make_card(
    index: int, sample: Sample | None, name: str | None, lines: list[str], failed: bool = False
) -> InputCard:
    if sample is None:
        return InputCard(index, name, None, lines, failed)
    image = base64.b64encode(sample.thumbnail).decode() if sample.thumbnail else None
    return InputCard(index, name or sample.name, image, lines, failed)


def common_confusions(run: Run) -> list[str]:
    """Describe the pairs of label and wrong prediction that occur most often, and more than once."""
    table = run.table
    rows = table.failed & table.finite
    pairs = Counter(zip(table.label[rows].tolist(), table.predicted[rows].tolist(), strict=True))
    return [
        f"{run.class_name(label)} as {run.class_name(predicted)} ({count:,})"
        for (label, predicted), count in pairs.most_common(MAX_CONFUSIONS)
        if count > 1
    ]


def to_unit_image(x: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """Convert a stored input to floats in [0, 1] of shape (height, width, 1 or 3), by its folder's settings."""
    if x.dtype == np.uint8:
        low, high = 0, 255
    else:
        low, high = settings["bounds"] or (0, 1)
    if settings["colour_axis"] == "first":
        x = np.moveaxis(x, 0, -1)
    values = np.atleast_3d(x).astype(np.float32)
    channels = 3 if values.shape[2] >= 3 else 1
    image: np.ndarray = (values[..., :channels] - low) / (high - low)
    return image.clip(0, 1)


def to_data_uri(unit_image: np.ndarray, side: int = MAX_IMAGE_SIDE) -> str:
    """Encode an image for an `<img>`. A small one stays exact, because compression would hide the changes to it."""
    values = (unit_image * 255).round().astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    file_format = "png" if max(image.size) <= MAX_LOSSLESS_SIDE else "jpeg"
    image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, file_format, quality=90)
    return f"data:image/{file_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnail_uri(thumbnail: bytes) -> Markup:
    """Encode a stored JPEG or MP3 file for a page. As markup, it is exempt from the limit on the length of a text."""
    media_type = "audio/mpeg" if is_mp3(thumbnail) else "image/jpeg"
    return Markup(f"data:{media_type};base64,{base64.b64encode(thumbnail).decode()}")


def file_uri(file: bytes) -> Markup:
    """Encode a JPEG, PNG, WAV or MP3 file of a drawing for a page."""
    media_types = {b"\xff\xd8": "image/jpeg", b"\x89P": "image/png", b"RI": "audio/wav"}
    return Markup(f"data:{media_types.get(file[:2], 'audio/mpeg')};base64,{base64.b64encode(file).decode()}")


def mark_changes(records: Records, before: RecordValues, after: RecordValues) -> list[TextSpan]:
    """Mark the words that changed in a text, or list the cells that changed in the row of a table."""
    spans: list[TextSpan] = []
    for column, old, new in zip(records.columns, before, after, strict=True):
        if records.is_text:
            if spans:
                spans.append(("same", " | "))
            spans += _mark_words(old, new)
        elif old != new:
            separator = ", " if spans else ""
            spans += [("same", f"{separator}{column} "), ("old", _format_cell(old))]
            spans += [("same", " "), ("new", _format_cell(new))]
    return spans


def _format_cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _mark_words(old: str, new: str) -> Iterator[TextSpan]:
    """Compare two texts word by word. A long unchanged stretch is cut in the middle."""
    old_words = re.findall(r"\w+|\W", old)
    new_words = re.findall(r"\w+|\W", new)
    matcher = SequenceMatcher(None, old_words, new_words, autojunk=False)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        old_text = "".join(old_words[old_start:old_end])
        new_text = "".join(new_words[new_start:new_end])
        if operation == "equal":
            if len(old_text) > 2 * CONTEXT_CHARACTERS:
                old_text = f"{old_text[:CONTEXT_CHARACTERS]} … {old_text[-CONTEXT_CHARACTERS:]}"
            yield "same", old_text
            continue
        if old_text:
            yield "old", old_text
        if new_text:
            yield "new", new_text
