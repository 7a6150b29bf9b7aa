"""Turns the values of many suites into a verdict on each criterion, and into a recommendation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncov.criteria.base import Criterion
from nncov.errors import format_list
from nncov.studies.audit.suite_sampler import FRESH
from nncov.studies.common.statistics import (
    RESAMPLES,
    bootstrap_correlation,
    compute_correlation,
    mean_interval,
    percentile_interval,
)

Entry = dict[str, Any]
"""What the audit says of one criterion or control, under the keys of the JSON."""

TARGETS = ("failures", "kinds")
CONTROLS = ("distinct inputs", "predicted classes", "summed gini")
# A criterion is saturated if it reaches this share of its ceiling on half of the suites.
SATURATED_SHARE = 0.99
MIN_USEFUL_TAU = 0.2
# Junk inflates a criterion if it earns this share of what fresh inputs earn.
INFLATION_RATIO = 0.5


class FailureCorrelator:
    """Correlates a criterion's values with the failures that the suites find.

    Each array of taus holds the tau of all suites, followed by that of each bootstrap resample. All arrays come from
    the same resamples, so any two can be subtracted.

    Args:
        suites: For each key of `describe_suite`, its value for each suite.
        classes: The model's number of classes.
        seed: The seed of the resamples.
    """

    def __init__(self, suites: Mapping[str, np.ndarray], classes: int, seed: int) -> None:
        self._suites = suites
        self._seed = seed
        # Two classes have two kinds of failure, which nearly every suite finds.
        candidates = TARGETS if classes > 2 else ("failures",)
        self.targets = [target for target in candidates if np.ptp(suites[target])]
        self._size_taus = {target: self._taus(suites["distinct inputs"], suites[target]) for target in self.targets}
        self._scores: dict[str, np.ndarray] = {}

    def correlate(self, label: str, values: np.ndarray) -> Entry:
        """Return the entry for the values of one criterion or control.

        Its `score` is the mean tau over the targets, and `beyond` is the same with the number of distinct inputs held
        fixed, which is the partial tau.
        """
        if np.isnan(values).any():
            return undefined_entry(label, "undefined on some suites")
        if not np.ptp(values):
            return undefined_entry(label, "equal on all suites")
        taus = {target: self._taus(values, self._suites[target]) for target in TARGETS}
        self._scores[label] = np.mean([taus[target] for target in self.targets], axis=0)
        with_size = self._taus(values, self._suites["distinct inputs"])
        with np.errstate(invalid="ignore", divide="ignore"):
            partial_taus = [
                (taus[target] - with_size * size_taus) / np.sqrt((1 - with_size**2) * (1 - size_taus**2))
                for target, size_taus in self._size_taus.items()
            ]
        # Values that follow the number of inputs exactly have no partial tau.
        beyond = np.where(abs(with_size) < 1 - 1e-9, np.mean(partial_taus, axis=0), np.nan)
        return {
            "label": label,
            "failures": _estimate(taus["failures"]),
            "kinds": _estimate(taus["kinds"]),
            "score": _estimate(self._scores[label]),
            "beyond": _estimate(beyond),
            "reason": None,
        }

    def lead(self, label: str, other_label: str) -> dict[str, float | None]:
        """Return by how much one score exceeds another, with an interval. Both must have been through `correlate`."""
        if label not in self._scores or other_label not in self._scores:
            return _undefined_estimate()
        return _estimate(self._scores[label] - self._scores[other_label])

    def _taus(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        tau = compute_correlation(x, y, resamples=0).statistic
        suite_ids = np.arange(len(x))
        resampled = bootstrap_correlation(x.astype(float), y.astype(float), "kendall", suite_ids, RESAMPLES, self._seed)
        return np.concatenate([[np.nan if tau is None else tau], resampled])


def undefined_entry(label: str, reason: str) -> Entry:
    """Return the entry of a criterion or control that has no correlations."""
    estimates = {key: _undefined_estimate() for key in (*TARGETS, "score", "beyond")}
    return {"label": label, **estimates, "reason": reason}


def _estimate(taus: np.ndarray) -> dict[str, float | None]:
    if not np.isfinite(taus[0]):
        return _undefined_estimate()
    low, high = percentile_interval(taus[1:])
    return {"value": float(taus[0]), "low": low, "high": high}


def _undefined_estimate() -> dict[str, float | None]:
    return {"value": None, "low": None, "high": None}


def is_saturated(criterion: Criterion, values: np.ndarray, distinct_inputs: np.ndarray) -> bool:
    """Return whether a criterion is equal on all suites, or near its ceiling on half of them."""
    if np.isnan(values).any():
        return False
    if not np.ptp(values):
        return True
    if criterion.kind == "share":
        return bool(np.median(values) >= SATURATED_SHARE)
    if criterion.name == "tknp":  # Each distinct input has one pattern.
        return bool(np.median(values / distinct_inputs) >= SATURATED_SHARE)
    return False


def measure_inflation(gains: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """Compare what each kind of junk adds to a criterion with what fresh inputs add.

    Each kind gets its mean `gain`, that gain as a `ratio` of the gain from fresh inputs, and whether it `inflates`.
    """
    means = {kind: mean_interval([None if np.isnan(gain) else gain for gain in gains[kind]]) for kind in gains}
    fresh_gain, fresh_low, _ = means.pop(FRESH)
    # Rounding gives a copy of a suite a gain of 1e-16 or so, every time.
    rounding = 1e-9 * max(abs(fresh_gain or 0), 1e-3)
    inflation = {}
    for kind, (gain, low, _) in means.items():
        ratio = None
        if gain is not None and fresh_gain and (fresh_low or 0) > 0:
            ratio = gain / fresh_gain
        rises = low is not None and low > rounding
        inflates = rises and (ratio is None or ratio >= INFLATION_RATIO)
        inflation[kind] = {"gain": gain, "ratio": ratio, "inflates": inflates}
    return inflation


def sort_best_first(entries: Sequence[Entry]) -> list[Entry]:
    """Sort entries by falling score, with the undefined ones last."""
    return sorted(entries, key=lambda entry: (entry["reason"] is not None, -(entry["score"]["value"] or 0)))


def choose_verdict(entry: Entry) -> str:
    """Sum up a criterion's entry in the word that docs/how-to/audit.md explains."""
    if entry["reason"]:
        return "saturated" if entry["saturated"] else "undefined"
    if (entry["score"]["low"] or 0) <= 0 or entry["score"]["value"] < MIN_USEFUL_TAU:
        return "weak"
    if any(junk["inflates"] for junk in entry["inflation"].values()):
        return "inflatable"
    if (entry["beyond"]["low"] or 0) <= 0:
        return "counts inputs"
    return "useful"


def write_recommendation(criteria: Sequence[Entry], best_control: Entry, control_apfd: Mapping[str, Any]) -> list[str]:
    """Write the audit's advice as sentences. The criteria are sorted with the best first."""
    useful = [entry for entry in criteria if entry["verdict"] == "useful"]
    best = (useful or criteria)[0]
    if useful:
        sentences = [
            f"To compare test suites, use {best['label']}. It follows the failures that a suite finds (tau "
            f"{best['score']['value']:.2f}), says more than the number of distinct inputs, and junk does not "
            "inflate it."
        ]
    else:
        sentences = [
            "None of them: no criterion both follows this model's failures, beyond counting inputs, and resists junk."
        ]
    sentences += _describe_inflatable(criteria, name_least_inflated=not useful)
    if best["reason"] is None:
        sentences.append(_compare_with_control(best, best_control))
    ranking_criteria = [entry for entry in criteria if entry["apfd"] is not None]
    if ranking_criteria:
        sentences.append(_recommend_order(ranking_criteria, control_apfd))
    return sentences


def _describe_inflatable(criteria: Sequence[Entry], name_least_inflated: bool) -> Iterator[str]:
    inflatable = [entry for entry in criteria if entry["verdict"] == "inflatable"]
    if not inflatable:
        return
    labels = format_list((entry["label"] for entry in inflatable), 20)
    yield f"Following failures, but inflated by junk, and so no gate for generated tests: {labels}."
    worst_ratios = {}
    for entry in inflatable:
        ratios = [junk["ratio"] for junk in entry["inflation"].values() if junk["inflates"]]
        if None not in ratios:
            worst_ratios[entry["label"]] = max(ratios)
    if name_least_inflated and len(worst_ratios) > 1:
        label = min(worst_ratios, key=lambda label: worst_ratios[label])
        yield f"Junk moves {label} least: it earns at most {worst_ratios[label]:.0%} of what fresh inputs earn."


def _compare_with_control(criterion: Entry, control: Entry) -> str:
    if (criterion["lead"]["low"] or 0) > 0:
        comparison = "worse than"
    elif (criterion["lead"]["high"] or 0) < 0:
        comparison = "better than"
    else:
        comparison = "as well as"
    return (
        f"The best control, {control['label']} (tau {control['score']['value']:.2f}), needs no coverage and does "
        f"{comparison} {criterion['label']}."
    )


def _recommend_order(criteria: Sequence[Entry], control_apfd: Mapping[str, Any]) -> str:
    best = max(criteria, key=lambda entry: entry["apfd"])
    # Half the width of the range of random orders stands for the noise in an APFD.
    noise = control_apfd["random_range"][1] - 0.5
    choice = best["label"] if best["apfd"] - control_apfd["gini"] > noise else "gini"
    return (
        f"To choose inputs to label, use {choice}: APFD is {control_apfd['gini']:.2f} for gini, {best['apfd']:.2f} for "
        f"the best criterion ({best['label']}) and 0.50 for a random order."
    )
