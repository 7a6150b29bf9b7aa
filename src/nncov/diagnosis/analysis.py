"""Diagnoses a stored run: runs each search and check that its data allows. It needs no model and no torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nncov.diagnosis.class_metrics import compute_class_metrics
from nncov.diagnosis.comparison import Comparison
from nncov.diagnosis.confidence import estimate_accuracy, find_suspect_labels
from nncov.diagnosis.error_test import Errors
from nncov.diagnosis.findings import ClassFigures, Duplicates, Leak, NewData, SuspectLabel, UserGroup
from nncov.diagnosis.groups import ALPHA
from nncov.diagnosis.headlines import add_headlines
from nncov.diagnosis.leaks import find_duplicates, find_leaks
from nncov.diagnosis.limits import list_limits
from nncov.diagnosis.results import Diagnosis
from nncov.diagnosis.user_groups import GroupErrors, compare_user_groups
from nncov.errors import ResultWarning
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.run import Run, run_fields


def diagnose(run: Run) -> Diagnosis:
    """Return all the findings that a run's stored data allows.

    Each slice and gap has a `rule`, which tells for the stored features of any inputs whether they are members.

    Example:
        gap = diagnose(Run.load("check.nncov")).gaps[0]
        gap.rule.contains(other_run._diagnosis_data.test.features)
    """
    data = run._diagnosis_data or DiagnosisData(InputSet.without_features(run.table))
    diagnosis = replace(Diagnosis(**run_fields(run)), _diagnosis_data=data, gates=())
    comparison = Comparison(run, data)
    diagnosis = _add_class_figures(diagnosis)
    diagnosis = _add_slices_and_gaps(diagnosis, comparison)
    diagnosis = _add_user_groups(diagnosis)
    diagnosis = _add_leaks(diagnosis)
    diagnosis = _add_duplicates(diagnosis, comparison.first_copies("test"))
    diagnosis = _add_suspect_labels(diagnosis)
    limits, warnings = list_limits(diagnosis, comparison)
    return add_headlines(_add_warnings(replace(diagnosis, limits=tuple(limits)), warnings))


def _add_warnings(diagnosis: Diagnosis, warnings: Sequence[ResultWarning]) -> Diagnosis:
    return replace(diagnosis, _diagnosis_warnings=(*diagnosis._diagnosis_warnings, *warnings))


def _add_class_figures(diagnosis: Diagnosis) -> Diagnosis:
    table = diagnosis.table
    if diagnosis.classes is None or diagnosis.accuracy is None:
        return diagnosis
    metrics = compute_class_metrics(table.label, table.predicted, table.failed, diagnosis.classes)
    too_small = {*metrics.untested, *metrics.too_small}
    figures = [
        ClassFigures(
            index=score.index,
            name=diagnosis.class_name(score.index),
            labelled=score.recall.trials,
            recall=score.recall.value,
            interval=score.recall.interval if score.recall.trials else None,
            precision=score.precision.value,
            too_small=score.index in too_small,
        )
        for score in metrics.classes
    ]
    return replace(
        diagnosis,
        accuracy_interval=metrics.accuracy.interval,
        class_figures=tuple(figures),
        confusions=metrics.confusion,
    )


def _add_slices_and_gaps(diagnosis: Diagnosis, comparison: Comparison) -> Diagnosis:
    searched = set()
    if comparison.can_find_slices():
        searched.add("slices")
    if comparison.can_find_gaps("new") or comparison.can_find_gaps("train"):
        searched.add("gaps")
    new = _compare_new_data(diagnosis, comparison)
    if new is not None and new.differs is not None:
        searched.add("shift")
    return replace(
        diagnosis,
        slices=tuple(comparison.slices()),
        gaps=(*comparison.gaps("new"), *comparison.gaps("train")),
        new=new,
        searched=frozenset(searched),
    )


def _compare_new_data(diagnosis: Diagnosis, comparison: Comparison) -> NewData | None:
    new = diagnosis.data.new
    if new is None:
        return None
    shift = comparison.shift()
    views = {name: view.auroc for name, view in shift.views.items() if view.p <= ALPHA} if shift else {}
    view_columns = [new.layout.views[name] for name in views]
    layers = [
        layer
        for layer, columns in new.layout.columns.items()
        if any(view.start <= columns.start < view.stop for view in view_columns)
    ]
    table = diagnosis.table
    estimate = None
    if diagnosis.classes and "confidence" in table.scores and "confidence" in new.table.scores:
        is_judged = (table.label >= 0) & table.finite
        # Both sides get the precision in which new data is stored, so that equal confidences stay equal.
        confidence = table.scores["confidence"][is_judged].astype(np.float32)
        estimate = estimate_accuracy(confidence, table.failed[is_judged], new.table.scores["confidence"])
    return NewData(
        inputs=len(new.table),
        differs=shift.differs if shift else None,
        p=shift.p if shift else None,
        views=views,
        layers=tuple(layers),
        estimated_accuracy=estimate.value if estimate else None,
        estimate_caveat=str(estimate.warning) if estimate else "",
    )


def find_user_groups(run: Run, data: DiagnosisData) -> tuple[Sequence[GroupErrors], Sequence[ResultWarning]]:
    """Return the groups that the metadata and `slice_by` define in the suite, and any warnings about them."""
    columns = dict(data.metadata)
    if data.slice_by and data.test.properties is not None:
        columns = {**data.test.properties.columns, **columns}
    if not columns and not data.slice_by:
        return [], []
    table = data.test.table
    errors = Errors(table.outcomes.error, table.outcomes.weight) if run._error_name and table.outcomes else None
    return compare_user_groups(columns, table.failed, table.labelled, data.slice_by, errors)


def _add_user_groups(diagnosis: Diagnosis) -> Diagnosis:
    table = diagnosis.table
    comparisons, warnings = find_user_groups(diagnosis, diagnosis.data)
    groups = [
        UserGroup(
            column=group.column,
            value=group.value,
            inputs=table.index[group.rows],
            error_rate=group.error_rate,
            interval=group.interval,
            rest_error_rate=group.rest_error_rate,
            failure_share=group.failure_share,
            p=group.p,
            is_worse=group.p <= ALPHA,
            expected_error_rate=table.expected_error_rate(group.rows),
        )
        for group in comparisons
    ]
    return _add_warnings(replace(diagnosis, groups=tuple(groups)), warnings)


def _add_leaks(diagnosis: Diagnosis) -> Diagnosis:
    test = diagnosis.data.test
    train = diagnosis.data.train
    if train is None:
        return diagnosis
    table = test.table
    found = find_leaks(test.properties, table.hash, train.properties, train.table.hash, table.failed, table.label >= 0)
    pairs = zip(
        table.index[found.test].tolist(), train.table.index[found.train].tolist(), found.exact.tolist(), strict=True
    )
    leaks = sorted((Leak(*pair) for pair in pairs), key=lambda leak: not leak.exact)
    diagnosis = replace(
        diagnosis,
        leaks=tuple(leaks),
        accuracy_without_leaks=found.accuracy_without.value if found.accuracy_without else None,
        searched=diagnosis.searched | {"leaks"},
    )
    return _add_warnings(diagnosis, found.warnings)


def _add_duplicates(diagnosis: Diagnosis, first_copies: np.ndarray) -> Diagnosis:
    table = diagnosis.table
    found = find_duplicates(diagnosis.data.test.properties, table.hash, table.label, first_copies)
    conflicting = {rows[0] for rows in found.conflicting}
    duplicates = [Duplicates(tuple(table.index[rows].tolist()), rows[0] in conflicting) for rows in found.groups]
    return _add_warnings(replace(diagnosis, duplicates=tuple(duplicates)), found.warnings)


def _add_suspect_labels(diagnosis: Diagnosis) -> Diagnosis:
    table = diagnosis.table
    if "confidence" not in table.scores or diagnosis.classes is None:
        return diagnosis
    probability = diagnosis.data.test.label_probability
    suspects = [
        SuspectLabel(int(table.index[suspect.row]), suspect.label, suspect.proposed, suspect.score)
        for suspect in find_suspect_labels(table.label, table.predicted, table.scores["confidence"], probability)
    ]
    # In a blind spot the model is known to be sure and wrong, so its word against a label counts for less.
    blind_spots = [group for group in diagnosis.slices if group.is_blind_spot and group.only is None]
    in_blind_spot = {index for group in blind_spots for index in group.inputs.tolist()}
    suspects.sort(key=lambda suspect: suspect.index in in_blind_spot)
    return replace(diagnosis, suspect_labels=tuple(suspects))
