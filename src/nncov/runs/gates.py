"""Conditions on a result that a CI job passes or fails on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from nncov.config.specs import parse_number
from nncov.criteria.lookup import Described, find_criterion
from nncov.criteria.result import ValueKind
from nncov.errors import UsageError
from nncov.runs.run import Run

Limits = Mapping[str, float | str] | Iterable[str] | str | None
"""{"kmnc": 0.8}, or text such as "kmnc=80%"."""

ACCURACY = "accuracy"
# Lets 0.3 - 0.1 pass a limit of 0.2.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Gate:
    name: str
    rule: Literal["fail-under", "max-drop", "max-new-failures"]
    kind: ValueKind
    limit: float
    value: float | None
    """The value, the drop or the number of new failures. An undefined one fails."""

    @property
    def passed(self) -> bool:
        if self.value is None:
            return False
        return (
            self.value >= self.limit - _ROUNDING if self.rule == "fail-under" else self.value <= self.limit + _ROUNDING
        )

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "passed": self.passed}


class _Percentage(float):
    """A limit that was written with %, which suits shares only."""


def parse_limits(limits: Limits, flag: str) -> list[tuple[str, float]]:
    """Pairs of a name and a number. The name is empty where a bare number was given."""
    if isinstance(limits, Mapping):
        limits = [f"{name}={value}" for name, value in limits.items()]
    parsed: list[tuple[str, float]] = []
    for text in [limits] if isinstance(limits, str | float | int) else limits or ():
        name, _, number = (part.strip() for part in str(text).rpartition("="))
        try:
            if ":" in name and "=" not in name:
                raise ValueError(text)  # In 'kmnc:k=10' the number is a parameter.
            value = parse_number(number.removesuffix("%"))
            parsed.append((name, _Percentage(value / 100) if number.endswith("%") else value))
        except ValueError:
            raise UsageError(
                f"Cannot read {flag} '{text}'. Write NAME=VALUE, as in kmnc=0.8 or kmnc:k=10=80%."
            ) from None
    return parsed


def resolve(name: str, limit: float, criteria: Sequence[Described], flag: str) -> tuple[str, ValueKind]:
    """The label and kind of what a limit is on. Call it early, so that a slip fails before the work."""
    if not name:
        raise UsageError(f"{flag} needs a name, as in kmnc={limit:g} or accuracy={limit:g}.")
    found = None if name.lower() == ACCURACY else find_criterion(name, criteria)
    label, kind = (ACCURACY, "share") if found is None else (found.label, found.kind)
    if isinstance(limit, _Percentage) and kind != "share":
        raise UsageError(f"{label} is a {kind}, not a share, so {flag} takes a plain number for it. Drop the %.")
    if limit < 0 or (kind == "share" and limit > 1):
        hint = f"Write {limit / 100:g} or {limit:g}%." if 1 < limit <= 100 else "Correct it."
        raise UsageError(f"{flag} {name}={limit:g} is outside the values that {label} can take. {hint}")
    return label, "share" if found is None else found.kind


def check_fail_under(fail_under: Limits, criteria: Sequence[Described]) -> None:
    for name, limit in parse_limits(fail_under, "--fail-under"):
        resolve(name, limit, criteria, "--fail-under")


def fail_under_gates(run: Run, fail_under: Limits) -> tuple[Gate, ...]:
    gates = []
    for name, limit in parse_limits(fail_under, "--fail-under"):
        label, kind = resolve(name, limit, run.criteria, "--fail-under")
        gates.append(Gate(label, "fail-under", kind, limit, run.accuracy if label == ACCURACY else run[label].value))
    return tuple(gates)
