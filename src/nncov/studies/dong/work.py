"""What the tasks of `study correlation` do. A row has a `kind`, a `metric` and a `value`."""

import copy
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.defence_metrics import evaluate_defence
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.adversarial.results import AttackResult
from nncov.adversarial.robustness_estimates import estimate_robustness
from nncov.capture.blocks import iter_blocks
from nncov.config.attack_options import DefenceOptions, RobustnessOptions
from nncov.config.study_options import TrainOptions
from nncov.data.suite import Suite
from nncov.errors import NncovError
from nncov.io.files import write_bytes
from nncov.io.user_code import load_object
from nncov.runs.reference_fit import build_profile, fit_criteria
from nncov.studies.steps import criteria_of, opened, options_of, pool_of
from nncov.studies.tasks import Workplace
from nncov.training.trainer import train_model

Outcome = dict[str, Any]
ATTACKS = ("fgsm", "jsma", "cw")
CRITERIA = (
    *("nc:threshold=0,scaled=false", "kmnc:k=1000", "nbc", "snac", "tknc:k=2", "tknp:k=2", "lsc", "dsc"),
    *("nlc", "region"),
)
_MEANS = ("acac", "actc", "ald0", "ald2", "aldinf", "ass", "psd", "nte", "rgb", "ric")


def attacked(place: Workplace, role: str, attacks: list[str], size: int, **subject: Any) -> Outcome:
    """The strengths of an attack take the inputs in turn. The file holds the examples, with their true labels."""
    extractor, reference, suite = opened(place, subject, size)
    whole, target = reference if role == "train" else _first(suite, size), extractor
    (first, step), count = whole.shard or (0, 1), len(attacks)
    results = [
        evaluate_attacks(target, replace(whole, shard=(first + at * step, count * step)), [attack])
        for at, attack in enumerate(create_attacks(attacks, None, subject.get("bounds")))
    ]
    found = [result.examples for result in results if result.examples]
    np.savez(file := io.BytesIO(), x=np.concatenate([e.x for e in found]), y=np.concatenate([e.y for e in found]))
    write_bytes(place.file, file.getvalue())
    warnings = [] if any(len(e.y) for e in found) else ["The attack found no adversarial example."]
    return _outcome({"attack": _pooled([result.attacks[0] for result in results])}, warnings)


def _pooled(results: Sequence[AttackResult]) -> dict[str, float | None]:
    def mean(key: str, weights: list[int]) -> float | None:
        values = (r.metrics["ald"][key[3:]] if key.startswith("ald") else r.metrics[key] for r in results)
        pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None and weight]
        return sum(v * w for v, w in pairs) / sum(w for _, w in pairs) if pairs else None

    tried, won = [r.attacked for r in results], [r.successes for r in results]
    return {"mr": mean("mr", tried), **{key: mean(key, won) for key in _MEANS}, "cc": mean("cc", tried)}


def retrained(place: Workplace, examples: Path, share: float, size: int, **subject: Any) -> Outcome:
    """Few examples would vanish among the clean inputs, so they are repeated until they make up `share`."""
    _, clean, _ = opened(place, subject, size)
    count, inputs = _count(examples), clean.estimate or size
    copies = max(1, round(share / (1 - share) * inputs / count)) if count else 0
    options = {**subject, "train_limit": clean.limit, "model": copy.deepcopy(subject["model"])}
    training = TrainOptions(
        **options,
        extra=[examples] * copies or None,
        out=place.file,
        resume=True,
        device=place.device,
        progress=place.progress,
    )
    return train_model(training).to_dict()


def covered(place: Workplace, criteria: list[str], floor: float | None, **arguments: Any) -> Outcome:
    facts, values, warnings = _coverage(place, criteria, **arguments)
    named = {kind: {label.partition(":")[0]: v for label, v in own.items()} for kind, own in values.items()}
    return _outcome({"model": {**facts, "floor": floor}, **named}, warnings)


def covered_by(place: Workplace, criterion: str, **arguments: Any) -> Outcome:
    """A user's criterion, under its label. One that bears a built-in's name is marked, since that has parameters."""
    _, values, warnings = _coverage(place, [criterion], **arguments)
    taken = [spec.partition(":")[0] for spec in CRITERIA]
    named = {kind: {key + ":default" * (key in taken): v for key, v in own.items()} for kind, own in values.items()}
    return _outcome(named, warnings)


def _coverage(
    place: Workplace, specs: list[str], reference: int, size: int, **subject: Any
) -> tuple[dict[str, Any], dict[str, dict[str, float | None]], list[str]]:
    """Of the suite, and of the suite with the examples of each attack among the arguments."""
    added = {key: subject.pop(key) for key in ATTACKS if key in subject}
    (extractor, training, suite), criteria = opened(place, subject, reference), criteria_of(specs)
    suite, right, labelled = _first(suite, size), 0, 0
    with extractor.running():
        reasons = fit_criteria(extractor, build_profile(extractor, training, criteria), criteria, strict=False)
        defined = [criterion for at, criterion in enumerate(criteria) if at not in reasons]

        def values() -> dict[str, float | None]:
            return {c.label: c.value() if c in defined else None for c in criteria}

        for block in iter_blocks(extractor, suite, "Suite"):
            right += int((block.labels == block.activations.predicted.cpu()).sum())
            labelled += int((block.labels >= 0).sum())
            for criterion in defined:
                criterion.update(block.activations)
        found, states = {"coverage": values()}, [copy.deepcopy(c.state()) for c in defined if added]
        for attack, file in added.items():
            for criterion, state in zip(defined, states, strict=True):
                criterion.load_state(state)
            for block in iter_blocks(extractor, extractor.reader.open_other(file), "Examples") if _count(file) else ():
                for criterion in defined:
                    criterion.update(block.activations)
            found[f"coverage with {attack}"] = values()
        widths, warnings = extractor.widths, extractor.warnings()
    facts = {"accuracy": right / labelled if labelled else None, "layers": len(widths), "neurons": sum(widths.values())}
    return facts, found, [*warnings, *(f"{criteria[at].label} is undefined: {why}." for at, why in reasons.items())]


def estimated(place: Workplace, sizes: list[int], **subject: Any) -> Outcome:
    inputs, batches, samples, rivals = sizes
    options = {**options_of(subject), "limit": inputs, "device": place.device, "progress": place.progress}
    results = {
        norm: estimate_robustness(
            RobustnessOptions(
                model=copy.deepcopy(subject["model"]),
                test=subject["test"],
                norm=norm,
                batches=batches,
                samples_per_batch=samples,
                rivals=rivals,
                **options,
            )
        )
        for norm in ("1", "2", "inf")
    }
    values = {f"clever{norm}": result.clever.mean for norm, result in results.items()}
    bound = results["1"].lipschitz
    warnings = [f"The Lipschitz bound is undefined: {bound.reason}."] if bound.reason else []
    return _outcome({"robustness": {"lipschitz": bound.log10, **values}}, warnings)


def withstood(place: Workplace, attacks: list[str], size: int, **subject: Any) -> Outcome:
    extractor, _, suite = opened(place, {**subject, "samples": False}, 1)
    result = evaluate_attacks(extractor, _first(suite, size), create_attacks(attacks, None, subject.get("bounds")))
    return _outcome({"robustness": {"pgd": result.robust_accuracy}})


def compared(place: Workplace, defended: Path, size: int, **subject: Any) -> Outcome:
    options = {**options_of(subject), "limit": min(size, subject.get("limit", size)), "device": place.device}
    model, other = (copy.deepcopy(subject["model"]) for _ in range(2))
    defence = DefenceOptions(model=model, test=subject["test"], defended=other, defended_weights=defended, **options)
    result = evaluate_defence(defence)
    return _outcome({"defence": {key: getattr(result, key) for key in ("cav", "crr", "csr", "ccv", "cos")}})


def scored(place: Workplace, metric: str, size: int, **subject: Any) -> Outcome:
    """A user's `function(model, x, y)`, which gives a number or a dict of numbers."""
    extractor, _, suite = opened(place, subject, 1)
    with extractor.running():
        pool = pool_of(extractor, _first(suite, size))
    found = load_object(metric)(extractor.runner.model, pool.inputs, pool.labels)
    named = found if isinstance(found, Mapping) else {metric.rpartition(":")[2]: found}
    try:
        values = {str(key): math.nan if value is None else float(value) for key, value in named.items()}
    except (TypeError, ValueError) as error:
        raise NncovError(f"{metric} must return a number, or a dict of numbers. Change it.") from error
    if taken := values.keys() & {"lipschitz", "clever1", "clever2", "cleverinf", "pgd"}:
        raise NncovError(f"{metric} gives '{min(taken)}', which is a built-in metric. Give it another name.")
    return _outcome({"robustness": values})


def _first(suite: Suite, size: int) -> Suite:
    return replace(suite, limit=min(size, suite.limit or size))


def _count(examples: Path) -> int:
    with np.load(examples) as arrays:
        return len(arrays["y"])


def _outcome(values: Mapping[str, Mapping[str, Any]], warnings: Sequence[str] = ()) -> Outcome:
    rows = [{"kind": kind, "metric": key, "value": value} for kind, own in values.items() for key, value in own.items()]
    return {"rows": rows, "warnings": list(warnings)}
