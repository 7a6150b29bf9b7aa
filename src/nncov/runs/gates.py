"""A gate is a condition on a result, on which a CI job passes or fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from nncov.config.specs import parse_number
from nncov.criteria.names import CriterionIdentity, NotMeasured, find_criterion
from nncov.criteria.result import Result, ValueKind
from nncov.errors import UsageError, format_list, option
from nncov.tasks.outcomes import Metric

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
    higher_is_better: bool = True
    """If it is false, as for an error, the limit of `fail_under` is an upper one, and a rise counts as a drop."""
    is_relative: bool = False
    """Whether a drop and its limit are shares of the baseline's value."""

    @property
    def passed(self) -> bool:
        """Whether the value is within the limit."""
        if self.value is None:
            return False
        if self.rule == "fail-under" and self.higher_is_better:
            return self.value >= self.limit - _ROUNDING
        return self.value <= self.limit + _ROUNDING

    def to_dict(self) -> dict[str, Any]:
        """Return the gate as plain values, as `--json` writes it."""
        values = {
            "name": self.name,
            "rule": self.rule,
            "kind": self.kind,
            "limit": self.limit,
            "value": self.value,
            "passed": self.passed,
        }
        if not self.higher_is_better:
            values["higher_is_better"] = False
        if self.is_relative:
            values["relative"] = True
        return values


class GatedValues(Protocol):
    """This is the part of a `Run` that gates read."""

    @property
    def criteria(self) -> Sequence[Result]: ...

    @property
    def metrics(self) -> Mapping[str, float | None]: ...

    @property
    def metric_kinds(self) -> Sequence[Metric]: ...


class Percentage(float):
    """This marks a limit that was written with %, which suits shares, and changes relative to a baseline."""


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
        return name, Percentage(value / 100)
    return name, value


def find_metric(name: str, metrics: Sequence[Metric]) -> Metric | None:
    """Return the metric of this name, in any letter case. Any run may be asked for its accuracy, and may lack it."""
    return next((metric for metric in (*metrics, Metric(ACCURACY)) if metric.name.lower() == name.lower()), None)


def kind_of(metric: Metric) -> ValueKind:
    """Return how a metric's value is written."""
    return "share" if metric.is_fraction else "score"


def resolve_limit(
    name: str, limit: float, criteria: Sequence[CriterionIdentity], option_name: str, metrics: Sequence[Metric] = ()
) -> tuple[str, ValueKind]:
    """Return the label and the kind of the value that a limit applies to, and check that the limit suits it."""
    if not name:
        raise UsageError(f"{option(option_name)} needs a name, as in kmnc={limit:g} or accuracy={limit:g}.")
    metric = find_metric(name, metrics)
    if metric is not None:
        label = metric.name
        kind = kind_of(metric)
    else:
        try:
            criterion = find_criterion(name, criteria)
        except NotMeasured as error:
            names = format_list(dict.fromkeys(metric.name for metric in metrics), 30)
            raise NotMeasured(f"{error} The metrics are: {names}." if metrics else str(error)) from None
        label = criterion.label
        kind = criterion.kind
    if isinstance(limit, Percentage) and kind != "share":
        raise UsageError(
            f"{label} is a {kind}, not a share, so {option(option_name)} takes a plain number for it. Drop the %."
        )
    if (limit < 0 and (metric is None or metric.is_fraction)) or (kind == "share" and limit > 1):
        hint = f"Write {limit / 100:g} or {limit:g}%." if 1 < limit <= 100 else "Correct it."
        raise UsageError(f"{option(option_name)} {name}={limit:g} is outside the values that {label} can take. {hint}")
    return label, kind


def check_fail_under(
    fail_under: Limits, criteria: Sequence[CriterionIdentity], metrics: Sequence[Metric] | None = ()
) -> None:
    """Check the limits before measuring, so that a mistake in them does not waste the work.

    `metrics` are all that the task may turn out to have. If they are None, names are checked only afterwards.
    """
    for name, limit in parse_limits(fail_under, "fail_under"):
        if metrics is not None:
            resolve_limit(name, limit, criteria, "fail_under", metrics)


def fail_under_gates(run: GatedValues, fail_under: Limits) -> tuple[Gate, ...]:
    """Return a gate for each limit on a run's values. It is an upper limit for a metric of which less is better."""
    values = {result.label: result.value for result in run.criteria}
    values |= run.metrics
    gates = []
    for name, limit in parse_limits(fail_under, "fail_under"):
        label, kind = resolve_limit(name, limit, run.criteria, "fail_under", run.metric_kinds)
        metric = find_metric(name, run.metric_kinds)
        higher_is_better = metric is None or metric.higher_is_better
        gates.append(Gate(label, "fail-under", kind, limit, values.get(label), higher_is_better))
    return tuple(gates)
