"""`defence`: what a defence does to a model's answers on clean inputs."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nncov.adversarial.evaluation import evaluate_attacks
from nncov.adversarial.attacks import AttackLike, create_attacks
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError, format_count, format_list
from nncov.io.files import PathLike, check_document
from nncov.adversarial.results import DefenceResult
from nncov.findings.subject import Subject
from nncov.models.loader import ModelLike
from nncov.reports.attacks import defence_summary
from nncov.reports.pages import outline_page, write_page
from nncov.runs.instrument import Instrument
from nncov.config.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
    **options: "Unpack[Options]",
) -> DefenceResult:
    """The five defence metrics of `defended` against `model`, on labelled clean inputs.

    None of them measures robustness. With `attacks` or `eps`, both models are also attacked afresh.
    """
    if defended is None and (defended_weights is None or not isinstance(model, str)):
        raise UsageError("Give the defended model: --defended SPEC, or just --defended-weights for the same --model.")
    if html is not None:
        check_document(html)
    instrument = Instrument(model, {**options, "samples": False}, pictures=False)
    chosen = create_attacks(attacks, eps, options.get("bounds")) if attacks or eps else []
    first = Subject(instrument)
    second, suite = first.companion(model if defended is None else defended, defended_weights), instrument.open(test)
    with first.running(), second.running():
        totals, unlabelled = _totals(first, second, suite)
    if not (inputs := int(totals[0])):
        raise NncovError(f"The defence metrics need labelled inputs, and {format_list(suite.names)} has none. Give labels.")
    right, defended_right, both = (int(total) for total in totals[1:4])
    warnings = [*first.warnings(), *second.warnings()]
    warnings += [f"{format_count(unlabelled, 'input')} without a label left out."] * bool(unlabelled)
    attacked = [evaluate_attacks(subject, instrument.open(test), chosen, round) for subject in (first, second) if chosen]
    result = DefenceResult(
        models=(first.name, second.name),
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
    write_page(lambda: outline_page("defence", defence_summary(result)), html)
    return result


def _totals(first: Subject, second: Subject, suite: Suite) -> tuple[Tensor, int]:
    """Sums over the labelled inputs: 1, right, defended right, both; and over both, the two differences."""
    totals, seen = torch.zeros(6, dtype=torch.float64), 0
    for batch in first.instrument.start(suite):
        p, q = (subject.answer(batch).outputs.double().softmax(1) for subject in (first, second))
        if first.classes is None or first.classes != second.classes:
            counts = " and ".join(str(subject.classes or "no") for subject in (first, second))
            raise NncovError(f"The models have {counts} classes. Give two classifiers with the same classes.")
        first.instrument.report("Comparing", seen := seen + len(batch), suite.estimate)
        if batch.labels is None or not first.instrument.labels_hold(suite):
            continue
        right, also = ((each.argmax(1) == batch.labels) & each.isfinite().all(1) for each in (p, q))
        both = right & also
        p, q, mean = p[both], q[both], (p + q)[both] / 2
        divergence = (p.xlogy(p) + q.xlogy(q)) / 2 - mean.xlogy(mean)
        confidence = (p - q).gather(1, batch.labels[both, None]).abs()
        parts = (batch.labels >= 0, right, also, both, confidence, divergence.sum(1).clamp(min=0))
        totals += torch.stack([part.double().sum() for part in parts])
    first.instrument.note_warnings(suite)
    return totals, seen - int(totals[0])
