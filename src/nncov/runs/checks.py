"""Warnings that follow from a run's content, so that they stay true when runs are combined."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nncov.capture.layer_list import NEEDS_ATTENTION
from nncov.errors import format_count, format_list

if TYPE_CHECKING:
    from nncov.runs.run import Run

FEW_LABELS = 10


def run_warnings(run: "Run") -> Iterator[str]:
    table = run.table
    if not len(table):
        yield "The suite is empty. Check the data and any --shard; a generator can be read only once."
    if len(bad := np.flatnonzero(~table.finite)):
        names = format_list(map(table.describe, bad.tolist()), 10)
        yield f"{format_count(len(bad), 'input')} gave NaN or infinity, which no criterion counts: {names}."
    yield from _label_warnings(run)
    if table.finite.any() and (unreached := [layer.name for layer in run.layers if not layer.inputs]):
        yield f"No input of the suite reached {format_list(unreached)}; these layers count as not covered."
    for reason in NEEDS_ATTENTION:
        if names := format_list(layer.name for layer in run.skipped if layer.reason == reason):
            yield f"Not measured: {names} ({reason})."
    if len(run.shards) > 1 and len(run.shards) < (count := run.shards[0][1]):
        missing = sorted(set(range(min(count, 10_000))) - {index for index, _ in run.shards})
        yield f"This is {len(run.shards)} of {count} shards. Missing: {format_list(missing)}."
    remarks: dict[str, list[str]] = {}
    for result in run.criteria:
        for warning in result.warnings:
            remarks.setdefault(warning, []).append(result.label)
    yield from (f"{', '.join(labels)}: {warning}" for warning, labels in remarks.items())


def _label_warnings(run: "Run") -> Iterator[str]:
    labels, accuracy = run.table.label, run.accuracy
    if run.classes is None or accuracy is None:
        return
    if len(beyond := labels[labels >= run.classes]):
        yield (
            f"{format_count(len(beyond), 'input')} with a label that the model lacks ({format_list(np.unique(beyond))}), "
            f"counted as wrong. Its classes are 0 to {run.classes - 1}."
        )
    chance = 1 / run.classes
    if (labels >= 0).sum() >= FEW_LABELS and accuracy < chance + (1 - chance) / 10:
        yield (
            f"Accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check the preprocessing (--mean, --std, "
            "--channels, the range of values), the weights, and the label order (--classes)."
        )
