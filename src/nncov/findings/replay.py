"""Runs stored findings through a model again, as a regression test."""

from dataclasses import replace
from typing import Any

import numpy as np

from nncov.capture.extractor import ActivationExtractor
from nncov.config.declarations import declarations
from nncov.config.options import ModelOptions, TaskOptions
from nncov.config.search_options import ReplayOptions
from nncov.data.batch import Batch, index_range
from nncov.data.items import as_tensor
from nncov.data.mutators.geometry import Motion
from nncov.data.rebatching import make_batches
from nncov.data.records import Records
from nncov.data.source import chunks, default_chunk_size
from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.findings.folder import FindingInputs, read_folder
from nncov.findings.models import require_same_class_order, running_together, second_model
from nncov.findings.oracles import (
    BUILT_IN,
    FiniteOracle,
    Oracle,
    OracleInput,
    apply_oracles,
    check_oracles,
    choose_oracles,
    list_oracle_specs,
)
from nncov.findings.results import Replay
from nncov.findings.rows import Rows, are_finite, count_bytes, join_rows, take_rows
from nncov.findings.schemas import StoredManifest, StoredReplaySettings
from nncov.findings.targets import compare_outputs, move_targets, target_from_stored
from nncov.io.storage import report_damage
from nncov.io.user_code import names_user_code
from nncov.models.encoders import NumericEncoder
from nncov.models.loader import copy_preprocessing, load_model
from nncov.runs.origin import Origin
from nncov.tasks.base import Task
from nncov.tasks.registry import TASKS


def replay_findings(options: ReplayOptions) -> Replay:
    """Judge each finding in a folder again, by the oracle that it first failed."""
    content, inputs = read_folder(options.folder)
    if inputs is None:
        raise NncovError(
            f"{options.folder} was made with {option('samples', False)}, so it holds no inputs. "
            "Make it again without that."
        )
    with report_damage("findings folder", options.folder):
        manifest = StoredManifest.parse(content)
    extractor = _create_extractor(options, manifest.settings)
    extractor.expected_classes = manifest.classes
    has_same_weights = Origin.of(extractor).weights == manifest.settings.weights
    if not has_same_weights:  # The user's list of classes may have replaced the model's own.
        require_same_class_order(extractor.runner.model, manifest.class_names, "the findings")
    second = None
    if options.against is not None:
        second = second_model(extractor, options.against, options.against_weights)
    oracles = _recreate_oracles(options, manifest, second, extractor.task)
    with running_together(extractor, second):
        failing, originals_wrong = _judge_findings(extractor, oracles, inputs, manifest)
    warnings = [*extractor.warnings(), *_encoder_warnings(extractor, manifest.settings)]
    if second is not None:
        warnings += second.warnings()
    has_labels = manifest.classes is not None or any(oracle.name == "label" for oracle in oracles)
    return Replay(
        findings=len(manifest.findings),
        failing=tuple(failing),
        sources=tuple(inputs.source[failing].tolist()),
        originals_wrong=originals_wrong if has_labels else None,
        same_weights=has_same_weights,
        warnings=tuple(dict.fromkeys(warnings)),
        assumptions=tuple(extractor.assumptions()),
    )


def _create_extractor(options: ReplayOptions, settings: StoredReplaySettings) -> ActivationExtractor:
    """Load the model with the stored preprocessing, except where the caller or the model itself gives another."""
    model = load_model(options.model, weights=options.weights)
    if options.preprocessing is not None:
        model = copy_preprocessing(model, options.preprocessing)
    keywords: dict[str, Any] = {"task": settings.task, "bounds": settings.bounds, "channels": settings.channels}
    keywords |= {"output": settings.output, "scores": settings.scores}
    # A graph that scales its own pixels takes the place of another model's normalisation.
    normalises_itself = model.scales_pixels and not settings.scales_pixels
    if model.mean is None and model.std is None and not normalises_itself:
        model = replace(model, reverses_channels=model.reverses_channels or settings.reverses_channels)
        keywords["mean"] = settings.mean
        keywords["std"] = settings.std
    # Findings have been resized and cropped already, which naming their size confirms.
    if model.image_size is None or (model.resize is not None and list(model.image_size) == settings.image_size):
        keywords["image_size"] = settings.image_size
    keywords |= _stored_task_options(options, settings)
    keywords |= options.keywords(ModelOptions)
    keywords |= {"weights": None, "preprocessing": None}  # The model has both by now.
    return ActivationExtractor(model, ModelOptions.parse(keywords))


def _stored_task_options(options: ReplayOptions, settings: StoredReplaySettings) -> dict[str, Any]:
    """Return the task's stored options. A folder never runs code, so the caller has to name any code again."""
    given = options.keywords(ModelOptions)
    if settings.task not in TASKS and "task" not in given:
        raise UsageError(
            f"{options.folder} was made with the task {settings.task}. Give it with {option('task', 'file.py:Name')}."
        )
    stored = {name: value for name, value in settings.task_options.items() if name in declarations(TaskOptions)}
    for name, value in stored.items():
        if name not in given and isinstance(value, str) and names_user_code(value, ()):
            raise UsageError(f"{options.folder} was made with the code {value}. Give it again with {option(name)}.")
    return stored if settings.listed_classes is None else {**stored, "classes": settings.listed_classes}


def _encoder_warnings(extractor: ActivationExtractor, settings: StoredReplaySettings) -> list[ResultWarning]:
    """Warn if the findings were made with an encoder, and their rows reach this model as they are."""
    if settings.encoder is None or not isinstance(extractor.runner.model.encoder, NumericEncoder):
        return []
    message = (
        f"The findings were made with the encoder {settings.encoder.get('name')}, and are replayed without one. "
        f"Unless the model encodes its own inputs, give it with {option('encode')}."
    )
    return [ResultWarning("encoder-missing", message)]


def _recreate_oracles(
    options: ReplayOptions, manifest: StoredManifest, second: ActivationExtractor | None, task: Task
) -> list[Oracle]:
    """Create the oracles that the findings name. A folder never runs code, so that comes from the caller."""
    names = {finding.oracle for finding in manifest.findings}
    if "against" in names and second is None:
        raise UsageError(
            f"{options.folder} holds disagreements with a second model. Give that model with {option('against')}."
        )
    specs = ["finite", *list_oracle_specs(options.oracles), *(name for name in BUILT_IN if name in names)]
    tolerance = manifest.settings.tolerance if options.tolerance is None else options.tolerance
    oracles = choose_oracles(specs, second, tolerance, task)
    missing = names - {oracle.name for oracle in oracles}
    if missing:
        raise UsageError(
            f"{options.folder} holds findings of {format_list(sorted(missing))}. "
            f"Give each with {option('oracles', 'file.py:name')}."
        )
    return oracles


def _judge_findings(
    extractor: ActivationExtractor, oracles: list[Oracle], inputs: FindingInputs, manifest: StoredManifest
) -> tuple[list[int], int]:
    """Return the rows that fail their own oracle or are not finite, and the number of originals that fail."""
    oracle_names = np.array([finding.oracle for finding in manifest.findings])
    template = _make_template(manifest.settings)
    failing_rows: list[int] = []
    failing_sources: set[int] = set()
    original_outputs = _OriginalOutputs(extractor, inputs, template)
    for chunk in chunks(range(len(oracle_names)), default_chunk_size(count_bytes(list(inputs.x[:1])))):
        for batch in make_batches(template, inputs.x[chunk.start : chunk.stop]):
            rows = batch.indices.numpy() + chunk.start
            outputs = extractor.predict(batch).outputs
            check_oracles(oracles, extractor, outputs)
            _require_same_task(extractor.task, manifest, inputs)
            originals = original_outputs.of_findings(rows)
            expected, original_failed = _expect(extractor.task, inputs, rows, originals)
            failing_sources.update(inputs.source[rows][original_failed].tolist())

            verdicts = apply_oracles(oracles, OracleInput(extractor.task, batch, outputs, expected, originals))
            failed = np.zeros(len(batch), bool)
            for oracle, verdict in zip(oracles, verdicts, strict=True):
                applies = (oracle_names[rows] == oracle.name) | isinstance(oracle, FiniteOracle)
                failed |= verdict.failed.numpy() & applies
            failing_rows += rows[failed].tolist()
            extractor.report_progress("Replaying", int(rows[-1]) + 1, len(oracle_names))
    return failing_rows, len(failing_sources)


class _OriginalOutputs:
    """Runs the originals of consecutive findings. Those of one original are neighbours, so it usually runs once."""

    def __init__(self, extractor: ActivationExtractor, inputs: FindingInputs, template: Batch) -> None:
        self._extractor = extractor
        self._inputs = inputs
        self._template = template
        self._last_rows: list[int] = []
        self._last_outputs: Rows = None

    def of_findings(self, rows: np.ndarray) -> Rows:
        """Return the output for the original of each of these findings."""
        original_rows, positions = np.unique(self._inputs.original_rows(rows), return_inverse=True)
        if original_rows.tolist() != self._last_rows:
            batches = make_batches(self._template, self._inputs.original_x[original_rows])
            self._last_outputs = join_rows([self._extractor.predict(batch).outputs for batch in batches])
            self._last_rows = original_rows.tolist()
        return take_rows(self._last_outputs, positions.tolist())


def _require_same_task(task: Task, manifest: StoredManifest, inputs: FindingInputs) -> None:
    if manifest.classes != task.classes:
        raise NncovError(
            f"The findings are of a model with {manifest.classes} classes, and this has {task.classes}. "
            "Replay them on a version of the same model."
        )
    if (task.has_outcomes or inputs.details is not None) and task.name != manifest.settings.task:
        raise UsageError(
            f"The findings are of the task {manifest.settings.task}, and cannot be replayed as {task.name}. "
            f"Check {option('task')}."
        )


def _expect(task: Task, inputs: FindingInputs, rows: np.ndarray, original_outputs: Rows) -> tuple[Rows, np.ndarray]:
    """Return the class or the moved target of each of these findings, and whether its original misses it."""
    if inputs.details is None:
        expected = task.expected(None if task.classes is None else as_tensor(inputs.y[rows]), original_outputs)
        return expected, task.failed(task.predict(original_outputs), expected).numpy()
    targets = [target_from_stored(inputs.details.targets[row]) for row in inputs.original_rows(rows)]
    changes = compare_outputs(task, targets, original_outputs)
    failed = np.array([bool(change.failures) for change in changes]) | ~are_finite(original_outputs).numpy()
    stored_motions = (inputs.details.motions[row] for row in rows)
    return move_targets(
        task, targets, (None if fields is None else Motion(**fields) for fields in stored_motions)
    ), failed


def _make_template(settings: StoredReplaySettings) -> Batch:
    """Return an empty batch that is like those that the findings were fed in."""
    indices = index_range(range(0))
    if settings.records:
        return Batch.of_records(Records.from_schema(settings.records), indices)
    return Batch(None, indices, made_for_model=settings.made_for_model, sampling_rate=settings.sampling_rate)
