"""Compare the error rates of the groups that the user's own columns define."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import hypergeom

from nncov.data.properties import encode_categories, format_cell, is_numeric
from nncov.data.table import normalise_column_name
from nncov.diagnosis.error_test import Errors
from nncov.errors import ResultWarning, UsageError, format_list, option
from nncov.runs.proportion import Proportion

MAX_NUMERIC_VALUES = 12
"""A numeric column with more distinct values than this is cut into bins."""
BINS = 5
MISSING_VALUE = "(missing)"

_MAX_DISTINCT_SHARE = 0.9
_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(id|idx|index)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GroupErrors:
    """These are the inputs that have one value in a column, and how often the model fails on them.

    Attributes:
        rows: The positions of all members. The rates are of those that have a label, and None if none has.
        interval: The 95% Wilson interval of the error rate.
        p: The p-value of failing more often than the rest, corrected for the number of groups in all columns.
        failure_share: The group's part of all failures, or of the total error.
    """

    column: str
    value: str
    rows: np.ndarray
    failures: int
    error_rate: float | None
    interval: tuple[float, float] | None
    rest_error_rate: float | None
    p: float
    failure_share: float | None = None

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.rows)


def compare_user_groups(
    columns: Mapping[str, np.ndarray],
    failed: np.ndarray,
    judged: np.ndarray,
    slice_by: Sequence[str] = (),
    errors: Errors | None = None,
) -> tuple[list[GroupErrors], list[ResultWarning]]:
    """Group the inputs by each column, and test every group against the rest with Fisher's exact test.

    Args:
        columns: By name, a number or a string for each input.
        failed: Whether the model failed on each input.
        judged: Whether each input has a label.
        slice_by: The columns to group by. Without any, all are used.
        errors: The error of each input. If they are given, groups are compared by them and not by their failures.

    Returns:
        The groups, with the clearest excess of failures first, and a warning for each column that forms no groups.
    """
    members: list[tuple[str, str, np.ndarray]] = []
    warnings = []
    for name in dict.fromkeys(_find_column(name, columns) for name in slice_by or columns):
        values, codes = _assign_groups(columns[name])
        if not values:
            continue
        if _identifies_inputs(name, columns[name]):
            message = (
                f"The column '{name}' has a different value for each input, or nearly so, and forms no groups. "
                f"Give {option('slice_by')} a column whose values repeat, such as a camera or a source."
            )
            warnings.append(ResultWarning("column-forms-no-groups", message))
            continue
        # The code of a missing value is -1, so those rows come first.
        sizes = np.bincount(codes + 1, minlength=len(values) + 1)
        rows_by_value = np.split(np.argsort(codes, kind="stable"), sizes.cumsum()[:-1])
        named_rows = zip([MISSING_VALUE, *values], rows_by_value, strict=True)
        members += [(name, value, rows) for value, rows in named_rows if len(rows)]

    all_failures = int((failed & judged).sum())
    all_judged = int(judged.sum())
    rates = [Proportion.of(failed[rows[judged[rows]]]) for _, _, rows in members]
    failures = np.array([error.successes for error in rates])
    p_values = hypergeom.sf(failures - 1, max(all_judged, 1), all_failures, [error.trials for error in rates])
    groups = [
        GroupErrors(
            column=name,
            value=value,
            rows=rows,
            failures=error.successes,
            error_rate=error.value,
            interval=error.interval if error.trials else None,
            rest_error_rate=Proportion(all_failures - error.successes, all_judged - error.trials).value,
            p=min(float(p) * len(members), 1.0),
            failure_share=error.successes / all_failures if all_failures else None,
        )
        for (name, value, rows), error, p in zip(members, rates, p_values, strict=True)
    ]
    if errors is not None:
        groups = list(_compare_errors(groups, errors.take(judged), judged))
    return sorted(groups, key=lambda group: (group.p, -(group.error_rate or 0))), warnings


def _compare_errors(groups: Sequence[GroupErrors], errors: Errors, judged: np.ndarray) -> Iterator[GroupErrors]:
    """Give each group the mean and the test of its errors, which are those of the judged inputs."""
    levels = errors.levels()
    for group in groups:
        is_member = np.zeros(len(judged), bool)
        is_member[group.rows] = True
        found = errors.compare(is_member[judged], levels)
        is_larger = (found.mean or 0) > (found.rest_mean or 0)
        yield replace(
            group,
            error_rate=found.mean,
            interval=found.interval,
            rest_error_rate=found.rest_mean,
            p=min(found.p * len(groups), 1.0) if is_larger else 1.0,
            failure_share=found.share,
        )


def _find_column(name: str, columns: Mapping[str, np.ndarray]) -> str:
    """Return the column that the user meant, whatever the letter case and punctuation."""
    if name in columns:
        return name
    matches = [column for column in columns if normalise_column_name(column) == normalise_column_name(name)]
    if len(matches) == 1:
        return matches[0]
    remedy = f"Give a table that has it with {option('metadata')}."
    if columns:
        remedy = f"Give {option('slice_by')} one of: {format_list(columns, 30)}. Or add it with {option('metadata')}."
    raise UsageError(f"The test data has no column '{name}'. {remedy}")


def _assign_groups(column: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the names of a column's groups, and the group of each input, or -1 where its value is missing."""
    if not is_numeric(column):
        return encode_categories(column)
    is_present = ~np.isnan(column)
    numbers = np.sort(column[is_present])
    starts = np.unique(numbers)
    if len(starts) > MAX_NUMERIC_VALUES:
        starts = np.unique(numbers[np.arange(BINS) * len(numbers) // BINS])
        # A value that fills a whole bin, as 0 often does, gets a group to itself.
        after_starts = np.searchsorted(numbers, starts, side="right")
        fills_bin = after_starts - np.searchsorted(numbers, starts) >= len(numbers) / BINS
        starts = np.union1d(starts, numbers[after_starts[fills_bin & (after_starts < len(numbers))]])
    codes = np.where(is_present, np.searchsorted(starts, column, side="right") - 1, -1)
    names = []
    for code, lowest in enumerate(starts):
        highest = column[codes == code].max()
        names.append(
            f"{format_cell(lowest)}" if lowest == highest else f"{format_cell(lowest)} to {format_cell(highest)}"
        )
    return names, codes


def _identifies_inputs(name: str, column: np.ndarray) -> bool:
    """Tell whether a column names or numbers the inputs. A measurement may differ for each too, and is binned."""
    if not is_numeric(column):
        cells = [cell for cell in column.tolist() if cell is not None]
        return len(cells) > 1 and len(set(cells)) > _MAX_DISTINCT_SHARE * len(cells)
    numbers = np.sort(column[np.isfinite(column)])
    steps = np.diff(numbers)
    if len(numbers) < 2 or not steps.all():
        return False
    return bool((steps == 1).all()) or _IDENTIFIER_NAME.search(name) is not None
