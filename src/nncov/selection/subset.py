"""`minimize`: a small part of a suite that covers all that the whole does."""

from pathlib import Path
from typing import Any

import numpy as np

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.share import ShareCriterion
from nncov.data.subset import check_destination, write_subset
from nncov.errors import NncovError
from nncov.io.files import PathLike
from nncov.models.loader import ModelLike
from nncov.runs.measurement import suite_pass
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import CriteriaLike, choose_criteria
from nncov.selection.cover import GreedyCover, share_criteria
from nncov.selection.results import Subset as Subset


def minimize(
    model: ModelLike,
    test: Any,
    *,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    criteria: CriteriaLike | None = None,
    keep_failures: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> Subset:
    """Choose few inputs that keep every share criterion at its value; by default, those of the default set.

    `out` is an `.npz` file, or for image folders a new folder. Either is valid as `test` again.
    """
    chosen = choose_criteria(criteria, train is not None or profile is not None)
    shares = share_criteria([c for c in chosen if criteria is not None or isinstance(c, ShareCriterion)])
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    if out is not None:
        check_destination(Path(out), test)
    with suite_pass(extractor, test, train, profile, shares, strict=criteria is not None) as job:
        job.suite.check_order()
        defined = share_criteria(job.builder.defined)
        cover = GreedyCover(defined)
        for block in job.blocks:
            job.builder.add(block)
            cover.add(block)
        run = job.finish()
    if not run.inputs:
        raise NncovError("The data is empty. Give at least one input.")
    table = run.table
    failures = np.flatnonzero(table.failed).tolist()
    rows = cover.pruned([row for row, _ in cover.greedy()], failures if keep_failures else ())
    if out is not None:
        write_subset(Path(out), job.suite, table.index[rows], table.label[rows], table.hash[rows])
    results = [run[criterion.label] for criterion in defined]
    kept = [
        {
            **{key: getattr(result, key) for key in ("name", "label", "total")},
            "covered": covered,
            "value": covered / (result.total or 1),
            "value_before": result.value,
        }
        for result, covered in zip(results, cover.covered(rows), strict=True)
    ]
    undefined = [f"{r.label} is left out: {r.reason}." for r in run.criteria if r.value is None]
    return Subset(
        tuple(table.index[rows].tolist()),
        run.inputs,
        tuple(kept),
        len(failures),
        int(table.failed[rows].sum()),
        (*run.warnings, *undefined),
    )
