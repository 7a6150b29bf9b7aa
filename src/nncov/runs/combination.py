"""Combines shards, or runs on different suites, into one run."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.criteria.base import Criterion
from nncov.criteria.names import DEFAULTS, DEFAULTS_OF_FORMAT_1
from nncov.criteria.registry import criterion_class
from nncov.criteria.result import Result
from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError, UsageError, format_list, option
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable, report_damage
from nncov.results import merge_assumptions
from nncov.runs.activity import LayerActivity
from nncov.runs.compact import require_full
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.run import Run, as_run
from nncov.runs.samples import Sample, choose_sample_rows
from nncov.runs.table import InputTable
from nncov.runs.task_record import TaskRecord, setting_differences
from nncov.tasks.base import Task
from nncov.tasks.drawings import Drawing
from nncov.tasks.registry import create_task, find_task_class


def combine(*runs: Run | PathLike | list[Run | PathLike], out: PathLike | None = None, samples: bool = True) -> Run:
    """Make the run that measuring all the inputs of several runs together would have given.

    Shards of one suite keep their input indices. Other runs follow one another in the order given.

    Args:
        runs: Runs, paths of run files, or lists of either. They must have been measured alike.
        out: Where to save the combined run.
        samples: Whether to keep thumbnails, texts and file names.

    Returns:
        The combined run.

    Example:
        run = nncov.combine("first.nncov", "second.nncov", out="both.nncov")
    """
    sources: list[Run | PathLike] = []
    for item in runs:
        sources += item if isinstance(item, list) else [item]
    if not sources:
        raise UsageError("There is nothing to combine. Give at least one run.")
    if out is not None:
        check_replaceable(out, "run")
    parts = [as_run(source, samples) for source in sources]
    for part in parts:
        require_full(part, "be combined")
    names = [f"run {number}" if isinstance(source, Run) else str(source) for number, source in enumerate(sources, 1)]
    with report_damage("run", *(part._file for part in parts)):
        _check_measured_alike(parts, names)
        _check_inputs_distinct(parts, names)
        combined = _merge_runs(parts)
    if out is not None:
        combined.save(out)
    return combined


def combine_repeats(parts: Sequence[Run]) -> Run:
    """Combine recordings, in which the same inputs may well come twice."""
    _check_measured_alike(parts, [f"recording {number}" for number in range(1, len(parts) + 1)])
    return _merge_runs(parts)


def restore_criterion(run: Run, spec: str) -> Criterion | None:
    """Return a criterion as it was when the run ended, or None if it was undefined."""
    require_full(run, "name a witness")
    result = run[spec]
    stored = run._stored_criterion(result.label)
    return None if stored is None else _rebuild_criterion(result.name, stored)


def _check_measured_alike(parts: Sequence[Run], names: Sequence[str]) -> None:
    first = parts[0]
    widths = {layer.name: layer.neurons for layer in first.layers}
    for other, name in zip(parts[1:], names[1:], strict=True):
        differences: list[str] = [*first.origin.differences(other.origin)]
        unshared = {result.label for result in first} ^ {result.label for result in other}
        if unshared and not (_has_default_criteria(first) and _has_default_criteria(other)):
            differences.append(f"the criteria (only one has {format_list(sorted(unshared))})")
        resized = [layer.name for layer in other.layers if widths.get(layer.name, layer.neurons) != layer.neurons]
        if resized:
            differences.append(f"the width of {format_list(resized)}")
        moved = {name for _, name in first.class_names.items() - other.class_names.items()}
        moved &= {name for _, name in other.class_names.items() - first.class_names.items()}
        if moved:
            differences.append(f"the indices of the classes {format_list(sorted(moved))}")
        differences += _task_differences(next((part for part in parts if part.inputs), first), other)
        if differences:
            raise NncovError(
                f"{names[0]} and {name} differ in {'; '.join(differences)}. Measure them alike to combine them."
            )


def _task_differences(first: Run, second: Run) -> list[str]:
    """Return how the tasks of two runs differ, besides what their origins show."""
    if not (first.inputs and second.inputs) or "classification" in (first.task, second.task):
        return []
    if first.task != second.task:
        return [f"{option('task')} ({first.task} and {second.task})"]
    if (first.table.outcomes is None) != (second.table.outcomes is None):
        return ["their predictions (a recording has none)"]
    return setting_differences(first._task_record, second._task_record)


def _has_default_criteria(run: Run) -> bool:
    return tuple(result.label for result in run) in (DEFAULTS, DEFAULTS_OF_FORMAT_1)


def _check_inputs_distinct(parts: Sequence[Run], names: Sequence[str]) -> None:
    suites = _identify_suites(parts)
    for first, second in itertools.combinations(range(len(parts)), 2):
        if suites[first] == suites[second]:
            overlap = bool(set(parts[first].shards) & set(parts[second].shards))
        else:
            overlap = _one_contains_the_other(parts[first], parts[second])
        if overlap:
            raise NncovError(
                f"{names[first]} and {names[second]} hold the same inputs, which would count twice. Drop one."
            )


def _one_contains_the_other(first: Run, second: Run) -> bool:
    smaller, larger = sorted((first.table.hash, second.table.hash), key=len)
    # Testing one hash first spares most pairs the full comparison.
    return bool(len(smaller) and smaller[0] in larger and np.isin(smaller, larger).all())


def _identify_suites(parts: Sequence[Run]) -> list[object]:
    """Return a key for each run. Only the shards of one suite have the same key."""
    keys: list[object] = []
    for position, part in enumerate(parts):
        # Only file names count, because machines keep the same data under different paths.
        file_names = tuple(source.replace("\\", "/").rpartition("/")[2] for source in part.sources)
        keys.append(file_names if part.shards else position)
    return keys


def _index_offsets(parts: Sequence[Run]) -> list[int]:
    """Return what to add to each run's input indices, so that the suites follow one another."""
    suites = _identify_suites(parts)
    starts = {}
    next_index = 0
    for suite in dict.fromkeys(suites):
        members = [part for part, key in zip(parts, suites, strict=True) if key == suite]
        shard_counts = {count for part in members for _, count in part.shards}
        if len(shard_counts) > 1:
            raise NncovError(
                f"The shards come from splits into {format_list(sorted(shard_counts))}, which overlap. Use one split."
            )
        starts[suite] = next_index
        next_index += max(int(part.table.index.max(initial=-1)) for part in members) + 1
    return [starts[suite] for suite in suites]


def _merge_runs(parts: Sequence[Run]) -> Run:
    offsets = _index_offsets(parts)
    tables = []
    samples: dict[int, Sample] = {}
    for part, offset in zip(parts, offsets, strict=True):
        tables.append(replace(part.table, index=part.table.index + offset))
        samples |= {index + offset: sample for index, sample in part._samples.items()}
    table = InputTable.join(tables)
    sample_indices = table.index[choose_sample_rows(table)].tolist()
    results = max((part.criteria for part in parts), key=len)
    criteria = [_merge_criterion(result, parts, offsets) for result in results]
    layers = _merge_layers(parts)
    measured = {layer.name.partition("#")[0] for layer in layers}
    shards = []
    if len(set(_identify_suites(parts))) == 1:
        shards = sorted(shard for part in parts for shard in part.shards)
    # A run without inputs knows neither the task nor the skipped layers.
    template = next((part for part in parts if part.inputs), parts[0])
    class_names = {index: name for part in reversed(parts) for index, name in part.class_names.items()}
    metrics, record = _summarise(template, parts, offsets, table, class_names)
    return replace(
        template,
        criteria=tuple(result for result, _ in criteria),
        layers=layers,
        skipped=tuple(layer for layer in template.skipped if layer.name not in measured),
        table=table,
        sources=_distinct_items(part.sources for part in parts),
        shards=tuple(shards),
        metrics=metrics,
        class_names=class_names,
        _task_record=record,
        notes=_distinct_items(part.notes for part in parts),
        gates=(),
        assumptions=merge_assumptions(*(part.assumptions for part in parts)),
        _warnings=_distinct_items(part._warnings for part in parts),
        _samples={index: samples[index] for index in sample_indices if index in samples},
        _states=tuple(state for _, state in criteria),
        _diagnosis_data=_merge_diagnosis_data(parts, offsets, table),
        _file=" or ".join(part._file for part in parts if part._file) or None,
    )


def _summarise(
    template: Run, parts: Sequence[Run], offsets: Sequence[int], table: InputTable, class_names: dict[int, str]
) -> tuple[Mapping[str, float | None], TaskRecord | None]:
    """Have the task compute its metrics over the joined table. It gets no model."""
    record = template._task_record
    task_class = find_task_class(template.task) if record is None or record.has_own_metrics else Task
    if task_class is None:
        raise NncovError(
            f"The metrics of the task {template.task} need its code. Load that with {option('plugins')}, or import it."
        )
    task = create_task(task_class)
    if record is None:
        return task.metrics(torch.from_numpy(table.predicted), torch.from_numpy(table.label)), None
    drawings: dict[int, Drawing] = {}
    for part, offset in zip(parts, offsets, strict=True):
        if part._task_record is not None:
            task.facts = {**part._task_record.facts, **task.facts}
            drawings |= {index + offset: drawing for index, drawing in part._task_record.drawings.items()}
    task.class_names = class_names
    return replace(record, facts=task.facts).summarise(task, table, drawings)


def _merge_diagnosis_data(parts: Sequence[Run], offsets: Sequence[int], table: InputTable) -> DiagnosisData | None:
    """Return what `check` needs of all parts, or None if one lacks it or they ran different layers."""
    all_data = [part._diagnosis_data for part in parts if part._diagnosis_data is not None]
    if len(all_data) < len(parts) or len({data.test.layout for data in all_data if len(data.test.table)}) > 1:
        return None
    tests = [data.test.renumber(offset) for data, offset in zip(all_data, offsets, strict=True)]
    order = np.concatenate([test.table.index for test in tests]).argsort(kind="stable")
    metadata = {}
    for name in all_data[0].metadata:
        if all(name in data.metadata for data in all_data):
            metadata[name] = np.concatenate([data.metadata[name] for data in all_data])[order]
    return DiagnosisData(
        test=replace(InputSet.join(tests), table=table),
        train=next((data.train for data in all_data if data.train is not None), None),
        new=_merge_new_data(all_data, _identify_suites(parts)),
        seed=all_data[0].seed,
        metadata=metadata,
        slice_by=_distinct_items(data.slice_by for data in all_data),
    )


def _merge_new_data(all_data: Sequence[DiagnosisData], suites: Sequence[object]) -> InputSet | None:
    """Join the shards of each suite's new data. Different new data then follows one another, and repeats count once."""
    shards_by_suite: dict[object, list[InputSet]] = {}
    for data, suite in zip(all_data, suites, strict=True):
        if data.new is not None:
            shards_by_suite.setdefault(suite, []).append(data.new)
    distinct: dict[str, InputSet] = {}
    next_index = 0
    for shards in shards_by_suite.values():
        new = InputSet.join(shards)
        if new.table.fingerprint not in distinct:
            distinct[new.table.fingerprint] = new.renumber(next_index)
            next_index += int(new.table.index.max(initial=-1)) + 1
    return InputSet.join(list(distinct.values())) if distinct else None


def _merge_layers(parts: Sequence[Run]) -> tuple[LayerActivity, ...]:
    layers: dict[str, LayerActivity] = {}
    for part in parts:
        for layer in part.layers:
            layers[layer.name] = layers[layer.name].merge(layer) if layer.name in layers else layer
    return tuple(layers.values())


def _merge_criterion(
    result: Result, parts: Sequence[Run], offsets: Sequence[int]
) -> tuple[Result, Mapping[str, Any] | None]:
    """Return a criterion's result and stored state over all parts. It is undefined if it is in any of them."""
    states = []
    for part in parts:
        if all(other.label != result.label for other in part):
            reason = "a part was measured by a release without it; measure that part again"
            return criterion_class(result.name)().undefined(reason), None
        stored = part._stored_criterion(result.label)
        if stored is None:
            return part[result.label], None
        states.append(stored)
    if len(parts) == 1:
        return result, states[0]
    merged = _rebuild_criterion(result.name, states[0])
    for stored, offset in zip(states[1:], offsets[1:], strict=True):
        other = _rebuild_criterion(result.name, stored)
        other.renumber(offset)
        merged.merge(other)
    return merged.result(), {"params": merged.params, "state": to_arrays(merged.state())}


def _rebuild_criterion(name: str, stored: Mapping[str, Any]) -> Criterion:
    try:
        criterion = criterion_class(name)(**stored["params"])
    except UsageError as error:
        raise NncovError(
            f"The criterion '{name}' is not registered. Load its code with {option('plugins')}, or import it."
        ) from error
    criterion.load_state(to_tensors(stored["state"]))
    return criterion


def _distinct_items(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for items in lists for item in items))
