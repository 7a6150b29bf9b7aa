"""Computes correlation matrices, whose p-values are corrected together, and describes their heat maps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.reports.charts import HeatMap, HeatMapCell
from nncov.runs.paired_test import adjust_p_values
from nncov.studies.common.folder import Row
from nncov.studies.common.presentation import format_interval
from nncov.studies.common.statistics import RESAMPLES, SIGNIFICANCE_LEVEL, Correlation, compute_correlation


@dataclass(frozen=True)
class CorrelationTest:
    """The choice of a correlation, of a correction for many tests, and of the bootstrap for its intervals."""

    method: str = "kendall"
    correction: str = "holm"
    resamples: int = RESAMPLES
    seed: int = 0

    def test_pairs(
        self, columns: Mapping[str, np.ndarray], pairs: Sequence[tuple[str, str]], clusters: Any = None
    ) -> list[dict[str, Any]]:
        """Correlate each pair of columns, and return a row for each. All the pairs are one family of tests."""
        results = [
            compute_correlation(columns[a], columns[b], self.method, clusters, self.resamples, self.seed)
            for a, b in pairs
        ]
        adjusted_ps = adjust_p_values([result.p for result in results], self.correction)
        rows = []
        for (a, b), result, p in zip(pairs, results, adjusted_ps, strict=True):
            significant = _is_significant(result, p, is_clustered=clusters is not None)
            rows.append({"a": a, "b": b, **correlation_columns(result), "p_adjusted": p, "significant": significant})
        return rows


def correlation_columns(result: Correlation) -> dict[str, Any]:
    """Return a correlation under the names that it has in CSV and JSON files."""
    return {
        "statistic": result.statistic,
        "p": result.p,
        "n": result.n,
        "low": result.low,
        "high": result.high,
        "reason": result.reason,
    }


def _is_significant(result: Correlation, adjusted_p: float | None, is_clustered: bool) -> bool:
    if adjusted_p is None or not adjusted_p < SIGNIFICANCE_LEVEL:
        return False
    if result.low is None or result.high is None:
        # A p-value assumes independent rows. Where they come in clusters, only an interval can be trusted.
        return not is_clustered
    return result.low > 0 or result.high < 0


def heat_map_caption(method: str) -> str:
    return (
        f"{method.capitalize()}'s correlation. A star marks a corrected p under 0.05 together with an interval that "
        "leaves out 0. Grey is undefined."
    )


def correlation_heat_map(title: str, pairs: Sequence[Row], format_column: Callable[[str], str] = str) -> HeatMap:
    """Describe the heat map of rows that `CorrelationTest.test_pairs` gave."""
    return HeatMap(title, {(format_column(pair["a"]), format_column(pair["b"])): _make_cell(pair) for pair in pairs})


def _make_cell(pair: Row) -> HeatMapCell:
    value = pair["statistic"]
    names = f"{pair['a']} and {pair['b']}"
    if value is None:
        return HeatMapCell(None, "n/a", f"{names}: {pair['reason']}")
    text = f"{round(value, 2) + 0:.2f}"  # Adding 0 turns -0.0 into 0.0.
    if pair["significant"]:
        text += "*"
    interval = format_interval(value, pair["low"], pair["high"])
    tooltip = f"{names}: {interval}, corrected p {pair['p_adjusted']:.2g}, n {pair['n']:,}"
    return HeatMapCell(value, text, tooltip, bold=pair["significant"])
