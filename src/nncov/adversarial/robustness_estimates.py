"""Scores the inputs of a suite with CLEVER, and bounds the model's Lipschitz constant."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nncov.adversarial.clever import CleverEstimate, CleverEstimator
from nncov.adversarial.gradients import GradientSetup, require_gradients
from nncov.adversarial.inputs import CleanChunk, open_clean_inputs
from nncov.adversarial.lipschitz import lipschitz_bound
from nncov.adversarial.norms import Ball, parse_norm
from nncov.adversarial.results import CleverScores, RobustnessResult
from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import RobustnessOptions
from nncov.data.suite import Suite
from nncov.errors import ResultWarning, UsageError, format_count, option
from nncov.tasks.classification import Classification

DEFAULT_LIMIT = 100
# These are multiplied by the width of the input range.
DEFAULT_RADII = {"1": 40.0, "2": 2.0, "inf": 0.1}

_MAX_COUNTS = {"batches": 100_000, "samples_per_batch": 1_000_000, "rivals": 10_000}


def estimate_robustness(options: RobustnessOptions) -> RobustnessResult:
    """Do the work of `nncov.robustness`."""
    ball = _choose_ball(options)
    _check_counts(options)
    extractor = ActivationExtractor(options.model, options.model_copy(update={"limit": options.limit or DEFAULT_LIMIT}))
    suite = extractor.reader.open(options.test)
    with open_clean_inputs(extractor, suite, "CLEVER") as (setup, chunks):
        classes = extractor.task.classes
        if options.target is not None and not 0 <= options.target < (classes or 0):
            raise UsageError(f"{option('target', options.target)} is outside the model's {classes or 0} classes.")
        first = next(chunks)
        bound = lipschitz_bound(setup.logits_of, first.x[: min(2, setup.batch_size)].clone())
        estimates = _score_chunks(extractor, setup, itertools.chain([first], chunks), suite, ball, options)

    rivals = min(options.rivals, (classes or 1) - 1) if options.target is None else 1
    scores = CleverScores(
        norm=ball.norm,
        radius=ball.radius,
        batches=options.batches,
        samples=options.samples_per_batch,
        rivals=rivals,
        target=options.target,
        inputs=tuple(estimates),
    )
    was_cut_short = False
    if options.limit is None and len(estimates) == DEFAULT_LIMIT:
        suite_size = replace(suite, limit=None).estimate or math.inf
        was_cut_short = suite_size > DEFAULT_LIMIT
    return RobustnessResult(
        model=extractor.runner.model.name,
        sources=tuple(suite.names),
        clever=scores,
        lipschitz=bound,
        warnings=(*extractor.warnings(), *_clever_warnings(scores, classes, was_cut_short)),
        assumptions=tuple(extractor.assumptions()),
    )


def _choose_ball(options: RobustnessOptions) -> Ball:
    norm = parse_norm(options.norm)
    radius = options.radius
    if radius is None:
        low, high = options.bounds or (0, 1)
        radius = DEFAULT_RADII[norm] * (high - low)
    if not 0 < radius < math.inf:
        raise UsageError(f"{option('radius')} must be above 0 and finite, not {radius}.")
    return Ball(norm, radius)


def _check_counts(options: RobustnessOptions) -> None:
    for name, maximum in _MAX_COUNTS.items():
        value = getattr(options, name)
        if not 1 <= value <= maximum:
            raise UsageError(f"{option(name)} must be from 1 to {maximum:,}, not {value}.")


def _score_chunks(
    extractor: ActivationExtractor,
    setup: GradientSetup,
    chunks: Iterable[CleanChunk],
    suite: Suite,
    ball: Ball,
    options: RobustnessOptions,
) -> list[CleverEstimate]:
    """Return the CLEVER estimate of every input. A model without classes has none."""
    if not isinstance(extractor.task, Classification):
        return []
    estimator = CleverEstimator(
        logits_of=setup.logits_of,
        task=extractor.task,
        batch_size=setup.batch_size,
        ball=ball,
        batches=options.batches,
        samples_per_batch=options.samples_per_batch,
        rivals=options.rivals,
        target=options.target,
        seed=options.seed,
    )
    estimates = []
    for chunk in chunks:
        require_gradients(setup, chunk.x, extractor.runner.model.name)
        for x, index in zip(chunk.x.split(1), chunk.batch.indices.tolist(), strict=True):
            estimates.append(estimator.estimate(x, index, chunk.input_range))
            extractor.report_progress("CLEVER", len(estimates), suite.estimate)
        estimator.mark_refuted(chunk.x, estimates[-len(chunk.x) :], chunk.input_range)
    return estimates


def _clever_warnings(scores: CleverScores, classes: int | None, was_cut_short: bool) -> Iterator[ResultWarning]:
    if classes is None:
        yield ResultWarning("clever-needs-classes", "CLEVER is undefined, because the model has no classes.")
    if was_cut_short:
        message = f"Only the first {DEFAULT_LIMIT} inputs were scored. Score more with {option('limit')}."
        yield ResultWarning("clever-first-inputs", message)
    reasons = Counter(row["reason"] for row in scores.inputs if "reason" in row)
    for reason, count in reasons.items():
        yield ResultWarning("clever-undefined", f"CLEVER is undefined for {format_count(count, 'input')}: {reason}.")
    if scores.refuted:
        message = f"An attack got closer than {format_count(scores.refuted, 'score')}, so CLEVER overestimates there."
        yield ResultWarning("clever-refuted", message)
