"""Compares the fuzzer's guides with the unguided control, at equal budgets, where the margin is of little help."""

import statistics
from collections.abc import Callable, Iterator

import torch

import nncov
from benchmarks import guidance_cases
from benchmarks.figures import Figure
from benchmarks.guidance_cases import GuidanceCase

BUDGET = 10_000
REPEATS = 4
FURTHER_REPEATS = 16
# `auto` was chosen on the seeds before this one, and with random seeds from 100 on.
FIRST_SEED = 1000
GUIDES = ("none", "kmnc", "nlc", "lrc", "auto")
# Where the oracle has margins, `auto` is margin+kmnc. Where it has none, `auto` is transfer.
FURTHER_GUIDES_WITH_MARGINS = ("margin", "transfer")
CASES = {
    "extremes": guidance_cases.extreme_conditions,
    "windows": guidance_cases.narrow_windows,
    "overflow": guidance_cases.overflow,
    "quantised": guidance_cases.quantised_copy,
    "regressor": guidance_cases.regressor,
    "embedding": guidance_cases.embedding,
}


def compare(make_case: Callable[[int], GuidanceCase]) -> Iterator[Figure | str]:
    """Count each guide's distinct failures and causes, as means and standard errors over the repeats."""
    case = make_case(FIRST_SEED)
    name = make_case.__name__.replace("_", " ")
    profile = nncov.fit(case.model, case.reference, task=case.options.get("task", "auto"))
    means = {}
    for guide in GUIDES + (FURTHER_GUIDES_WITH_MARGINS if case.has_margins else ()):
        failures, causes = zip(*(count(case, profile, guide, seed) for seed in range(REPEATS)), strict=True)
        means[guide] = statistics.mean(failures)
        yield f"{name}, {guide}: failures {_format_mean(failures)}; causes {_format_mean(causes)}"
    detail = f"{means['auto']:.1f} distinct failures against {means['none']:.1f}"
    yield Figure(f"{name}, auto against the control", means["auto"] / means["none"], detail)


def repeat_windows() -> Iterator[str]:
    """`kmnc` and `nlc` found a few more windows than the control, so this tests that lead on new campaigns."""
    case = guidance_cases.narrow_windows(FIRST_SEED)
    profile = nncov.fit(case.model, case.reference)
    for guide in ("none", "kmnc", "nlc"):
        counts = [count(case, profile, guide, REPEATS + seed) for seed in range(FURTHER_REPEATS)]
        failures, causes = zip(*counts, strict=True)
        yield f"narrow windows again, {guide}: failures {_format_mean(failures)}; causes {_format_mean(causes)}"


def count(case: GuidanceCase, profile: nncov.Profile, guide: str, seed: int) -> tuple[int, int]:
    """Run one campaign, and return the numbers of distinct failures and of causes.

    With planted faults, only their findings count, and each fault is a cause. Otherwise the confirmed causes count.
    """
    is_planted = case.fired_faults is not None
    options = {"profile": profile, "shrink": not is_planted, "test_causes": not is_planted, **case.options}
    campaign = nncov.fuzz(case.model, case.seeds, guide=guide, budget=BUDGET, seed=seed, device="cpu", **options)
    if campaign.evaluations != BUDGET:
        raise RuntimeError(f"The guide {guide} stopped after {campaign.evaluations:,} evaluations.")
    if not is_planted:
        return campaign.distinct_failures, sum(cause.confirmed for cause in campaign.causes)
    if not campaign.findings:
        return 0, 0
    with torch.no_grad():
        fired = case.fired_faults(campaign.inputs.x)
    return int(fired.any(1).sum()), int(fired.any(0).sum())


def _format_mean(counts: tuple[int, ...]) -> str:
    error = statistics.stdev(counts) / len(counts) ** 0.5
    return f"{statistics.mean(counts):.1f} ± {error:.1f} {list(counts)}"
