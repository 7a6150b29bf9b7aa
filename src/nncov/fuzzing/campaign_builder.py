"""Turns a finished search into a `Campaign`: it confirms each failure, and summarises the work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.source import chunks
from nncov.errors import ResultWarning, format_count, format_list, option
from nncov.findings.folder import FindingInputs
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.dry_run import DryRun
from nncov.fuzzing.executor import Executor, Failure
from nncov.fuzzing.naturalness import score_naturalness
from nncov.fuzzing.results import Campaign, Finding
from nncov.fuzzing.search import Search
from nncov.fuzzing.seeds import to_stored_array
from nncov.results import merge_assumptions
from nncov.tasks.base import NO_LABEL

MAX_NATURALNESS_SAMPLES = 5000
# There is a warning about a mutator that has this many proposals, if this share of them was rejected.
MIN_PROPOSALS_FOR_WARNING = 50
REJECTED_SHARE_FOR_WARNING = 0.9


@dataclass(frozen=True, eq=False)
class ConfirmedFindings:
    """Holds the failures that failed again. Each field has a row for each of them."""

    findings: list[Finding]
    seeds: Tensor
    """The position of each finding's seed."""
    inputs: Any
    """The failing inputs, in the form of `Seeds.values`."""
    outputs: Tensor


def build_campaign(
    dry_run: DryRun,
    search: Search,
    control: Search | None,
    stop_reason: str,
    judge: ActivationExtractor | None,
    settings: Mapping[str, Any],
) -> Campaign:
    """Confirm the failures of `search`, and return them with the campaign's summary."""
    executor = search.executor
    extractor = executor.extractor
    stats = search.stats
    confirmed = _confirm_failures(search)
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
        inputs=_collect_inputs(executor, confirmed) if extractor.options.samples else None,
    )


def _confirm_failures(search: Search) -> ConfirmedFindings:
    """Run each failure again as the very bytes that will be stored, and keep those that fail in the same way."""
    executor = search.executor
    failures = sorted(search.failures)
    # This copy is filled in place, so that the inputs are never in memory twice.
    inputs = executor.seeds.values[[failure.seed for failure in failures]]
    outputs = [executor.seed_outputs[:0]]
    findings: list[Finding] = []
    seeds: list[int] = []
    for chunk in chunks(range(len(failures)), executor.round_size):
        chunk_failures = failures[chunk.start : chunk.stop]
        mutants = [Mutant(failure.seed, search.failures[failure].chain) for failure in chunk_failures]
        rendered = executor.engine.render(mutants)
        execution = executor.run(rendered.inputs, [mutant.seed for mutant in mutants])
        rows = [
            row
            for row, failure in enumerate(chunk_failures)
            if rendered.valid[row] and failure in execution.failures(row)
        ]
        inputs[len(findings) : len(findings) + len(rows)] = rendered.inputs[rows]
        outputs.append(execution.predictions.outputs[rows])
        similarities = rendered.similarities()
        predictions = _describe_predictions(executor, execution.predictions.outputs)
        for row in rows:
            predicted, confidence = predictions[row]
            findings.append(_make_finding(search, chunk_failures[row], predicted, confidence, similarities[row]))
            seeds.append(chunk_failures[row].seed)
        executor.extractor.report_progress("Checking", chunk.stop, len(failures))
    return ConfirmedFindings(
        findings, torch.tensor(seeds, dtype=torch.long), inputs[: len(findings)], torch.cat(outputs)
    )


def _describe_predictions(executor: Executor, outputs: Tensor) -> list[tuple[int | None, float | None]]:
    """Return the predicted class and its confidence for each input. Both are None without classes or finite outputs."""
    task = executor.extractor.task
    if task.classes is None:
        return [(None, None)] * len(outputs)
    predictions = task.predict(outputs).tolist()
    confidences = task.uncertainty(outputs)["confidence"].tolist()
    finite = outputs.isfinite().all(1).tolist()
    return [(predictions[row], confidences[row]) if finite[row] else (None, None) for row in range(len(outputs))]


def _make_finding(
    search: Search, failure: Failure, predicted: int | None, confidence: float | None, ssim: float | None
) -> Finding:
    executor = search.executor
    extractor = executor.extractor
    record = search.failures[failure]
    oracle = executor.oracles[failure.oracle]
    seeds = executor.seeds.batch
    return Finding(
        source=int(seeds.indices[failure.seed]),
        name=seeds.names[failure.seed] if seeds.names and extractor.options.samples else None,
        oracle=oracle.name,
        expected=None if extractor.task.classes is None else int(executor.expected[failure.seed]),
        predicted=predicted,
        wrong=failure.mode if oracle.by_class else None,
        confidence=confidence,
        steps=tuple(executor.engine.describe(step) for step in record.chain),
        steps_found=record.steps_found,
        evaluation=record.evaluation,
        ssim=ssim,
    )


def _collect_inputs(executor: Executor, confirmed: ConfirmedFindings) -> FindingInputs:
    """Gather the arrays of findings.npz and originals.npz."""
    if executor.extractor.task.classes is None:
        expected = executor.seed_outputs[confirmed.seeds].numpy()
        predicted = confirmed.outputs.numpy()
    else:
        expected = executor.expected[confirmed.seeds].numpy()
        classes = [NO_LABEL if finding.predicted is None else finding.predicted for finding in confirmed.findings]
        predicted = np.array(classes, np.int64)
    data_indices = executor.seeds.batch.indices
    broken_seeds = confirmed.seeds.unique()
    return FindingInputs(
        x=to_stored_array(confirmed.inputs),
        y=expected,
        predicted=predicted,
        source=data_indices[confirmed.seeds].numpy(),
        original_x=to_stored_array(executor.seeds.values[broken_seeds.tolist()]),
        original_source=data_indices[broken_seeds].numpy(),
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
    if confirmed.findings and run_model:
        stride = math.ceil(len(confirmed.findings) / MAX_NATURALNESS_SAMPLES)
        sampled_seeds = confirmed.seeds[::stride]
        unique_seeds, seed_rows = sampled_seeds.unique(return_inverse=True)
        findings = executor.seeds.make_batch(confirmed.inputs[::stride])
        seeds = executor.seeds.make_batch(executor.seeds.values[unique_seeds.tolist()])
        naturalness |= score_naturalness(scorer, findings, seeds, seed_rows, executor.expected[sampled_seeds])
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
