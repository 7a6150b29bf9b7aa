"""Runs an audit: each input passes through the model once, and then many suites of those inputs are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from nncov.capture.extractor import ActivationExtractor
from nncov.config.study_options import MIN_AUDIT_SIZE, AuditOptions
from nncov.criteria.base import Criterion
from nncov.data.batch import Batch, index_range
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning, UsageError, command, format_count, format_list, option
from nncov.findings.models import low_accuracy_advice
from nncov.io.files import write_text
from nncov.reports.pages import write_page
from nncov.reports.text import format_json
from nncov.runs.reference_fit import choose_criteria, fit_criteria, reference_for
from nncov.selection.priority import apfd, random_range
from nncov.studies.audit import verdicts
from nncov.studies.audit.activation_cache import ActivationCache
from nncov.studies.audit.result import Audit
from nncov.studies.audit.suite_sampler import SuiteSampler, describe_suite
from nncov.studies.audit.verdicts import Entry, FailureCorrelator
from nncov.studies.common.model_setup import require_fits_in_memory, resize_for_model
from nncov.studies.common.presentation import check_folder
from nncov.studies.common.suite_scorer import undefined_criterion_warning

MAX_DEFAULT_SIZE = 500
MIN_FAILURES = 10
PADDING_REPEATS = 10
# Suites overlap too much to differ unless the data is this many times their size.
MIN_DATA_TO_SUITE_RATIO = 4
# A model that fails more often than this has probably been given the wrong labels or preprocessing.
SUSPICIOUS_FAILURE_RATE = 0.75


@dataclass(frozen=True)
class _CriterionEvidence:
    """This is what the audit has measured of one criterion."""

    criterion: Criterion
    values: np.ndarray
    """Its value on each suite."""
    padding_gains: Mapping[str, Sequence[float]]
    """For each kind of padding, what that added to half a suite in each repeat."""
    apfd: float | None


def run_audit(options: AuditOptions) -> Audit:
    """Audit the criteria on one model, and write the report and the tables if there is a folder for them."""
    criteria = _choose_criteria(options)
    if options.out is not None:
        check_folder(Path(options.out), "audit")
    audit = _audit_criteria(criteria, options)
    if options.out is not None:
        audit._presentation.write(Path(options.out), "audit")
        write_text(Path(options.out, "audit.json"), format_json(audit.to_dict()))
        write_page(audit._page, None, options.out)
    return audit


def _choose_criteria(options: AuditOptions) -> list[Criterion]:
    by_label = {criterion.label: criterion for criterion in choose_criteria(options.criteria, options.has_reference)}
    for label, criterion in by_label.items():
        if criterion.needs_originals:
            raise UsageError(f"{label} needs given pairs, which drawn suites lack. Leave out pairs=given.")
    return list(by_label.values())


def _audit_criteria(criteria: Sequence[Criterion], options: AuditOptions) -> Audit:
    extractor = ActivationExtractor(options.model, options)
    test = extractor.reader.open(options.test)
    rng = np.random.default_rng(options.seed)
    with reference_for(extractor, options.train, options.profile, criteria) as get_profile, extractor.running():
        batches = _read_labelled_inputs(extractor, test)
        _choose_size(sum(map(len, batches)), options.size)  # Too few inputs should not wait for the reference.
        profile = get_profile()
        reasons = {}
        if profile is not None:
            reasons = fit_criteria(extractor, profile, criteria, strict=options.criteria is not None)
        fitted = [criterion for index, criterion in enumerate(criteria) if index not in reasons]
        cache = ActivationCache(extractor, fitted)
        cache.add(test, "Suite", iter(batches))
        _, first_occurrences = np.unique(cache.columns["hash"], return_index=True)
        real_rows = np.sort(first_occurrences)
        size = _choose_size(len(real_rows), options.size)
        if not extractor.labels_are_usable(test):
            raise _missing_labels_error(test)
        failed = cache.columns["failed"][real_rows]
        _require_enough_failures(failed)
        criterion_apfds, control_apfd = _measure_apfd(cache, real_rows, size, rng)
        warnings = extractor.warnings()  # Later warnings would be about the junk, not about the user's data.
        sampler = SuiteSampler(extractor, cache, batches, real_rows, size, rng)

    descriptions, values = _score_suites(extractor, cache, sampler, options.suites)
    padding_gains = _measure_padding_gains(cache, sampler)
    evidence = [
        _CriterionEvidence(criterion, np.array(values)[:, index], padding_gains[index], criterion_apfds[index])
        for index, criterion in enumerate(fitted)
    ]
    unfitted = {criteria[index].label: reason for index, reason in reasons.items()}
    entries, controls = _build_entries(evidence, unfitted, descriptions, extractor.task.classes or 0, options.seed)
    warnings += _list_warnings(failed, sampler, unfitted)
    labels = [criterion.label for criterion in fitted]
    suite_rows = [
        {**description, **dict(zip(labels, suite_values, strict=True))}
        for description, suite_values in zip(descriptions, values, strict=True)
    ]
    return Audit(
        model=extractor.runner.model.name,
        inputs=len(real_rows),
        failures=int(failed.sum()),
        size=size,
        criteria=tuple(entries),
        controls=tuple(controls),
        apfd=control_apfd,
        recommended=next((entry["label"] for entry in entries if entry["verdict"] == "useful"), None),
        recommendation=tuple(verdicts.write_recommendation(entries, controls[0], control_apfd)),
        suites=tuple(suite_rows),
        warnings=tuple(warnings),
        assumptions=tuple(extractor.assumptions()),
    )


def _read_labelled_inputs(extractor: ActivationExtractor, suite: Suite) -> list[Batch]:
    """Read the inputs that have labels into memory, and number them from 0."""
    batches = []
    count = 0
    total_bytes = 0
    for batch in extractor.batches(suite):
        labelled = [] if batch.labels is None else (batch.labels >= 0).nonzero()[:, 0].tolist()
        if not labelled:
            continue
        kept = resize_for_model(extractor, batch if len(labelled) == len(batch) else batch.take(labelled))
        batches.append(replace(kept, indices=index_range(range(count, count + len(kept)))))
        count += len(kept)
        total_bytes += getattr(kept.inputs, "nbytes", 0)
        require_fits_in_memory(total_bytes, suite)
    if not batches:
        raise _missing_labels_error(suite)
    return batches


def _missing_labels_error(suite: Suite) -> NncovError:
    return NncovError(
        f"An audit counts failures, so it needs labels, and {format_list(suite.names)} has none that fit. "
        f"See {option('labels')}, {option('label')} and {option('classes')}."
    )


def _choose_size(input_count: int, requested_size: int | None) -> int:
    """Return the number of inputs in each suite, or raise an error if there are too few inputs for it."""
    needed = MIN_DATA_TO_SUITE_RATIO * (requested_size or MIN_AUDIT_SIZE)
    if input_count >= needed:
        return requested_size or min(MAX_DEFAULT_SIZE, input_count // MIN_DATA_TO_SUITE_RATIO)
    shortfall = f"{needed:,} distinct labelled inputs, and there are {input_count:,}"
    if requested_size:
        raise NncovError(f"Suites of {requested_size:,} need {shortfall}. Give more, or lower {option('size')}.")
    raise NncovError(f"An audit needs {shortfall}. Give more.")


def _require_enough_failures(failed: np.ndarray) -> None:
    count = int(failed.sum())
    if count < MIN_FAILURES:
        remedy = f"about {len(failed) * MIN_FAILURES // count:,} inputs" if count else "harder inputs"
        raise NncovError(
            f"A correlation needs {MIN_FAILURES} misclassified inputs, and there are {count} among {len(failed):,}. "
            f"Give {remedy}, or add those that {command('fuzz')} finds to {option('test')}."
        )


def _measure_apfd(
    cache: ActivationCache, real_rows: np.ndarray, size: int, rng: Generator
) -> tuple[list[float | None], dict[str, Any]]:
    """Return the APFD of each criterion's order of the inputs, and that of the control orders."""
    shuffled_rows = real_rows[rng.permutation(len(real_rows))]  # This puts ties in a random order.
    baseline_rows = rng.choice(real_rows, size // 2, replace=False)
    failed = cache.columns["failed"][shuffled_rows]

    def apfd_of(priorities: np.ndarray) -> float | None:
        return apfd(failed[np.argsort(-priorities[shuffled_rows], kind="stable")])

    controls = {
        "gini": apfd_of(cache.columns["gini"]),
        "random": 0.5,
        "random_range": random_range(len(failed), int(failed.sum())),
    }
    return [apfd_of(cache.priorities(criterion, baseline_rows)) for criterion in cache.criteria], controls


def _score_suites(
    extractor: ActivationExtractor, cache: ActivationCache, sampler: SuiteSampler, count: int
) -> tuple[list[dict[str, float]], list[list[float]]]:
    """Draw suites, and return the description of each, and the criteria's values on each."""
    descriptions = []
    values = []
    for index in range(count):
        rows = sampler.draw_suite()
        descriptions.append(describe_suite(cache, rows))
        values.append(cache.score(rows))
        extractor.report_progress("Suites", index + 1, count)
    return descriptions, values


def _measure_padding_gains(cache: ActivationCache, sampler: SuiteSampler) -> list[dict[str, list[float]]]:
    """Return, for each criterion and each kind of padding, what that padding added to half a suite in each repeat."""
    gains: list[dict[str, list[float]]] = [{} for _ in cache.criteria]
    for _ in range(PADDING_REPEATS):
        half_suite, padded_suites = sampler.draw_padded_suites()
        values_before = cache.score(half_suite)
        for kind, rows in padded_suites.items():
            for by_kind, before, after in zip(gains, values_before, cache.score(rows), strict=True):
                by_kind.setdefault(kind, []).append(after - before)
    return gains


def _build_entries(
    evidence: Sequence[_CriterionEvidence],
    unfitted: Mapping[str, str],
    descriptions: Sequence[Mapping[str, float]],
    classes: int,
    seed: int,
) -> tuple[list[Entry], list[Entry]]:
    """Return the entries of the criteria and those of the controls, each with the best first."""
    suites = {key: np.array([description[key] for description in descriptions]) for key in descriptions[0]}
    correlator = FailureCorrelator(suites, classes, seed)
    if not correlator.targets:
        raise NncovError(
            f"All {format_count(len(descriptions), 'suite')} find equally many failures. "
            f"Give more inputs, or raise {option('suites')}."
        )
    controls = verdicts.sort_best_first([correlator.correlate(name, suites[name]) for name in verdicts.CONTROLS])
    entries = []
    for item in evidence:
        label = item.criterion.label
        saturated = verdicts.is_saturated(item.criterion, item.values, suites["distinct inputs"])
        entry = verdicts.undefined_entry(label, "saturated") if saturated else correlator.correlate(label, item.values)
        entry["saturated"] = saturated
        entry["median"] = float(np.median(item.values))
        entry["apfd"] = item.apfd
        entry["inflation"] = verdicts.measure_inflation(item.padding_gains)
        entries.append(entry)
    for label, reason in unfitted.items():
        entry = verdicts.undefined_entry(label, reason)
        entries.append({**entry, "saturated": False, "median": None, "apfd": None, "inflation": {}})
    for entry in entries:
        entry["lead"] = correlator.lead(entry["label"], controls[0]["label"])
        entry["verdict"] = verdicts.choose_verdict(entry)
    return verdicts.sort_best_first(entries), controls


def _list_warnings(failed: np.ndarray, sampler: SuiteSampler, unfitted: Mapping[str, str]) -> list[ResultWarning]:
    warnings = []
    if failed.mean() > SUSPICIOUS_FAILURE_RATE:
        message = f"The model fails on {failed.mean():.0%} of the inputs. {low_accuracy_advice()}"
        warnings.append(ResultWarning("low-accuracy", message))
    if not sampler.can_perturb:
        message = "These inputs cannot be changed, so corrupted, noisy and invalid ones were not tried."
        warnings.append(ResultWarning("inputs-not-perturbed", message))
    return warnings + [undefined_criterion_warning(label, reason) for label, reason in unfitted.items()]
