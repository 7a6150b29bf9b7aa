"""`robustness`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nncov.adversarial.clever import Clever
from nncov.adversarial.lipschitz import Bound, lipschitz_bound
from nncov.adversarial.norms import Ball, norm_name
from nncov.adversarial.originals import originals
from nncov.adversarial.results import CleverScores, LipschitzBound, RobustnessResult
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.errors import UsageError, format_count
from nncov.io.files import PathLike, check_document
from nncov.models.loader import ModelLike
from nncov.reports.pages import write_page
from nncov.reports.robustness import robustness_page

INPUTS = 100
# In shares of the input range.
RADII = {"1": 40.0, "2": 2.0, "inf": 0.1}


def robustness(
    model: ModelLike,
    test: Any,
    *,
    norm: str | float = 2,
    radius: float | None = None,
    batches: int = 20,
    samples_per_batch: int = 16,
    rivals: int = 9,
    target: int | None = None,
    html: PathLike | None = None,
    **options: Any,
) -> RobustnessResult:
    """CLEVER for the first 100 inputs, or `limit` of them, and the model's Lipschitz bound.

    CLEVER is an estimate, not a certificate. It looks at the `rivals` classes with the largest logits, or at `target`.
    """
    name, (low, high) = norm_name(norm), options.get("bounds") or (0, 1)
    radius = RADII[name] * (high - low) if radius is None else radius
    limits = {
        "radius": (radius, math.inf),
        "batches": (batches, 1e5),
        "samples": (samples_per_batch, 1e6),
        "rivals": (rivals, 1e4),
    }
    for flag, (value, most) in limits.items():
        if not 0 < value <= most or math.isinf(value):
            raise UsageError(
                f"--{flag} must be above 0 and {'finite' if math.isinf(most) else f'at most {most:,.0f}'}, not {value}."
            )
    if html is not None:
        check_document(html)
    extractor = ActivationExtractor(model, ModelOptions.parse({**options, "limit": options.get("limit") or INPUTS}))
    suite = extractor.reader.open(test)
    clever = Clever(Ball(name, radius), batches, samples_per_batch, rivals, target, extractor.options.seed)
    rows: list[dict[str, Any]] = []
    bound: Bound | None = None
    with originals(extractor, suite, "CLEVER") as (classifier, chunks):
        if target is not None and not 0 <= target < (classifier.classes or 0):
            raise UsageError(f"--target {target} is outside the model's {classifier.classes or 0} classes.")
        for chunk in chunks:
            bound = (
                lipschitz_bound(classifier, chunk.x[: classifier.batch_size][:2].clone()) if bound is None else bound
            )
            if classifier.classes is None:
                break
            classifier.check_gradients(chunk.x[:2])
            found = []
            for x, index in zip(chunk.x.split(1), chunk.batch.indices.tolist(), strict=True):
                found.append(clever.estimate(classifier, x, index, chunk.scale))
                extractor.report_progress("CLEVER", len(rows) + len(found), suite.estimate)
            rows += clever.challenged(classifier, chunk.x, found, chunk.scale)
    assert bound is not None
    used = 1 if target is not None else min(rivals, (classifier.classes or 1) - 1)
    scores = CleverScores(name, radius, batches, samples_per_batch, used, target, tuple(rows))
    cut = options.get("limit") is None and (replace(suite, limit=None).estimate or math.inf) > len(rows) == INPUTS
    result = RobustnessResult(
        model=extractor.runner.model.name,
        sources=tuple(suite.names),
        clever=scores,
        lipschitz=LipschitzBound(None, f"there is no rule for {bound}")
        if isinstance(bound, str)
        else LipschitzBound(bound),
        warnings=(*extractor.warnings(), *_warnings(scores, classifier.classes, cut)),
    )
    write_page(lambda: robustness_page(result), html)
    return result


def _warnings(scores: CleverScores, classes: int | None, cut: bool) -> Iterator[str]:
    if classes is None:
        yield "CLEVER is undefined, because the model has no classes."
    if cut:
        yield f"Only the first {INPUTS} inputs were scored. --limit N takes more."
    reasons = [row["reason"] for row in scores.inputs if "reason" in row]
    for reason in dict.fromkeys(reasons):
        yield f"CLEVER is undefined for {format_count(reasons.count(reason), 'input')}: {reason}."
    if scores.refuted:
        yield f"An attack got closer than {format_count(scores.refuted, 'score')}, so CLEVER overestimates there."
