"""Lists the slices and the user's groups of two runs on one suite, so that `diff` can compare the models in each."""

from collections.abc import Iterator

import numpy as np

from nncov.diagnosis.analysis import find_user_groups
from nncov.diagnosis.comparison import Comparison
from nncov.runs.paired_test import SuitePart
from nncov.runs.run import Run


def list_suite_parts(a: Run, b: Run) -> tuple[SuitePart, ...]:
    """Return the slices of both runs, and then their groups. A run that `check` did not write has neither."""
    slices = [*_list_slices(a, "a"), *_list_slices(b, "b")]
    # Where both runs have a group, the later one is kept.
    groups = {part.name: part for run in (a, b) for part in _list_groups(run)}
    return (*slices, *groups.values())


def _list_slices(run: Run, letter: str) -> Iterator[SuitePart]:
    if run._diagnosis_data is None:
        return
    comparison = Comparison(run, run._diagnosis_data)
    # A slice was shaped around this model's failures. On the inputs that shaped it, any other model would look better.
    held_out = comparison.held_out_rows()
    for failure_slice in comparison.slices():
        rows = np.searchsorted(run.table.index, failure_slice.inputs)
        identity = {"run": letter, "description": failure_slice.description, "inputs": failure_slice.inputs}
        yield SuitePart("slice", failure_slice.description, rows, np.intersect1d(rows, held_out), identity)


def _list_groups(run: Run) -> Iterator[SuitePart]:
    if run._diagnosis_data is None:
        return
    groups, _ = find_user_groups(run, run._diagnosis_data)
    for group in groups:
        identity = {"column": group.column, "value": group.value}
        yield SuitePart("group", f"{group.column} = {group.value}", group.rows, group.rows, identity)
