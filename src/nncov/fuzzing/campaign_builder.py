"""Turns a finished search into a `Campaign`, with the confirmed failures and a summary of the work."""

import math
from collections.abc import Mapping
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.errors import ResultWarning, format_count, format_list, option
from nncov.findings.rows import is_matrix
from nncov.fuzzing.causes import find_causes
from nncov.fuzzing.confirmation import ConfirmedFindings, collect_inputs, confirm_failures
from nncov.fuzzing.dry_run import DryRun
from nncov.fuzzing.executor import Executor
from nncov.fuzzing.naturalness import score_naturalness
from nncov.fuzzing.near_boundary import find_near_boundary
from nncov.fuzzing.results import Campaign
from nncov.fuzzing.search import Search
from nncov.results import merge_assumptions

MAX_NATURALNESS_SAMPLES = 5000
# There is a warning about a mutator that has this many proposals, if this share of them was rejected.
MIN_PROPOSALS_FOR_WARNING = 50
REJECTED_SHARE_FOR_WARNING = 0.9


def build_campaign(
    dry_run: DryRun,
    search: Search,
    control: Search | None,
    stop_reason: str,
    judge: ActivationExtractor | None,
    settings: Mapping[str, Any],
    tests_causes: bool,
) -> Campaign:
    """Confirm the failures of `search`, and return them with their causes and the campaign's summary."""
    executor = search.executor
    extractor = executor.extractor
    stats = search.stats
    near_boundary = find_near_boundary(executor, dry_run.seed_margins)
    confirmed = confirm_failures(search, near_boundary)
    tests_causes = tests_causes and stop_reason != "interrupted"
    causes, cause_evaluations = find_causes(
        executor, confirmed, near_boundary, stats.evaluations if tests_causes else 0
    )
    curve = search.curve()
    return Campaign(
        findings=tuple(confirmed.findings),
        evaluations=stats.evaluations,
        stop_reason=stop_reason,
        seeds=len(executor.seeds),
        seeds_set_aside=dry_run.seeds_set_aside,
        failures=stats.failing_mutants,
        rejected=stats.proposals - stats.evaluations,
        seed_evaluations=dry_run.evaluations,
        shrink_evaluations=stats.shrink_evaluations,
        seconds=stats.seconds,
        mutators=_count_by_mutator(search),
        coverage={
            "label": search.criterion.label,
            "kind": search.criterion.kind,
            "before": curve["coverage"][0],
            "after": curve["coverage"][-1],
        },
        curve=curve,
        control=_summarise_control(control),
        naturalness=_measure_naturalness(executor, confirmed, judge, run_model=stop_reason != "interrupted"),
        classes=extractor.task.classes,
        class_names=extractor.reader.class_names,
        settings=settings,
        warnings=(*dry_run.warnings, *extractor.warnings(), *_search_warnings(search, confirmed, stop_reason)),
        assumptions=merge_assumptions(extractor.assumptions(), dry_run.profile_assumptions),
        causes=tuple(causes),
        seeds_near_boundary=int(near_boundary.sum()),
        cause_evaluations=cause_evaluations,
        inputs=collect_inputs(executor, confirmed) if extractor.options.samples else None,
    )


def _measure_naturalness(
    executor: Executor, confirmed: ConfirmedFindings, judge: ActivationExtractor | None, run_model: bool
) -> dict[str, Any]:
    """Return `Campaign.naturalness`, by the judge or else the tested model. Only SSIM needs no `run_model`."""
    scorer = executor.extractor if judge is None else judge
    naturalness: dict[str, Any] = {"model": scorer.runner.model.name}
    naturalness |= dict.fromkeys(["ssim", "score", "seed_score", "frechet", "agreement"])
    similarities = [finding.ssim for finding in confirmed.findings if finding.ssim is not None]
    if similarities:
        naturalness["ssim"] = sum(similarities) / len(similarities)
    # Without a judge, a model that generates or detects would have to do it all again, for one score.
    if confirmed.findings and run_model and (judge is not None or is_matrix(executor.seed_outputs)):
        stride = math.ceil(len(confirmed.findings) / MAX_NATURALNESS_SAMPLES)
        sampled_seeds = confirmed.seeds[::stride]
        unique_seeds, seed_rows = sampled_seeds.unique(return_inverse=True)
        findings = executor.seeds.make_batches(confirmed.inputs[::stride])
        seeds = executor.seeds.make_batches(executor.seeds.values[unique_seeds.tolist()])
        classes = None if executor.task.has_outcomes else executor.expected[sampled_seeds]
        naturalness |= score_naturalness(scorer, findings, seeds, seed_rows, classes)
    if judge is None:
        naturalness["agreement"] = None  # The model under test cannot say whether its own failures are fair.
    return naturalness


def _count_by_mutator(search: Search) -> dict[str, dict[str, int]]:
    stats = search.stats
    counts = zip(search.executor.engine.mutators, stats.proposed_by_mutator, stats.rejected_by_mutator, strict=True)
    return {mutator.name: {"proposed": proposed, "rejected": rejected} for mutator, proposed, rejected in counts}


def _summarise_control(control: Search | None) -> dict[str, Any] | None:
    if control is None or not control.stats.evaluations:
        return None
    curve = control.curve()
    final_values = {name: values[-1] for name, values in curve.items()}
    return {**final_values, "failures": control.stats.failing_mutants, "curve": curve}


def _search_warnings(search: Search, confirmed: ConfirmedFindings, stop_reason: str) -> list[ResultWarning]:
    """Warn about an early stop, about mutators that were of no use, and about failures that did not repeat."""
    warnings = []
    if stop_reason == "interrupted":
        message = f"The campaign was interrupted. Give {option('resume')} to go on with it and shrink the findings."
        warnings.append(ResultWarning("campaign-interrupted", message))
    elif stop_reason == "full":
        message = "The campaign stopped at the limit of 100,000 findings or 2 GiB of them."
        warnings.append(ResultWarning("findings-limit-reached", message))
    elif stop_reason == "rejected":
        message = "The campaign stopped, because over 99% of the mutants were rejected."
        warnings.append(ResultWarning("most-mutants-rejected", message))

    rejected_mutators = []
    for name, counts in _count_by_mutator(search).items():
        proposed = counts["proposed"]
        if proposed >= MIN_PROPOSALS_FOR_WARNING and counts["rejected"] >= REJECTED_SHARE_FOR_WARNING * proposed:
            rejected_mutators.append(f"{name} ({counts['rejected'] / proposed:.0%})")
    if rejected_mutators:
        message = (
            "Mutants were nearly always rejected, as out of bounds or unchanged, after "
            f"{format_list(rejected_mutators, 12)}. "
            f"Change those mutators' strength, or the bounds with {option('validity')}."
        )
        warnings.append(ResultWarning("mutator-mostly-rejected", message))

    unconfirmed = len(search.failures) - len(confirmed.findings)
    if unconfirmed:
        message = (
            f"The findings leave out {format_count(unconfirmed, 'failure')} that did not fail again. "
            "The model, a mutator or an oracle gives different answers to the same input."
        )
        warnings.append(ResultWarning("failures-not-reproduced", message))
    return warnings
