"""Correlation matrices: many pairs of columns, corrected together, and their heat maps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.reports.plates import Plate, Tile, matrix
from nncov.studies.presentation import with_interval
from nncov.studies.statistics import LEVEL, RESAMPLES, adjusted, correlation
from nncov.studies.table import Row

MARKED = "A star marks a corrected p under 0.05 together with an interval that leaves out 0. Grey is undefined."


@dataclass(frozen=True)
class Recipe:
    method: str = "kendall"
    correction: str = "holm"
    resamples: int = RESAMPLES
    seed: int = 0

    def pairs(
        self, columns: Mapping[str, np.ndarray], wanted: Sequence[tuple[str, str]], clusters: Any = None
    ) -> list[dict[str, Any]]:
        """The tests of one matrix are one family for the correction."""
        found = [
            correlation(columns[a], columns[b], self.method, clusters, self.resamples, self.seed) for a, b in wanted
        ]
        rows = []
        for (a, b), each, p in zip(wanted, found, adjusted([each.p for each in found], self.correction), strict=True):
            apart = each.low is not None and each.high is not None and (each.low > 0 or each.high < 0)
            # A p takes the rows for independent. Where they come in clusters, only the interval knows better.
            holds = p is not None and p < LEVEL and (apart or (each.low is None and clusters is None))
            rows.append({"a": a, "b": b, **vars(each), "p_adjusted": p, "significant": holds})
        return rows


def heat_map(title: str, pairs: Sequence[Row], spell: Callable[[str], str] = str) -> Plate:
    def tile(pair: Row) -> Tile:
        value, names = pair["statistic"], f"{pair['a']} and {pair['b']}"
        if value is None:
            return Tile(None, "n/a", f"{names}: {pair['reason']}")
        hint = f"{names}: {with_interval(value, pair['low'], pair['high'])}, corrected p {pair['p_adjusted']:.2g}"
        text = f"{round(value, 2) + 0:.2f}{'*' * pair['significant']}"
        return Tile(value, text, f"{hint}, n {pair['n']:,}", pair["significant"])

    rows, columns = (list(dict.fromkeys(spell(pair[side]) for pair in pairs)) for side in "ab")
    return matrix(title, rows, columns, {(spell(pair["a"]), spell(pair["b"])): tile(pair) for pair in pairs})
