"""From the values of many suites to a verdict on each criterion, and a recommendation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncov.errors import format_list
from nncov.studies.auditing.draws import FRESH
from nncov.studies.statistics import RESAMPLES, correlation, interval, mean_interval, resampled

Entry = dict[str, Any]
TARGETS = ("failures", "kinds")
CONTROLS = ("distinct inputs", "predicted classes", "summed gini")
# A share this full, or a count this close to the number of distinct inputs, in half of the suites.
FULL = 0.99
# The least correlation that is of any use.
WEAK = 0.2
# Junk inflates a criterion if it earns this much of what fresh inputs earn.
INFLATED = 0.5


class Judge:
    """All intervals come from the same resamples of the suites, so that any two can be compared."""

    def __init__(self, facts: Mapping[str, np.ndarray], classes: int, seed: int) -> None:
        self._facts, self._seed = facts, seed
        # Two classes have two kinds of failure, which nearly every suite finds.
        self.targets = [t for t in TARGETS if np.ptp(facts[t]) and (t == "failures" or classes > 2)]
        self._size = {target: self._taus(facts["distinct inputs"], facts[target]) for target in self.targets}

    def entry(self, label: str, values: np.ndarray, reason: str | None = None) -> Entry:
        """`score` is the mean tau over the targets, and `beyond` the same with the number of distinct inputs held."""
        if reason or np.isnan(values).any() or not np.ptp(values):
            reason = reason or ("undefined on some suites" if np.isnan(values).any() else "equal on all suites")
            blank = _estimate(np.full(2, np.nan))
            return {"label": label, **dict.fromkeys((*TARGETS, "score", "beyond"), blank), "reason": reason}
        taus = {target: self._taus(values, self._facts[target]) for target in TARGETS}
        with_size = self._taus(values, self._facts["distinct inputs"])
        with np.errstate(invalid="ignore", divide="ignore"):
            partial = [
                (taus[target] - with_size * size) / np.sqrt((1 - with_size**2) * (1 - size**2))
                for target, size in self._size.items()
            ]
        score = np.mean([taus[target] for target in self.targets], axis=0)
        found = {
            **taus,
            "score": score,
            "beyond": np.where(abs(with_size) < 1 - 1e-9, np.mean(partial, axis=0), np.nan),
        }
        return {"label": label, **{key: _estimate(own) for key, own in found.items()}, "reason": None, "_score": score}

    def _taus(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Kendall's tau, followed by those of the resamples."""
        whole = correlation(x, y, resamples=0).statistic
        again = resampled(x.astype(float), y.astype(float), "kendall", np.arange(len(x)), RESAMPLES, self._seed)
        return np.concatenate([[np.nan if whole is None else whole], again])


def _estimate(values: np.ndarray) -> dict[str, float | None]:
    if not np.isfinite(values[0]):
        return dict.fromkeys(("value", "low", "high"))
    return dict(zip(("value", "low", "high"), (float(values[0]), *interval(values[1:])), strict=True))


def is_saturated(kind: str, name: str, values: np.ndarray, distinct: np.ndarray) -> bool:
    ceiling = 1 if kind == "share" else distinct if name == "tknp" else np.inf
    return bool(np.median(values / ceiling) >= FULL or not np.ptp(values))


def inflation(gains: Mapping[str, Sequence[float]]) -> dict[str, Entry]:
    """By kind of junk: its mean `gain`, that as a `ratio` of the gain from fresh inputs, and whether it `inflates`."""
    means = {kind: mean_interval([None if np.isnan(g) else g for g in own]) for kind, own in gains.items()}
    fresh, fresh_low, _ = means.pop(FRESH)
    found = {}
    for kind, (gain, low, _) in means.items():
        # Rounding gives a copy of a suite a gain of 1e-16 or so, every time.
        rises = gain is not None and (low or 0) > 1e-9 * max(abs(fresh or 0), 1e-3)
        ratio = gain / fresh if gain is not None and fresh and (fresh_low or 0) > 0 else None
        found[kind] = {"gain": gain, "ratio": ratio, "inflates": rises and (ratio is None or ratio >= INFLATED)}
    return found


def conclude(criteria: list[Entry], controls: list[Entry]) -> None:
    """Gives each criterion its `lead` over the best control and its `verdict`, and puts the best first."""
    best = max((c for c in controls if c["reason"] is None), key=lambda c: c["score"]["value"])
    for entry in criteria:
        entry["lead"] = _estimate(entry.pop("_score", np.full(1, np.nan)) - best["_score"])
        entry["verdict"] = _verdict(entry)
    for control in controls:
        control.pop("_score", None)
    for entries in (criteria, controls):
        entries.sort(key=lambda entry: (entry["reason"] is not None, -(entry["score"]["value"] or 0)))


def _verdict(entry: Entry) -> str:
    if entry["reason"]:
        return "saturated" if entry["saturated"] else "undefined"
    if (entry["score"]["low"] or 0) <= 0 or entry["score"]["value"] < WEAK:
        return "weak"
    if any(junk["inflates"] for junk in entry["inflation"].values()):
        return "inflatable"
    return "useful" if (entry["beyond"]["low"] or 0) > 0 else "counts inputs"


def recommendation(criteria: Sequence[Entry], controls: Sequence[Entry], apfd: Mapping[str, Any]) -> Iterator[str]:
    useful = [entry for entry in criteria if entry["verdict"] == "useful"]
    top, control = (useful or criteria)[0], controls[0]
    if useful:
        yield (
            f"To compare test suites, use {top['label']}. It follows the failures that a suite finds (tau "
            f"{top['score']['value']:.2f}), says more than the number of distinct inputs, and junk does not inflate it."
        )
    else:
        yield "None of them: no criterion both follows this model's failures, beyond counting inputs, and resists junk."
    if soft := [entry for entry in criteria if entry["verdict"] == "inflatable"]:
        names = format_list((entry["label"] for entry in soft), 20)
        yield f"Following failures, but inflated by junk, and so no gate for generated tests: {names}."
        worst = {e["label"]: [j["ratio"] for j in e["inflation"].values() if j["inflates"]] for e in soft}
        earned = {label: max(ratios) for label, ratios in worst.items() if None not in ratios}
        if len(earned) > 1 and not useful:
            least = min(earned, key=earned.__getitem__)
            yield f"Junk moves {least} least: it earns at most {earned[least]:.0%} of what fresh inputs earn."
    if top["reason"] is None:
        lead = top["lead"]
        how = "worse than" if (lead["low"] or 0) > 0 else "better than" if (lead["high"] or 0) < 0 else "as well as"
        yield (
            f"The best control, {control['label']} (tau {control['score']['value']:.2f}), needs no coverage and does "
            f"{how} {top['label']}."
        )
    if ranked := [entry for entry in criteria if entry["apfd"] is not None]:
        first = max(ranked, key=lambda entry: entry["apfd"])
        # Half the width of the range of random orders stands for the noise in an APFD.
        clear = first["apfd"] - apfd["gini"] > apfd["random_range"][1] - 0.5
        yield (
            f"To choose inputs to label, use {first['label'] if clear else 'gini'}: APFD is {apfd['gini']:.2f} for "
            f"gini, {first['apfd']:.2f} for the best criterion ({first['label']}) and 0.50 for a random order."
        )
