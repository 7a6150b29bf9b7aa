"""Which inputs a page shows, and what it says under each."""

import base64
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nncov.reports.text import percent
from nncov.runs.run import Run
from nncov.runs.samples import Sample, top_indices

FAILURES, SURPRISES, PER_GAP, CONFUSIONS = 48, 24, 12, 6
_SURPRISE_SCORES = {
    "dsa": "far from their own class, measured against its distance to the next (DSA)",
    "lsa": "least likely under the training traces of their class (LSA)",
    "mdsa": "farthest from the centre of their class (MDSA)",
    "gini": "those that the model is least sure of (Gini), since no surprise criterion was measured",
}


@dataclass(frozen=True)
class Card:
    index: int
    name: str | None
    picture: str | None
    """Base64 of a JPEG."""
    lines: list[str]
    wrong: bool = False


def reference_cards(run: Run, indices: Iterable[int], most: int = PER_GAP) -> list[Card]:
    """Training inputs, those with a picture first."""
    known = run._reference_samples
    chosen = sorted(indices, key=lambda index: index not in known)[:most]
    if chosen and chosen[0] in known:
        chosen = [index for index in chosen if index in known]
    return [
        _card(index, sample, None, [run.class_name(sample.label)] if sample and sample.label >= 0 else [])
        for index, sample in ((index, known.get(index)) for index in chosen)
    ]


def suite_cards(run: Run, rows: Iterable[int], score: str | None = None) -> list[Card]:
    table, failed, cards = run.table, run.table.failed, []
    for row in rows:
        index, label, predicted = int(table.index[row]), int(table.label[row]), int(table.predicted[row])
        lines = [f"label: {run.class_name(label)}"] if label >= 0 else []
        if not table.finite[row]:
            lines.append("gives NaN")
        elif predicted not in (label, -1):
            lines.append(f"model: {run.class_name(predicted)}")
        if score and table.finite[row]:
            value = table.scores[score][row]
            lines.append(f"{percent(value, 0)} sure" if score == "confidence" else f"{score} {value:.3g}")
        name = table.names[row] if table.names else None
        cards.append(_card(index, run._samples.get(index), name, lines, bool(failed[row])))
    return cards


def failure_cards(run: Run, rows: np.ndarray) -> list[Card]:
    """The most confident of these failures, after any that gave NaN."""
    confidence = run.table.scores.get("confidence", np.full(run.inputs, np.nan))
    worst = rows[top_indices(np.nan_to_num(confidence[rows], nan=2), len(rows))].tolist()
    pictured = [row for row in worst if int(run.table.index[row]) in run._samples]
    return suite_cards(run, (pictured or worst)[:FAILURES], "confidence")


def surprise_cards(run: Run) -> tuple[str, list[Card]]:
    """What surprising means for this run, and the inputs that are most so."""
    for score, meaning in _SURPRISE_SCORES.items():
        if len(rows := top_indices(run.table.scores.get(score, np.zeros(0)), SURPRISES)):
            return meaning, suite_cards(run, rows.tolist(), score)
    return "", []


def confusions(run: Run) -> list[str]:
    table = run.table
    rows = table.failed & table.finite
    pairs = Counter(zip(table.label[rows].tolist(), table.predicted[rows].tolist(), strict=True))
    return [
        f"{run.class_name(a)} as {run.class_name(b)} ({n:,})" for (a, b), n in pairs.most_common(CONFUSIONS) if n > 1
    ]


def _card(index: int, sample: Sample | None, name: str | None, lines: list[str], wrong: bool = False) -> Card:
    picture = base64.b64encode(sample.picture).decode() if sample and sample.picture else None
    return Card(index, name or (sample.name if sample else None), picture, lines, wrong)
