"""`combine`: shards, or runs on different suites, as one run."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nncov.criteria.base import Criterion
from nncov.criteria.registry import criterion_class
from nncov.criteria.result import Result
from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError, UsageError, format_list
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable, report_damage
from nncov.runs.activity import LayerActivity
from nncov.runs.run import Run, as_run
from nncov.runs.samples import worth_keeping
from nncov.runs.table import InputTable


def combine(*runs: Run | PathLike | list[Run | PathLike], out: PathLike | None = None, samples: bool = True) -> Run:
    """The run that measuring all their inputs together would have given. It is saved to `out`.

    Shards of one suite keep their input indices. Other runs follow one another in the order given.
    """
    given = [run for item in runs for run in (item if isinstance(item, list) else [item])]
    if not given:
        raise UsageError("There is nothing to combine. Give at least one run.")
    if out is not None:
        check_replaceable(out, "run")
    parts = [as_run(run, samples) for run in given]
    names = [f"run {at + 1}" if isinstance(run, Run) else str(run) for at, run in enumerate(given)]
    with report_damage("run", *(part._file for part in parts)):
        whole = _combined(parts, names, repeats=False)
    if out is not None:
        whole.save(out)
    return whole


def combine_repeats(parts: Sequence[Run]) -> Run:
    """For recordings, in which the same inputs may well come twice."""
    return _combined(parts, [f"recording {at + 1}" for at in range(len(parts))], repeats=True)


def _combined(parts: Sequence[Run], names: Sequence[str], repeats: bool) -> Run:
    for at, part in enumerate(parts):
        _check_pair(parts[0], part, f"{names[0]} and {names[at]}")
    offsets, shards = _arrange(parts, names, repeats)
    table = InputTable.join([replace(p.table, index=p.table.index + o) for p, o in zip(parts, offsets, strict=True)])
    samples = {i + offset: s for p, offset in zip(parts, offsets, strict=True) for i, s in p._samples.items()}
    merged = [_merge_criterion(result, parts, offsets) for result in parts[0].criteria]
    layers: dict[str, LayerActivity] = {}
    for layer in (layer for part in parts for layer in part.layers):
        layers[layer.name] = layers[layer.name].merged(layer) if layer.name in layers else layer
    first = next((part for part in parts if part.inputs), parts[0])
    measured = {name.partition("#")[0] for name in layers}
    return replace(
        first,
        criteria=tuple(result for result, _ in merged),
        layers=tuple(layers.values()),
        skipped=tuple(layer for layer in first.skipped if layer.name not in measured),
        table=table,
        sources=_united(part.sources for part in parts),
        shards=shards,
        class_names={index: name for part in reversed(parts) for index, name in part.class_names.items()},
        notes=_united(part.notes for part in parts),
        _warnings=_united(part._warnings for part in parts),
        _samples={i: samples[i] for i in table.index[worth_keeping(table)].tolist() if i in samples},
        _states=tuple(state for _, state in merged),
        _file=" or ".join(part._file for part in parts if part._file) or None,
    )


def _check_pair(first: Run, other: Run, names: str) -> None:
    differences = first.origin.differences(other.origin)
    if odd := {result.label for result in first.criteria} ^ {result.label for result in other.criteria}:
        differences.append(f"the criteria (only one has {format_list(sorted(odd))})")
    widths = {layer.name: layer.neurons for layer in first.layers}
    if resized := [layer.name for layer in other.layers if widths.get(layer.name, layer.neurons) != layer.neurons]:
        differences.append(f"the width of {format_list(resized)}")
    if differences:
        raise NncovError(f"{names} differ in {'; '.join(differences)}. Measure them alike to combine them.")


def _arrange(
    parts: Sequence[Run], names: Sequence[str], repeats: bool
) -> tuple[list[int], tuple[tuple[int, int], ...]]:
    """Each part's index offset, and the shards that the whole holds if it is of one sharded suite."""
    # Only file names count: machines keep the same data under different paths.
    files = [tuple(source.replace("\\", "/").rpartition("/")[2] for source in part.sources) for part in parts]
    keys = [files[at] if part.shards else at for at, part in enumerate(parts)]
    suites: dict[object, list[int]] = {}
    for at, key in enumerate(keys):
        suites.setdefault(key, []).append(at)
    for i, j in () if repeats else itertools.combinations(range(len(parts)), 2):
        if set(parts[i].shards) & set(parts[j].shards) if keys[i] == keys[j] else _nested(parts[i], parts[j]):
            raise NncovError(f"{names[i]} and {names[j]} hold the same inputs, which would count twice. Drop one.")
    offsets, start = [0] * len(parts), 0
    for members in suites.values():
        if len(counts := {count for at in members for _, count in parts[at].shards}) > 1:
            raise NncovError(
                f"The shards come from splits into {format_list(sorted(counts))}, which overlap. Use one split."
            )
        for at in members:
            offsets[at] = start
        start += max(int(parts[at].table.index.max(initial=-1)) for at in members) + 1
    return offsets, tuple(sorted(shard for part in parts for shard in part.shards)) if len(suites) == 1 else ()


def _nested(first: Run, second: Run) -> bool:
    small, large = sorted((first.table.hash, second.table.hash), key=len)
    return bool(len(small) and small[0] in large and np.isin(small, large).all())


def _merge_criterion(
    result: Result, parts: Sequence[Run], offsets: list[int]
) -> tuple[Result, Mapping[str, Any] | None]:
    states = [part._states[[r.label for r in part.criteria].index(result.label)] for part in parts]
    if None in states:
        return parts[states.index(None)][result.label], None
    if len(parts) == 1:
        return result, states[0]
    whole, *others = (restore(result.name, state) for state in states if state)
    for other, offset in zip(others, offsets[1:], strict=True):
        other.renumber(offset)
        whole.merge(other)
    return whole.result(), {"params": whole.params, "state": to_arrays(whole.state())}


def restore_criterion(run: Run, spec: str) -> Criterion | None:
    """The criterion as it was when the run ended; None if it was undefined."""
    result = run[spec]
    stored = run._states[[other.label for other in run.criteria].index(result.label)]
    return None if stored is None else restore(result.name, stored)


def restore(name: str, stored: Mapping[str, Any]) -> Criterion:
    try:
        criterion = criterion_class(name)(**stored["params"])
    except UsageError as error:
        raise NncovError(f"The criterion '{name}' is not registered. Load its code with --plugin FILE.") from error
    criterion.load_state(to_tensors(stored["state"]))
    return criterion


def _united(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for items in lists for item in items))
