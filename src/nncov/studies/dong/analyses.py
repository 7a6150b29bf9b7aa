"""The three analyses of Dong et al., and three that check them, from the study's rows alone."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nncov.reports.charts import Figure
from nncov.reports.summary import Section
from nncov.reports.text import number, share_text
from nncov.studies.dong.grid import BASE
from nncov.studies.matrices import MARKED, Recipe, heat_map
from nncov.studies.presentation import Presentation, grouped
from nncov.studies.table import Row

ALL, FIT = "all", "above the floor"
Values = dict[tuple[str, str], Any]
"""Of one model, by kind and metric."""


class Analysis(NamedTuple):
    title: str
    table: str
    sides: Sequence[tuple[str, str]]
    """The kinds of column on the two sides of each of its matrices."""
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
    # Pooled, the gains may only tell the three attacks apart.
    "attacks": Analysis(
        "Both gains, within each attack", "retrainings", [("coverage_gain", "robustness_gain")], by_attack=True
    ),
    "defence": Analysis(
        "Both gains against the defence metrics",
        "retrainings",
        [("coverage_gain", "defence"), ("robustness_gain", "defence")],
    ),
}
_LEAD = (
    "Coverage against robustness, with a row for each model. A pair holds if its corrected p is under 0.05 and its "
    "interval, from resampling whole architectures, leaves out 0. The Lipschitz bound is a log10, and lower is more "
    "robust; for the other metrics higher is."
)


def present(rows: Sequence[Row], method: str) -> Presentation:
    tables = _wide(rows)
    pairs = [pair for name in ANALYSES for pair in _analysis(name, tables, Recipe(method))]
    flagged = [
        [row["model"], row["variant"], share_text(row["model.accuracy"]), share_text(row["model.floor"])]
        for row in tables["models"]
        if row["below_floor"]
    ]
    floor = Section("Below the floor", (), ["model", "variant", "accuracy", "floor"], flagged, [2, 3])
    return Presentation(
        [_overview(pairs), floor],
        list(_figures(pairs, method)),
        {**tables, "pairs": pairs},
        [_models(tables["models"])],
    )


def _wide(rows: Sequence[Row]) -> dict[str, list[dict[str, Any]]]:
    """A row for each model, and one for each base model and attack. Columns are named kind.metric."""
    values: dict[tuple[str, str], Values] = {}
    heads: dict[tuple[str, str], dict[str, Any]] = {}
    for row in sorted(rows, key=lambda row: row["variant"] != BASE):
        key = row["model"], row["variant"]
        heads[key] = {name: row[name] for name in ("model", "family", "data", "variant")}
        values.setdefault(key, {})[row["kind"], row["metric"]] = row["value"]
    order = {name: at for at, name in enumerate(dict.fromkeys(row["model"] for row in rows))}

    def columns(own: Values, *kinds: str) -> dict[str, Any]:
        return {f"{kind}.{metric}": value for (kind, metric), value in own.items() if kind in kinds}

    def below(own: Values) -> bool:
        accuracy, floor = own.get(("model", "accuracy")), own.get(("model", "floor"))
        return accuracy is not None and floor is not None and accuracy < floor

    models, retrainings = [], []
    for key in sorted(values, key=lambda key: order[key[0]]):
        own, base = values[key], values.get((key[0], BASE), {})
        if measured := columns(own, "model", "coverage", "robustness"):
            models.append({**heads[key], "below_floor": below(own), **measured})
        if key[1] != BASE:
            gains = {
                **_differences("coverage_gain", base, "coverage", base, f"coverage with {key[1]}"),
                **_differences("robustness_gain", base, "robustness", own, "robustness"),
                **_differences("coverage_change", base, "coverage", own, "coverage"),
            }
            rest = columns(own, "attack", "defence")
            retrainings.append({**heads[key], "below_floor": below(own) or below(base), **gains, **rest})
    return {"models": _filled(models), "retrainings": _filled(retrainings)}


def _differences(name: str, before: Values, kind: str, after: Values, later_kind: str) -> dict[str, Any]:
    pairs = {metric: (old, after.get((later_kind, metric))) for (own, metric), old in before.items() if own == kind}
    return {f"{name}.{metric}": None if None in (old, new) else new - old for metric, (old, new) in pairs.items()}


def _filled(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return [{key: row.get(key) for key in columns} for row in rows]


def _analysis(name: str, tables: dict[str, list[dict[str, Any]]], recipe: Recipe) -> Iterator[dict[str, Any]]:
    rows, sides = tables[ANALYSES[name].table], ANALYSES[name].sides
    for (data,), of_data in grouped(rows, "data").items():
        for part, own in _parts(of_data, ANALYSES[name].by_attack):
            fit = [row for row in own if not row["below_floor"]]
            for subset, some in {ALL: own, **({FIT: fit} if 0 < len(fit) < len(own) else {})}.items():
                columns = {key: np.array([row[key] for row in some], float) for key in _measured(some)}
                for kinds in sides:
                    first, second = ([key for key in columns if key.partition(".")[0] == kind] for kind in kinds)
                    wanted = _wanted(first, second)
                    about = {"analysis": name, "data": data, "family": None, "variant": None, **part, "models": subset}
                    yield from ({**about, **p} for p in recipe.pairs(columns, wanted, [row["model"] for row in some]))


def _parts(rows: list[Row], by_attack: bool) -> list[tuple[Row, list[Row]]]:
    """Each attack's rows; or all rows, and each family's."""
    key = "variant" if by_attack else "family"
    parts: list[tuple[Row, list[Row]]] = [({key: value}, own) for (value,), own in grouped(rows, key).items()]
    return parts if by_attack else [({}, rows), *(parts if len(parts) > 1 else [])]


def _wanted(first: list[str], second: list[str]) -> list[tuple[str, str]]:
    return list(itertools.combinations(first, 2) if first == second else itertools.product(first, second))


def _overview(pairs: Sequence[Row]) -> Section:
    lines = []
    main = [pair for pair in pairs if pair["analysis"] == "coverage" and pair["family"] is None]
    for (data, subset), own in grouped(main, "data", "models").items():
        known = [pair for pair in own if pair["statistic"] is not None]
        top = max(known, key=lambda pair: abs(pair["statistic"]), default=None)
        middle = float(np.median([abs(pair["statistic"]) for pair in known])) if known else None
        strongest = f"{_short(top['a'])} and {_short(top['b'])}, {top['statistic']:+.2f}" if top else ""
        holding = f"{sum(pair['significant'] for pair in own)} of {len(known)}"
        lines.append([data, subset, str(max(p["n"] for p in own)), holding, number(middle), strongest])
    return Section(
        "", [_LEAD], ["data", "models", "n", "pairs that hold", "median size", "strongest"], lines, [2, 3, 4]
    )


def _figures(pairs: Sequence[Row], method: str) -> Iterator[Figure]:
    caption = f"{method.capitalize()}'s correlation. {MARKED}"
    used: set[str] = set()
    for (name, data, subset), own in grouped(pairs, "analysis", "data", "models").items():
        for by_family in (False, True) if name == "coverage" else (False,):
            chosen = [{**pair, "title": _title(pair)} for pair in own if (pair["family"] is not None) == by_family]
            drawn = [heat_map(title, some, _short) for (title,), some in grouped(chosen, "title").items()]
            stem = re.sub(r"[^a-z0-9]+", "-", f"{name} {data}".lower())[:60] + "-families" * by_family
            stem += "-above-floor" * (subset == FIT)
            stem += f"-{len(used)}" * (stem in used)
            if drawn:
                used.add(stem)
                where = f"{data}{', by family' * by_family}{f', {FIT}' * (subset == FIT)}"
                yield Figure(stem, f"{ANALYSES[name].title}: {where}", caption, plates=drawn)


def _title(pair: Row) -> str:
    """Of its matrix, which must say what it shows when it stands alone in a file."""
    where = ", ".join(filter(None, [pair["data"], pair["family"], pair["variant"], FIT * (pair["models"] == FIT)]))
    sides = " and ".join(pair[side].partition(".")[0].replace("_", " ") for side in "ab")
    return where if pair["analysis"] == "coverage" else f"{where}: {sides}"


def _measured(rows: Sequence[Row]) -> list[str]:
    return [key for key in rows[0] if "." in key and key != "model.floor"] if rows else []


def _short(column: str) -> str:
    return column.partition(".")[2]


def _models(models: Sequence[Row]) -> Section:
    keys = _measured(models)
    lines = [[row["model"], row["variant"], *(number(row[key], "") for key in keys)] for row in models]
    return Section("The models", (), ["model", "variant", *map(_short, keys)], lines, range(2, len(keys) + 2))
