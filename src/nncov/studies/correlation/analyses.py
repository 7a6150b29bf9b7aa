"""Computes the three analyses of Dong et al., and three that check them, from the study's rows alone."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nncov.reports.charts import Figure
from nncov.reports.summary import Section
from nncov.reports.text import format_number, format_share
from nncov.studies.common.folder import Row
from nncov.studies.common.matrices import CorrelationTest, correlation_heat_map, heat_map_caption
from nncov.studies.common.presentation import Presentation, group_rows
from nncov.studies.correlation.grid import BASE_VARIANT

# Every analysis is made on all models, and again on those whose accuracy reaches the floor.
ALL_MODELS = "all"
ABOVE_FLOOR = "above the floor"

ModelValues = dict[tuple[str, str], Any]
"""The values of one model, by kind and metric."""


class Analysis(NamedTuple):
    """A set of correlation matrices over one of the two wide tables."""

    title: str
    table: str
    """Either "models" or "retrainings"."""
    matrices: Sequence[tuple[str, str]]
    """For each matrix, the kind of column in its rows and the kind in its columns."""
    by_attack: bool = False


ANALYSES = {
    "coverage": Analysis("Coverage against robustness", "models", [("coverage", "robustness")]),
    "changes": Analysis(
        "What retraining did to coverage, against what it did to robustness",
        "retrainings",
        [("coverage_change", "robustness_gain")],
    ),
    "controls": Analysis(
        "Each kind of metric against itself, and against accuracy and size",
        "models",
        [("robustness", "robustness"), ("robustness", "model"), ("coverage", "model"), ("coverage", "coverage")],
    ),
    "gains": Analysis(
        "Coverage gained by adversarial inputs, robustness gained by retraining, and the attack metrics",
        "retrainings",
        [("coverage_gain", "robustness_gain"), ("coverage_gain", "attack"), ("robustness_gain", "attack")],
    ),
    # When the attacks are pooled, the gains may only tell the three attacks apart.
    "attacks": Analysis(
        "Both gains, within each attack", "retrainings", [("coverage_gain", "robustness_gain")], by_attack=True
    ),
    "defence": Analysis(
        "Both gains against the defence metrics",
        "retrainings",
        [("coverage_gain", "defence"), ("robustness_gain", "defence")],
    ),
}
_INTRODUCTION = (
    "Coverage against robustness, with a row for each model. A pair holds if its corrected p is under 0.05 and its "
    "interval, from resampling whole architectures, leaves out 0. The Lipschitz bound is a log10, and lower is more "
    "robust; for the other metrics higher is."
)


def present(rows: Sequence[Row], method: str) -> Presentation:
    """Run every analysis with the given method of correlation, and describe its tables and heat maps."""
    tables = _build_wide_tables(rows)
    test = CorrelationTest(method)
    pairs = [pair for name, analysis in ANALYSES.items() for pair in _run_analysis(name, tables[analysis.table], test)]
    return Presentation(
        [_overview_section(pairs), _below_floor_section(tables["models"])],
        _build_figures(pairs, method),
        {**tables, "pairs": pairs},
        [_model_section(tables["models"])],
    )


def _build_wide_tables(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Make a table with a row for each model, and one with a row for each retraining. Columns are named kind.metric."""
    models = []
    retrainings = []
    for model_rows in group_rows(rows, "model").values():
        base_first = sorted(model_rows, key=lambda row: row["variant"] != BASE_VARIANT)
        base = _index_values([row for row in model_rows if row["variant"] == BASE_VARIANT])
        for (variant,), variant_rows in group_rows(base_first, "variant").items():
            values = _index_values(variant_rows)
            names = {key: variant_rows[-1][key] for key in ("model", "family", "data", "variant")}
            measured = _select_columns(values, "model", "coverage", "robustness")
            if measured:
                models.append({**names, "below_floor": _is_below_floor(values), **measured})
            if variant != BASE_VARIANT:
                retrainings.append(
                    {
                        **names,
                        "below_floor": _is_below_floor(values) or _is_below_floor(base),
                        **_subtract("coverage_gain", base, "coverage", base, f"coverage with {variant}"),
                        **_subtract("robustness_gain", base, "robustness", values, "robustness"),
                        **_subtract("coverage_change", base, "coverage", values, "coverage"),
                        **_select_columns(values, "attack", "defence"),
                    }
                )
    return {"models": _fill_missing_columns(models), "retrainings": _fill_missing_columns(retrainings)}


def _index_values(rows: Sequence[Row]) -> ModelValues:
    return {(row["kind"], row["metric"]): row["value"] for row in rows}


def _select_columns(values: ModelValues, *kinds: str) -> dict[str, Any]:
    return {f"{kind}.{metric}": value for (kind, metric), value in values.items() if kind in kinds}


def _is_below_floor(values: ModelValues) -> bool:
    accuracy = values.get(("model", "accuracy"))
    floor = values.get(("model", "floor"))
    return accuracy is not None and floor is not None and accuracy < floor


def _subtract(name: str, before: ModelValues, kind_before: str, after: ModelValues, kind_after: str) -> dict[str, Any]:
    """Return the change in each metric from `before` to `after`, in columns named name.metric."""
    changes = {}
    for (kind, metric), old in before.items():
        if kind == kind_before:
            new = after.get((kind_after, metric))
            changes[f"{name}.{metric}"] = None if old is None or new is None else new - old
    return changes


def _fill_missing_columns(rows: Sequence[Row]) -> list[Row]:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return [{key: row.get(key) for key in columns} for row in rows]


def _measured_columns(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    return [column for column in rows[0] if "." in column and column != "model.floor"]


def _kind_of(column: str) -> str:
    return column.partition(".")[0]


def _metric_of(column: str) -> str:
    return column.partition(".")[2]


def _run_analysis(name: str, rows: Sequence[Row], test: CorrelationTest) -> Iterator[Row]:
    """Yield a row for each pair of columns in each matrix of an analysis, on each subset of the table."""
    analysis = ANALYSES[name]
    for description, subset in _split_table(rows, analysis.by_attack):
        columns = {column: np.array([row[column] for row in subset], float) for column in _measured_columns(subset)}
        # The variants of one architecture are not independent, so they are resampled together.
        clusters = [row["model"] for row in subset]
        for row_kind, column_kind in analysis.matrices:
            first = [column for column in columns if _kind_of(column) == row_kind]
            second = [column for column in columns if _kind_of(column) == column_kind]
            pairs = itertools.combinations(first, 2) if first == second else itertools.product(first, second)
            for pair in test.test_pairs(columns, list(pairs), clusters):
                yield {"analysis": name, **description, **pair}


def _split_table(rows: Sequence[Row], by_attack: bool) -> Iterator[tuple[Row, list[Row]]]:
    """Yield each subset of a table that is analysed, with the columns that describe it.

    Each data set is split by attack, or else taken whole and split by family. A part that has models on both sides
    of the accuracy floor is taken again without those below it.
    """
    key = "variant" if by_attack else "family"
    for (data,), data_rows in group_rows(rows, "data").items():
        parts = {value: part for (value,), part in group_rows(data_rows, key).items()}
        if not by_attack:
            parts = {None: data_rows, **parts} if len(parts) > 1 else {None: data_rows}
        for value, part in parts.items():
            description = {"data": data, "family": None, "variant": None, key: value}
            yield {**description, "models": ALL_MODELS}, part
            above_floor = [row for row in part if not row["below_floor"]]
            if 0 < len(above_floor) < len(part):
                yield {**description, "models": ABOVE_FLOOR}, above_floor


def _overview_section(pairs: Sequence[Row]) -> Section:
    """Say, for each data set, how many pairs of a criterion and a robustness metric hold, and how strongly."""
    main_pairs = [pair for pair in pairs if pair["analysis"] == "coverage" and pair["family"] is None]
    table = []
    for (data, subset), group in group_rows(main_pairs, "data", "models").items():
        defined = [pair for pair in group if pair["statistic"] is not None]
        median_size = None
        strongest = ""
        if defined:
            median_size = float(np.median([abs(pair["statistic"]) for pair in defined]))
            top = max(defined, key=lambda pair: abs(pair["statistic"]))
            strongest = f"{_metric_of(top['a'])} and {_metric_of(top['b'])}, {top['statistic']:+.2f}"
        significant = f"{sum(pair['significant'] for pair in group)} of {len(defined)}"
        model_count = max(pair["n"] for pair in group)
        table.append([data, subset, str(model_count), significant, format_number(median_size), strongest])
    titles = ["data", "models", "n", "pairs that hold", "median size", "strongest"]
    return Section("", [_INTRODUCTION], titles, table, [2, 3, 4])


def _below_floor_section(models: Sequence[Row]) -> Section:
    table = [
        [row["model"], row["variant"], format_share(row["model.accuracy"]), format_share(row["model.floor"])]
        for row in models
        if row["below_floor"]
    ]
    return Section("Below the floor", (), ["model", "variant", "accuracy", "floor"], table, [2, 3])


def _model_section(models: Sequence[Row]) -> Section:
    columns = _measured_columns(models)
    table = [[row["model"], row["variant"], *(format_number(row[column], "") for column in columns)] for row in models]
    titles = ["model", "variant", *map(_metric_of, columns)]
    return Section("The models", (), titles, table, range(2, len(titles)))


def _build_figures(pairs: Sequence[Row], method: str) -> list[Figure]:
    """Make a figure for each analysis, data set and subset of models. Only coverage is also drawn by family."""
    figures: dict[str, Figure] = {}
    for (name, data, subset), group in group_rows(pairs, "analysis", "data", "models").items():
        for by_family in (False, True):
            chosen = [pair for pair in group if (pair["family"] is not None) == by_family]
            if not chosen or (by_family and name != "coverage"):
                continue
            stem = re.sub(r"[^a-z0-9]+", "-", f"{name} {data}".lower())[:60]
            title = f"{ANALYSES[name].title}: {data}"
            if by_family:
                stem += "-families"
                title += ", by family"
            if subset == ABOVE_FLOOR:
                stem += "-above-floor"
                title += f", {ABOVE_FLOOR}"
            if stem in figures:
                stem += f"-{len(figures)}"
            matrices = group_rows([{**pair, "title": _matrix_title(pair)} for pair in chosen], "title")
            charts = [correlation_heat_map(heading, matrix, _metric_of) for (heading,), matrix in matrices.items()]
            figures[stem] = Figure(stem, title, heat_map_caption(method), charts)
    return list(figures.values())


def _matrix_title(pair: Row) -> str:
    """Name the matrix that a pair belongs to. The name must say what it shows when it stands alone in a file."""
    parts = [pair[key] for key in ("data", "family", "variant") if pair[key]]
    if pair["models"] == ABOVE_FLOOR:
        parts.append(ABOVE_FLOOR)
    title = ", ".join(parts)
    if pair["analysis"] == "coverage":
        return title
    kinds = f"{_kind_of(pair['a'])} and {_kind_of(pair['b'])}"
    return f"{title}: {kinds.replace('_', ' ')}"
