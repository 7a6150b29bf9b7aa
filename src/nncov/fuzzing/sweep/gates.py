"""Checks a sweep against limits on its values, on their drop from the clean value, and on the lead of a second model.

A limit is written `[NAME][@STRENGTH]=VALUE`. It gives one gate for each series, on the worst of its conditions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nncov.config.search_options import FuzzOptions
from nncov.config.specs import parse_number
from nncov.errors import UsageError, format_list, option
from nncov.fuzzing.sweep.results import CLEAN, STRENGTHS, Sweep, SweepPoint
from nncov.runs.gates import Gate, Percentage, kind_of, parse_limits, resolve_limit
from nncov.tasks.outcomes import Metric

GATE_OPTIONS = ("fail_under", "max_drop", "max_regression")


@dataclass(frozen=True)
class SweepLimit:
    """This is one limit on one series."""

    option: str
    series: str
    metric: Metric
    strength: float
    """The limit holds up to this strength."""
    value: float
    is_named: bool
    """Whether the user named the mutator or column, and so expects it to be tested."""


def read_limits(
    options: FuzzOptions, metrics: Sequence[Metric], names_by_series: Mapping[str, Sequence[str | None]]
) -> list[SweepLimit]:
    """Check the limits, and return one for each series that they apply to. A named limit replaces a general one.

    Args:
        options: The options that hold the limits.
        metrics: The task's metrics, with the main one first.
        names_by_series: For each series, the names by which a limit may choose it: its mutator and its column.
    """
    limits: dict[tuple[str, str, str, float], SweepLimit] = {}
    for option_name in GATE_OPTIONS:
        choices = dict(names_by_series) if option_name == "max_drop" else {CLEAN: [CLEAN], **names_by_series}
        for text, value in parse_limits(getattr(options, option_name), option_name):
            name, strength = _split_strength(text, option_name)
            named = [series for series, names in choices.items() if name in names]
            metric = metrics[0] if named or not name else _find_metric(name, metrics, choices, option_name)
            is_relative = isinstance(value, Percentage) and not metric.is_fraction and option_name != "fail_under"
            resolve_limit(metric.name, float(value) if is_relative else value, (), option_name, metrics)
            for series in named or choices:
                key = (option_name, series, metric.name, strength)
                if named or key not in limits or not limits[key].is_named:
                    limits[key] = SweepLimit(option_name, series, metric, strength, value, bool(named))
    return list(limits.values())


def _split_strength(text: str, option_name: str) -> tuple[str, float]:
    name, at, written = text.rpartition("@")
    if not at:
        return text, STRENGTHS[-1]
    try:
        strength = parse_number(written)
    except ValueError:
        strength = 0
    if strength not in STRENGTHS:
        raise UsageError(
            f"{option(option_name)} {text} names no strength of the sweep. After @, write one of "
            f"{format_list(STRENGTHS)}, as in fog@0.4=0.8."
        )
    return name, strength


def _find_metric(
    name: str, metrics: Sequence[Metric], choices: Mapping[str, Sequence[str | None]], option_name: str
) -> Metric:
    for metric in metrics:
        if metric.name.lower() == name.lower():
            return metric
    others = dict.fromkeys(each for names in choices.values() for each in names if each)
    raise UsageError(
        f"{option(option_name)} names '{name}', which this sweep does not have. Its metrics are "
        f"{format_list((metric.name for metric in metrics), 30)}, and its mutators are {format_list(others, 40)}."
    )


def sweep_gates(sweep: Sweep, limits: Sequence[SweepLimit]) -> tuple[Gate, ...]:
    """Return the gate of each limit. A mutator that changed no input has none, or fails it if it was named."""
    series = {CLEAN: [sweep.clean], **sweep.series}
    gates = []
    for limit in limits:
        points = [point for point in series[limit.series] if (point.strength or 0) <= limit.strength]
        points = [point for point in points if point.changed_inputs or point is sweep.clean]
        if points or limit.is_named:
            gates.append(_make_gate(limit, points, sweep.clean))
    if limits and not gates:
        raise UsageError("No gate applies, because no mutator changed an input at the strengths that the limits name.")
    return tuple(gates)


def _make_gate(limit: SweepLimit, points: Sequence[SweepPoint], clean: SweepPoint) -> Gate:
    metric = limit.metric
    name = f"clean {metric.name}" if limit.series == CLEAN else f"{metric.name} under {limit.series}"
    if limit.strength < STRENGTHS[-1] and any(point.strength for point in points):
        name += f" up to {limit.strength:g}"
    values = [point.score.metrics[metric.name] for point in points]
    if limit.option == "fail_under":
        worst = _worst(values, takes_least=metric.higher_is_better)
        return Gate(name, "fail-under", kind_of(metric), limit.value, worst, metric.higher_is_better)

    references = [clean.score.metrics[metric.name]] * len(points)
    if limit.option == "max_regression":
        name = f"compared with the second model, {name}"
        references = [point.against.metrics[metric.name] if point.against else None for point in points]
    is_relative = isinstance(limit.value, Percentage) and not metric.is_fraction
    drops = [_drop(*pair, metric, is_relative) for pair in zip(references, values, strict=True)]
    kind = "share" if is_relative else kind_of(metric)
    return Gate(name, "max-drop", kind, limit.value, _worst(drops, False), metric.higher_is_better, is_relative)


def _drop(reference: float | None, value: float | None, metric: Metric, is_relative: bool) -> float | None:
    """Return by how much a value is worse than its reference. A relative change from 0 is undefined."""
    if reference is None or value is None:
        return None
    drop = reference - value if metric.higher_is_better else value - reference
    if not is_relative or not drop:
        return drop
    return drop / abs(reference) if reference else None


def _worst(values: Sequence[float | None], takes_least: bool) -> float | None:
    """Return the least or the greatest value, or None if there is none or any is undefined."""
    defined = [value for value in values if value is not None]
    if not defined or len(defined) < len(values):
        return None
    return min(defined) if takes_least else max(defined)
