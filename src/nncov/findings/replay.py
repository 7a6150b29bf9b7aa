"""Runs stored findings through a model again, as a regression test."""

from dataclasses import replace
from typing import Any

import numpy as np

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.config.search_options import ReplayOptions
from nncov.data.batch import Batch, index_range
from nncov.data.items import as_tensor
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
from nncov.findings.schemas import StoredManifest, StoredReplaySettings
from nncov.io.storage import report_damage
from nncov.models.encoders import NumericEncoder
from nncov.models.loader import copy_preprocessing, load_model
from nncov.runs.origin import Origin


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
    oracles = _recreate_oracles(options, manifest, second)
    with running_together(extractor, second):
        failing, originals_wrong = _judge_findings(extractor, oracles, inputs, manifest)
    warnings = [*extractor.warnings(), *_encoder_warnings(extractor, manifest.settings)]
    if second is not None:
        warnings += second.warnings()
    return Replay(
        findings=len(manifest.findings),
        failing=tuple(failing),
        sources=tuple(inputs.source[failing].tolist()),
        originals_wrong=None if manifest.classes is None else originals_wrong,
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
    keywords |= options.keywords(ModelOptions)
    keywords |= {"weights": None, "preprocessing": None}  # The model has both by now.
    return ActivationExtractor(model, ModelOptions.parse(keywords))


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
    options: ReplayOptions, manifest: StoredManifest, second: ActivationExtractor | None
) -> list[Oracle]:
    """Create the oracles that the findings name. A folder never runs code, so that comes from the caller."""
    names = {finding.oracle for finding in manifest.findings}
    if "against" in names and second is None:
        raise UsageError(
            f"{options.folder} holds disagreements with a second model. Give that model with {option('against')}."
        )
    specs = ["finite", *list_oracle_specs(options.oracles), *(name for name in BUILT_IN if name in names)]
    oracles = choose_oracles(specs, second, manifest.settings.tolerance)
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
    failing_rows: list[int] = []
    failing_sources: set[int] = set()
    for chunk in chunks(range(len(oracle_names)), default_chunk_size(inputs.x[:1].nbytes)):
        rows = slice(chunk.start, chunk.stop)
        batch = _make_batch(inputs.x[rows], manifest.settings)
        outputs = extractor.predict(batch).outputs
        task = extractor.task
        check_oracles(oracles, extractor)
        if manifest.classes != task.classes:
            raise NncovError(
                f"The findings are of a model with {manifest.classes} classes, and this has {task.classes}. "
                "Replay them on a version of the same model."
            )

        # Several findings may share an original, which is run once.
        _, first_rows, original_of_row = np.unique(inputs.source[rows], return_index=True, return_inverse=True)
        originals = _make_batch(inputs.originals(first_rows + chunk.start), manifest.settings)
        original_outputs = extractor.predict(originals).outputs[original_of_row]
        labels = None if manifest.classes is None else as_tensor(inputs.y[rows])
        expected = task.expected(labels, original_outputs)
        original_failed = task.failed(task.predict(original_outputs), expected)
        failing_sources.update(inputs.source[rows][original_failed.numpy()].tolist())

        verdicts = apply_oracles(oracles, OracleInput(task, batch, outputs, expected, original_outputs))
        failed = np.zeros(len(batch), bool)
        for oracle, verdict in zip(oracles, verdicts, strict=True):
            applies = (oracle_names[rows] == oracle.name) | isinstance(oracle, FiniteOracle)
            failed |= verdict.failed.numpy() & applies
        failing_rows += (np.flatnonzero(failed) + chunk.start).tolist()
        extractor.report_progress("Replaying", chunk.stop, len(oracle_names))
    return failing_rows, len(failing_sources)


def _make_batch(x: np.ndarray, settings: StoredReplaySettings) -> Batch:
    indices = index_range(range(len(x)))
    if settings.records:
        return Batch.of_records(Records.from_schema(settings.records).with_json_rows(x), indices)
    return Batch(as_tensor(x), indices, made_for_model=settings.made_for_model)
