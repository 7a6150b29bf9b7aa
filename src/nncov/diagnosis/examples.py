"""Chooses the inputs that illustrate slices, gaps and the user's groups.

Examples are drawn by their hashes, not from the extremes, so they are typical and do not depend on the order of the
data. Those that have a thumbnail come first, because a run keeps few.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import xxhash

from nncov.diagnosis.findings import Cause, ConfirmedGroup, DataName, Example, Gap, Headline
from nncov.diagnosis.results import Diagnosis

EXAMPLES = 10
# This many examples of a headline are drawn with their labels beside their predictions.
DRAWN_EXAMPLES = 4
# A report shows this many leaks, sets of duplicates and suspect labels, and this many copies of each set.
LIST_EXAMPLES = 12
COPIES_SHOWN = 4

GroupT = TypeVar("GroupT", bound=ConfirmedGroup)


def illustrate_group(diagnosis: Diagnosis, group: GroupT) -> GroupT:
    """Return a slice or gap with its examples, its counterexamples and the stored test of its cause."""
    source = source_of(group)
    input_set = diagnosis.data.input_sets[source]
    rows = np.searchsorted(input_set.table.index, group.inputs)
    scores = group.rule.score(input_set.features[np.searchsorted(input_set.feature_rows, rows)])
    # Members near the boundary are often not of the group's kind at all.
    clear_members = group.inputs[scores >= np.quantile(scores, 0.25)]
    stored_cause = diagnosis.data.causes.get(identify_group(diagnosis, group))
    return replace(
        group,
        examples=choose_examples(diagnosis, clear_members, source, failures_first=True),
        counterexamples=choose_examples(diagnosis, _prefer_ordinary(diagnosis, list_non_members(diagnosis, group))),
        cause=None if stored_cause is None else Cause(**stored_cause),
    )


def _prefer_ordinary(diagnosis: Diagnosis, indices: np.ndarray) -> np.ndarray:
    """Drop the test inputs that lie in any slice, which would be a poor contrast, unless too few would remain."""
    ordinary = indices
    for failure_slice in diagnosis.slices:
        ordinary = np.setdiff1d(ordinary, failure_slice.inputs)
    return ordinary if len(ordinary) >= EXAMPLES else indices


def choose_examples(
    diagnosis: Diagnosis, indices: np.ndarray, source: DataName = "test", failures_first: bool = False
) -> tuple[Example, ...]:
    """Return a few of the inputs that have these indices."""
    table = diagnosis.data.input_sets[source].table
    rows = np.searchsorted(table.index, indices)
    lacks_thumbnail = ~np.isin(indices, list(diagnosis.thumbnails(source)))
    keys = [table.hash[rows], lacks_thumbnail]
    if failures_first and source == "test":
        is_wrong = table.failed[rows]
        if diagnosis._error_name and table.outcomes is not None and len(rows):
            error = np.nan_to_num(table.outcomes.error[rows])
            is_wrong = (error > 0) & (error >= np.median(error))
        keys.insert(1, ~is_wrong)
    chosen = indices[np.lexsort(keys)[:EXAMPLES]]
    return tuple(diagnosis.example(index, source) for index in chosen.tolist())


def list_non_members(diagnosis: Diagnosis, group: ConfirmedGroup, most: int = 2000) -> np.ndarray:
    """Return the indices of test inputs outside a group, among the `most` of lowest hash, lowest first."""
    test = diagnosis.data.test
    positions = test.table.hash[test.has_features].argsort(kind="stable")[:most]
    outside = positions[~group.rule.contains(test.features[positions])]
    return np.asarray(test.table.index[test.feature_rows[outside]])


def source_of(group: ConfirmedGroup) -> DataName:
    """Return the name of the data set to which a group's `inputs` belong."""
    return group.source if isinstance(group, Gap) else "test"


def identify_group(diagnosis: Diagnosis, group: ConfirmedGroup) -> str:
    """Return the key under which a run stores the test of a group's cause: a hash of its members."""
    source = source_of(group)
    table = diagnosis.data.input_sets[source].table
    hashes = np.sort(table.hash[np.searchsorted(table.index, group.inputs)])
    return f"{source}:{xxhash.xxh3_64_hexdigest(hashes.astype('<u8').tobytes())}"


def list_shown_inputs(diagnosis: Diagnosis) -> dict[DataName, set[int]]:
    """Return, for each data set, the indices of the inputs that a report shows."""
    shown: dict[DataName, set[int]] = {"test": set()}
    illustrated: list[ConfirmedGroup | Headline] = [*diagnosis.slices, *diagnosis.gaps, *diagnosis.headlines]
    for finding in illustrated:
        for example in (*finding.examples, *finding.counterexamples):
            shown.setdefault(example.source, set()).add(example.index)
    for leak in diagnosis.leaks[:LIST_EXAMPLES]:
        shown["test"].add(leak.test)
        shown.setdefault("train", set()).add(leak.train)
    for copies in diagnosis.duplicates[:LIST_EXAMPLES]:
        shown["test"].update(copies.inputs[:COPIES_SHOWN])
    shown["test"].update(suspect.index for suspect in diagnosis.suspect_labels[:LIST_EXAMPLES])
    return shown


def mark_shown_inputs(diagnosis: Diagnosis) -> Diagnosis:
    """Return a diagnosis whose file keeps the thumbnails that its report shows, each of them once."""
    data = diagnosis.data
    kept_anyway = {"test": diagnosis._samples, "train": diagnosis._reference_samples}
    for name, indices in list_shown_inputs(diagnosis).items():
        shown = frozenset(indices - kept_anyway.get(name, {}).keys())
        data = data.with_input_sets({name: replace(data.input_sets[name], shown=shown)})
    return replace(diagnosis, _diagnosis_data=data)
