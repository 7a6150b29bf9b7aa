"""`defence`: what a defence does to a model's answers on clean inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nncov.adversarial.attacks import AttackLike, create_attacks
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.adversarial.results import DefenceResult
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError, format_count, format_list
from nncov.findings.models import second_model
from nncov.io.files import PathLike, check_document
from nncov.models.loader import ModelLike
from nncov.reports.attacks import defence_summary
from nncov.reports.pages import summary_page, write_page


def defence(
    model: ModelLike,
    test: Any,
    *,
    defended: ModelLike | None = None,
    defended_weights: PathLike | None = None,
    attacks: AttackLike | Iterable[AttackLike] | None = None,
    eps: float | Sequence[float] | None = None,
    round: bool = True,
    html: PathLike | None = None,
    **options: Any,
) -> DefenceResult:
    """The five defence metrics of `defended` against `model`, on labelled clean inputs.

    None of them measures robustness. With `attacks` or `eps`, both models are also attacked afresh.
    """
    if defended is None and (defended_weights is None or not isinstance(model, str)):
        raise UsageError("Give the defended model: --defended SPEC, or just --defended-weights for the same --model.")
    if html is not None:
        check_document(html)
    extractor = ActivationExtractor(model, ModelOptions.parse({**options, "samples": False}))
    chosen = create_attacks(attacks, eps, options.get("bounds")) if attacks or eps else []
    first = extractor
    second, suite = (
        second_model(first, model if defended is None else defended, defended_weights),
        extractor.reader.open(test),
    )
    with first.running(), second.running():
        totals, unlabelled = _totals(first, second, suite)
    if not (inputs := int(totals[0])):
        raise NncovError(
            f"The defence metrics need labelled inputs, and {format_list(suite.names)} has none. Give labels."
        )
    right, defended_right, both = (int(total) for total in totals[1:4])
    warnings: list[str] = [*first.warnings(), *second.warnings()]
    warnings += [f"{format_count(unlabelled, 'input')} without a label left out."] * bool(unlabelled)
    attacked = [
        evaluate_attacks(extractor, extractor.reader.open(test), chosen, round)
        for extractor in (first, second)
        if chosen
    ]
    result = DefenceResult(
        models=(first.runner.model.name, second.runner.model.name),
        inputs=inputs,
        correct=right,
        defended_correct=defended_right,
        cav=(defended_right - right) / inputs,
        crr=(defended_right - both) / inputs,
        csr=(right - both) / inputs,
        ccv=float(totals[4]) / both if both else None,
        cos=float(totals[5]) / both if both else None,
        original=attacked[0] if attacked else None,
        defended=attacked[1] if attacked else None,
        warnings=tuple(dict.fromkeys([*warnings, *(text for each in attacked for text in each.warnings)])),
    )
    write_page(lambda: summary_page("defence", defence_summary(result)), html)
    return result


def _totals(first: ActivationExtractor, second: ActivationExtractor, suite: Suite) -> tuple[Tensor, int]:
    """Sums over the labelled inputs: 1, right, defended right, both; and over both, the two differences."""
    totals, seen = torch.zeros(6, dtype=torch.float64), 0
    for batch in first.batches(suite):
        p, q = (extractor.predict(batch).outputs.double().softmax(1) for extractor in (first, second))
        if first.task.classes is None or first.task.classes != second.task.classes:
            counts = " and ".join(str(extractor.task.classes or "no") for extractor in (first, second))
            raise NncovError(f"The models have {counts} classes. Give two classifiers with the same classes.")
        first.report_progress("Comparing", seen := seen + len(batch), suite.estimate)
        if batch.labels is None or not first.labels_are_usable(suite):
            continue
        right, also = ((each.argmax(1) == batch.labels) & each.isfinite().all(1) for each in (p, q))
        both = right & also
        p, q, mean = p[both], q[both], (p + q)[both] / 2
        divergence = (p.xlogy(p) + q.xlogy(q)) / 2 - mean.xlogy(mean)
        confidence = (p - q).gather(1, batch.labels[both, None]).abs()
        parts = (batch.labels >= 0, right, also, both, confidence, divergence.sum(1).clamp(min=0))
        totals += torch.stack([part.double().sum() for part in parts])
    first.reader.collect_warnings(suite)
    return totals, seen - int(totals[0])
