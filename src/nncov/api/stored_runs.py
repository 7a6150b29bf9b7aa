"""The functions that work on stored runs. They need no model, and `report` and `diff` do not import torch."""

from dataclasses import replace
from typing import Any

from nncov.api.calls import finish_run, start_call, write_document, write_reports
from nncov.api.signatures import takes_options
from nncov.config.coverage_options import CombineOptions, DiffOptions, ReportOptions, WitnessOptions
from nncov.errors import UsageError
from nncov.io.files import PathLike
from nncov.io.storage import report_damage
from nncov.reports.report import Report
from nncov.reports.text import format_json
from nncov.results import JSON_FORMAT, warnings_to_json
from nncov.runs.comparison import Diff, compare
from nncov.runs.comparison_gates import comparison_gates
from nncov.runs.run import Run, as_run


@takes_options(ReportOptions)
def report(run: Run | PathLike, **keywords: Any) -> Report:
    """Check a run against gates, and write it in each format that is given a path.

    A run that `check` wrote is shown with its findings.

    Returns:
        The `run` with its `gates`. A failed gate raises nothing, so look at `passed`.

    Example:
        assert nncov.report("run.nncov", fail_under={"region": 0.8}, html="report.html").passed
    """
    options = ReportOptions(run=run, **keywords)
    start_call(options)
    loaded = as_run(run, options.samples)
    if isinstance(run, Run) and options.samples:
        loaded = run  # A diagnosis keeps its findings.
    if type(loaded) is Run and loaded._diagnosis_data is not None:
        from nncov.diagnosis.analysis import diagnose  # It imports SciPy, which other runs do not need.

        with report_damage("run", loaded._file):
            loaded = diagnose(loaded)
    gated = finish_run(loaded, options)
    return Report(gated, gated.gates)


@takes_options(DiffOptions)
def diff(a: Run | PathLike, b: Run | PathLike, **keywords: Any) -> Diff:
    """Compare run `b` with the baseline `a`: two suites on one model, or two versions of a model on one suite.

    `fail_under` applies to `b`.

    Returns:
        The changes in `criteria`, `accuracy` and `classes`, the inputs that are `newly_failing`, and the `gates`.
        Two models also get a paired test `overall`, and in `parts` one for each class, and for each slice and group
        of runs that `check` wrote.

    Example:
        assert nncov.diff("main.nncov", "branch.nncov", max_drop="1%").passed
    """
    options = DiffOptions(a=a, b=b, **keywords)
    start_call(options)
    baseline = as_run(a, options.samples)
    candidate = as_run(b, options.samples)
    baseline_name = "A" if isinstance(a, Run) else str(a)
    candidate_name = "B" if isinstance(b, Run) else str(b)
    with report_damage("run", baseline._file, candidate._file):
        changes = compare(baseline, candidate, f"{baseline_name} and {candidate_name}")
        if changes.compares == "models" and (baseline._diagnosis_data or candidate._diagnosis_data):
            from nncov.diagnosis.suite_parts import list_suite_parts  # Other runs do not need what it imports.

            changes = replace(changes, _suite_parts=list_suite_parts(baseline, candidate))
    max_drop = str(options.max_drop) if isinstance(options.max_drop, int | float) else options.max_drop
    gates = comparison_gates(changes, options.fail_under, max_drop, options.max_new_failures, options.min_agreement)
    result = replace(changes, gates=gates)
    write_reports(result, options)
    return result


@takes_options(CombineOptions)
def combine(*runs: Run | PathLike | list[Run | PathLike], **keywords: Any) -> Run:
    """Merge shards, or runs on different suites, into the run that measuring them together would have given.

    Shards of one suite keep their input indices. Other runs follow one another in the order given.

    Returns:
        The combined run. Its `gates` are the outcome of `fail_under`.

    Example:
        run = nncov.combine("shard-0.nncov", "shard-1.nncov", out="all.nncov", fail_under="kmnc=0.8")
    """
    from nncov.runs import combination  # Merging criteria needs torch.

    options = CombineOptions(runs=runs, **keywords)
    start_call(options)
    return finish_run(combination.combine(*runs, out=options.out, samples=options.samples), options)


@takes_options(WitnessOptions)
def witness(
    run: Run | PathLike, criterion: str, layer: str, condition: int, decision: int, **keywords: Any
) -> tuple[int, int] | None:
    """Name two inputs that meet an MC/DC obligation.

    Returns:
        The indices of the two inputs, or None if no pair meets it. With given pairs, both are the index of the pair.

    Example:
        first, second = nncov.witness("run.nncov", "ss", "hidden", 3, 7)
    """
    # Restoring a criterion needs torch.
    from nncov.criteria.mcdc.criteria import MCDCCriterion
    from nncov.runs.combination import restore_criterion

    options = WitnessOptions(
        run=run, criterion=criterion, layer=layer, condition=condition, decision=decision, **keywords
    )
    start_call(options)
    restored = restore_criterion(as_run(run), criterion)
    if not isinstance(restored, MCDCCriterion):
        raise UsageError(f"Only ss, sv, vs and vv have witnesses, and {criterion} is none of them.")
    pair = restored.witness(layer, options.condition, options.decision)
    if options.json_file is not None:
        write_document(options.json_file, format_json({"format": JSON_FORMAT, "witness": pair, **warnings_to_json([])}))
    return pair
