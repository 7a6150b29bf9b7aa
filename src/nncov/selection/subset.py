"""Finds a small part of a suite that covers every cell that the suite does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import MinimizeOptions
from nncov.criteria.base import Criterion
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.subset import check_destination, write_subset
from nncov.errors import ResultWarning
from nncov.runs.extraction import require_inputs
from nncov.runs.measurement import run_suite
from nncov.runs.reference_fit import choose_criteria
from nncov.selection.cover import GreedyCover, share_criteria
from nncov.selection.results import Subset


def minimize_suite(options: MinimizeOptions) -> Subset:
    """Choose the inputs to keep, and write them if the options name a destination."""
    criteria = choose_criteria(options.criteria, options.has_reference)
    if options.criteria is None:
        criteria = [criterion for criterion in criteria if isinstance(criterion, ShareCriterion)]
    cover = GreedyCover(share_criteria(criteria))
    extractor = ActivationExtractor(options.model, options)
    if options.out is not None:
        check_destination(Path(options.out), options.test)
    suite = extractor.reader.open(options.test)
    suite.check_order()

    def on_fitted(fitted: Sequence[Criterion]) -> None:
        cover.criteria = share_criteria(fitted)

    run = run_suite(
        extractor,
        suite,
        criteria,
        train=options.train,
        profile=options.profile,
        strict=options.criteria is not None,
        on_fitted=on_fitted,
        on_block=cover.add,
    )
    require_inputs(run.inputs)

    table = run.table
    failures = np.flatnonzero(table.failed).tolist()
    picked = [row for row, _ in cover.greedy()]
    rows = cover.pruned(picked, failures if options.keep_failures else ())
    if options.out is not None:
        write_subset(Path(options.out), suite, table.index[rows], table.label[rows], table.hash[rows])

    counts = zip(cover.criteria, cover.covered(rows), strict=True)
    left_out = [
        ResultWarning("criterion-left-out", f"{result.label} is left out: {result.reason}.")
        for result in run.criteria
        if result.value is None
    ]
    return Subset(
        kept=tuple(table.index[rows].tolist()),
        inputs=run.inputs,
        criteria=tuple(_compare_coverage(run[criterion.label], covered) for criterion, covered in counts),
        failures=len(failures),
        failures_kept=int(table.failed[rows].sum()),
        warnings=(*run.warnings, *left_out),
        assumptions=run.assumptions,
    )


def _compare_coverage(suite_result: Result, covered: int) -> dict[str, Any]:
    """Set the cells that the subset covers beside the suite's value."""
    return {
        "name": suite_result.name,
        "label": suite_result.label,
        "total": suite_result.total,
        "covered": covered,
        "value": covered / (suite_result.total or 1),
        "value_before": suite_result.value,
    }
