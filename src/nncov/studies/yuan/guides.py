"""`study fuzzing`: each criterion as the guide of the paper's fuzzer, beside no guide at all."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncov.config.search_options import FuzzOptions
from nncov.errors import NncovError
from nncov.fuzzing.fuzzer import run_campaign
from nncov.reports.charts import Figure, Interval, IntervalPlot
from nncov.reports.summary import Section
from nncov.runs.reference_fit import build_profile
from nncov.studies.plan import Plan
from nncov.studies.presentation import Presentation, format_interval, group_rows
from nncov.studies.statistics import mean_interval
from nncov.studies.steps import about, criteria_of, opened, options_of, pool_of, subject_of
from nncov.studies.table import Row
from nncov.studies.tasks import Task, Workplace
from nncov.studies.yuan.panel import specs_of

CONTROL = "none"
PLAIN = (CONTROL, "margin", "auto")
# What is compared with the control, and its name in a report.
COMPARED = {
    "failures": "failing mutants",
    "distinct_failures": "distinct failures",
    "seeds_broken": "seeds broken",
    "class_entropy": "entropy of the wrong classes",
}


def tasks(plan: Plan) -> list[Task]:
    return [task for model in plan.models for task in _tasks(model, plan.of(model))]


def _tasks(model: Mapping[str, Any], plan: Plan) -> list[Task]:
    plan.counts(seeds=1, budget=1, repeats=1, reference=2)
    subject, specs, name = subject_of(model, plan), specs_of(plan), model["name"]
    profile = Task(f"fit {name}", fitted, {**subject, "reference": plan.parameters["reference"]}, ".profile")
    sizes = {key: plan.parameters[key] for key in ("seeds", "budget")}
    labels = [CONTROL, *(criterion.label for criterion in criteria_of(specs)), "margin"]
    return [
        Task(
            f"fuzz {name} by {label}, repeat {repeat}",
            fuzzed,
            {**subject, **sizes, "profile": profile, "guide": guide, "repeat": repeat},
            about={**about(model), "guide": label, "repeat": repeat},
        )
        for repeat in range(plan.parameters["repeats"])
        for label, guide in zip(labels, [CONTROL, *specs, "margin"], strict=True)
    ]


def fitted(place: Workplace, reference: int, **subject: Any) -> dict[str, Any]:
    extractor, suite, _ = opened(place, subject, reference)
    with extractor.running():
        profile = build_profile(extractor, suite, criteria_of(["nlc:prior=true", "nlc:greedy=true,prior=true"]))
    profile.save(place.file)
    return profile.to_dict()


def fuzzed(
    place: Workplace, profile: Any, guide: str, repeat: int, seeds: int, budget: int, **subject: Any
) -> dict[str, Any]:
    """Within a repeat every guide gets the same seeds, so that guides are compared in pairs."""
    extractor, _, suite = opened(place, subject, 1)
    with extractor.running():
        pool = pool_of(extractor, suite)
        extractor.probe(pool)
    if pool.inputs is None:
        raise NncovError("The paper's fuzzer is for pictures, and these are texts or a table. Try 'nncov fuzz'.")
    rng = np.random.default_rng([subject["seed"], repeat])
    pool = pool.take(rng.permutation(len(pool))[:seeds].tolist())
    labelled = pool.labels is not None and extractor.labels_are_usable(suite)
    options = {key: value for key, value in options_of(subject).items() if key in ("layers", "bounds")}
    fuzz_options = FuzzOptions(
        model=extractor.runner.model,
        test=(pool.inputs, pool.labels) if labelled else pool.inputs,
        guide=guide if guide in PLAIN else criteria_of([guide])[0],
        budget=budget,
        preset="nlc-paper",
        profile=profile,
        shrink=False,
        channels=pool.channels or subject.get("channels"),
        samples=False,
        seed=int(rng.integers(2**31)),
        device=place.device,
        progress=place.progress,
        **options,
    )
    campaign = run_campaign(fuzz_options)
    if campaign.stop_reason == "interrupted":
        raise KeyboardInterrupt  # `fuzz` gives what it has so far, which must not pass for a whole task.
    summary = {**campaign.to_dict(), "ssim": campaign.naturalness["ssim"]}
    keys = (*COMPARED, "classes_reached", "ssim", "evaluations", "seeds")
    return {"rows": [{"metric": key, "value": summary[key]} for key in keys], "warnings": campaign.warnings}


def present(rows: Sequence[Row]) -> Presentation:
    """Compare each guide with the control, in a table and a figure for each metric."""
    summary = _compare_with_control(rows)
    introduction = (
        "Distinct failures at one budget: the mean for no guide, and for each guide its ratio to that, with a 95% "
        "interval over the repeats. The margin is no coverage criterion, and shows what a guide can do."
    )
    details = [
        _metric_section(summary, metric, name.capitalize())
        for metric, name in COMPARED.items()
        if metric != "distinct_failures"
    ]
    return Presentation(
        [_metric_section(summary, "distinct_failures", "", [introduction])],
        [_metric_figure(summary, metric) for metric in COMPARED],
        {"summary": summary},
        details,
    )


def _compare_with_control(rows: Sequence[Row]) -> list[Row]:
    """Average each metric over the repeats, and also its ratio to the control of the same repeat."""
    groups = group_rows(rows, "model", "guide", "metric")
    summary: list[Row] = []
    for (model, guide, metric), group in groups.items():
        control = {row["repeat"]: row["value"] for row in groups.get((model, CONTROL, metric), ())}
        ratios = [
            row["value"] / control[row["repeat"]]
            for row in group
            if control.get(row["repeat"]) and row["value"] is not None
        ]
        numbers = (*mean_interval([row["value"] for row in group]), *mean_interval(ratios))
        # Student's interval over a few repeats can reach below 0, where no count or ratio lies.
        clipped = [None if number is None else max(0.0, number) for number in numbers]
        columns = dict(zip(("mean", "low", "high", "ratio", "ratio_low", "ratio_high"), clipped, strict=True))
        summary.append({"model": model, "guide": guide, "metric": metric, "repeats": len(group), **columns})
    return summary


def _metric_section(summary: Sequence[Row], metric: str, heading: str, lines: Sequence[str] = ()) -> Section:
    """Tabulate the control's mean, and each guide's ratio to it, for each model."""
    cells = {(row["guide"], row["model"]): _format_comparison(row) for row in summary if row["metric"] == metric}
    guides = dict.fromkeys(guide for guide, _ in cells)
    models = dict.fromkeys(model for _, model in cells)
    table = [[guide, *(cells.get((guide, model), "") for model in models)] for guide in guides]
    return Section(heading, lines, ["guide", *models], table, range(1, len(models) + 1))


def _format_comparison(row: Row) -> str:
    if row["guide"] != CONTROL:
        return format_interval(row["ratio"], row["ratio_low"], row["ratio_high"])
    return format_interval(row["mean"], row["low"], row["high"], ".2f" if row["metric"] == "class_entropy" else ",.0f")


def _metric_figure(summary: Sequence[Row], metric: str) -> Figure:
    """Plot each guide's change in a metric against the control, for each model."""
    guide_rows = [row for row in summary if row["metric"] == metric and row["guide"] != CONTROL]
    charts = []
    for (model,), group in group_rows(guide_rows, "model").items():
        changes = {row["guide"]: _ratio_to_change(row) for row in group}
        ends = [end for change in changes.values() for end in change if end is not None]
        limits = (min([*ends, 0]), max([*ends, 0.1]))
        charts.append(IntervalPlot(model, {"": changes}, limits, "{:+.0%}".format))
    caption = "The change against no guide, with a 95% interval over the repeats."
    return Figure(metric.replace("_", "-"), COMPARED[metric].capitalize(), caption, charts)


def _ratio_to_change(row: Row) -> Interval:
    change, low, high = (None if row[key] is None else row[key] - 1 for key in ("ratio", "ratio_low", "ratio_high"))
    return change, low, high
