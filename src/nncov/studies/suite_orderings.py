"""Checks whether each criterion orders suites as Yuan et al. expect, from the rows of `diversity` or `faults` alone."""

from collections.abc import Callable, Mapping, Sequence

from nncov.reports.charts import Figure, HeatMap, HeatMapCell, IntervalPlot
from nncov.reports.summary import Section
from nncov.studies.common.folder import Row
from nncov.studies.common.matrices import correlation_columns
from nncov.studies.common.presentation import Presentation, format_interval, group_rows
from nncov.studies.common.statistics import compute_correlation, mean_interval
from nncov.studies.faults import CLEAN_SUITE

Ordering = list[tuple[str, str]]
"""Pairs of suites, in each of which the first should score higher."""

COPY_ORDERING: Ordering = [("test", "x10"), ("x10", "x1")]
GENERATOR_ORDERING: Ordering = [
    ("full", "inputs/2"),
    ("inputs/2", "classes/2"),
    ("full", "inputs/10"),
    ("inputs/10", "classes/10"),
]
# The columns that measure how diverse a graded suite is, and their names in a figure.
DIVERSITY_MEASURES = {"sources": "distinct sources", "classes": "classes", "diversity": "geometric diversity"}
# The states that a criterion may start from, and their titles in a figure.
START_TITLES = {"paper": "As the paper compares them", "empty": "From an empty state"}
_INTRODUCTION = (
    "In how many repeats each criterion gave {}. A + marks the increase over the reference's state, which is how the "
    "paper compares those criteria. A criterion that gives all suites one value is undefined."
)


def present_diversity(rows: Sequence[Row], method: str) -> Presentation:
    """Show whether criteria prefer diverse suites, and how they correlate with diversity over the graded suites."""
    main_rows = [row for row in rows if row["suite"] != "graded"]
    verdicts = _count_passes(main_rows, _diversity_orderings)
    means = _average_repeats(main_rows)
    correlations = _correlate_graded([row for row in rows if row["suite"] == "graded"], method)
    expected = "test > x10 > x1, or for a generator full > fewer inputs > fewer classes"
    weaker_claim = "the test suite, or the generator's full one, the highest value"
    figures = [
        _verdict_figure("verdicts", "The expected order", verdicts, "passes", expected),
        _verdict_figure("leads", "The real suite first", verdicts, "leads", weaker_claim),
        *(_graded_figure(correlations, start, method) for start in START_TITLES),
    ]
    return Presentation(
        [Section("", [_INTRODUCTION.format(expected)]), _verdict_section(verdicts, "")],
        figures,
        {"verdicts": verdicts, "summary": means, "graded": correlations},
        _mean_sections(means),
    )


def present_faults(rows: Sequence[Row]) -> Presentation:
    """Show whether criteria give attacked suites more than the clean one."""
    verdicts = _count_passes(rows, _fault_orderings)
    means = _average_repeats(rows)
    sections = [Section("", [_INTRODUCTION.format("the attacked suite more than the clean one")])]
    sections += [_verdict_section(group, attack) for (attack,), group in group_rows(verdicts, "test").items()]
    suites = []
    for (model, suite), group in group_rows(rows, "model", "suite").items():
        error_rate = sum(row["wrong"] for row in group) / sum(row["inputs"] for row in group)
        suites.append([model, suite, f"{group[0]['inputs']:,}", f"{error_rate:.1%}"])
    suite_section = Section("The suites", (), ["model", "suite", "inputs", "misclassified"], suites, [2, 3])
    return Presentation(
        sections,
        [_verdict_figure("verdicts", "The expected order", verdicts, "passes", "adversarial > clean")],
        {"verdicts": verdicts, "summary": means},
        [suite_section, *_mean_sections(means)],
    )


def _diversity_orderings(rows: Sequence[Row]) -> dict[str, Ordering]:
    return {"": GENERATOR_ORDERING if rows[0]["kind"] == "generator" else COPY_ORDERING}


def _fault_orderings(rows: Sequence[Row]) -> dict[str, Ordering]:
    return {row["suite"]: [(row["suite"], CLEAN_SUITE)] for row in rows if row["suite"] != CLEAN_SUITE}


def _count_passes(rows: Sequence[Row], orderings_for: Callable[[Sequence[Row]], dict[str, Ordering]]) -> list[Row]:
    """Count, for each model and criterion, the repeats that give each of the named orderings."""
    verdicts: list[Row] = []
    for (model, criterion, start), group in group_rows(rows, "model", "criterion", "start").items():
        repeats = [{row["suite"]: row["value"] for row in repeat} for repeat in group_rows(group, "repeat").values()]
        for test, ordering in orderings_for(group).items():
            passes = None
            leads = None
            if _is_comparable(repeats, ordering):
                passes = sum(all(values[a] > values[b] for a, b in ordering) for values in repeats)
                # The weaker claim, that the first suite beats all others, does not hang on near ties among those.
                first_suite = ordering[0][0]
                leads = sum(all(values[first_suite] > values[b] for _, b in ordering) for values in repeats)
            names = {"model": model, "test": test, "criterion": criterion, "start": start}
            verdicts.append({**names, "passes": passes, "leads": leads, "repeats": len(repeats)})
    return verdicts


def _is_comparable(repeats: Sequence[Mapping[str, float | None]], ordering: Ordering) -> bool:
    """Say whether all the values are defined, and differ between suites in at least one repeat."""
    value_sets = [{values[suite] for pair in ordering for suite in pair} for values in repeats]
    return all(None not in values for values in value_sets) and any(len(values) > 1 for values in value_sets)


def _average_repeats(rows: Sequence[Row]) -> list[Row]:
    means: list[Row] = []
    for (model, criterion, start, suite), group in group_rows(rows, "model", "criterion", "start", "suite").items():
        mean, low, high = mean_interval([row["value"] for row in group])
        names = {"model": model, "criterion": criterion, "start": start, "suite": suite}
        means.append({**names, "mean": mean, "low": low, "high": high})
    return means


def _correlate_graded(rows: Sequence[Row], method: str) -> list[Row]:
    """Correlate each criterion with each measure of diversity, over the graded suites."""
    correlations: list[Row] = []
    for (model, criterion, start), group in group_rows(rows, "model", "criterion", "start").items():
        for measure in DIVERSITY_MEASURES:
            result = compute_correlation([row["value"] for row in group], [row[measure] for row in group], method)
            names = {"model": model, "criterion": criterion, "start": start, "against": measure}
            correlations.append({**names, **correlation_columns(result)})
    return correlations


def _criterion_name(row: Row) -> str:
    return f"{row['criterion']} +" if row["start"] == "reference" else str(row["criterion"])


def _select_start(rows: Sequence[Row], start: str) -> list[Row]:
    """Keep one start for each criterion: the empty state, or for "paper" the reference's where the paper uses it."""
    from_reference = set()
    if start == "paper":
        from_reference = {row["criterion"] for row in rows if row["start"] == "reference"}
    return [row for row in rows if (row["start"] == "reference") == (row["criterion"] in from_reference)]


def _verdict_section(verdicts: Sequence[Row], heading: str) -> Section:
    """Tabulate the passes of each criterion on each model."""
    cells = {}
    for row in verdicts:
        passes = "undefined" if row["passes"] is None else f"{row['passes']}/{row['repeats']}"
        cells[_criterion_name(row), row["model"]] = passes
    criteria = dict.fromkeys(criterion for criterion, _ in cells)
    models = dict.fromkeys(model for _, model in cells)
    table = [[criterion, *(cells.get((criterion, model), "") for model in models)] for criterion in criteria]
    return Section(heading, (), ["criterion", *models], table, range(1, len(models) + 1))


def _verdict_figure(name: str, title: str, verdicts: Sequence[Row], count_column: str, expected: str) -> Figure:
    """Describe a heat map for each start, which runs from orange for no repeats to blue for all."""
    charts = []
    for start, start_title in START_TITLES.items():
        cells = {}
        for row in _select_start(verdicts, start):
            count = row[count_column]
            if count is None:
                cell = HeatMapCell(None, "n/a")
            else:
                cell = HeatMapCell(2 * count / row["repeats"] - 1, f"{count}/{row['repeats']}")
            cells[_criterion_name(row), f"{row['model']} {row['test']}".strip()] = cell
        charts.append(HeatMap(start_title, cells))
    return Figure(name, title, f"Repeats that gave {expected}. Grey is undefined.", charts)


def _graded_figure(correlations: Sequence[Row], start: str, method: str) -> Figure:
    charts = []
    for (model,), group in group_rows(_select_start(correlations, start), "model").items():
        series = {
            DIVERSITY_MEASURES[measure]: {
                _criterion_name(row): (row["statistic"], row["low"], row["high"]) for row in rows
            }
            for (measure,), rows in group_rows(group, "against").items()
        }
        charts.append(IntervalPlot(model, series))
    caption = f"{method.capitalize()}'s correlation over suites of one size, with a 95% bootstrap interval."
    return Figure(f"graded-{start}", f"The graded series: {START_TITLES[start].lower()}", caption, charts)


def _mean_sections(means: Sequence[Row]) -> list[Section]:
    """Tabulate, for each model, the mean value of each criterion on each suite."""
    sections = []
    for (model,), group in group_rows(means, "model").items():
        titles = ["criterion", *dict.fromkeys(row["suite"] for row in group)]
        table = [
            [_criterion_name(rows[0]), *(format_interval(row["mean"], row["low"], row["high"], ".4g") for row in rows)]
            for rows in group_rows(group, "criterion", "start").values()
        ]
        lines = ["Means, with 95% intervals over the repeats."]
        sections.append(Section(model, lines, titles, table, range(1, len(titles))))
    return sections
