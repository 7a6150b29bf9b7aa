"""The warnings that follow from a run's content. They are not stored, so they stay true when runs are combined."""

from collections.abc import Iterator, Sequence

import numpy as np

from nncov.capture.layer_list import SkippedLayer
from nncov.criteria.result import Result
from nncov.errors import ResultWarning, format_count, format_list, option
from nncov.runs.activity import LayerActivity
from nncov.runs.table import InputTable

# With fewer labels than this, a low accuracy may be bad luck.
MIN_LABELS_FOR_CHANCE_WARNING = 10
# For these reasons, a layer that the user would expect to be measured was not.
_SKIP_CODES_TO_WARN_OF = ("never-ran", "unknown-operation", "torchscript")
_MAX_SHARDS_SEARCHED = 10_000


def input_warnings(table: InputTable) -> Iterator[ResultWarning]:
    """Warn of an empty suite, and of inputs that gave NaN or infinity."""
    if not len(table):
        yield ResultWarning(
            "empty-suite",
            f"The suite is empty. Check the data and any {option('shard')}; a generator can be read only once.",
        )
    non_finite = np.flatnonzero(~table.finite).tolist()
    if non_finite:
        names = format_list(map(table.describe, non_finite), 10)
        yield ResultWarning(
            "non-finite-inputs",
            f"{format_count(len(non_finite), 'input')} gave NaN or infinity, which no criterion counts: {names}.",
        )


def label_warnings(labels: np.ndarray, classes: int, accuracy: float) -> Iterator[ResultWarning]:
    """Warn of labels that the model has no class for, and of an accuracy near that of guessing."""
    unknown = labels[labels >= classes]
    if len(unknown):
        yield ResultWarning(
            "labels-out-of-range",
            f"{format_count(len(unknown), 'input')} with a label that the model lacks "
            f"({format_list(np.unique(unknown))}), counted as wrong. Its classes are 0 to {classes - 1}.",
        )
    chance = 1 / classes
    if (labels >= 0).sum() >= MIN_LABELS_FOR_CHANCE_WARNING and accuracy < chance + (1 - chance) / 10:
        yield ResultWarning(
            "accuracy-near-chance",
            f"Accuracy is {accuracy:.1%}, near chance ({chance:.1%}). Check the preprocessing ({option('mean')}, "
            f"{option('std')}, {option('channels')}, the range of values), the weights, and the label order "
            f"({option('classes')}).",
        )


def layer_warnings(
    layers: Sequence[LayerActivity], skipped: Sequence[SkippedLayer], table: InputTable
) -> Iterator[ResultWarning]:
    """Warn of layers that no input reached, and of those that could not be measured."""
    unreached = [layer.name for layer in layers if not layer.inputs]
    if unreached and table.finite.any():
        yield ResultWarning(
            "layers-not-reached",
            f"No input of the suite reached {format_list(unreached)}; these layers count as not covered.",
        )
    for code in _SKIP_CODES_TO_WARN_OF:
        group = [layer for layer in skipped if layer.code == code]
        if group:
            names = format_list(layer.name for layer in group)
            yield ResultWarning("layers-not-measured", f"Not measured: {names} ({group[0].reason}).")


def shard_warnings(shards: Sequence[tuple[int, int]]) -> Iterator[ResultWarning]:
    """Warn if several shards were combined and some are missing."""
    if len(shards) < 2:
        return
    count = shards[0][1]
    if len(shards) < count:
        missing = sorted(set(range(min(count, _MAX_SHARDS_SEARCHED))) - {index for index, _ in shards})
        yield ResultWarning(
            "shards-missing", f"This is {len(shards)} of {count} shards. Missing: {format_list(missing)}."
        )


def criterion_warnings(results: Sequence[Result]) -> Iterator[ResultWarning]:
    """Yield each warning of the criteria once, after the labels of all the criteria that gave it."""
    labels_by_warning: dict[str, list[str]] = {}
    for result in results:
        for warning in result.warnings:
            labels_by_warning.setdefault(warning, []).append(result.label)
    for warning, labels in labels_by_warning.items():
        yield ResultWarning.of(warning).prefixed(f"{', '.join(labels)}: ")
