"""Find test inputs that are copies of training inputs, or of each other."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from nncov.data.properties import InputProperties
from nncov.diagnosis.copies import NO_COPY, find_copies, group_copies
from nncov.errors import ResultWarning, format_count, option
from nncov.runs.proportion import Proportion

# Equal rows of a table are leaks if chance would give as many less often than this.
_CHANCE_LEVEL = 0.01
_NOTABLE_CHANCE_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Leaks:
    """These are the test inputs that equal, or nearly equal, a training input.

    Attributes:
        test: Their rows, in ascending order.
        train: The row of the training input that each is a copy of.
        exact: Whether the two are the same in every byte.
        accuracy_without: The accuracy on the other test inputs. It is None without leaks, or if none has a label.
        expected_by_chance: About how many rows of a table, at most, would equal a training row without any leak.
    """

    test: np.ndarray
    train: np.ndarray
    exact: np.ndarray
    accuracy_without: Proportion | None = None
    expected_by_chance: float = 0.0
    warnings: tuple[ResultWarning, ...] = ()


@dataclass(frozen=True)
class CopySets:
    """These are the sets of test inputs that equal, or nearly equal, each other, as lists of rows.

    Attributes:
        groups: All sets. Those with conflicting labels come first, and then the largest.
        conflicting: The sets whose members do not all have the same label.
    """

    groups: list[list[int]]
    conflicting: list[list[int]]
    warnings: tuple[ResultWarning, ...] = ()


def find_leaks(
    test_properties: InputProperties | None,
    test_hashes: np.ndarray,
    train_properties: InputProperties | None,
    train_hashes: np.ndarray,
    failed: np.ndarray,
    judged: np.ndarray,
) -> Leaks:
    """Find the test inputs that the model has seen in training, and the accuracy without them.

    Two people can have the same row in a table. So equal inputs that are neither images nor texts count only if there
    are more of them than chance explains.

    Args:
        test_properties: The properties of the test inputs, or None to find exact copies only.
        test_hashes: A hash of each test input's content.
        train_properties: The same for the training inputs.
        train_hashes: The same for the training inputs.
        failed: Whether the model failed on each test input.
        judged: Whether each test input has a label.
    """
    copies = find_copies(test_properties, test_hashes, train_properties, train_hashes)
    is_leak = copies != NO_COPY
    warnings = []
    expected = 0.0
    sides = [side for side in (test_properties, train_properties) if side is not None]
    if len(sides) == 2 and all(side.kind in ("table", "other") for side in sides) and is_leak.any():
        chance = _estimate_chance(group_copies(sides[0], test_hashes), group_copies(sides[1], train_hashes))
        expected = chance * len(copies)
        matches = int(is_leak.sum())
        if binom.sf(matches - 1, len(copies), chance) > _CHANCE_LEVEL:
            message = (
                f"The training data also has {format_count(matches, 'row')} of the test set. Rows repeat within each "
                "of the two so often that chance explains this, so they are not counted as leaks."
            )
            warnings.append(ResultWarning("rows-equal-by-chance", message))
            is_leak[:] = False
        elif expected >= _NOTABLE_CHANCE_SHARE * matches:
            message = (
                f"The training data also has {format_count(matches, 'row')} of the test set, which is more than chance "
                f"explains. Rows repeat naturally here, so up to about {expected:,.0f} of them may not be leaks."
            )
            warnings.append(ResultWarning("rows-equal-by-chance", message))
    if any(side.kind == "image" and side.signatures is None for side in sides):
        message = (
            f"Only exact copies of images were looked for, because {option('samples', False)} keeps nothing from "
            "which a changed copy could be recognised."
        )
        warnings.append(ResultWarning("exact-copies-only", message))

    rows = np.flatnonzero(is_leak)
    remaining = judged & ~is_leak
    accuracy = None
    if len(rows) and remaining.any():
        accuracy = Proportion.of(~failed[remaining])
    exact = test_hashes[rows] == train_hashes[copies[rows]]
    return Leaks(rows, copies[rows], exact, accuracy, expected, tuple(warnings))


def _estimate_chance(test_groups: np.ndarray, train_groups: np.ndarray) -> float:
    """Estimate the most that the chance of a fresh row equalling a training row can be, from how often rows repeat."""
    train_sizes = np.bincount(train_groups)
    repeated = train_sizes[train_sizes > 1].sum()
    # Each count is raised by two standard deviations, and repeated rows come in twos.
    repeated_share = (repeated + 2 * np.sqrt(2 * repeated)) / len(train_groups)
    # Oversampled training data repeats itself whatever the chance is, so the test set gives a second limit.
    test_sizes = np.bincount(test_groups)
    equal_pairs = (test_sizes * (test_sizes - 1)).sum() / 2
    equal_pairs += 2 * np.sqrt(equal_pairs) + 3  # Even a count of 0 is compatible with a mean of 3.
    all_pairs = max(len(test_groups) * (len(test_groups) - 1) / 2, 1)
    return float(min(repeated_share, len(train_groups) * equal_pairs / all_pairs, 1.0))


def find_duplicates(
    properties: InputProperties | None, hashes: np.ndarray, labels: np.ndarray, first_copies: np.ndarray | None = None
) -> CopySets:
    """Find the sets of copies within a test set.

    Args:
        properties: The inputs' properties, or None to find exact copies only.
        hashes: A hash of each input's content.
        labels: The class of each input, or -1.
        first_copies: What `group_copies` returned for these inputs, if it has been called already.

    Example:
        >>> find_duplicates(None, np.array([7, 8, 7]), np.array([0, 0, 1])).conflicting
        [[0, 2]]
    """
    if first_copies is None:
        first_copies = group_copies(properties, hashes)
    rows_by_first: dict[int, list[int]] = {}
    for row in np.flatnonzero(first_copies != np.arange(len(hashes))).tolist():
        first = int(first_copies[row])
        rows_by_first.setdefault(first, [first]).append(row)
    conflicting = []
    agreeing = []
    for rows in sorted(rows_by_first.values(), key=lambda rows: (-len(rows), rows[0])):
        if len(set(labels[rows].tolist()) - {-1}) > 1:
            conflicting.append(rows)
        else:
            agreeing.append(rows)
    return CopySets(conflicting + agreeing, conflicting)
