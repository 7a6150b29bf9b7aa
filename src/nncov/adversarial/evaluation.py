"""`attack`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nncov.adversarial.attacks import AttackLike, create_attacks
from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.classifier import Classifier
from nncov.adversarial.ledger import AttackStats
from nncov.adversarial.originals import Originals, originals
from nncov.adversarial.results import AttackReport
from nncov.adversarial.scoring import Scorer, is_blind
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_count, format_list
from nncov.findings.folder import check_folder_unused
from nncov.findings.models import low_accuracy_advice, replay_settings
from nncov.io.files import PathLike, check_document
from nncov.models.loader import ModelLike
from nncov.reports.attacks import attack_page
from nncov.reports.pages import write_page


def attack(
    model: ModelLike,
    test: Any,
    *,
    attacks: AttackLike | Iterable[AttackLike] | None = None,
    eps: float | Sequence[float] | None = None,
    round: bool = True,
    out: PathLike | None = None,
    html: PathLike | None = None,
    **options: Any,
) -> AttackReport:
    """Attack every input that the model gets right, and give robust accuracy and the attack metrics.

    An attack is text such as 'pgd:eps=8/255', or a function (model, x, y) -> x'. Those that name no budget run at
    each of `eps`. 8-bit data stays 8-bit unless `round` is false. With `out`, the examples are stored for `replay`.

        result = nncov.attack(model, test_loader, attacks=["fgsm", "pgd"], eps=[2 / 255, 8 / 255])
        result.robust_accuracy
    """
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    chosen = create_attacks(attacks, eps, options.get("bounds"))
    if out is not None:
        check_folder_unused(Path(out))
    if html is not None:
        check_document(html)
    result = evaluate_attacks(extractor, extractor.reader.open(test), chosen, round)
    if out is not None:
        result._save(Path(out))
    write_page(lambda: attack_page(result), html, out)
    return result


def evaluate_attacks(
    extractor: ActivationExtractor, suite: Suite, attacks: Sequence[Attack], rounding: bool = True
) -> AttackReport:
    scorers = [Scorer(each) for each in attacks]
    ledger, labelled = AttackStats(extractor.options.samples), False
    with originals(extractor, suite, "Attacking") as (model, chunks):
        if model.classes is None:
            raise NncovError(
                f"Attacks need a classifier, and {extractor.runner.model.name} has no classes. Try 'nncov fuzz'."
            )
        for chunk in chunks:
            if not ledger.inputs and any(each.needs_gradients for each in attacks):
                model.check_gradients(chunk.x[:2])
            scale = _scale(chunk.scale, rounding)
            labelled |= chunk.batch.labels is not None and extractor.labels_are_usable(suite)
            _attack_chunk(model, chunk, scale, suite, scorers, ledger)
    results = tuple(scorer.result(ledger.inputs, ledger.correct) for scorer in scorers)
    useless = 0 < ledger.correct == ledger.undecided
    findings, inputs = ledger.findings()
    budgets: dict[str, list[float]] = {}
    for ball in filter(None, (each.ball for each in attacks)):
        budgets.setdefault(ball.norm, []).append(ball.radius)
    budgets |= {"2": []} if any(each.ball is None for each in attacks) else {}
    return AttackReport(
        inputs=ledger.inputs,
        correct=ledger.correct,
        robust_correct=None if useless else ledger.correct - ledger.broken - ledger.undecided,
        attacks=results,
        curves={} if useless else {norm: ledger.curve(norm, radii) for norm, radii in budgets.items()},
        classes=model.classes,
        class_names=extractor.reader.class_names,
        settings={
            **replay_settings(extractor, chunk.batch),
            "sources": suite.names,
            "colour_axis": model.colour_axis,
            "rounded": scale.step is not None,
            "logits": f"the input of the final {model.ending}" if model.ending else "the model's output",
            "seed": extractor.options.seed,
        },
        warnings=(*extractor.warnings(), *_warnings(ledger, attacks, scale, labelled)),
        findings=findings,
        examples=inputs,
    )


def _scale(scale: InputRange, rounding: bool) -> InputRange:
    """Unrounded examples are stored as float32, and so are those of half-precision data."""
    narrow = scale.dtype in (torch.float16, torch.bfloat16)
    wide = scale.dtype if scale.dtype == torch.float64 else torch.float32
    return replace(scale, dtype=wide, step=None) if narrow or not rounding else scale


def _attack_chunk(
    model: Classifier, chunk: Originals, scale: InputRange, suite: Suite, scorers: list[Scorer], ledger: AttackStats
) -> None:
    extractor, x = model.extractor, chunk.x
    if any(scorer.attack.needs_gradients for scorer in scorers):
        logits, (gradient,) = model.gradients(x, lambda z, _: z.topk(2).values.diff())
        blind = is_blind(gradient)
    else:
        logits, blind = model.logits(x), torch.zeros(len(x), dtype=torch.bool, device=x.device)
    labels = extractor.expected(chunk.batch, logits.cpu(), suite).to(x.device)
    right = ((logits.argmax(1) == labels) & ~logits.isnan().any(1)).nonzero()[:, 0]
    goal = AttackGoal(labels, None, scale, chunk.batch.indices.to(x.device), extractor.options.seed).take(right)
    made = [scorer.run(model, x[right], logits[right], goal, blind[right]) for scorer in scorers]
    ledger.add(chunk, scale, right.cpu(), logits[right].cpu(), blind[right].cpu(), made)


def _warnings(ledger: AttackStats, attacks: Sequence[Attack], scale: InputRange, labelled: bool) -> Iterator[str]:
    if not labelled:
        yield "There are no labels, so the model's own predictions count as right."
    if ledger.correct < ledger.inputs / 4:
        yield f"The model gets only {ledger.correct:,} of {format_count(ledger.inputs, 'input')} right. {low_accuracy_advice()}"
    if ledger.undecided:
        yield (
            f"The gradient is zero at {format_count(ledger.undecided, 'unbroken input')}, so gradient attacks say nothing "
            "there. They are not counted as robust. Try 'nncov fuzz', or an attack of your own."
        )
    exact = {each.params["exact"] for each in attacks if "exact" in each.params}
    if ledger.sure and exact == {False}:
        yield (
            f"The model is so sure of {format_count(ledger.sure, 'unbroken input')} that rounding bends the cross-entropy's "
            "gradient, here as in other tools. Add exact=true to the attack for a stronger one."
        )
    step = scale.step or 0
    if tiny := [each.label for each in attacks if each.ball and 0 < each.ball.radius < step * (1 - 1e-6)]:
        yield f"The budget of {format_list(tiny)} is below one step of the data, so nothing changed. Use --no-round."
    if huge := [
        each.label for each in attacks if each.ball and each.ball.norm == "inf" and each.ball.radius >= scale.span
    ]:
        yield f"The budget of {format_list(huge)} spans the whole input range. Budgets are in input units, as in 8/255."
    if ledger.left_out:
        yield f"{format_count(ledger.left_out, 'example')} counted but not stored, past the limit of 2 GiB."
