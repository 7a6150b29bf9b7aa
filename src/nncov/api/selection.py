"""The functions that choose inputs. Their engines are imported late, so that ranking a run does not import torch."""

import os
from typing import Any

from nncov.api.calls import finish_call, start_call, write_document
from nncov.api.signatures import takes_options
from nncov.config.coverage_options import DiversityOptions, MinimizeOptions, RankOptions
from nncov.errors import UsageError, option
from nncov.io.spreadsheet import format_csv
from nncov.runs.run import Run, as_run
from nncov.selection.priority import rank_stored_run
from nncov.selection.results import Ranking, Subset


# Only a run makes `test` optional.
@takes_options(RankOptions, shown_as_required=["test"])
def rank(model: Any, test: Any = None, **keywords: Any) -> Ranking:
    """Order inputs so that those likeliest to fail come first. Labels are not needed.

    Give a model and a suite, or in place of both a run or its file. A run can be ranked by any score that it holds.
    The method "coverage" goes by `criteria`, which are kmnc if there is a reference, and otherwise nc and tknc.
    The method "gaps" spreads any budget over what the labelled data in `train` lacks, and where the model fails on it.
    For a run that `check` wrote with `new`, it ranks that new data against the test set.
    Every method moves near-copies of a better input back, unless `keep_copies` is set.

    Returns:
        The input indices as `order`, with their `scores`. With labels, `apfd` says how good the order is.

    Example:
        to_label = nncov.rank(model, unlabelled_images, by="gini").order[:100]
        nncov.rank("run.nncov", by="dsa", out="next.csv", top=50)
        nncov.rank(model, unlabelled_images, by="gaps", train=labelled_data, html="next.html")
    """
    if test is None and isinstance(model, Run | str | os.PathLike):
        options = RankOptions(run=model, **keywords)
        start_call(options)
        ranking = rank_stored_run(as_run(model, options.samples), options)
    elif model is None or test is None or isinstance(model, Run):
        raise UsageError(f"Give both {option('model')} and {option('test')}, or a run in place of both.")
    else:
        from nncov.selection.ranker import rank_suite

        options = RankOptions(model=model, test=test, **keywords)
        start_call(options)
        ranking = rank_suite(options)
    if options.out is not None:
        write_document(options.out, format_csv(ranking.rows()[: options.top]))

    def render(finished: Ranking) -> str:
        from nncov.reports.ranking_page import ranking_page  # The templates take time to load.

        return ranking_page(finished, options.top)

    return finish_call(ranking, options, render)


@takes_options(DiversityOptions)
def diversity(model: Any, test: Any, **keywords: Any) -> float | None:
    """Compute the geometric diversity of a suite's traces. Compare it only between suites of one size.

    Returns:
        The log of the squared volume that the traces span, or None if they span none.

    Example:
        nncov.diversity(model, first_suite) > nncov.diversity(model, second_suite)
    """
    options = DiversityOptions(model=model, test=test, **keywords)
    return rank(**options.keywords(), by="random", keep_copies=True).diversity


@takes_options(MinimizeOptions)
def minimize(model: Any, test: Any, **keywords: Any) -> Subset:
    """Choose few inputs that keep every criterion at its value. The criteria must be shares of cells.

    What is written to `out` is valid as `test` again.

    Returns:
        The input indices as `kept`, and the value of each of the `criteria` before and after.

    Example:
        subset = nncov.minimize(model, "test.npz", profile="train.profile", criteria="kmnc:k=10", out="small.npz")
    """
    from nncov.selection.cover import minimize_suite

    options = MinimizeOptions(model=model, test=test, **keywords)
    start_call(options)
    return finish_call(minimize_suite(options), options)
