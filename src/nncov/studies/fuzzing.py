"""`study fuzzing` tries each criterion as the guide of the fuzzer of Yuan et al., beside no guide at all."""

from collections.abc import Sequence

import numpy as np

from nncov.config.search_options import FuzzOptions
from nncov.errors import NncovError, command
from nncov.fuzzing.fuzzer import run_campaign
from nncov.reports.charts import Figure, Interval, IntervalPlot
from nncov.reports.summary import Section
from nncov.runs.reference_fit import build_profile
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import build_setup, load_criteria, load_setup, model_labels, read_into_memory
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import Count, ModelEntry
from nncov.studies.common.presentation import Presentation, format_interval, group_rows
from nncov.studies.common.statistics import mean_interval
from nncov.studies.common.suite_scorer import CriteriaParameters

CONTROL = "none"
_GUIDES_WITHOUT_CRITERION = (CONTROL, "margin", "auto")
# The metrics that are compared with the control, and their names in a report.
COMPARED_METRICS = {
    "failures": "failing mutants",
    "distinct_failures": "distinct failures",
    "seeds_broken": "seeds broken",
    "class_entropy": "entropy of the wrong classes",
}
_STORED_METRICS = (*COMPARED_METRICS, "classes_reached", "ssim", "evaluations", "seeds")


class FuzzingParameters(CriteriaParameters):
    """Holds the parameters of the fuzzing study."""

    seeds: Count
    """The number of test inputs that each campaign starts from."""
    budget: Count
    """The number of mutants that each campaign evaluates."""


def build_jobs(plan: StudyPlan[FuzzingParameters]) -> list[Job]:
    """Return one job for each model, repeat and guide."""
    return [job for model in plan.models for job in _build_model_jobs(model, plan)]


def _build_model_jobs(model: ModelEntry, plan: StudyPlan[FuzzingParameters]) -> list[Job]:
    parameters = plan.parameters_for(model)
    setup = build_setup(model, plan)
    profile_job = Job(f"fit {model.name}", FIT_PROFILE, setup, {"reference": parameters.reference})
    specs = parameters.criterion_specs()
    guides = [CONTROL, *specs, "margin"]
    guide_labels = [CONTROL, *(criterion.label for criterion in load_criteria(specs)), "margin"]
    jobs = []
    for repeat in range(parameters.repeats):
        for guide, label in zip(guides, guide_labels, strict=True):
            settings = {
                "seeds": parameters.seeds,
                "budget": parameters.budget,
                "profile": profile_job,
                "guide": guide,
                "repeat": repeat,
            }
            row_labels = {**model_labels(model), "guide": label, "repeat": repeat}
            jobs.append(
                Job(f"fuzz {model.name} by {label}, repeat {repeat}", FUZZ_WITH_GUIDE, setup, settings, row_labels)
            )
    return jobs


def fit_profile(context: JobContext) -> JobResult:
    """Fit the profile that all of a model's campaigns share, and save it as the job's file."""
    extractor, reference, _ = load_setup(context, context.settings["reference"])
    with extractor.running():
        profile = build_profile(extractor, reference, load_criteria(["nlc:prior=true", "nlc:greedy=true,prior=true"]))
    profile.save(context.output_path)
    return profile.to_dict()


def fuzz_with_guide(context: JobContext) -> JobResult:
    """Fuzz with one guide. Within a repeat every guide gets the same seeds, so that guides are compared in pairs."""
    setup = context.setup
    settings = context.settings
    extractor, _, test = load_setup(context)
    with extractor.running():
        seeds = read_into_memory(extractor, test)
        extractor.probe(seeds)
    if seeds.inputs is None:
        raise NncovError(f"The paper's fuzzer is for images, and these are texts or a table. Try {command('fuzz')}.")
    rng = np.random.default_rng([setup["seed"], settings["repeat"]])
    seeds = seeds.take(rng.permutation(len(seeds))[: settings["seeds"]].tolist())
    has_labels = seeds.labels is not None and extractor.labels_are_usable(test)
    guide = settings["guide"]
    options = FuzzOptions(
        model=extractor.runner.model,
        test=(seeds.inputs, seeds.labels) if has_labels else seeds.inputs,
        guide=guide if guide in _GUIDES_WITHOUT_CRITERION else load_criteria([guide])[0],
        budget=settings["budget"],
        preset="nlc-paper",
        profile=settings["profile"],
        shrink=False,
        test_causes=False,
        layers=setup["layers"],
        bounds=setup.get("bounds"),
        channels=seeds.channels or setup.get("channels"),
        samples=False,
        seed=int(rng.integers(2**31)),
        device=context.device,
        progress=context.progress,
    )
    campaign = run_campaign(options)
    if campaign.stop_reason == "interrupted":
        raise KeyboardInterrupt  # `fuzz` returns what it has so far, which must not pass for a finished job.
    metrics = {**campaign.to_dict(), "ssim": campaign.naturalness["ssim"]}
    return rows_result([{"metric": name, "value": metrics[name]} for name in _STORED_METRICS], campaign.warnings)


FIT_PROFILE = JobKind("fitted", fit_profile, ".profile")
FUZZ_WITH_GUIDE = JobKind("fuzzed", fuzz_with_guide)


def present(rows: Sequence[Row]) -> Presentation:
    """Compare each guide with the control, in a table and a figure for each metric."""
    summary = _compare_with_control(rows)
    introduction = (
        "Distinct failures at one budget: the mean for no guide, and for each guide its ratio to that, with a 95% "
        "interval over the repeats. The margin is no coverage criterion, and shows what a guide can do."
    )
    details = [
        _metric_section(summary, metric, name.capitalize())
        for metric, name in COMPARED_METRICS.items()
        if metric != "distinct_failures"
    ]
    return Presentation(
        [_metric_section(summary, "distinct_failures", "", [introduction])],
        [_metric_figure(summary, metric) for metric in COMPARED_METRICS],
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
    return Figure(metric.replace("_", "-"), COMPARED_METRICS[metric].capitalize(), caption, charts)


def _ratio_to_change(row: Row) -> Interval:
    change, low, high = (None if row[key] is None else row[key] - 1 for key in ("ratio", "ratio_low", "ratio_high"))
    return change, low, high
