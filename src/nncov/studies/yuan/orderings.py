"""Whether each criterion orders suites as Yuan et al. expect, from the rows of `diversity` or `faults` alone."""

from collections.abc import Callable, Sequence
from typing import Any

from nncov.reports import plates
from nncov.reports.charts import Figure
from nncov.reports.plates import Tile
from nncov.reports.summary import Section
from nncov.studies.presentation import Presentation, grouped, with_interval
from nncov.studies.statistics import correlation, mean_interval
from nncov.studies.table import Row
from nncov.studies.yuan.faults import CLEAN

Steps = list[tuple[str, str]]
"""Pairs of suites, of which the first should score higher."""
COPIES: Steps = [("test", "x10"), ("x10", "x1")]
GENERATED: Steps = [pair for n in (2, 10) for pair in (("full", f"inputs/{n}"), (f"inputs/{n}", f"classes/{n}"))]
GRADES = {"sources": "distinct sources", "classes": "classes", "diversity": "geometric diversity"}
STARTS = {"paper": "As the paper compares them", "empty": "From an empty state"}
FIGURES = {"passes": ("verdicts", "The expected order"), "leads": ("leads", "The real suite first")}
_LEAD = (
    "In how many repeats each criterion gave {}. A + marks the increase over the reference's state, which is how the "
    "paper compares those criteria. A criterion that gives all suites one value is undefined."
)


def present_diversity(rows: Sequence[Row], method: str) -> Presentation:
    main, graded = ([row for row in rows if (row["suite"] == "graded") == wanted] for wanted in (False, True))
    verdicts = _verdicts(main, lambda own: {"": GENERATED if own[0]["kind"] == "generator" else COPIES})
    expected = "test > x10 > x1, or for a generator full > fewer inputs > fewer classes"
    correlations = [
        {"model": model, "criterion": criterion, "start": start, "against": grade, **vars(found)}
        for (model, criterion, start), own in grouped(graded, "model", "criterion", "start").items()
        for grade in GRADES
        for found in [correlation([row["value"] for row in own], [row[grade] for row in own], method)]
    ]
    values, leading = _values(main), "the test suite, or the generator's full one, the highest value"
    figures = [_verdict_figure(verdicts, expected), _verdict_figure(verdicts, leading, "leads")]
    return Presentation(
        [Section("", [_LEAD.format(expected)]), _verdict_table(verdicts, "")],
        [*figures, *(_graded_figure(correlations, start, method) for start in STARTS)],
        {"verdicts": verdicts, "summary": values, "graded": correlations},
        _value_tables(values),
    )


def present_faults(rows: Sequence[Row]) -> Presentation:
    def expected(own: Sequence[Row]) -> dict[str, Steps]:
        return {row["suite"]: [(row["suite"], CLEAN)] for row in own if row["suite"] != CLEAN}

    verdicts, values = _verdicts(rows, expected), _values(rows)
    lead = _LEAD.format("the attacked suite more than the clean one")
    shares = [
        [model, suite, f"{own[0]['inputs']:,}", f"{sum(r['wrong'] for r in own) / sum(r['inputs'] for r in own):.1%}"]
        for (model, suite), own in grouped(rows, "model", "suite").items()
    ]
    return Presentation(
        [Section("", [lead]), *(_verdict_table(own, attack) for (attack,), own in grouped(verdicts, "test").items())],
        [_verdict_figure(verdicts, "adversarial > clean")],
        {"verdicts": verdicts, "summary": values},
        [
            Section("The suites", (), ["model", "suite", "inputs", "misclassified"], shares, [2, 3]),
            *_value_tables(values),
        ],
    )


def _verdicts(rows: Sequence[Row], expected: Callable[[Sequence[Row]], dict[str, Steps]]) -> list[dict[str, Any]]:
    found = []
    for (model, criterion, start), own in grouped(rows, "model", "criterion", "start").items():
        repeats = [{row["suite"]: row["value"] for row in some} for some in grouped(own, "repeat").values()]
        for test, steps in expected(own).items():
            seen = [[values[suite] for pair in steps for suite in pair] for values in repeats]
            defined = all(None not in values for values in seen) and any(len(set(values)) > 1 for values in seen)
            passes = sum(all(values[a] > values[b] for a, b in steps) for values in repeats) if defined else None
            about = {"model": model, "test": test, "criterion": criterion, "start": start}
            # The weaker claim, that the first suite beats all others, does not hang on near ties among those.
            leads = sum(all(own[steps[0][0]] > own[b] for _, b in steps) for own in repeats) if defined else None
            found.append({**about, "passes": passes, "leads": leads, "repeats": len(repeats)})
    return found


def _values(rows: Sequence[Row]) -> list[dict[str, Any]]:
    keys = ("model", "criterion", "start", "suite")
    return [
        dict(zip((*keys, "mean", "low", "high"), (*key, *mean_interval([row["value"] for row in own])), strict=True))
        for key, own in grouped(rows, *keys).items()
    ]


def _name(row: Row) -> str:
    return f"{row['criterion']}{' +' * (row['start'] == 'reference')}"


def _started(rows: Sequence[Row], start: str) -> list[Row]:
    """One row for each criterion: from empty, or from the reference where the paper does that."""
    primed = {row["criterion"] for row in rows if row["start"] == "reference" and start == "paper"}
    return [row for row in rows if (row["start"] == "reference") == (row["criterion"] in primed)]


def _grid(verdicts: Sequence[Row]) -> tuple[list[str], list[str], dict[tuple[str, str], Row]]:
    cells = {(_name(row), f"{row['model']} {row['test']}".strip()): row for row in verdicts}
    return list(dict.fromkeys(key[0] for key in cells)), list(dict.fromkeys(key[1] for key in cells)), cells


def _score(row: Row | None, undefined: str, key: str = "passes") -> str:
    return "" if row is None else undefined if row[key] is None else f"{row[key]}/{row['repeats']}"


def _verdict_table(verdicts: Sequence[Row], heading: str) -> Section:
    names, columns, cells = _grid([{**row, "test": ""} for row in verdicts])
    lines = [[name, *(_score(cells.get((name, column)), "undefined") for column in columns)] for name in names]
    return Section(heading, (), ["criterion", *columns], lines, range(1, len(columns) + 1))


def _verdict_figure(verdicts: Sequence[Row], expected: str, key: str = "passes") -> Figure:
    drawn = []
    for start, title in STARTS.items():
        names, columns, cells = _grid(_started(verdicts, start))
        tiles = {
            cell: Tile(None if row[key] is None else 2 * row[key] / row["repeats"] - 1, _score(row, "n/a", key))
            for cell, row in cells.items()
        }
        drawn.append(plates.matrix(title, names, columns, tiles))
    return Figure(*FIGURES[key], f"Repeats that gave {expected}. Grey is undefined.", plates=drawn)


def _graded_figure(correlations: Sequence[Row], start: str, method: str) -> Figure:
    drawn = []
    for (model,), own in grouped(_started(correlations, start), "model").items():
        series = {
            title: {_name(row): (row["statistic"], row["low"], row["high"]) for row in own if row["against"] == grade}
            for grade, title in GRADES.items()
        }
        drawn.append(plates.intervals(model, list(dict.fromkeys(map(_name, own))), series, (-1, -0.5, 0, 0.5, 1)))
    caption = f"{method.capitalize()}'s correlation over suites of one size, with a 95% bootstrap interval."
    return Figure(f"graded-{start}", f"The graded series: {STARTS[start].lower()}", caption, plates=drawn)


def _value_tables(values: Sequence[Row]) -> list[Section]:
    sections = []
    for (model,), own in grouped(values, "model").items():
        suites = list(dict.fromkeys(row["suite"] for row in own))
        lines = [
            [_name(some[0]), *(with_interval(row["mean"], row["low"], row["high"], ".4g") for row in some)]
            for some in grouped(own, "criterion", "start").values()
        ]
        lead = "Means, with 95% intervals over the repeats."
        sections.append(Section(model, [lead], ["criterion", *suites], lines, range(1, len(suites) + 1)))
    return sections
