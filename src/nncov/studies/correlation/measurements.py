"""Holds the functions that the jobs of the correlation study run. Each row has a `kind`, a `metric` and a `value`."""

import copy
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.defence_metrics import evaluate_defence
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.adversarial.results import AttackResult
from nncov.adversarial.robustness_estimates import estimate_robustness
from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import DefenceOptions, RobustnessOptions
from nncov.criteria.base import Criterion
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning
from nncov.io.files import write_bytes
from nncov.io.user_code import load_object
from nncov.runs.reference_fit import build_profile, fit_criteria
from nncov.studies.common.jobs import JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import (
    count_failures,
    limit_suite,
    load_criteria,
    load_setup,
    model_options,
    read_into_memory,
    train_and_save,
)
from nncov.studies.common.suite_scorer import undefined_criterion_warning
from nncov.tasks.base import NO_LABEL

ATTACKS = ("fgsm", "jsma", "cw")
CRITERIA = (
    "nc:threshold=0,scaled=false",
    "kmnc:k=1000",
    "nbc",
    "snac",
    "tknc:k=2",
    "tknp:k=2",
    "lsc",
    "dsc",
    "nlc",
    "region",
)
_ATTACK_METRICS = ("mr", "acac", "actc", "ald0", "ald2", "aldinf", "ass", "psd", "nte", "rgb", "ric", "cc")
# These two are means over the attacked inputs. The other attack metrics are means over the successes.
_METRICS_OF_ALL_ATTEMPTS = ("mr", "cc")
_DEFENCE_METRICS = ("cav", "crr", "csr", "ccv", "cos")
_ROBUSTNESS_METRICS = ("lipschitz", "clever1", "clever2", "cleverinf", "pgd")

ValuesByKind = dict[str, dict[str, Any]]
"""Values by the `kind` and then the `metric` of their rows."""


def make_examples(context: JobContext) -> JobResult:
    """Attack the model, and save the examples with their true labels. The strengths take the inputs in turn."""
    settings = context.settings
    extractor, reference, test = load_setup(context, settings["size"])
    suite = reference if settings["role"] == "train" else limit_suite(test, settings["size"])
    shard_index, shard_count = suite.shard or (0, 1)
    attacks = create_attacks(settings["attacks"], None, context.setup.get("bounds"))
    reports = []
    for number, attack in enumerate(attacks):
        shard = (shard_index + number * shard_count, len(attacks) * shard_count)
        reports.append(evaluate_attacks(extractor, replace(suite, shard=shard), [attack]))

    examples = [report.examples for report in reports if report.examples]
    labels = np.concatenate([part.y for part in examples])
    archive = io.BytesIO()
    np.savez(archive, x=np.concatenate([part.x for part in examples]), y=labels)
    write_bytes(context.output_path, archive.getvalue())
    warnings = []
    if not len(labels):
        warnings.append(ResultWarning("no-adversarial-examples", "The attack found no adversarial example."))
    results = [report.attacks[0] for report in reports]
    return _to_result({"attack": {name: _pool_metric(results, name) for name in _ATTACK_METRICS}}, warnings)


def _pool_metric(results: Sequence[AttackResult], name: str) -> float | None:
    """Average an attack metric over the strengths of the attack, weighting each by its number of inputs."""
    weighted_values = []
    for result in results:
        value = result.metrics["ald"][name.removeprefix("ald")] if name.startswith("ald") else result.metrics[name]
        weight = result.attacked if name in _METRICS_OF_ALL_ATTEMPTS else result.successes
        if value is not None and weight:
            weighted_values.append((value, weight))
    if not weighted_values:
        return None
    total_weight = sum(weight for _, weight in weighted_values)
    return float(sum(value * weight for value, weight in weighted_values) / total_weight)


def retrain(context: JobContext) -> JobResult:
    """Train on clean inputs and adversarial examples.

    A few examples would vanish among the clean inputs, so they are repeated until they make up the plan's share.
    """
    settings = context.settings
    clean = load_setup(context, settings["size"]).reference
    example_count = _count_examples(settings["examples"])
    extra = None
    if example_count:
        clean_count = clean.estimate or settings["size"]
        share = settings["share"]
        copies = max(1, round(share / (1 - share) * clean_count / example_count))
        extra = [settings["examples"]] * copies
    return train_and_save(context, model=copy.deepcopy(context.setup["model"]), train_limit=clean.limit, extra=extra)


@dataclass(frozen=True)
class _CoverageMeasurement:
    model_values: dict[str, Any]
    """The model's accuracy and size."""
    coverage: ValuesByKind
    """Each criterion's value, by its label, on the suite and on the suite with each attack's examples."""
    warnings: list[ResultWarning]


def measure_coverage(context: JobContext) -> JobResult:
    """Measure the study's own criteria, under their plain names, with the model's accuracy and size."""
    measurement = _measure_criteria(context, context.settings["criteria"])
    values = {"model": {**measurement.model_values, "floor": context.settings["floor"]}}
    for kind, by_label in measurement.coverage.items():
        values[kind] = {label.partition(":")[0]: value for label, value in by_label.items()}
    return _to_result(values, measurement.warnings)


def measure_extra_criterion(context: JobContext) -> JobResult:
    """Measure a criterion that the user added, under its label.

    The study's own criteria appear without their parameters, so the same name without parameters gets ":default".
    """
    measurement = _measure_criteria(context, [context.settings["criterion"]])
    taken_names = [spec.partition(":")[0] for spec in CRITERIA]
    values = {
        kind: {f"{label}:default" if label in taken_names else label: value for label, value in by_label.items()}
        for kind, by_label in measurement.coverage.items()
    }
    return _to_result(values, measurement.warnings)


def _measure_criteria(context: JobContext, specs: Sequence[str]) -> _CoverageMeasurement:
    """Measure the suite, and then the suite with the examples of each attack that the job depends on."""
    settings = context.settings
    example_files = {attack: settings[attack] for attack in ATTACKS if attack in settings}
    extractor, reference, test = load_setup(context, settings["reference"])
    criteria = load_criteria(specs)
    with extractor.running():
        reasons = fit_criteria(extractor, build_profile(extractor, reference, criteria), criteria, strict=False)
        fitted = [criterion for index, criterion in enumerate(criteria) if index not in reasons]

        def read_values() -> dict[str, float | None]:
            return {criterion.label: criterion.value() if criterion in fitted else None for criterion in criteria}

        accuracy = _update_criteria(extractor, fitted, limit_suite(test, settings["size"]), "Suite")
        coverage = {"coverage": read_values()}
        suite_states = [copy.deepcopy(criterion.state()) for criterion in fitted] if example_files else []
        for attack, path in example_files.items():
            for criterion, state in zip(fitted, suite_states, strict=True):
                criterion.load_state(state)
            if _count_examples(path):
                _update_criteria(extractor, fitted, extractor.reader.open_other(path), "Examples")
            coverage[f"coverage with {attack}"] = read_values()
        warnings = extractor.warnings()
    warnings += [undefined_criterion_warning(criteria[index].label, reason) for index, reason in reasons.items()]
    model_values = {"accuracy": accuracy, "layers": len(extractor.widths), "neurons": sum(extractor.widths.values())}
    return _CoverageMeasurement(model_values, coverage, warnings)


def _update_criteria(
    extractor: ActivationExtractor, criteria: Sequence[Criterion], suite: Suite, stage: str
) -> float | None:
    """Update the criteria with a suite, and return the model's accuracy on it."""
    labelled = 0
    failures = 0
    for block in iter_blocks(extractor, suite, stage):
        labelled += int((block.labels != NO_LABEL).sum())
        failures += count_failures(extractor.task, block)
        for criterion in criteria:
            criterion.update(block.activations)
    return (labelled - failures) / labelled if labelled else None


def measure_robustness(context: JobContext) -> JobResult:
    """Compute the Lipschitz bound, and CLEVER in three norms."""
    setup = context.setup
    inputs, batches, samples, rivals = context.settings["sizes"]
    options = {**model_options(setup), "limit": inputs, "device": context.device, "progress": context.progress}
    options |= {"batches": batches, "samples_per_batch": samples, "rivals": rivals}
    results = {}
    for norm in ("1", "2", "inf"):
        model = copy.deepcopy(setup["model"])
        results[norm] = estimate_robustness(RobustnessOptions(model=model, test=setup["test"], norm=norm, **options))
    bound = results["1"].lipschitz
    values = {"lipschitz": bound.log10, **{f"clever{norm}": result.clever.mean for norm, result in results.items()}}
    warnings = []
    if bound.reason:
        warnings.append(ResultWarning("lipschitz-undefined", f"The Lipschitz bound is undefined: {bound.reason}."))
    return _to_result({"robustness": values}, warnings)


def measure_pgd(context: JobContext) -> JobResult:
    """Measure the model's robust accuracy under PGD."""
    extractor, _, test = load_setup(context, samples=False)
    attacks = create_attacks(context.settings["attacks"], None, context.setup.get("bounds"))
    report = evaluate_attacks(extractor, limit_suite(test, context.settings["size"]), attacks)
    return _to_result({"robustness": {"pgd": report.robust_accuracy}})


def measure_defence(context: JobContext) -> JobResult:
    """Compute the defence metrics of a retrained model against its base model."""
    setup = context.setup
    size = context.settings["size"]
    keywords = {**model_options(setup), "limit": min(size, setup.get("limit", size)), "device": context.device}
    options = DefenceOptions(
        model=copy.deepcopy(setup["model"]),
        test=setup["test"],
        defended=copy.deepcopy(setup["model"]),
        defended_weights=context.settings["defended"],
        **keywords,
    )
    result = evaluate_defence(options)
    return _to_result({"defence": {name: getattr(result, name) for name in _DEFENCE_METRICS}})


def measure_user_metric(context: JobContext) -> JobResult:
    """Call a user's `function(model, x, y)`, which returns a number or a dict of numbers."""
    spec = context.settings["metric"]
    extractor, _, test = load_setup(context)
    with extractor.running():
        data = read_into_memory(extractor, limit_suite(test, context.settings["size"]))
    returned = load_object(spec)(extractor.runner.model, data.inputs, data.labels)
    by_name = returned if isinstance(returned, Mapping) else {spec.rpartition(":")[2]: returned}
    try:
        values = {str(name): math.nan if value is None else float(value) for name, value in by_name.items()}
    except (TypeError, ValueError) as error:
        raise NncovError(f"{spec} must return a number, or a dict of numbers. Change it.") from error
    taken_names = values.keys() & _ROBUSTNESS_METRICS
    if taken_names:
        raise NncovError(f"{spec} gives '{min(taken_names)}', which is a built-in metric. Give it another name.")
    return _to_result({"robustness": values})


def _count_examples(path: Path) -> int:
    with np.load(path) as arrays:
        return len(arrays["y"])


def _to_result(values: ValuesByKind, warnings: Iterable[str] = ()) -> JobResult:
    rows = [
        {"kind": kind, "metric": metric, "value": value}
        for kind, by_metric in values.items()
        for metric, value in by_metric.items()
    ]
    return rows_result(rows, warnings)


MAKE_EXAMPLES = JobKind("attacked", make_examples, ".npz")
RETRAIN = JobKind("retrained", retrain, ".safetensors")
MEASURE_COVERAGE = JobKind("covered", measure_coverage)
MEASURE_EXTRA_CRITERION = JobKind("covered_by", measure_extra_criterion)
MEASURE_ROBUSTNESS = JobKind("estimated", measure_robustness)
MEASURE_PGD = JobKind("withstood", measure_pgd)
MEASURE_DEFENCE = JobKind("compared", measure_defence)
MEASURE_USER_METRIC = JobKind("scored", measure_user_metric)
