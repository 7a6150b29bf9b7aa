"""A gate is a condition on a result, on which a CI job passes or fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from nncov.config.specs import parse_number
from nncov.criteria.names import CriterionIdentity, find_criterion
from nncov.criteria.result import Result, ValueKind
from nncov.errors import UsageError, option

Limits = Mapping[str, float | str] | Iterable[str] | str | None
"""Limits are given as a mapping such as {"kmnc": 0.8}, or as text such as "kmnc=80%"."""

ACCURACY = "accuracy"
AGREEMENT = "agreement"
# This lets 0.3 - 0.1 pass a limit of 0.2.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Gate:
    """A gate holds one limit and the value that was checked against it."""

    name: str
    rule: Literal["fail-under", "max-drop", "max-new-failures", "fail-on"]
    kind: ValueKind
    limit: float
    value: float | None
    """The value, the drop, or the number of new failures or of findings. An undefined value fails."""

    @property
    def passed(self) -> bool:
        """Whether the value is within the limit."""
        if self.value is None:
            return False
        if self.rule == "fail-under":
            return self.value >= self.limit - _ROUNDING
        return self.value <= self.limit + _ROUNDING

    def to_dict(self) -> dict[str, Any]:
        """Return the gate as plain values, as `--json` writes it."""
        return {
            "name": self.name,
            "rule": self.rule,
            "kind": self.kind,
            "limit": self.limit,
            "value": self.value,
            "passed": self.passed,
        }


class GatedValues(Protocol):
    """This is the part of a `Run` that gates read."""

    @property
    def criteria(self) -> Sequence[Result]: ...

    @property
    def accuracy(self) -> float | None: ...


class _Percentage(float):
    """This marks a limit that was written with %, which suits shares only."""


def parse_limits(limits: Limits, option_name: str) -> list[tuple[str, float]]:
    """Return each limit as a name and a number. The name is empty where only a number was given.

    `option_name` is the option that the limits came from, for error messages.
    """
    if isinstance(limits, Mapping):
        texts = [f"{name}={value}" for name, value in limits.items()]
    elif isinstance(limits, str | float | int):
        texts = [str(limits)]
    else:
        texts = [str(limit) for limit in limits or ()]
    return [_parse_limit(text, option_name) for text in texts]


def _parse_limit(text: str, option_name: str) -> tuple[str, float]:
    name, _, number = (part.strip() for part in text.rpartition("="))
    try:
        if ":" in name and "=" not in name:
            raise ValueError(text)  # In 'kmnc:k=10' the number is a parameter.
        value = parse_number(number.removesuffix("%"))
    except ValueError:
        raise UsageError(
            f"Cannot read {option(option_name)} '{text}'. Write NAME=VALUE, as in kmnc=0.8 or kmnc:k=10=80%."
        ) from None
    if number.endswith("%"):
        return name, _Percentage(value / 100)
    return name, value


def resolve_limit(
    name: str, limit: float, criteria: Sequence[CriterionIdentity], option_name: str
) -> tuple[str, ValueKind]:
    """Return the label and the kind of the value that a limit applies to, and check that the limit suits it."""
    if not name:
        raise UsageError(f"{option(option_name)} needs a name, as in kmnc={limit:g} or accuracy={limit:g}.")
    label = ACCURACY
    kind: ValueKind = "share"
    if name.lower() != ACCURACY:
        criterion = find_criterion(name, criteria)
        label = criterion.label
        kind = criterion.kind
    if isinstance(limit, _Percentage) and kind != "share":
        raise UsageError(
            f"{label} is a {kind}, not a share, so {option(option_name)} takes a plain number for it. Drop the %."
        )
    if limit < 0 or (kind == "share" and limit > 1):
        hint = f"Write {limit / 100:g} or {limit:g}%." if 1 < limit <= 100 else "Correct it."
        raise UsageError(f"{option(option_name)} {name}={limit:g} is outside the values that {label} can take. {hint}")
    return label, kind


def check_fail_under(fail_under: Limits, criteria: Sequence[CriterionIdentity]) -> None:
    """Check the limits before measuring, so that a mistake in them does not waste the work."""
    for name, limit in parse_limits(fail_under, "fail_under"):
        resolve_limit(name, limit, criteria, "fail_under")


def fail_under_gates(run: GatedValues, fail_under: Limits) -> tuple[Gate, ...]:
    """Return a gate for each lower limit on a run's values."""
    values = {result.label: result.value for result in run.criteria}
    values[ACCURACY] = run.accuracy
    gates = []
    for name, limit in parse_limits(fail_under, "fail_under"):
        label, kind = resolve_limit(name, limit, run.criteria, "fail_under")
        gates.append(Gate(label, "fail-under", kind, limit, values[label]))
    return tuple(gates)
