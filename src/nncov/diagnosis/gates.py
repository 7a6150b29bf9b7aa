"""The gates of `fail_on`, which fail if a diagnosis has a finding of some kind."""

from collections.abc import Iterable

from nncov.diagnosis.results import Diagnosis
from nncov.errors import UsageError, option, suggest_choice
from nncov.runs.gates import Gate

KINDS = ("slices", "gaps", "leaks", "shift")


def parse_fail_on(fail_on: Iterable[str] | None) -> list[str]:
    """Return the kinds of finding that are named, each once. An item may name several, with commas between them."""
    kinds = [kind.strip().lower() for item in fail_on or () for kind in item.split(",")]
    for kind in kinds:
        if kind not in KINDS:
            raise UsageError(f"{option('fail_on')} cannot take '{kind}'. {suggest_choice(kind, KINDS)}")
    return list(dict.fromkeys(kinds))


def check_fail_on(fail_on: Iterable[str] | None, has_reference: bool, has_new: bool) -> None:
    """Refuse, before any work, a gate whose finding needs data that was not given."""
    missing = {}
    if not has_reference:
        missing["leaks"] = f"{option('train')} or {option('profile')}"
    if not has_new:
        missing["shift"] = option("new")
    if not has_reference and not has_new:
        missing["gaps"] = f"{option('new')}, {option('train')} or {option('profile')}"
    for kind in parse_fail_on(fail_on):
        if kind in missing:
            raise UsageError(f"{option('fail_on', kind)} needs data to compare the suite with. Give {missing[kind]}.")


def fail_on_gates(diagnosis: Diagnosis, fail_on: Iterable[str] | None) -> tuple[Gate, ...]:
    """Return a gate for each kind of finding. What could not be looked for is undefined, and fails."""
    counts = {
        "slices": len(diagnosis.slices),
        "gaps": len(diagnosis.gaps),
        "leaks": len(diagnosis.leaks),
        "shift": 1 if diagnosis.new and diagnosis.new.differs else 0,
    }
    searched = set(diagnosis.searched)
    if not diagnosis.gaps and any(warning.code == "new-data-unusable" for warning in diagnosis.warnings):
        searched.discard("gaps")  # The training data alone must not pass a gate that was meant for both.
    values = {kind: count for kind, count in counts.items() if kind in searched}
    return tuple(Gate(kind, "fail-on", "count", 0, values.get(kind)) for kind in parse_fail_on(fail_on))
