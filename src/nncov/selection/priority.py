"""Orders the inputs of a run by a score, and says how early that order finds the failures. It needs no model."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from nncov.config.coverage_options import RankOptions
from nncov.data.properties import InputProperties
from nncov.errors import (
    NncovError,
    ResultWarning,
    UsageError,
    command,
    format_count,
    format_list,
    option,
    suggest_choice,
)
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.run import Run
from nncov.selection.gap_order import move_copies_back
from nncov.selection.results import NO_GROUP, Ranking

UNCERTAINTIES = ("gini", "margin", "entropy", "confidence")
# These criteria give each score. Only the scores are wanted, so the bounds are given and none has to be derived.
SURPRISES = {"dsa": "dsc", "lsa": "lsc:lower=0,upper=1", "mdsa": "mdsc:lower=0,upper=1"}
METHODS = (*UNCERTAINTIES, *SURPRISES, "surprise", "gaps", "coverage", "random")

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".xlsx")


def parse_method(by: str) -> str:
    """Check the name of a ranking method, and return its usual spelling."""
    method = by.lower()
    if method not in METHODS:
        raise UsageError(f"Cannot rank by '{method}'. {suggest_choice(method, METHODS)}")
    return "dsa" if method == "surprise" else method


def fit_method(method: str, options: RankOptions, scores: Container[str]) -> str:
    """Return the method, or "confidence" in place of the default if a task gives that score and not the default's."""
    return "confidence" if "by" not in options.chosen() and method not in scores and "confidence" in scores else method


def rank_stored_run(run: Run, options: RankOptions) -> Ranking:
    """Rank a run that was measured earlier, by a score that it holds or by its gaps."""
    method = fit_method(parse_method(options.by), options, run.table.scores)
    if not run.inputs:
        raise NncovError("The run holds no inputs. Measure at least one.")
    data = run._diagnosis_data
    available = [name for name in METHODS if name in run.table.scores or name == "random"]
    if data is not None and (data.new is not None or data.train is not None):
        available.append("gaps")
    if method not in available:
        if method in SURPRISES:
            criterion = SURPRISES[method].partition(":")[0]
            remedy = f"measure it with {option('criteria', criterion)}"
        elif method in UNCERTAINTIES:
            remedy = "measure a classifier, or another model whose task gives that score"
        elif method == "gaps":
            remedy = f"make it with {command('check')} and {option('new')}"
        else:
            remedy = f"give {option('model')} and {option('test')} in place of the run"
        raise NncovError(f"This run can be ranked by {format_list(available, 9)}. To rank by {method}, {remedy}.")
    from_table = any(PurePath(source).suffix.lower() in _TABLE_SUFFIXES for source in run.sources)
    return build_ranking(run, method, options, from_table)


def build_ranking(
    run: Run,
    method: str,
    options: RankOptions,
    from_table: bool,
    gains: Sequence[tuple[int, int]] = (),
    properties: InputProperties | None = None,
) -> Ranking:
    """Order a run's inputs, or for the method "gaps" its new data if it has any.

    Args:
        run: The measured inputs.
        method: What `parse_method` returned.
        options: The options of the call.
        from_table: Whether the inputs are named by their text.
        gains: For the method "coverage", the greedy picks as (row, new cells).
        properties: What recognises near-copies, if the run does not hold it.
    """
    # The warnings of criteria are about their buckets, which play no part here.
    warnings = list(replace(run, criteria=()).warnings)
    data = run._diagnosis_data or DiagnosisData(InputSet.without_features(run.table))
    pool = data.test
    labelled = data.train
    if method == "gaps" and data.new is not None:
        pool = data.new
        labelled = data.test
        run = replace(run, table=pool.table, _samples={})
    elif data.new is not None:
        message = (
            f"Ranking by {method} orders this run's test set, and not its new data. To order the new data, use "
            f"{option('by', 'gaps')}, or give it to {command('rank')} as {option('test')} with the model."
        )
        warnings.append(ResultWarning("new-data-not-ranked", message))
    first_copies = _find_copies(properties or pool.properties, run.table.hash, options.keep_copies)

    gap_order = None
    if method == "gaps":
        from nncov.selection.gap_order import order_by_gaps  # Its search imports much that other methods do not need.

        assert labelled is not None
        seed = options.seed if "seed" in options.keywords() else data.seed
        gap_order = order_by_gaps(run, labelled, pool, first_copies, seed)
        rows = gap_order.rows
        scores = gap_order.scores
        warnings += gap_order.warnings
    elif method == "coverage":
        rows, scores = _order_by_gain(run.inputs, gains)
    else:
        rows, scores = _order_by_score(run, method, options.seed)
    rows, copy_of = move_copies_back(rows, first_copies)

    unscored = int(np.isnan(scores).sum())
    if unscored:
        inputs = format_count(unscored, "input")
        message = f"{inputs} without a score, as not finite or unlike any reference, ranked first."
        warnings.append(ResultWarning("inputs-without-score", message))
    indices = run.table.index.tolist()
    failed = run.table.failed[rows][run.table.labelled[rows]]
    failures = int(failed.sum())
    thumbnails = {index: sample.thumbnail for index, sample in run._samples.items() if sample.thumbnail}
    ranking = Ranking(
        by=method,
        order=tuple(run.table.index[rows].tolist()),
        scores=tuple(scores[rows].tolist()),
        apfd=apfd(failed),
        apfd_random=random_range(len(failed), failures),
        failures=failures,
        diversity=None,
        warnings=tuple(warnings),
        _run=run,
        _name_column="text" if from_table else "file",
        source="new" if pool is data.new else "test",
        copy_of={indices[row]: indices[original] for row, original in copy_of.items()},
        _thumbnails={**thumbnails, **pool.thumbnails},
    )
    if gap_order is None:
        return ranking
    numbers = [None if number == NO_GROUP else number for number in gap_order.group_numbers[rows].tolist()]
    return replace(ranking, groups=gap_order.groups, group_numbers=tuple(numbers))


def apfd(failed: np.ndarray) -> float | None:
    """Return the average percentage of faults detected, given whether each input failed, in ranked order."""
    ranks = np.flatnonzero(failed) + 1
    if not len(ranks):
        return None
    return 1 - float(ranks.mean()) / len(failed) + 1 / (2 * len(failed))


def random_range(inputs: int, failures: int) -> tuple[float, float] | None:
    """Return the range in which the APFD of 95% of random orders falls."""
    if not failures:
        return None
    # The mean of ranks drawn without replacement is close to normal, and cannot pass the best order's.
    deviation = math.sqrt((inputs - failures) * (inputs + 1) / (12 * failures))
    half_width = min(1.96 * deviation, (inputs - failures) / 2) / inputs
    return 0.5 - half_width, 0.5 + half_width


def _find_copies(properties: InputProperties | None, hashes: np.ndarray, keep_copies: bool) -> np.ndarray:
    """Return, for each input, the first row among its near-copies. With `keep_copies`, each input stands alone."""
    if keep_copies:
        return np.arange(len(hashes))
    from nncov.diagnosis.copies import group_copies  # SciPy is slow to import, and the command line loads this module.

    return group_copies(properties, hashes)


def _order_by_gain(inputs: int, gains: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the picked rows followed by those that add nothing, and each row's gain."""
    picked = np.array([row for row, _ in gains], dtype=np.int64)
    scores = np.zeros(inputs)
    scores[picked] = [gain for _, gain in gains]
    return np.concatenate([picked, np.flatnonzero(scores == 0)]), scores


def _order_by_score(run: Run, method: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the run's table in ranked order, and each row's score. Rows without one come first."""
    if method == "random":
        scores = np.random.default_rng(seed).random(run.inputs)
    else:
        scores = run.table.scores.get(method, np.full(run.inputs, np.nan))
    # A small margin or confidence means doubt, as a large value of any other score does.
    keys = scores if method in ("margin", "confidence") else -scores
    return np.argsort(np.where(np.isnan(keys), -np.inf, keys), kind="stable"), scores
