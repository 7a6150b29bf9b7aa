"""Says what a diagnosis looked for in vain and could have found at its size, and what it had to skip and why."""

import math
from collections.abc import Iterator

from nncov.diagnosis.comparison import Comparison, Pool
from nncov.diagnosis.error_test import LARGE_ERROR_SHARE
from nncov.diagnosis.findings import DATA_NOUNS
from nncov.diagnosis.groups import MIN_INPUTS, smallest_findable_group
from nncov.diagnosis.results import Diagnosis
from nncov.diagnosis.shift import MIN_SIDE
from nncov.errors import ResultWarning, command, format_count, option

# With fewer failures, half of them are too few to find a slice with, and the other half too few to confirm it.
MIN_FAILURES = 20
# Sizes are stated for a slice with this error rate. For a poor model they are for one with half its accuracy.
_SLICE_ERROR_RATE = 0.5
# The number of inputs that would do is stated for a group that holds this share of them.
_LARGEST_SHARE = 0.2


def list_limits(diagnosis: Diagnosis, comparison: Comparison) -> tuple[list[str], list[ResultWarning]]:
    """Return a sentence for each question without a finding, and a warning where data that was given fell short."""
    data = diagnosis.data
    sentences: list[str] = []
    if data.test.properties is None and diagnosis.inputs:
        message = (
            "Weak spots, gaps and leaks were not looked for, because this run does not hold the features of its "
            f"inputs. Make it with {command('check')}, or record with diagnose=True."
        )
        sentences.append(ResultWarning("run-without-features", message))
    else:
        sentences += _slice_limits(diagnosis, comparison)
        sentences += _training_limits(diagnosis, comparison)
        sentences += _new_data_limits(diagnosis, comparison)
    return list(map(str, sentences)), [sentence for sentence in sentences if isinstance(sentence, ResultWarning)]


def _slice_limits(diagnosis: Diagnosis, comparison: Comparison) -> Iterator[str]:
    skipped = "Weak spots and suspect labels were not looked for, because"
    if not diagnosis._has_predictions and diagnosis.inputs:
        message = (
            f"{skipped} the model's output is not read as classes, so nothing counts as a failure. "
            f"If it is a classifier, pass {option('task', 'classification')}, or else name its task."
        )
        yield ResultWarning("slices-need-classes", message)
        return
    if not diagnosis.table.labelled.any():
        message = f"{skipped} the test set has no labels. Give them with the data, or with {option('labels')}."
        yield ResultWarning("slices-need-labels", message)
        return
    inputs = comparison.labelled_count
    failures = int(diagnosis.table.failed.sum())
    error_rate = failures / int(diagnosis.table.labelled.sum())
    if diagnosis._error_name and len(comparison.targets):
        failures = int(comparison.targets.sum())
        error_rate = float(comparison.targets.mean())
    slice_rate = _SLICE_ERROR_RATE
    if error_rate > _SLICE_ERROR_RATE / 2:
        slice_rate = (1 + error_rate) / 2
    kind_of_slice = f"an error rate of {slice_rate:.0%}"
    if diagnosis._error_name:
        kind_of_slice = f"{slice_rate:.0%} of its errors among the largest of the test set"
    if len(diagnosis.data.test.layout.layers) < 3 and diagnosis.inputs:
        layers = format_count(len(diagnosis.data.test.layout.layers), "measured layer")
        yield f"The search had only {layers} to go by, so it sees little more than the model's output does."
    if diagnosis.slices:
        return
    smallest = smallest_findable_group(inputs, error_rate, slice_rate)
    if smallest is None:
        needed = _count_inputs_needed(inputs, error_rate, slice_rate)
        message = f"The test set has {format_count(inputs, 'distinct labelled input')}, too few to confirm a weak spot."
        if needed is None:
            message = "The model fails on so much of the test set that no group can stand out."
        else:
            message += f" About {needed:,} would show one that holds a fifth of them, with {kind_of_slice}."
        yield ResultWarning("too-few-inputs", message)
        return
    yield (
        f"No weak spot was found. Among {inputs:,} labelled inputs, a distinct group of about {smallest:,} or more "
        f"with {kind_of_slice} would most likely have been found."
    )
    if failures < MIN_FAILURES and (not diagnosis._error_name or failures < inputs * LARGE_ERROR_SHARE):
        needed = _round_up(MIN_FAILURES * inputs / max(failures, 1))
        message = (
            f"The model has {format_count(failures, 'failure')} on the test set, too few to show a subtle weak spot. "
            f"That takes about {MIN_FAILURES}, which at this rate means {needed:,} inputs or more, or harder ones."
        )
        yield ResultWarning("too-few-failures", message)


def _training_limits(diagnosis: Diagnosis, comparison: Comparison) -> Iterator[str]:
    train = diagnosis.data.train
    skipped = "The test set was not compared with the training data, for copies or for missing kinds of input"
    if train is None and diagnosis.origin.reference:
        message = (
            f"{skipped}, because the profile does not hold the features of its inputs. "
            f"Make it again with {command('fit')}, or give {option('train')}."
        )
        yield ResultWarning("profile-without-features", message)
    elif train is None:
        yield f"{skipped}. Give that data with {option('train')}."
    else:
        if not diagnosis.leaks:
            yield f"No test input was found among the {format_count(len(train.table), 'training input')}."
        if train.table.finite.sum() > len(train.features):
            yield f"Gaps were looked for in a sample of {len(train.features):,} training inputs, and list only those."
        yield from _gap_limits(diagnosis, comparison, "train")


def _new_data_limits(diagnosis: Diagnosis, comparison: Comparison) -> Iterator[str]:
    unusable = [warning for warning in diagnosis.warnings if warning.code == "new-data-unusable"]
    if unusable:
        yield str(unusable[0])
    elif diagnosis.new is None:
        yield f"The test set was not compared with new data. Give some, which needs no labels, with {option('new')}."
    else:
        if diagnosis.new.differs is False:
            yield "The new data does not differ from the test set by more than chance."
        yield from _gap_limits(diagnosis, comparison, "new")


def _gap_limits(diagnosis: Diagnosis, comparison: Comparison, pool: Pool) -> Iterator[str]:
    if any(gap.source == pool for gap in diagnosis.gaps):
        return
    noun = DATA_NOUNS[pool]
    test_count = comparison.count_distinct("test")
    pool_count = comparison.count_distinct(pool)
    if min(test_count, pool_count) and diagnosis.data.input_sets[pool].layout != diagnosis.data.test.layout:
        message = f"Gaps were not looked for, because {noun} ran through other layers than the test set."
        yield ResultWarning("layers-differ", f"{message} Choose shared ones with {option('layers')}.")
        return
    smallest = None
    if comparison.can_find_gaps(pool):
        smallest = smallest_findable_group(test_count + pool_count, pool_count / (test_count + pool_count), 1.0)
    if smallest is None or smallest > pool_count:
        needed = _count_inputs_needed(max(MIN_INPUTS, 2 * MIN_SIDE), 0.5, 1.0, _LARGEST_SHARE / 2) or 0
        message = (
            f"The test set has {format_count(test_count, 'distinct input')} and {noun} {pool_count:,}, too few to "
            f"confirm a gap. About {needed // 2:,} of each would show one that holds a fifth of {noun}."
        )
        yield ResultWarning("too-few-inputs", message)
    else:
        yield (
            f"Nothing in {noun} was found to be missing from the test set. A distinct kind of input would most "
            f"likely have been found if it made up {smallest / pool_count:.1%} of {noun} or more."
        )


def _count_inputs_needed(start: int, rest_rate: float, rate: float, share: float = _LARGEST_SHARE) -> int | None:
    """Return a round number of inputs among which a group of this share and rate would be confirmed."""
    inputs = _round_up(max(start, MIN_INPUTS))
    while inputs < 10**6:
        smallest = smallest_findable_group(inputs, rest_rate, rate)
        if smallest is not None and smallest <= share * inputs:
            return inputs
        inputs = _round_up(1.25 * inputs)
    return None


def _round_up(number: float) -> int:
    """Round up to two significant digits, and at least to a multiple of ten."""
    step = max(10, 10 ** (len(str(int(number))) - 2))
    return int(math.ceil(number / step) * step)
