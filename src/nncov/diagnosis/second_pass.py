"""Reads what a diagnosis needs beyond its run: the user's columns, missing thumbnails, and inputs to test causes on.

Which inputs are needed shows only once the findings are known, so those few are read a second time. They are recognised
by their hashes, which also serves a loader that shuffles. Data that can be read only once is left alone.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import CheckOptions
from nncov.data.batch import Batch, content_hashes
from nncov.data.formats.audio_folder import AudioFolderSource
from nncov.data.formats.image_folder import ImageFolderSource
from nncov.data.image_ops import encode_thumbnails, make_thumbnails
from nncov.data.records import RESERVED_PREFIX
from nncov.data.source import ReadOptions
from nncov.data.subset import write_subset
from nncov.data.suite import Suite, is_audio, open_suite
from nncov.data.table import TableOptions, normalise_column_name
from nncov.data.waveforms import PREVIEW_RATE, encode_mp3, make_preview
from nncov.diagnosis.causes import check_cause, has_mutator
from nncov.diagnosis.descriptions import CauseTest
from nncov.diagnosis.examples import DRAWN_EXAMPLES, identify_group, list_non_members, list_shown_inputs
from nncov.diagnosis.findings import Cause, ConfirmedGroup, DataName, Gap
from nncov.diagnosis.headlines import add_headlines
from nncov.diagnosis.metadata import Metadata, load_metadata, read_clip_columns, read_other_columns
from nncov.diagnosis.results import Diagnosis
from nncov.errors import NncovError, ResultWarning, option
from nncov.runs.input_set_builder import encode_features
from nncov.runs.origin import Origin
from nncov.runs.reference_fit import follow_reference
from nncov.runs.table import InputTable

# A cause is tested on this many inputs, for this many of the slices and of the gaps.
CAUSE_INPUTS = 200
CAUSES_TESTED = 3


def complete_diagnosis(diagnosis: Diagnosis, options: CheckOptions, extractor: ActivationExtractor | None) -> Diagnosis:
    """Return the diagnosis with thumbnails of its examples and with its causes, and write tests if they are asked for.

    `extractor` is the one that measured the run. Without it, the model is loaded if there is anything to do.
    """
    data = diagnosis.data
    groups = _choose_groups(diagnosis)
    has_thumbnails = data.test.properties is not None and data.test.properties.kind in ("image", "audio")
    missing = _list_missing_thumbnails(diagnosis) if has_thumbnails and options.samples else {}
    tests: list[Batch] = []
    if groups or any(missing.values()):
        extractor = extractor or _load_model(diagnosis, options)
        outsiders = [_list_outsiders(diagnosis, group) for group in groups]
        wanted: dict[DataName, set[int]] = {"test": set(), **missing}
        wanted["test"] = wanted["test"].union(*outsiders)
        with extractor.running():
            inputs = {
                name: _read_again(diagnosis, extractor, options, name, indices) for name, indices in wanted.items()
            }
            for name, indices in missing.items():
                input_set = data.input_sets[name]
                thumbnails = _make_thumbnails(extractor, {index: inputs[name].get(index) for index in indices})
                data = data.with_input_sets(
                    {name: replace(input_set, thumbnails={**input_set.thumbnails, **thumbnails})}
                )
            causes = dict(data.causes)
            for group, outside in zip(groups, outsiders, strict=True):
                batches = [inputs["test"][index] for index in outside if index in inputs["test"]]
                outcome = _test_cause(diagnosis, extractor, group, batches)
                if outcome is not None:
                    cause, moved = outcome
                    causes[identify_group(diagnosis, group)] = cause.to_dict()
                    if isinstance(group, Gap) and cause.reproduces:
                        tests.append(moved)
        diagnosis = add_headlines(replace(diagnosis, _diagnosis_data=replace(data, causes=causes)))
    if options.samples:
        diagnosis = _draw_examples(diagnosis, options, extractor)
    if options.tests_out is not None:
        diagnosis = _write_tests(diagnosis, options, tests)
    return diagnosis


def read_user_columns(
    options: CheckOptions, table: InputTable, slice_by: Sequence[str], extractor: ActivationExtractor | None
) -> Metadata:
    """Return the columns of `metadata`, and those of the test data itself that `slice_by` names."""
    folders = _open_audio_folders(options, extractor)
    if folders:
        test_columns = _choose_clip_columns(folders, table, slice_by, options.samples)
    else:
        test_columns = read_other_columns(options.test, table.index, slice_by, TableOptions.of(options, "test")).columns
    if options.metadata is None:
        return Metadata(test_columns)
    private_names = None if options.samples or extractor is None else _list_file_names(extractor, options, table)
    table_options = TableOptions.of(options, "metadata")
    metadata = load_metadata(options.metadata, table.index, private_names or table.names, table_options, options.test)
    warnings = list(metadata.warnings)
    for position, warning in enumerate(warnings):
        # These two give a file's name as an example.
        if private_names and warning.code in ("metadata-incomplete", "metadata-matches-nothing"):
            message = "The metadata has no row for some or all of the images. Check its column of file names."
            warnings[position] = ResultWarning(warning.code, message)
    return Metadata(test_columns | metadata.columns, tuple(warnings))


def _open_audio_folders(options: CheckOptions, extractor: ActivationExtractor | None) -> list[AudioFolderSource]:
    """Open the test data again if all of it is audio files. Nothing is decoded."""
    paths = options.test if isinstance(options.test, list) else [options.test]
    if not all(isinstance(path, str | Path) and os.path.exists(path) for path in paths):  # noqa: PTH110
        return []
    if extractor is None:
        read_options = ReadOptions(label="none", skip_unreadable=True, table=TableOptions.of(options, "test"))
    else:
        read_options = extractor.reader.read_options("test")
    if not paths or not all(is_audio(Path(path), read_options) for path in paths):
        return []
    sources = open_suite(options.test, read_options, options.labels).sources
    return [source for source in sources if isinstance(source, AudioFolderSource)]


def _choose_clip_columns(
    folders: Sequence[AudioFolderSource], table: InputTable, slice_by: Sequence[str], keeps_samples: bool
) -> dict[str, np.ndarray]:
    """Return the columns that `slice_by` names, and unless the data is private all others but the labels."""
    wanted = set(map(normalise_column_name, slice_by))
    label_columns = {folder.table.label_column for folder in folders if folder.table}
    return {
        name: values
        for name, values in read_clip_columns(folders, table.index).columns.items()
        if normalise_column_name(name) in wanted
        or (keeps_samples and name not in label_columns and not name.startswith(RESERVED_PREFIX))
    }


def _list_file_names(extractor: ActivationExtractor, options: CheckOptions, table: InputTable) -> list[str] | None:
    """Return the file name of each test image. A run without samples has none, and metadata is matched by them."""
    paths = options.test if isinstance(options.test, list) else [options.test]
    if not all(isinstance(path, str | Path) and os.path.isdir(path) for path in paths):  # noqa: PTH112
        return None
    sources = extractor.reader.open(options.test).sources
    folders = [source for source in sources if isinstance(source, ImageFolderSource | AudioFolderSource)]
    if not folders or len(folders) < len(sources):
        return None
    files = [file for folder in folders for file in folder.files]
    return [files[index] for index in table.index.tolist()]


def _choose_groups(diagnosis: Diagnosis) -> list[ConfirmedGroup]:
    """Return the first slices and gaps whose description some mutator fits."""
    chosen: list[ConfirmedGroup] = []
    if diagnosis.accuracy is not None:
        for groups in (diagnosis.slices, diagnosis.gaps):
            fitting = [group for group in groups if group._description and has_mutator(group._description)]
            chosen += fitting[:CAUSES_TESTED]
    return chosen


def _list_missing_thumbnails(diagnosis: Diagnosis) -> dict[DataName, set[int]]:
    return {name: indices - diagnosis.thumbnails(name).keys() for name, indices in list_shown_inputs(diagnosis).items()}


def _list_outsiders(diagnosis: Diagnosis, group: ConfirmedGroup) -> list[int]:
    """Return the indices of some labelled test inputs outside a group."""
    indices = list_non_members(diagnosis, group)
    has_label = diagnosis.table.label[np.searchsorted(diagnosis.table.index, indices)] >= 0
    outsiders: list[int] = indices[has_label][:CAUSE_INPUTS].tolist()
    return outsiders


def _load_model(diagnosis: Diagnosis, options: CheckOptions) -> ActivationExtractor:
    """Load the model of a run that was measured elsewhere, and check that it is the same."""
    extractor = ActivationExtractor(options.model, options, thumbnails=True, diagnose=True)
    follow_reference(extractor, options.train, options.profile)
    extractor.follow_task(diagnosis.task)
    differences = diagnosis.origin.differences(Origin.of(extractor), reference=False)
    if differences:
        raise NncovError(
            f"The run and this call differ in {'; '.join(differences)}. Use the same, or give only the run."
        )
    return extractor


def _read_again(
    diagnosis: Diagnosis, extractor: ActivationExtractor, options: CheckOptions, name: DataName, indices: set[int]
) -> dict[int, Batch]:
    """Return by index those of the wanted inputs that can be read again, each as a batch with its label."""
    source: Any = options.keywords().get(name)
    if not indices or source is None or isinstance(source, Iterator):
        return {}
    table = diagnosis.data.input_sets[name].table
    rows_by_hash: dict[int, list[int]] = {}
    for row in np.searchsorted(table.index, sorted(indices)).tolist():
        rows_by_hash.setdefault(int(table.hash[row]), []).append(row)
    inputs = {}
    # The findings stand without these inputs, so data that has gone or run out is no error.
    with suppress(NncovError):
        reader = extractor.reader
        suite = reader.open_new(source) if name == "new" else reader.open(source, name)
        for batch in _read_batches(replace(suite, ignores_labels=True), sorted(indices), options.batch_size):
            for position, content_hash in enumerate(content_hashes(batch).tolist()):
                for row in rows_by_hash.pop(content_hash, ()):
                    index = torch.tensor([table.index[row]])
                    inputs[int(index)] = replace(
                        batch.take([position]), indices=index, labels=torch.tensor([table.label[row]])
                    )
            if not rows_by_hash:
                break
    return inputs


def _read_batches(suite: Suite, indices: Sequence[int], batch_size: int | None) -> Iterator[Batch]:
    """Yield batches that hold at least these inputs. Of folders, no other file is decoded."""
    if all(isinstance(source, ImageFolderSource | AudioFolderSource) for source in suite.sources):
        for index in indices:
            yield from replace(suite, shard=(index, sys.maxsize), limit=index + 1).batches(None)
    else:
        yield from suite.batches(batch_size)


def _draw_examples(diagnosis: Diagnosis, options: CheckOptions, extractor: ActivationExtractor | None) -> Diagnosis:
    """Return the diagnosis with drawings of the first examples of its weak spots."""
    record = diagnosis._task_record
    properties = diagnosis.data.test.properties
    # The examples of a table show their labels and predictions in full already.
    if record is None or properties is None or properties.kind == "table" or isinstance(options.test, Iterator):
        return diagnosis
    headlines = [headline for headline in diagnosis.headlines if headline.kind in ("slice", "group")]
    wanted = {example.index for headline in headlines for example in headline.examples[:DRAWN_EXAMPLES]}
    indices = sorted(wanted - record.drawings.keys())
    if not indices:
        return diagnosis
    table = diagnosis.table
    missing = dict(zip(table.hash[np.searchsorted(table.index, indices)].tolist(), indices, strict=True))
    drawings = dict(record.drawings)
    extractor = extractor or _load_model(diagnosis, options)
    task = extractor.task
    if task.name != diagnosis.task:
        return diagnosis
    with suppress(NncovError), extractor.running():
        for chunk in _read_batches(extractor.reader.open(options.test), indices, options.batch_size):
            for position, content_hash in enumerate(content_hashes(chunk).tolist()):
                if content_hash in missing:
                    ((batch, activations),) = extractor.extract(chunk.take([position]), decode=True)
                    drawing = task.draw(batch, activations.decoded[0], task.read_labels(batch)[0])
                    index = missing.pop(content_hash)
                    if drawing is not None:
                        drawings[index] = drawing
            if not missing:
                break
    return replace(diagnosis, _task_record=replace(record, drawings=drawings))


def _make_thumbnails(extractor: ActivationExtractor, inputs: Mapping[int, Batch | None]) -> dict[int, bytes]:
    thumbnails = {}
    for index, batch in inputs.items():
        images = None if batch is None else extractor.runner.as_images(batch)
        if images is not None:
            (file,) = encode_thumbnails([make_thumbnails(images, extractor.options.bounds)[0].numpy()])
            thumbnails[index] = file or b""
        elif batch is not None and batch.sampling_rate:
            thumbnails[index] = encode_mp3(make_preview(batch.clips()[0], batch.sampling_rate), PREVIEW_RATE)
    return thumbnails


def _test_cause(
    diagnosis: Diagnosis, extractor: ActivationExtractor, group: ConfirmedGroup, batches: Sequence[Batch]
) -> tuple[Cause, Batch] | None:
    """Change labelled inputs as a group's description suggests. Return the outcome, and those that moved into it."""
    if not batches or group._description is None or not isinstance(batches[0].inputs, torch.Tensor):
        return None
    outsiders = Batch.join([batch for batch in batches if batch.inputs.shape == batches[0].inputs.shape])
    layout = diagnosis.data.test.layout
    latest_members = np.zeros(0, bool)

    def contains(batch: Batch) -> np.ndarray:
        nonlocal latest_members
        features = [encode_features(layout, activations) for _, activations in extractor.extract(batch)]
        latest_members = group.rule.contains(np.concatenate(features))
        return latest_members

    outcome = check_cause(extractor, outsiders, group._description, contains, diagnosis.data.seed)
    if outcome is None:
        return None
    test, changed = outcome
    return _word_cause(test), changed.take(np.flatnonzero(latest_members).tolist())


def _word_cause(test: CauseTest) -> Cause:
    before = test.accuracy_before.value
    after = test.accuracy_after.value
    change = test.change[0].upper() + test.change[1:]
    moved = f"{test.share_after.successes:,} of {test.inputs:,} other test inputs into this group"
    if test.is_cause:
        sentence = (
            f"{change} moved {moved}, and took the accuracy on all {test.inputs:,} from {before:.0%} to {after:.0%}."
        )
    else:
        sentence = f"{change} moved only {moved}, so it is probably not the cause."
    return Cause(test.change, test.inputs, test.share_after.successes, before, after, test.is_cause, sentence)


def _write_tests(diagnosis: Diagnosis, options: CheckOptions, tests: Sequence[Batch]) -> Diagnosis:
    """Write the changed test inputs that fill gaps, or warn that there are none."""
    assert options.tests_out is not None
    if not tests:
        message = (
            f"{options.tests_out} was not written, because no gap could be reproduced by changing test images. "
            f"Label inputs of the gaps instead, which {option('csv')} lists."
        )
        warnings = (*diagnosis._diagnosis_warnings, ResultWarning("no-tests-written", message))
        return replace(diagnosis, _diagnosis_warnings=warnings)
    batch = Batch.join(tests)
    assert batch.labels is not None
    suite = Suite([], _started=iter([batch]))
    write_subset(Path(options.tests_out), suite, batch.indices.numpy(), batch.labels.numpy(), content_hashes(batch))
    return diagnosis
