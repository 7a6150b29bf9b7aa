"""Builds the summaries of runs, diffs, layer lists, rankings and subsets."""

from collections.abc import Sequence

import numpy as np

from nncov.capture.layer_list import LayerList
from nncov.errors import format_count, format_list, option
from nncov.reports.paired_sections import paired_sections
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.reports.task_sections import metric_sections, shorten_cell, worst_input_section
from nncov.reports.text import (
    collect_notes,
    describe_gap,
    describe_gaps,
    describe_gate,
    describe_run,
    describe_value,
    find_region_result,
    format_change,
    format_class,
    format_measurement,
    format_percent,
    name_gap,
    order_criteria,
)
from nncov.runs.comparison import Diff
from nncov.runs.gates import Gate
from nncov.runs.run import Run
from nncov.selection.results import RankedGroup, Ranking, Subset

MAX_ROWS = 10
MAX_WORST_INPUTS = 5


def run_title(run: Run) -> str:
    """Name a run by its model and its test suite."""
    title = f"{run.origin.model} on {format_list(run.sources, 2)}"
    if len(run.shards) == 1:
        index, count = run.shards[0]
        title += f" (shard {index}/{count})"
    return title


def run_summary(run: Run, gates: Sequence[Gate] = ()) -> Summary:
    """Summarise a run: the value of each criterion, the gaps, the notes and the gates."""
    rows = [
        (result.label, format_measurement(result.value, result.kind), describe_value(result))
        for result in order_criteria(run)
    ]
    sections = [Section(titles=["criterion", "value", "remark"], rows=rows, numeric=[1])]
    sections += [*metric_sections(run, MAX_ROWS), worst_input_section(run, MAX_WORST_INPUTS)]
    region = find_region_result(run)
    if run.inputs and region:
        gaps = [(name_gap(run, gap), describe_gap(gap)) for gap in region.details["gaps"][:MAX_ROWS]]
        sections.append(Section("Gaps", [describe_gaps(region)], ["where", "coverage"], gaps))
    notes = collect_notes(run)
    never_active = sum(len(layer.never_active) for layer in run.layers)
    missed = sum(len(layer.missed) for layer in run.layers)
    if run.origin.reference and (never_active or missed):
        note = f"Neurons never above 0: {never_active:,} on the reference either, {missed:,} on this suite only."
        notes.insert(0, note)
    sections += [Section("Notes", notes), assumption_section(run.assumptions), gate_section(gates)]
    return Summary(run_title(run), describe_run(run), sections, run.warnings)


def gate_section(gates: Sequence[Gate]) -> Section:
    """Say of each gate whether it passed, and why."""
    lines = [f"{'passed' if gate.passed else 'FAILED'}: {describe_gate(gate)}" for gate in gates]
    return Section("Gates", lines, failed_lines=[position for position, gate in enumerate(gates) if not gate.passed])


def diff_summary(diff: Diff, max_rows: int = MAX_ROWS) -> Summary:
    """Summarise a diff: the change in each value, where the two runs differ, and the gates."""
    if diff.compares == "suites":
        title = "Two suites on one model"
        subtitle = f"{diff.a.inputs:,} and {diff.b.inputs:,} inputs"
        details = [_anchor_section(diff, max_rows)]
    else:
        title = "Two models on one suite"
        subtitle = format_count(diff.b.inputs, "input")
        if diff.agreement is not None:
            subtitle += f", with the same prediction for {format_percent(diff.agreement, 2)}"
        details = [*paired_sections(diff, max_rows), _new_failure_section(diff, max_rows)]
    sections = [_change_section(diff), *details, assumption_section(diff.assumptions), gate_section(diff.gates)]
    return Summary(title, subtitle, sections, diff.warnings)


def _change_section(diff: Diff) -> Section:
    """Tabulate each metric and each criterion in both runs. Two suites also have cells that only one of them covers."""
    changes = [*(change for change in diff.metrics if change.a is not None or change.b is not None), *diff.criteria]
    titles = ["criterion", "A", "B", "change"]
    if diff.compares == "suites":
        titles += ["only in A", "only in B"]
    rows = []
    for change in changes:
        values = [format_measurement(value, change.kind) for value in (change.a, change.b)]
        row = [change.label, *values, format_change(change.change, change.kind)]
        if diff.compares == "suites":
            row += ["" if count is None else f"{count:,}" for count in (change.only_a, change.only_b)]
        rows.append(row)
    name_a, name_b = _name_both_runs(diff)
    return Section("", [f"A: {name_a}", f"B: {name_b}"], titles, rows, range(1, 6))


def _name_both_runs(diff: Diff) -> list[str]:
    """Name each run by its model and suite. If that does not tell them apart, add its file and what differs."""
    runs = (diff.a, diff.b)
    if run_title(diff.a) != run_title(diff.b):
        return [run_title(run) for run in runs]
    names = []
    for run in runs:
        details = [] if run._file is None else [f"from {run._file}"]
        if diff.a.origin.weights != diff.b.origin.weights:
            details.append(f"weights {run.origin.weights[:8]}")
        if diff.a.table.fingerprint != diff.b.table.fingerprint:
            details.append(f"inputs {run.table.fingerprint[:8]}")
        names.append(f"{run_title(run)} ({', '.join(details)})" if details else run_title(run))
    return names


def _anchor_section(diff: Diff, max_rows: int) -> Section:
    """Count, by class, the training inputs that only one of two suites comes near."""
    region = find_region_result(diff.a)
    if region is None:
        return Section()
    anchors = (diff.a._state(region.label) or {})["anchors"]
    if "classes" not in anchors or not (diff.lost_anchors or diff.gained_anchors):
        return Section()
    classes, class_positions = np.unique(anchors["classes"], return_inverse=True)
    lost = np.bincount(class_positions[np.isin(anchors["indices"], diff.lost_anchors)], minlength=len(classes))
    gained = np.bincount(class_positions[np.isin(anchors["indices"], diff.gained_anchors)], minlength=len(classes))
    rows = [
        (format_class(diff.a, int(classes[position])), f"{lost[position]:,}", f"{gained[position]:,}")
        for position in np.argsort(-(lost + gained), kind="stable")[:max_rows]
        if lost[position] + gained[position]
    ]
    return Section("Training inputs with a test near them", (), ["class", "only in A", "only in B"], rows, [1, 2])


def _new_failure_section(diff: Diff, max_rows: int) -> Section:
    """List the inputs that only B gets wrong. Without labels, count the predictions that changed."""
    run = diff.b
    table = run.table
    if not table.labelled.any():
        if diff.agreement is None:
            return Section()
        changed = format_count(len(diff.changed), "input")
        return Section("Predictions", [f"No labels. The prediction changes for {changed}."])
    if not run.has_failures or not diff.a.table.labelled.any():
        return Section()
    rows = []
    for row in np.searchsorted(table.index, diff.newly_failing[:max_rows]).tolist():
        label, predicted = (shorten_cell(text or "") for text in run._describe_row(row))
        rows.append((table.describe(row), label, predicted if table.finite[row] else "NaN"))
    line = f"{format_count(len(diff.newly_failing), 'input')} newly failing, {len(diff.newly_passing):,} newly passing."
    if len(diff.newly_failing) > max_rows:
        line += f" The first {max_rows}:"
    return Section("Newly failing", [line], ["input", "label", "B predicts"], rows)


def layer_summary(layers: LayerList) -> Summary:
    """List the layers that are measured, and the modules that are skipped, grouped by the reason."""
    names_by_reason: dict[str, list[str]] = {}
    for skipped_layer in layers.skipped:
        names_by_reason.setdefault(skipped_layer.reason, []).append(skipped_layer.name)
    measured = [(layer.name, layer.type, f"{layer.neurons:,}") for layer in layers.measured]
    skipped = [(reason, ", ".join(names)) for reason, names in names_by_reason.items()]
    return Summary(
        f"Measured: {format_count(layers.neurons, 'neuron')} in {format_count(len(measured), 'layer')}",
        f"Trace: {layers.trace or 'none'}",
        [
            Section("", (), ["layer", "type", "neurons"], measured, [2]),
            Section("Skipped", (), ["why", "modules"], skipped),
            assumption_section(layers.assumptions),
        ],
        layers.warnings,
    )


def ranking_summary(ranking: Ranking, max_rows: int = MAX_ROWS) -> Summary:
    """List the first inputs of a ranking and its gaps, and say how early it finds the failures."""
    first_rows = ranking.rows()[:max_rows]
    for row in first_rows:
        if "reason" in row:
            row["reason"] = row["reason"].partition(":")[0]  # The descriptions follow the table.
    titles = [key for key in first_rows[0] if any(row[key] is not None for row in first_rows)]
    rows = [[_format_cell(row[key]) for key in titles] for row in first_rows]
    numeric = [column for column, key in enumerate(titles) if key in ("rank", "index", "score", "copy_of")]
    groups = [
        f"{ranking.name_group(number)}. {describe_ranked_group(group, ranking._run)}"
        for number, group in enumerate(ranking.groups)
    ]
    noun = "new input" if ranking.source == "new" else "input"
    return Summary(
        f"{format_count(len(ranking.order), noun)} ranked by {ranking.by}",
        f"The first {len(rows)} to label:",
        [
            Section("", (), titles, rows, numeric),
            Section("", groups[:max_rows]),
            Section("", ranking_remarks(ranking)),
            assumption_section(ranking.assumptions),
        ],
        ranking.warnings,
    )


def describe_ranked_group(group: RankedGroup, run: Run) -> str:
    """Say why a gap or a slice is worth labelling, beside its control."""
    rate = format_percent(group.rate)
    control = format_percent(group.control)
    if group.kind == "gap":
        return f"It is {rate} of these inputs, and {control} of the labelled ones."
    if run._error_name:
        errors = f"{run._format_error(group.rate)} on the labelled inputs of this kind"
        return f"The {run._error_name} is {errors}, and {run._format_error(group.control)} on the rest."
    return f"The model fails on {rate} of the labelled inputs of this kind, and on {control} of the rest."


def ranking_remarks(ranking: Ranking) -> list[str]:
    """Say how many near-copies were moved back, how early the failures come, and how varied the inputs are."""
    lines = []
    if ranking.copy_of:
        lines.append(
            f"Moved back as copies or near-copies of a better input: {format_count(len(ranking.copy_of), 'input')}. "
            f"{option('keep_copies', True)} leaves them in place."
        )
    if ranking.apfd is not None and ranking.apfd_random:
        low, high = ranking.apfd_random
        failures = format_count(ranking.failures, "failure")
        lines.append(
            f"APFD {ranking.apfd:.3f} over {failures}; a random order gives 0.5 (95%: {low:.3f} to {high:.3f})."
        )
    if ranking.diversity is not None:
        lines.append(f"Geometric diversity {ranking.diversity:.5g}; compare it only between suites of this size.")
    return lines


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def subset_summary(subset: Subset) -> Summary:
    """Compare a minimised subset with the whole suite."""
    rows = [
        (row["label"], format_percent(row["value_before"]), format_percent(row["value"])) for row in subset.criteria
    ]
    lines = []
    if subset.failures:
        line = f"It holds {subset.failures_kept:,} of the {format_count(subset.failures, 'failure')}"
        if subset.failures_kept < subset.failures:
            line += f"; {option('keep_failures', True)} keeps them all"
        lines.append(f"{line}.")
    lines.append("The subset keeps these criteria only. Its accuracy is not an estimate of the model's.")
    return Summary(
        f"Kept {len(subset.kept):,} of {format_count(subset.inputs, 'input')}",
        f"{format_percent(len(subset.kept) / subset.inputs)} of the suite",
        [
            Section("", (), ["criterion", "suite", "subset"], rows, [1, 2]),
            Section("", lines),
            assumption_section(subset.assumptions),
        ],
        subset.warnings,
    )
