"""Words and tabulates how two models compare on one suite: overall, and by class, slice and group."""

from collections.abc import Sequence

from nncov.reports.summary import Section
from nncov.reports.text import format_change, format_class, format_percent
from nncov.runs.comparison import Diff
from nncov.runs.paired_test import PairedChange

_SLICE_NOTE = "Each is a weak spot of one model, scored on the half of its inputs that played no part in finding it."


def paired_sections(diff: Diff, max_rows: int) -> list[Section]:
    """Say whether B is better or worse than A, and where. Without labels, say where the predictions change."""
    by_kind = {
        kind: [change for change in diff.parts if change.part.kind == kind] for kind in ("class", "slice", "group")
    }
    if diff.overall is None or diff.overall.p is None:
        return [_agreement_section(diff, kind, changes, max_rows) for kind, changes in by_kind.items()]
    sections = [_accuracy_section(diff, kind, changes, max_rows) for kind, changes in by_kind.items()]
    return [Section("Is B better?", _describe_outcome(diff, diff.overall)), *sections]


def _describe_outcome(diff: Diff, overall: PairedChange) -> list[str]:
    counts = f"{overall.newly_failing:,} newly failing and {overall.newly_passing:,} newly passing"
    if overall.error_name:
        counts = f"the {overall.error_name} went from {_format_level(diff, overall, overall.a)} to "
        counts += _format_level(diff, overall, overall.b)
    lines = [f"Overall, chance can explain the change: {counts} (p = {_format_p(overall)})."]
    if overall.verdict:
        lines = [f"Overall, B is {overall.verdict}, by more than chance explains: {counts} (p = {_format_p(overall)})."]
    for verdict in ("worse", "better"):
        names = [_name_part(diff, change) for change in _sort_by_evidence(diff.parts) if change.verdict == verdict]
        if names:
            more = f"; and {len(names) - 3:,} more" if len(names) > 3 else ""
            lines.append(f"B is {verdict} on: {'; '.join(names[:3])}{more}.")
    if any(change.p is not None for change in diff.parts):
        test = "a paired permutation test" if overall.error_name else "McNemar's exact test"
        lines.append(f"The p-values are of {test}. Those below are corrected for the number of rows.")
    return lines


def _accuracy_section(diff: Diff, kind: str, changes: Sequence[PairedChange], max_rows: int) -> Section:
    """List the parts of one kind, the largest fall first. Classes and groups whose accuracy stayed are left out."""
    changes = [change for change in changes if change.tested and (kind == "slice" or change.a != change.b)]
    # Where there is no room for all, a change that chance cannot explain must not give way to one that it can.
    shown = sorted(changes, key=lambda change: (change.verdict != "worse", not change.verdict, change.gain))
    rows = [
        (
            _name_part(diff, change),
            _format_level(diff, change, change.a),
            _format_level(diff, change, change.b),
            format_change(-change.gain, diff.metrics[0].kind)
            if change.error_name
            else format_change(change.gain, "share"),
            f"{change.tested:,}",
            _format_p(change),
            f"B is {change.verdict}" if change.verdict else "may be chance",
        )
        for change in sorted(shown[:max_rows], key=lambda change: change.gain)
    ]
    lines = [_SLICE_NOTE] if kind == "slice" and rows else []
    if len(changes) > max_rows:
        lines.append(f"The {max_rows} clearest or worst changes of {len(changes):,}.")
    titles = [kind, "A", "B", "change", "inputs", "p", "verdict"]
    measure = diff.b._error_name or ("accuracy" if diff.b.classes else "share of inputs that pass")
    return Section(f"{measure[:1].upper()}{measure[1:]} by {kind}", lines, titles, rows, range(1, 6))


def _agreement_section(diff: Diff, kind: str, changes: Sequence[PairedChange], max_rows: int) -> Section:
    """List the parts in which the predictions change, the lowest agreement first."""
    changed = [change for change in changes if change.agreement is not None and change.agreement < 1]
    changed.sort(key=lambda change: change.agreement or 0)
    rows = [
        (_name_part(diff, change), f"{len(change.part.rows):,}", format_percent(change.agreement or 0))
        for change in changed[:max_rows]
    ]
    lines = [f"The {max_rows} lowest of {len(changed):,}."] if len(changed) > max_rows else []
    title = "class that A predicts" if kind == "class" else kind
    return Section(f"Agreement by {kind}", lines, [title, "inputs", "same prediction"], rows, [1, 2])


def _name_part(diff: Diff, change: PairedChange) -> str:
    identity = change.part.identity
    if change.part.kind == "class":
        return format_class(diff.b, identity["index"])
    if change.part.kind == "slice":
        return f"{identity['run'].upper()}'s slice: {change.name}"
    return change.name


def _sort_by_evidence(changes: Sequence[PairedChange]) -> list[PairedChange]:
    return sorted(changes, key=lambda change: 1 if change.p is None else change.p)


def _format_level(diff: Diff, change: PairedChange, value: float | None) -> str:
    return diff.b._format_error(value or 0) if change.error_name else format_percent(value or 0)


def _format_p(change: PairedChange) -> str:
    return "" if change.p is None else f"{change.p:.2g}"
