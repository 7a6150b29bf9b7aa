"""Builds the summary, the plot and the documents of a sweep."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from nncov.data.records import Records
from nncov.data.waveforms import encode_mp3
from nncov.errors import format_count, format_list, option
from nncov.fuzzing.sweep.results import (
    AGREEMENT,
    OUTPUT_CHANGE,
    STRENGTHS,
    Bounds,
    PairedDifference,
    Sweep,
    SweepExample,
    SweepPoint,
    SweepScore,
)
from nncov.reports.charts import (
    Chart,
    Figure,
    Interval,
    IntervalPlot,
    Line,
    LineChart,
    format_percent_tick,
    format_tick,
)
from nncov.reports.figures import render_figure
from nncov.reports.galleries import TextSpan, file_uri, mark_changes, to_data_uri, to_unit_image
from nncov.reports.junit import as_junit
from nncov.reports.pages import render_page
from nncov.reports.summary import Section, Summary, as_markdown, assumption_section
from nncov.reports.text import describe_gate, format_json, format_number, format_percent, format_settings
from nncov.tasks.outcomes import Metric

PLOT = "sweep.svg"
MAX_CHARTS = 60
MAX_NAMED_GATES = 5
_EXAMPLE_SIDE = 200
# The table counts the changed inputs if a mutator changed less than this share of them.
_NEARLY_ALL = 0.9
_SPACE = "\u00a0"  # A no-break space is never stripped, so it keeps the digits of a column in line.
_MEANINGS = {
    AGREEMENT: "Without labels, agreement is the share of inputs that keep the model's prediction for the clean input.",
    OUTPUT_CHANGE: "Without labels, output_change is the mean distance from the model's output for the clean input.",
}

Series = Mapping[str, Sequence[SweepPoint]]


def sweep_summary(sweep: Sweep) -> Summary:
    """Summarise a sweep as a table with the most harmful mutator first."""
    settings = sweep.settings
    metric = sweep.metric
    inputs = format_count(sweep.inputs, "input")
    if sweep.scored_inputs < sweep.inputs:
        inputs = f"the {sweep.scored_inputs:,} of {inputs} that can be scored"
    subtitle = f"Clean {metric.name} {_format_clean(sweep.clean.score, metric)} on {inputs}"
    if sweep.clean.against is not None:
        subtitle += f"; {_format_clean(sweep.clean.against, metric)} for the second model, {settings['against']}"
    graded, categories = _split_series(sweep)
    sections = [
        _strength_section(sweep, graded),
        _comparison_section(sweep, graded),
        _category_section(sweep, categories),
        Section("", _describe_sweep(sweep)),
        _gate_section(sweep),
        assumption_section(sweep.assumptions),
    ]
    title = f"Sweep of {settings['model']} on {format_list(settings['sources'], 2)}"
    return Summary(title, subtitle, sections, sweep.warnings)


def _split_series(sweep: Sweep) -> tuple[Series, Series]:
    """Return the series with strengths that changed any input, the most harmful first, and those of categories."""
    sign = 1 if sweep.metric.higher_is_better else -1

    def worst_value(item: tuple[str, Sequence[SweepPoint]]) -> float:
        return min(-float("inf") if point.score.value is None else sign * point.score.value for point in item[1])

    series = sweep.series.items()
    graded = [item for item in series if item[1][0].strength and any(point.changed_inputs for point in item[1])]
    return dict(sorted(graded, key=worst_value)), {name: points for name, points in series if not points[0].strength}


def _format_value(value: float, metric: Metric, sign: str = "") -> str:
    """Write a share in percent, without the sign %, and any other value with three or four digits."""
    if metric.is_fraction:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}"


def _format_clean(score: SweepScore, metric: Metric) -> str:
    if score.value is None:
        return "undefined"
    unit = "%" if metric.is_fraction else ""
    text = _format_value(score.value, metric) + unit
    if score.interval is None or metric in _MEANINGS:
        return text
    low, high = (_format_value(end, metric) for end in score.interval)
    return f"{text} ({low} to {high}{unit})"


def _format_cell(
    value: float | None, interval: Bounds, test: PairedDifference | None, metric: Metric, sign: str = ""
) -> str:
    """Write a value with its interval, and with a star if its test is significant."""
    if value is None:
        return "undefined"
    text = _format_value(value, metric, sign)
    star = "*" if test is not None and test.is_significant else _SPACE
    if interval is not None and metric.is_fraction and not sign:
        # The interval of a share near 0 or 1 is far from symmetric, so both ends are given, rounded outwards.
        ends = f"{math.floor(round(100 * interval[0], 6))}-{math.ceil(round(100 * interval[1], 6))}"
        return f"{text}{star}{ends.rjust(6, _SPACE)}"
    if interval is not None:
        radius = max(value - interval[0], interval[1] - value)
        text += f"±{_format_value(radius, metric) if metric.is_fraction or radius >= 100 else f'{radius:.2g}'}"
    return text + star


def _format_score(score: SweepScore, metric: Metric) -> str:
    return _format_cell(score.value, score.interval, score.change, metric)


def _format_difference(point: SweepPoint, metric: Metric) -> str:
    difference = point.difference
    return "" if difference is None else _format_cell(difference.value, difference.interval, difference, metric, "+")


def _strength_rows(series: Series, format_point: Callable[[SweepPoint], str]) -> list[list[str]]:
    rows = []
    for name, points in series.items():
        cells = {point.strength: format_point(point) for point in points}
        rows.append([name, *(cells.get(strength, "") for strength in STRENGTHS)])
    return rows


def _strength_section(sweep: Sweep, series: Series) -> Section:
    metric = sweep.metric
    titles = ["strength", *(f"{strength:.1f}" for strength in STRENGTHS)]
    rows = _strength_rows(series, lambda point: _format_score(point.score, metric))
    counts = _count_changed_inputs(sweep, series)
    if counts:
        titles.append("inputs")
        rows = [[*row, f"{count:,}"] for row, count in zip(rows, counts, strict=True)]
    heading = f"{metric.name} in %" if metric.is_fraction else metric.name
    return Section(heading, (), titles, rows, range(1, len(titles)))


def _count_changed_inputs(sweep: Sweep, series: Series) -> list[int]:
    """Return how many inputs each series changed at most, or nothing if all of them changed nearly every input."""
    counts = [max(point.changed_inputs for point in points) for points in series.values()]
    return counts if any(count < _NEARLY_ALL * sweep.inputs for count in counts) else []


def _comparison_section(sweep: Sweep, series: Series) -> Section:
    if sweep.clean.against is None:
        return Section()
    metric = sweep.metric
    differences = [point.difference for point in sweep.points if point.changed_inputs and point.difference]
    sign = 1 if metric.higher_is_better else -1
    gains = [sign * each.value for each in differences if each.is_significant and each.value]
    line = (
        f"Clean: {_format_difference(sweep.clean, metric).strip()}. Of {format_count(len(differences), 'condition')}, "
        f"the model is better than the second in {sum(gain > 0 for gain in gains):,}, and worse in "
        f"{sum(gain < 0 for gain in gains):,}, beyond chance."
    )
    titles = ["strength", *(f"{strength:.1f}" for strength in STRENGTHS)]
    rows = _strength_rows(series, lambda point: _format_difference(point, metric))
    heading = f"{metric.name} minus the second model's" + (", in points" if metric.is_fraction else "")
    return Section(heading, [line], titles, rows, range(1, len(titles)))


def _category_section(sweep: Sweep, series: Series) -> Section:
    """List each value of each free column, with what it does to the metric and to the predictions."""
    if not series:
        return Section()
    metric = sweep.metric
    second_class = sweep.settings["second_class"]
    columns: dict[str, Callable[[SweepPoint], str]] = {
        "column": lambda point: point.column or "(clean)",
        "set to": lambda point: "(the worst)" if point.is_worst_combination else point.category or "",
        metric.name: lambda point: _format_score(point.score, metric),
    }
    if sweep.clean.against is not None:
        columns["minus second"] = lambda point: _format_difference(point, metric)
    if sweep.clean.score.changed_predictions is not None:
        columns["answers changed"] = lambda point: f"{point.score.changed_predictions:,}"
    if second_class is not None:
        columns[f"gets {second_class}"] = lambda point: _format_optional(point.score.mean_prediction, format_percent)
    elif sweep.clean.score.mean_prediction is not None:
        columns["mean output"] = lambda point: _format_optional(point.score.mean_prediction, format_number)
    points = [sweep.clean, *(point for points in series.values() for point in points)]
    rows = [[format_point(point) for format_point in columns.values()] for point in points]
    return Section("Every value on all rows", (), list(columns), rows, range(2, len(columns)))


def _format_optional(value: float | None, format_value: Callable[[float], str]) -> str:
    return "" if value is None else format_value(value)


def _describe_sweep(sweep: Sweep) -> list[str]:
    lines = ["Beside a value is its 95% interval. * marks a change beyond chance."]
    if sweep.metric in _MEANINGS:
        lines.append(_MEANINGS[sweep.metric])
    graded, categories = _split_series(sweep)
    if _count_changed_inputs(sweep, graded):
        lines.append("'inputs' counts those that a mutator changed. The values are over all inputs.")
    idle = [name for name in sweep.series if name not in graded and name not in categories]
    if idle:
        lines.append(f"No input was changed by {format_list(idle, 12)}.")
    if not categories and any(point.column for point in sweep.points):
        lines.append(f"To try every value of some categories, name their columns with {option('free')}.")
    return lines


def _gate_section(sweep: Sweep) -> Section:
    """List the gates that failed. Those that passed are only counted, unless they are few."""
    shown = [gate for gate in sweep.gates if not gate.passed or len(sweep.gates) <= MAX_NAMED_GATES]
    lines = [f"{'Passed' if gate.passed else 'Failed'}: {describe_gate(gate)}" for gate in shown]
    if len(shown) < len(sweep.gates):
        lines.append(f"{len(sweep.gates) - len(shown):,} of {len(sweep.gates):,} gates passed.")
    return Section("Gates", lines, failed_lines=[position for position, gate in enumerate(shown) if not gate.passed])


def sweep_figure(sweep: Sweep) -> Figure:
    """Chart the metric against each mutator's strength on one scale, and its change under each category."""
    graded, categories = _split_series(sweep)
    metric = sweep.metric
    lines_by_name = {name: _lines(sweep, points) for name, points in list(graded.items())[:MAX_CHARTS]}
    ends = [end for lines in lines_by_name.values() for line in lines for _, *band in line.band for end in band]
    format_y = format_percent_tick if metric.is_fraction else format_tick
    y_includes = (min(ends), max(ends)) if ends else (0,)
    charts: list[Chart] = [
        LineChart(name, "strength", lines, format_y, y_includes, size=(250, 160))
        for name, lines in lines_by_name.items()
    ]
    charts += [_category_chart(sweep, name, points) for name, points in list(categories.items())[:MAX_CHARTS]]
    return Figure("sweep", f"{metric.name} under each mutator", "", charts)


def _scores_by_model(sweep: Sweep, points: Sequence[SweepPoint]) -> dict[str, list[SweepScore]]:
    scores = [point.score for point in points]
    if sweep.clean.against is None:
        return {"": scores}
    return {"model": scores, "second model": [point.against for point in points if point.against]}


def _lines(sweep: Sweep, points: Sequence[SweepPoint]) -> list[Line]:
    strengths = [0.0, *(point.strength or 0.0 for point in points)]
    lines = []
    for label, scores in _scores_by_model(sweep, [sweep.clean, *points]).items():
        pairs = list(zip(strengths, scores, strict=True))
        band = [(strength, *score.interval) for strength, score in pairs if score.interval is not None]
        lines.append(Line(label, [(strength, score.value) for strength, score in pairs], band))
    return lines


def _category_chart(sweep: Sweep, name: str, points: Sequence[SweepPoint]) -> IntervalPlot:
    rows = ["(the worst)" if point.is_worst_combination else str(point.category) for point in points]
    series = {
        label: {
            row: _with_ends(score.change) for row, score in zip(rows, scores, strict=True) if score.change is not None
        }
        for label, scores in _scores_by_model(sweep, points).items()
    }
    ends = [0.0, *(end for intervals in series.values() for each in intervals.values() for end in each if end)]
    format_x = format_percent_tick if sweep.metric.is_fraction else format_tick
    return IntervalPlot(f"{name}: change in {sweep.metric.name}", series, (min(ends), max(ends)), format_x)


def _with_ends(change: PairedDifference) -> Interval:
    low, high = change.interval or (None, None)
    return change.value, low, high


@dataclass(frozen=True)
class SweepCard:
    """This is one input of an example, as the page shows it. It has an image, a sound or a text."""

    title: str
    change: str
    prediction: str
    failed: bool
    image: str = ""
    sound: str = ""
    spans: Sequence[TextSpan] = ()


def _example_cards(sweep: Sweep, example: SweepExample) -> list[SweepCard]:
    settings = sweep.settings
    titles = ["clean", *(f"{point.strength:.1f}" for point in sweep.series[example.series])]
    cards = []
    for title, value, change, prediction, failed in zip(
        titles, example.inputs, example.changes, example.predictions, example.failed, strict=True
    ):
        card = SweepCard(title, change, prediction, failed)
        if settings["colour_axis"]:
            card = replace(card, image=to_data_uri(to_unit_image(value, settings), _EXAMPLE_SIDE))
        elif settings.get("sampling_rate"):
            card = replace(card, sound=file_uri(encode_mp3(value, settings["sampling_rate"])))
        else:
            schema = settings["records"] or {
                "columns": list(map(str, range(len(value)))),
                "is_text": False,
                "label": "",
            }
            spans = mark_changes(Records.from_schema(schema), tuple(example.inputs[0]), tuple(value))
            card = replace(card, change="", spans=spans)
        cards.append(card)
    return cards


def sweep_documents(sweep: Sweep, formats: Iterable[str]) -> dict[str, str]:
    """Return the text of each of `formats`, which are "html", "svg", "markdown", "junit" and "json"."""
    wanted = set(formats)
    summary = sweep_summary(sweep)
    documents = {"json": format_json(sweep.to_dict()), "markdown": as_markdown(summary)}
    if "junit" in wanted:
        documents["junit"] = as_junit(summary, {f"clean {sweep.metric.name}": sweep.clean.score.value}, sweep.gates)
    if wanted & {"html", "svg"}:
        figure = render_figure(sweep_figure(sweep))
        examples = {example.series: example for example in sweep.examples}
        shown = [examples[name] for name in list(_split_series(sweep)[0])[:MAX_CHARTS] if name in examples]
        documents["svg"] = figure.svg
        documents["html"] = render_page(
            "sweep.html",
            title=summary.title,
            summary=summary,
            sweep=sweep,
            panels=figure.panels,
            examples=[(example, _example_cards(sweep, example)) for example in shown],
            settings=format_settings(sweep.settings),
        )
    return {name: documents[name] for name in wanted}
