"""What the short form of each result says."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nncov.capture.layer_list import LayerList
from nncov.errors import format_count, format_list
from nncov.reports import text as wording
from nncov.reports.summary import Section, Summary
from nncov.reports.text import amount, difference, percent
from nncov.runs.comparison import Diff
from nncov.runs.gates import Gate
from nncov.runs.run import Run

if TYPE_CHECKING:
    from nncov.selection.priority import Ranking
    from nncov.selection.subset import Subset

SHOWN = 10


def run_title(run: Run) -> str:
    shard = f" (shard {run.shards[0][0]}/{run.shards[0][1]})" if len(run.shards) == 1 else ""
    return f"{run.origin.model} on {format_list(run.sources, 2)}{shard}"


def run_summary(run: Run, gates: Sequence[Gate] = ()) -> Summary:
    rows = [
        (result.label, amount(result.value, result.kind), wording.remark(result)) for result in wording.in_order(run)
    ]
    sections = [Section(titles=["criterion", "value", "remark"], rows=rows, numeric=[1])]
    if run.inputs and (region := wording.region_of(run)):
        gaps = [(wording.gap_title(run, gap), wording.gap_text(gap)) for gap in region.details["gaps"][:SHOWN]]
        sections.append(Section("Gaps", [wording.gaps_verdict(region)], ["where", "coverage"], gaps))
    notes = [note for note in wording.notes(run) if "Outside [" not in note]  # The table has said that.
    never, missed = (sum(len(getattr(layer, key)) for layer in run.layers) for key in ("never_active", "missed"))
    if run.origin.reference and (never or missed):
        notes.insert(0, f"Neurons never above 0: {never:,} on the reference either, {missed:,} on this suite only.")
    return Summary(
        run_title(run), wording.headline(run), [*sections, Section("Notes", notes), _gates(gates)], run.warnings
    )


def diff_summary(diff: Diff, shown: int = SHOWN) -> Summary:
    suites, a, b = diff.compares == "suites", diff.a, diff.b
    changes = [*([diff.accuracy] if a.accuracy is not None or b.accuracy is not None else []), *diff.criteria]
    rows = [
        [c.label, amount(c.a, c.kind), amount(c.b, c.kind), difference(c.change, c.kind)]
        + ["" if count is None else f"{count:,}" for count in (c.only_a, c.only_b)] * suites
        for c in changes
    ]
    titles = ["criterion", "A", "B", "change"] + ["only in A", "only in B"] * suites
    sections = [Section("", [f"A: {run_title(a)}", f"B: {run_title(b)}"], titles, rows, range(1, 6))]
    if suites:
        sections.append(_anchors(diff, shown))
    else:
        moved = [
            (row["b"] - row["a"], row)
            for row in diff.classes
            if row["a"] != row["b"] and None not in (row["a"], row["b"])
        ]
        moved.sort(key=lambda pair: pair[0])
        classes = [
            (wording.class_label(b, row["index"]), percent(row["a"]), percent(row["b"]), difference(change, "share"))
            for change, row in moved[:shown]
        ]
        rest = [f"The {shown} worst changes of {len(moved):,}."] * (len(moved) > shown)
        sections += [
            Section("Accuracy by class", rest, ["class", "A", "B", "change"], classes, [1, 2, 3]),
            _failing(diff, shown),
        ]
    title = "Two suites on one model" if suites else "Two models on one suite"
    subtitle = f"{a.inputs:,} and {b.inputs:,} inputs" if suites else format_count(b.inputs, "input")
    return Summary(title, subtitle, [*sections, _gates(diff.gates)], diff.warnings)


def layer_summary(found: LayerList) -> Summary:
    reasons: dict[str, list[str]] = {}
    for layer in found.skipped:
        reasons.setdefault(layer.reason, []).append(layer.name)
    measured = [(layer.name, layer.type, f"{layer.neurons:,}") for layer in found.measured]
    skipped = [(reason, ", ".join(names)) for reason, names in reasons.items()]
    return Summary(
        f"Measured: {format_count(found.neurons, 'neuron')} in {format_count(len(measured), 'layer')}",
        f"Trace: {found.trace or 'none'}",
        [
            Section("", (), ["layer", "type", "neurons"], measured, [2]),
            Section("Skipped", (), ["why", "modules"], skipped),
        ],
        found.warnings,
    )


def ranking_summary(ranking: "Ranking", shown: int = SHOWN) -> Summary:
    first = ranking.rows()[:shown]
    titles = [key for key in first[0] if any(row[key] is not None for row in first)]
    rows = [[_cell(row[key]) for key in titles] for row in first]
    lines = []
    if ranking.apfd is not None and ranking.apfd_random:
        low, high = ranking.apfd_random
        failures = format_count(ranking.failures, "failure")
        lines.append(
            f"APFD {ranking.apfd:.3f} over {failures}; a random order gives 0.5 (95%: {low:.3f} to {high:.3f})."
        )
    if ranking.diversity is not None:
        lines.append(f"Geometric diversity {ranking.diversity:.5g}; compare it only between suites of this size.")
    numeric = [at for at, key in enumerate(titles) if key in ("rank", "index", "score")]
    return Summary(
        f"{format_count(len(ranking.order), 'input')} ranked by {ranking.by}",
        f"The first {len(rows)} to label:",
        [Section("", (), titles, rows, numeric), Section("", lines)],
        ranking.warnings,
    )


def subset_summary(subset: "Subset") -> Summary:
    rows = [(c["label"], percent(c["value_before"]), percent(c["value"])) for c in subset.criteria]
    lines = ["The subset keeps these criteria only. Its accuracy is not an estimate of the model's."]
    if subset.failures:
        remedy = "; --keep-failures keeps them all" * (subset.failures_kept < subset.failures)
        lines.insert(0, f"It holds {subset.failures_kept:,} of the {format_count(subset.failures, 'failure')}{remedy}.")
    return Summary(
        f"Kept {len(subset.kept):,} of {format_count(subset.inputs, 'input')}",
        f"{percent(len(subset.kept) / subset.inputs)} of the suite",
        [Section("", (), ["criterion", "suite", "subset"], rows, [1, 2]), Section("", lines)],
        subset.warnings,
    )


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _gates(gates: Sequence[Gate]) -> Section:
    return Section("Gates", [f"{'passed' if gate.passed else 'FAILED'}: {wording.gate_text(gate)}" for gate in gates])


def _anchors(diff: Diff, shown: int) -> Section:
    region = wording.region_of(diff.a)
    anchors = (diff.a._state(region.label) or {})["anchors"] if region else {}
    if "classes" not in anchors or not (diff.lost_anchors or diff.gained_anchors):
        return Section()
    classes, which = np.unique(anchors["classes"], return_inverse=True)
    lost, gained = (
        np.bincount(which[np.isin(anchors["indices"], indices)], minlength=len(classes))
        for indices in (diff.lost_anchors, diff.gained_anchors)
    )
    order = [c for c in np.argsort(-(lost + gained), kind="stable")[:shown].tolist() if lost[c] + gained[c]]
    rows = [(wording.class_label(diff.a, int(classes[c])), f"{lost[c]:,}", f"{gained[c]:,}") for c in order]
    return Section("Training inputs with a test near them", (), ["class", "only in A", "only in B"], rows, [1, 2])


def _failing(diff: Diff, shown: int) -> Section:
    b, table = diff.b, diff.b.table
    if b.accuracy is None:
        changed = int((diff.a.table.predicted != table.predicted).sum())
        return Section(
            "Predictions",
            [f"No labels. The prediction changes for {format_count(changed, 'input')}."] * bool(b.classes),
        )
    rows = [
        (
            table.describe(at),
            b.class_name(int(table.label[at])),
            b.class_name(int(table.predicted[at])) if table.finite[at] else "NaN",
        )
        for at in np.searchsorted(table.index, diff.newly_failing[:shown]).tolist()
    ]
    rest = f" The first {shown}:" * (len(diff.newly_failing) > shown)
    line = f"{format_count(len(diff.newly_failing), 'input')} newly failing, {len(diff.newly_passing):,} newly passing.{rest}"
    return Section("Newly failing", [line], ["input", "label", "B predicts"], rows)
