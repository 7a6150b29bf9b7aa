"""Runs attacks over a suite, and judges what they propose on exactly the inputs that would be stored."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.attacks.auto import Auto
from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.gradients import (
    GradientSetup,
    NoGradientsError,
    compute_gradients,
    compute_logits,
    require_gradients,
    to_input_units,
)
from nncov.adversarial.inputs import CleanChunk, open_clean_inputs
from nncov.adversarial.norms import NORM_ORDERS, project_to_valid, row_norms
from nncov.adversarial.results import AttackReport
from nncov.adversarial.stats import AdversarialExamples, AttackStats, CorrectInputs, ExampleStore, WorstCaseStats
from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import AttackOptions
from nncov.data.image_ops import from_channels_first, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning, command, format_count, format_list, option
from nncov.findings.folder import MAX_BYTES, check_folder_unused, write_folder
from nncov.findings.models import low_accuracy_advice, replay_settings
from nncov.models.runner import ModelRunner
from nncov.tasks.classification import Classification

# Below this clean accuracy, the model is probably being fed wrongly.
_LOW_ACCURACY = 0.25


def attack_model(options: AttackOptions) -> AttackReport:
    """Do the work of `nncov.attack`, and write the findings folder if one is asked for."""
    extractor = ActivationExtractor(options.model, options)
    attacks = create_attacks(options.attacks, options.eps, options.bounds)
    if options.out is not None:
        check_folder_unused(Path(options.out))
    report = evaluate_attacks(extractor, extractor.reader.open(options.test), attacks, options.round)
    report = replace(report, quick_look=not options.attacks)
    if options.out is not None:
        manifest = {**report.to_dict(), "class_names": report.class_names, "findings": report.findings}
        del manifest["format"]  # The folder has a format number of its own.
        write_folder(Path(options.out), "attack", manifest, report.examples)
    return report


def evaluate_attacks(
    extractor: ActivationExtractor, suite: Suite, attacks: Sequence[Attack], rounding: bool = True
) -> AttackReport:
    """Run every attack on each input that the model gets right. With `rounding`, 8-bit data stays 8-bit."""
    model_name = extractor.runner.model.name
    attack_stats: list[AttackStats] = []
    worst_case = WorstCaseStats(attacks)
    store = ExampleStore(keep_inputs=extractor.options.samples)
    has_labels = False
    with open_clean_inputs(extractor, suite, "Attacking") as (setup, chunks):
        task = extractor.task
        if not isinstance(task, Classification) or task.classes is None:
            raise NncovError(f"Attacks need a classifier, and {model_name} has no classes. Try {command('fuzz')}.")
        for chunk in chunks:
            if not attack_stats:
                attack_stats = [AttackStats(attack) for attack in _fit_to_model(attacks, setup, chunk.x, model_name)]
            needs_gradients = any(stats.attack.needs_gradients for stats in attack_stats)
            if chunk.batch.labels is not None and extractor.labels_are_usable(suite):
                has_labels = True
            input_range = _choose_example_range(chunk.input_range, rounding)
            logits, has_zero_gradient = _run_clean_inputs(setup, chunk.x, needs_gradients)
            labels = extractor.expected(chunk.batch, logits.cpu(), suite).to(logits.device)
            indices = chunk.batch.indices.to(logits.device)
            goal = AttackGoal(task, labels, None, input_range, indices, extractor.options.seed)
            correct = _select_correct(chunk, logits, goal, has_zero_gradient)
            examples_by_attack = {}
            for attack_index, stats in enumerate(attack_stats):
                examples = _run_attack(extractor.runner, setup, correct, stats)
                if examples is not None:
                    examples_by_attack[attack_index] = examples
            worst_case.update(correct, examples_by_attack)
            store.update(correct, examples_by_attack)

    findings, finding_inputs = store.findings()
    return AttackReport(
        inputs=worst_case.inputs,
        correct=worst_case.correct,
        robust_correct=worst_case.robust_correct,
        attacks=tuple(stats.result(worst_case.inputs, worst_case.correct) for stats in attack_stats),
        curves=_make_curves(worst_case, attacks),
        classes=task.classes,
        class_names=extractor.reader.class_names,
        settings={
            **replay_settings(extractor, chunk.batch),
            "sources": suite.names,
            "colour_axis": setup.channel_axis,
            "rounded": input_range.step is not None,
            "logits": _describe_logits(setup),
            "seed": extractor.options.seed,
        },
        assumptions=tuple(extractor.assumptions()),
        warnings=(
            *extractor.warnings(),
            *_model_warnings(worst_case, attacks, has_labels),
            *_auto_warnings(attack_stats, model_name),
            *_score_warnings(attack_stats),
            *_budget_warnings(attacks, input_range),
            *_storage_warnings(store),
        ),
        findings=findings,
        examples=finding_inputs,
    )


def _fit_to_model(attacks: Sequence[Attack], setup: GradientSetup, x: Tensor, model_name: str) -> Sequence[Attack]:
    """Return the attacks to run. Without gradients, `auto` keeps only Square, and a gradient attack is an error."""
    if any(attack.needs_gradients for attack in attacks):
        try:
            require_gradients(setup, x, model_name)
        except NoGradientsError:
            attacks = [attack.without_gradients() if isinstance(attack, Auto) else attack for attack in attacks]
            if any(attack.needs_gradients for attack in attacks):
                raise
    return attacks


def _choose_example_range(data_range: InputRange, rounding: bool) -> InputRange:
    """Return the values that examples may take. Unrounded ones, and those of half-precision data, are plain floats."""
    if rounding and data_range.dtype not in (torch.float16, torch.bfloat16):
        return data_range
    dtype = torch.float64 if data_range.dtype == torch.float64 else torch.float32
    return replace(data_range, dtype=dtype, step=None)


def _run_clean_inputs(setup: GradientSetup, x: Tensor, needs_gradients: bool) -> tuple[Tensor, Tensor]:
    """Return the logits, and whether each input's gradient is zero, so that gradient attacks cannot move it."""
    if not needs_gradients:
        return compute_logits(setup.logits_of, x, setup.batch_size), x.new_zeros(len(x), dtype=torch.bool)

    def top_two_gap(logits: Tensor, rows: slice) -> Tensor:
        return logits.topk(2).values.diff()

    logits, (gradient,) = compute_gradients(setup.logits_of, x, [top_two_gap], setup.batch_size)
    return logits, (gradient.flatten(1) == 0).all(1)


def _select_correct(chunk: CleanChunk, logits: Tensor, goal: AttackGoal, has_zero_gradient: Tensor) -> CorrectInputs:
    failed = goal.task.failed(goal.task.predict(logits), goal.labels)
    rows = (~failed).nonzero()[:, 0]
    return CorrectInputs(chunk.batch, rows.cpu(), chunk.x[rows], logits[rows], goal.take(rows), has_zero_gradient[rows])


def _run_attack(
    runner: ModelRunner, setup: GradientSetup, correct: CorrectInputs, stats: AttackStats
) -> AdversarialExamples | None:
    """Run the attack of `stats` and count its outcomes. Return its examples, or None if it had nothing to attack."""
    attack = stats.attack
    goal = attack.choose_targets(correct.goal, correct.logits)
    rows = torch.arange(len(correct.x), device=correct.x.device)
    if goal.targets is not None:
        rows = rows[goal.targets != goal.labels]
    if not len(rows):
        return None
    x = correct.x[rows]
    goal = goal.take(rows)

    start = time.perf_counter()
    stage_positions = None
    if isinstance(attack, Auto):
        proposed, stage_positions = attack.search_in_stages(setup.logits_of, x, goal, setup.batch_size)
    else:
        proposed = attack.propose(setup.logits_of, x, goal, setup.batch_size)
    proposed = project_to_valid(proposed, x, goal.input_range, attack.ball)
    stored = goal.input_range.to_valid_input(from_channels_first(proposed, setup.channel_axis).cpu()).contiguous()
    seconds = time.perf_counter() - start

    # The verdict is on what would be stored, so that a finding fails again when it is replayed.
    adversarial = to_input_units(runner, to_channels_first(stored, setup.channel_axis))
    logits = compute_logits(setup.logits_of, adversarial, setup.batch_size)
    predictions = goal.task.predict(logits)
    broken = goal.task.failed(predictions, goal.labels)
    succeeded = goal.is_reached(logits)
    stats.update(succeeded, broken, correct.has_zero_gradient[rows], seconds)
    if attack.searches_without_gradients:
        is_changed = (adversarial != x).flatten(1).any(1)
        stats.unresponsive += int((is_changed & (logits == correct.logits[rows]).all(1)).sum())
    if stage_positions is not None:
        # A success that was too narrow to end the search is the first stage's best try.
        stats.count_stages(stage_positions[succeeded].clamp(min=0))
    if succeeded.any():
        stats.metrics.update(setup, x[succeeded], adversarial[succeeded], logits[succeeded], goal.take(succeeded))

    perturbations = (adversarial - x)[broken].cpu()
    return AdversarialExamples(
        rows=rows[broken].cpu(),
        inputs=stored[broken.cpu()],
        predictions=predictions[broken].cpu(),
        confidences=logits[broken].cpu().softmax(1).amax(1),
        distances={norm: row_norms(perturbations, order).float() for norm, order in NORM_ORDERS.items()},
    )


def _make_curves(worst_case: WorstCaseStats, attacks: Sequence[Attack]) -> dict[str, dict[str, list[float]]]:
    """Return the worst-case accuracy against the budget, for each norm that an attack used."""
    if worst_case.robust_correct is None:
        return {}
    budgets: dict[str, list[float]] = {}
    for attack in attacks:
        if attack.ball is not None:
            budgets.setdefault(attack.ball.norm, []).append(attack.ball.radius)
    if any(attack.ball is None for attack in attacks):
        budgets["2"] = []  # An attack without a budget gives examples at all distances.
    return {norm: worst_case.accuracy_curve(norm, radii) for norm, radii in budgets.items()}


def _describe_logits(setup: GradientSetup) -> str:
    if setup.final_activation:
        return f"the input of the final {setup.final_activation}"
    return "the model's output"


def _model_warnings(worst_case: WorstCaseStats, attacks: Sequence[Attack], has_labels: bool) -> Iterator[ResultWarning]:
    """Warn of what makes the robust accuracy of this model, on this data, mislead."""
    if not has_labels:
        yield ResultWarning("no-labels", "There are no labels, so the model's own predictions count as right.")
    if worst_case.correct < _LOW_ACCURACY * worst_case.inputs:
        inputs = format_count(worst_case.inputs, "input")
        message = f"The model gets only {worst_case.correct:,} of {inputs} right. {low_accuracy_advice()}"
        yield ResultWarning("low-accuracy", message)
    if worst_case.undecided:
        yield ResultWarning(
            "zero-gradient",
            f"The gradient is zero at {format_count(worst_case.undecided, 'unbroken input')}, so gradient attacks say "
            f"nothing there. They are not counted as robust. Try {option('attacks', 'auto')}, or {command('fuzz')}.",
        )
    exact_settings = {attack.params["exact"] for attack in attacks if "exact" in attack.params}
    if worst_case.saturated and exact_settings == {False}:
        yield ResultWarning(
            "saturated-loss",
            f"The model is so sure of {format_count(worst_case.saturated, 'unbroken input')} that rounding distorts "
            "the cross-entropy's gradient, here as in other tools. Add exact=true to the attack for a stronger one.",
        )


def _auto_warnings(attack_stats: Sequence[AttackStats], model_name: str) -> Iterator[ResultWarning]:
    """Warn where the model's gradients were missing, or led `auto` astray."""
    auto_stats = [stats for stats in attack_stats if isinstance(stats.attack, Auto)]
    if any(not stats.attack.needs_gradients for stats in auto_stats):
        yield ResultWarning(
            "square-only",
            f"{model_name} has no gradients, so auto ran only square, which usually breaks fewer inputs than the "
            "gradient attacks do. Attack the model's float PyTorch version too, if you have it.",
        )
        return
    missed = [
        f"{stats.stage_successes['square']:,} in {stats.attack.label}"
        for stats in auto_stats
        if stats.stage_successes["square"]
    ]
    if missed:
        yield ResultWarning(
            "misleading-gradients",
            f"Square, which uses no gradients, broke inputs that both gradient attacks left: {format_list(missed)}. "
            f"The gradients of {model_name} mislead there. If that is more than a few inputs, do not trust gradient "
            "attacks on this model, and expect its true robust accuracy to be lower still.",
        )


def _score_warnings(attack_stats: Sequence[AttackStats]) -> Iterator[ResultWarning]:
    if unresponsive := max(stats.unresponsive for stats in attack_stats):
        yield ResultWarning(
            "constant-scores",
            f"The model's scores did not respond to the attack at {format_count(unresponsive, 'unbroken input')}, so "
            "the search had nothing to follow, and the robust accuracy may be far too high. If the model returns "
            "labels or rounded probabilities, give one that returns logits.",
        )


def _budget_warnings(attacks: Sequence[Attack], input_range: InputRange) -> Iterator[ResultWarning]:
    """Warn of budgets that are probably in the wrong units."""
    smallest_change = (input_range.step or 0) * (1 - 1e-6)
    too_small = []
    too_large = []
    for attack in attacks:
        if attack.ball is None:
            continue
        if 0 < attack.ball.radius < smallest_change:
            too_small.append(attack.label)
        if attack.ball.norm == "inf" and attack.ball.radius >= input_range.span:
            too_large.append(attack.label)
    if too_small:
        yield ResultWarning(
            "budget-too-small",
            f"The budget of {format_list(too_small)} is below one step of the data, so nothing changed. "
            f"Use {option('round', False)}.",
        )
    if too_large:
        yield ResultWarning(
            "budget-too-large",
            f"The budget of {format_list(too_large)} spans the whole input range. "
            "Budgets are in input units, as in 8/255.",
        )


def _storage_warnings(store: ExampleStore) -> Iterator[ResultWarning]:
    if store.left_out:
        yield ResultWarning(
            "examples-not-stored",
            f"The limit of {MAX_BYTES // 2**30} GiB left {format_count(store.left_out, 'example')} counted but not "
            f"stored. Attack fewer inputs at a time, with {option('limit')}.",
        )
