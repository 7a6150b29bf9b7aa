"""Runs a whole sweep: the clean inputs, each series of conditions with checkpoints, and the gates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import FuzzOptions
from nncov.config.specs import split_column_names
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option
from nncov.findings.folder import check_folder_unused
from nncov.findings.models import low_accuracy_advice, replay_settings, running_together, second_model
from nncov.fuzzing.chains import MutationEngine
from nncov.fuzzing.guide import PAPER_PRESET
from nncov.fuzzing.mutation_config import MutationConfig
from nncov.fuzzing.seeds import ImageSeeds, RecordSeeds, Seeds, read_seeds, to_stored_array
from nncov.fuzzing.sweep.conditions import MAX_COMBINATIONS, ConditionSeries, list_series
from nncov.fuzzing.sweep.evaluator import SeriesEvaluator
from nncov.fuzzing.sweep.gates import read_limits, sweep_gates
from nncov.fuzzing.sweep.results import SWEEP_FILE, PairedDifference, Sweep, SweepExample, SweepPoint, name_series
from nncov.fuzzing.sweep.scorer import Scorer
from nncov.io.checkpoint import Checkpoint
from nncov.results import merge_assumptions
from nncov.runs.origin import Origin
from nncov.runs.paired_test import adjust_p_values

CHECKPOINT = "sweep.checkpoint"
CHECKPOINT_SECONDS = 10.0

# These settings may change when a sweep is resumed.
_CHANGEABLE_SETTINGS = ("model", "sources", "against", "encoder")
# Errors use these phrases for the settings that are not options, or whose values are too long to show.
_SETTING_NOUNS = {
    "weights": "the weights",
    "against_weights": "the second model",
    "seeds": "the inputs",
    "targets": "the labels",
    "listed_classes": "the classes",
    "second_class": "the classes",
    "task_options": "the task's options",
    "records": "the columns",
    "colour_axis": "the inputs' layout",
    "made_for_model": "the inputs' layout",
    "mutators": "the mutators",
}

FinishedSeries = dict[str, Any]
"""The points of a series and its example, as the checkpoint stores them."""


def run_sweep(options: FuzzOptions) -> tuple[Sweep, Checkpoint]:
    """Sweep a model. The caller removes the checkpoint once the result has been written."""
    mutation = _configure_mutation(options)
    checkpoint = _open_checkpoint(options)
    saved = checkpoint.load()
    extractor = ActivationExtractor(options.model, options)
    suite = extractor.reader.open(options.test)
    suite.check_order()
    second = None if options.against is None else second_model(extractor, options.against, options.against_weights)

    with running_together(extractor, second):
        seeds = read_seeds(extractor, suite)
        extractor.predict(next(seeds.chunks()).take(slice(16)))  # The task, which chooses the mutators, is known now.
        engine = mutation.for_task(extractor.task).create_engine(seeds, seeds)
        all_series = list_series(engine, options.seed)
        scorers = _create_scorers(extractor, second, seeds, suite)
        names = {_name(series): [series.mutator, series.column] for series in all_series}
        limits = read_limits(options, scorers[0].metric_kinds, names)
        settings = _collect_settings(options, scorers, engine, suite)
        with checkpoint.report_damage():
            differences = Origin.of(extractor).checkpoint_differences(checkpoint.stored_settings)
        checkpoint.identify(settings, ignore=_CHANGEABLE_SETTINGS, nouns=_SETTING_NOUNS, other_differences=differences)

        evaluator = SeriesEvaluator(seeds, scorers, sum(len(series.conditions) for series in all_series))
        finished = _evaluate_all(evaluator, all_series, checkpoint, saved.get("series", []), options.samples)
        with checkpoint.report_damage():
            points = [SweepPoint.from_dict(point) for each in finished for point in each["points"]]
            chosen = zip(all_series, (each["example"] for each in finished), strict=True)
            examples = [_make_example(seeds, series, choice) for series, choice in chosen if choice is not None]
    if not any(point.changed_inputs for point in points):
        mutators = format_list((mutator.name for mutator in engine.mutators), 12)
        raise NncovError(f"No input was changed by {mutators}. Choose other {option('mutators')} or {option('free')}.")

    clean, *points = _correct_p_values([evaluator.clean_point(), *points])
    warnings = [warning for scorer in scorers for warning in scorer.extractor.warnings()]
    warnings += _sweep_warnings(scorers[0], engine, all_series, int(evaluator.scored.sum()))
    sweep = Sweep(
        metric_kinds=scorers[0].metric_kinds,
        inputs=len(seeds),
        scored_inputs=int(evaluator.scored.sum()),
        clean=clean,
        points=tuple(points),
        settings=settings,
        warnings=tuple(dict.fromkeys(warnings)),
        assumptions=merge_assumptions(*(scorer.extractor.assumptions() for scorer in scorers)),
        examples=tuple(examples),
    )
    return replace(sweep, gates=sweep_gates(sweep, limits)), checkpoint


def _name(series: ConditionSeries) -> str:
    return name_series(series.mutator, series.column, series.takes_worst)


def _configure_mutation(options: FuzzOptions) -> MutationConfig:
    if options.preset not in ("default", PAPER_PRESET):
        raise UsageError(f"{option('preset')} must be default or {PAPER_PRESET}, not '{options.preset}'.")
    if options.max_regression is not None and options.against is None:
        raise UsageError(f"{option('max_regression')} compares two models. Name the second with {option('against')}.")
    free, freeze = split_column_names(options.free), split_column_names(options.freeze)
    return MutationConfig(options.preset, options.mutators, None, free, freeze, sweeps=True)


def _open_checkpoint(options: FuzzOptions) -> Checkpoint:
    """Return the sweep's checkpoint. An earlier sweep may be replaced, and a folder with other work is refused."""
    path = None if options.out is None else Path(options.out, CHECKPOINT)
    if path is not None and not path.exists() and not path.with_name(SWEEP_FILE).exists():
        check_folder_unused(path.parent)
    return Checkpoint(path, "sweeping", resume=options.resume, seconds=CHECKPOINT_SECONDS)


def _create_scorers(
    extractor: ActivationExtractor, second: ActivationExtractor | None, seeds: Seeds, suite: Suite
) -> list[Scorer]:
    first = Scorer(extractor, seeds, suite)
    if second is None:
        return [first]
    second.reader.class_names = second.reader.class_names or extractor.reader.class_names
    other = Scorer(second, seeds, suite)
    tasks = [_describe_task(scorer) for scorer in (first, other)]
    if tasks[0] != tasks[1]:
        raise NncovError(
            f"The model's task is {tasks[0]}, and that of {option('against')} is {tasks[1]}, so they cannot be "
            f"compared. Check the second model, or state the {option('task')}."
        )
    return [first, other]


def _describe_task(scorer: Scorer) -> str:
    task = scorer.task
    classes = "" if task.classes is None else f" with {task.classes:,} classes"
    return f"{task.name}{classes}, measured by {format_list(kind.name for kind in scorer.metric_kinds)}"


def _collect_settings(
    options: FuzzOptions, scorers: Sequence[Scorer], engine: MutationEngine, suite: Suite
) -> dict[str, Any]:
    """Return what identifies the sweep. The keys are stored in sweep.json and in the checkpoint."""
    extractor = scorers[0].extractor
    second = scorers[1].extractor if len(scorers) > 1 else None
    seeds = engine.seeds
    is_binary = extractor.task.classes == 2
    return {
        **replay_settings(extractor, seeds.batch),
        "sources": suite.names,
        "seeds": seeds.fingerprint,
        "targets": None if seeds.batch.targets is None else seeds.targets_fingerprint,
        "colour_axis": seeds.channel_axis if isinstance(seeds, ImageSeeds) else None,
        "second_class": extractor.reader.class_names.get(1, "class 1") if is_binary else None,
        "preset": options.preset,
        "mutators": {mutator.name: mutator.params for mutator in engine.mutators},
        "free": split_column_names(options.free),
        "freeze": split_column_names(options.freeze),
        "tolerance": options.tolerance,
        "samples": options.samples,
        "against": None if second is None else second.runner.model.name,
        "against_weights": None if second is None else Origin.of(second).weights,
        "seed": options.seed,
    }


def _evaluate_all(
    evaluator: SeriesEvaluator,
    all_series: Sequence[ConditionSeries],
    checkpoint: Checkpoint,
    saved: Sequence[FinishedSeries],
    keeps_samples: bool,
) -> list[FinishedSeries]:
    """Evaluate each series that the checkpoint lacks. What is finished is saved on Ctrl-C or an error, too."""
    finished = list(saved)
    for series in all_series[: len(finished)]:
        evaluator.skip(series)
    try:
        for series in all_series[len(finished) :]:
            points, example = evaluator.evaluate(series)
            finished.append(
                {"points": [each.to_dict() for each in points], "example": example if keeps_samples else None}
            )
            checkpoint.save_if_due(lambda: {"series": finished})
    except (KeyboardInterrupt, NncovError):
        if finished:
            checkpoint.save(lambda: {"series": finished})
        raise
    return finished


def _make_example(seeds: Seeds, series: ConditionSeries, choice: Mapping[str, Any]) -> SweepExample:
    row = choice["row"]
    values = [seeds.values[[row]], *(condition.render([row])[0] for condition in series.conditions)]
    inputs: list[Any]
    if isinstance(seeds, RecordSeeds) and seeds.batch.records is not None:
        inputs = [seeds.records.with_json_rows(each).rows[0] for each in values]
    else:
        inputs = [to_stored_array(each)[0] for each in values]
    changes = ["", *(condition.describe(row) for condition in series.conditions)]
    source = int(seeds.batch.indices[row])
    return SweepExample(_name(series), source, inputs, changes, choice["predictions"], choice["failed"])


def _correct_p_values(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """Correct each model's changes, and the differences between the models, for the number of conditions."""
    changes = _correct_together([point.score.change for point in points])
    second_changes = _correct_together([point.against.change if point.against else None for point in points])
    differences = _correct_together([point.difference for point in points])
    return [
        replace(
            point,
            score=replace(point.score, change=change),
            against=point.against and replace(point.against, change=second_change),
            difference=difference,
        )
        for point, change, second_change, difference in zip(points, changes, second_changes, differences, strict=True)
    ]


def _correct_together(differences: Sequence[PairedDifference | None]) -> list[PairedDifference | None]:
    # A condition that changed no outcome cannot give a false alarm, and does not count.
    p_values = [each.p if each and (each.value or each.newly_failing) else None for each in differences]
    corrected = adjust_p_values(p_values, "holm")
    return [
        each if each is None or p is None else replace(each, p=p)
        for each, p in zip(differences, corrected, strict=True)
    ]


def _sweep_warnings(
    scorer: Scorer, engine: MutationEngine, all_series: Sequence[ConditionSeries], scored: int
) -> list[ResultWarning]:
    warnings = []
    clean = scorer.clean
    passing = int((clean.labelled & ~clean.failed).sum())
    if scorer.task.classes is not None and passing < scored / 2:
        message = f"Only {passing:,} of the {format_count(scored, 'input')} pass unchanged. {low_accuracy_advice()}"
        warnings.append(ResultWarning("few-seeds-pass", message))
    if any(mutator.geometric for mutator in engine.mutators) and any(engine.image_size(0)) and scorer.has_unmoved_maps:
        message = (
            "The labels or outputs look like maps of the image, and stay where they are when the image is moved, so "
            f"the values under geometric mutators are too poor. Give {option('task', 'segmentation')} or a task that "
            f"has `move_label`, or leave those out with {option('mutators')}."
        )
        warnings.append(ResultWarning("outputs-not-moved", message))
    has_categories = any(series.conditions[0].category is not None for series in all_series)
    if has_categories and not any(series.takes_worst for series in all_series):
        message = (
            f"The columns of {option('free')} have over {MAX_COMBINATIONS} combinations of values, so they were "
            "changed only one at a time."
        )
        warnings.append(ResultWarning("combinations-not-tried", message))
    return warnings
