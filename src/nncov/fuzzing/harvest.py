"""Makes the findings' inputs, runs them once more, and sums the campaign up."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.source import chunks
from nncov.errors import format_count, format_list
from nncov.findings.folder import FindingInputs
from nncov.fuzzing.arena import Failure
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.naturalness import MAX_SAMPLES, naturalness
from nncov.fuzzing.results import Campaign, Finding
from nncov.fuzzing.search import Search
from nncov.fuzzing.staging import Stage

FEW_PROPOSALS, MOSTLY = 50, 0.9
_NATURALNESS = ("ssim", "score", "seed_score", "frechet", "agreement")
_STOPS = {
    "interrupted": "The campaign was interrupted. --resume goes on with it, and shrinks the findings.",
    "full": "The campaign stopped at the limit of 100,000 findings or 2 GiB of them.",
    "rejected": "The campaign stopped, because over 99% of the mutants were rejected.",
}


@dataclass(frozen=True, eq=False)
class Confirmed:
    findings: list[Finding]
    seeds: Tensor
    x: Any
    outputs: Tensor


def harvest(
    stage: Stage,
    search: Search,
    control: Search | None,
    reason: str,
    judge: ActivationExtractor,
    settings: Mapping[str, Any],
) -> Campaign:
    arena, tally, confirmed = stage.arena, search.tally, _confirmed(search)
    extractor, curve, criterion = arena.extractor, search.curve(), search.criterion
    return Campaign(
        findings=tuple(confirmed.findings),
        evaluations=tally.evaluations,
        stop_reason=reason,
        seeds=len(arena.seeds),
        seeds_set_aside=stage.set_aside,
        failures=tally.failures,
        rejected=tally.proposals - tally.evaluations,
        seed_evaluations=stage.evaluations,
        shrink_evaluations=tally.shrink_evaluations,
        seconds=tally.seconds,
        mutators={
            mutator.name: {"proposed": proposed, "rejected": rejected}
            for mutator, proposed, rejected in zip(arena.workshop.mutators, tally.proposed, tally.rejected, strict=True)
        },
        coverage={
            "label": criterion.label,
            "kind": criterion.kind,
            "before": curve["coverage"][0],
            "after": curve["coverage"][-1],
        },
        curve=curve,
        control=_control(control) if control and control.tally.evaluations else None,
        naturalness=_naturalness(search, confirmed, judge, scores=reason != "interrupted"),
        classes=extractor.task.classes,
        class_names=extractor.reader.class_names,
        settings=settings,
        warnings=(*stage.warnings, *extractor.warnings(), *_warnings(search, confirmed, reason)),
        inputs=_inputs(search, confirmed) if extractor.options.samples else None,
    )


def _confirmed(search: Search) -> Confirmed:
    """Only what fails again, as the very bytes that are stored, is a finding."""
    arena, failures = search.arena, sorted(search.found)
    x, outputs = arena.seeds.values[[seed for seed, _, _ in failures]], [arena.outputs[:0]]
    findings: list[Finding] = []
    seeds: list[int] = []
    for rows in chunks(range(len(failures)), arena.round_size):
        some = failures[rows.start : rows.stop]
        rendered = arena.workshop.render([Mutant(failure[0], search.found[failure].chain) for failure in some])
        judged = arena.judge(rendered.inputs, [seed for seed, _, _ in some])
        kept = [at for at, f in enumerate(some) if rendered.valid[at] and f in judged.failures(at, f[0])]
        similarities = rendered.similarities()
        x[len(seeds) : len(seeds) + len(kept)] = rendered.inputs[kept]
        outputs.append(judged.answers.outputs[kept])
        seeds += [some[at][0] for at in kept]
        findings += [_finding(search, some[at], judged.answers.outputs[at], similarities[at]) for at in kept]
        arena.extractor.report_progress("Checking", rows.stop, len(failures))
    return Confirmed(findings, torch.tensor(seeds, dtype=torch.long), x[: len(seeds)], torch.cat(outputs))


def _finding(search: Search, failure: Failure, output: Tensor, similarity: float | None) -> Finding:
    (seed, number, way), found, arena = failure, search.found[failure], search.arena
    oracle, batch, mutators = arena.oracles[number], arena.seeds.batch, arena.workshop.mutators
    classes = arena.extractor.task.classes is not None
    answered = classes and bool(output.isfinite().all())
    steps = tuple(
        {
            "mutator": mutators[step.mutator].name,
            "strength": step.strength,
            "draws": list(step.draws),
            "text": str(mutators[step.mutator].describe(step.strength, step.draws, arena.workshop.size)),
        }
        for step in found.chain
    )
    return Finding(
        source=int(batch.indices[seed]),
        name=batch.names[seed] if batch.names and arena.extractor.options.samples else None,
        oracle=oracle.name,
        expected=int(arena.expected[seed]) if classes else None,
        predicted=int(output.argmax()) if answered else None,
        wrong=way if oracle.by_class else None,
        confidence=float(output.softmax(0).max()) if answered else None,
        steps=steps,
        steps_found=found.steps_found,
        evaluation=found.evaluation,
        ssim=similarity,
    )


def _inputs(search: Search, confirmed: Confirmed) -> FindingInputs:
    arena, seeds = search.arena, confirmed.seeds
    batch, unique = arena.seeds.batch, seeds.unique()
    y, predicted = arena.outputs[seeds].numpy(), confirmed.outputs.numpy()
    if arena.extractor.task.classes:
        y = arena.expected[seeds].numpy()
        predicted = np.array([-1 if f.predicted is None else f.predicted for f in confirmed.findings], np.int64)
    x, originals = map(arena.seeds.to_valid_input, (confirmed.x, arena.seeds.values[unique.tolist()]))
    source, original_source = batch.indices[seeds].numpy(), batch.indices[unique].numpy()
    return FindingInputs(x, y, predicted, source, originals, original_source)


def _naturalness(search: Search, confirmed: Confirmed, judge: ActivationExtractor, scores: bool) -> dict[str, Any]:
    arena, count = search.arena, len(confirmed.findings)
    found: dict[str, Any] = {"model": judge.runner.model.name, **dict.fromkeys(_NATURALNESS)}
    if similarities := [finding.ssim for finding in confirmed.findings if finding.ssim is not None]:
        found["ssim"] = sum(similarities) / count
    if count and scores:
        rows = slice(None, None, -(-count // MAX_SAMPLES))
        unique, seed_of = confirmed.seeds[rows].unique(return_inverse=True)
        batches = (arena.seeds.like(x) for x in (confirmed.x[rows], arena.seeds.values[unique.tolist()]))
        found |= naturalness(judge, next(batches), next(batches), seed_of, arena.expected[confirmed.seeds[rows]])
    if judge is arena.extractor:
        found["agreement"] = None  # The model under test is no witness for its own failures.
    return found


def _control(control: Search) -> dict[str, Any]:
    curve = control.curve()
    return {**{name: values[-1] for name, values in curve.items()}, "failures": control.tally.failures, "curve": curve}


def _warnings(search: Search, confirmed: Confirmed, reason: str) -> Iterator[str]:
    tally = search.tally
    if reason in _STOPS:
        yield _STOPS[reason]
    useless = [
        f"{mutator.name} ({rejected / proposed:.0%})"
        for mutator, proposed, rejected in zip(
            search.arena.workshop.mutators, tally.proposed, tally.rejected, strict=True
        )
        if proposed >= FEW_PROPOSALS and rejected >= MOSTLY * proposed
    ]
    if useless:
        yield (
            f"Mutants were nearly always rejected, as out of bounds or unchanged, after {format_list(useless, 12)}. "
            "Change those mutators' strength, or the bounds with --validity."
        )
    if lost := len(search.found) - len(confirmed.findings):
        yield (
            f"{format_count(lost, 'failure')} did not fail again, and left out. The model, a mutator or an oracle gives "
            "different answers to the same input."
        )
