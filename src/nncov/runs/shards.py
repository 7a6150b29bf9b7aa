"""`measure` on Dask: one worker fits the reference, each measures a shard, and the runs are combined."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nncov.config.options import Progress
from nncov.criteria.base import Criterion
from nncov.criteria.registry import registered_criteria
from nncov.data.suite import Shard, parse_shard
from nncov.errors import UsageError, format_list
from nncov.io.cluster import Cluster, ClusterConfig, WorkerDied, connect_cluster
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable
from nncov.io.user_code import load_module
from nncov.runs.combination import combine
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import fit
from nncov.runs.run import Run

# For a scheduler whose workers have yet to arrive.
SHARDS = 8
# Of the modules that `load_module` makes of files.
PREFIX = "_nncov_"


def measure_sharded(
    measure: Callable[..., Run],
    where: ClusterConfig,
    model: Any,
    data: Mapping[str, Any],
    profile: Profile | PathLike | None,
    criteria: Sequence[Criterion] | None,
    shard: str | Shard | None,
    options: Mapping[str, Any],
) -> Run:
    """`data` has `test`, `train` and `originals`. Without `criteria`, the default set is measured."""
    _check(data, criteria or ())
    train, report = data["train"], options.get("progress") or (lambda *_: None)
    if train is not None and isinstance(profile, Profile):
        raise UsageError("Both train and a fitted profile were given. Keep one.")
    if train is not None and profile is not None and not isinstance(profile, Profile):
        check_replaceable(profile, "profile")
    # A criterion from a file has no module that a worker could import, so the file is loaded there.
    modules = {type(c).__module__ for c in criteria or ()}
    files = [str(sys.modules[name].__file__) for name in modules if name.startswith(PREFIX)]
    specs = [c.label if type(c).__module__.startswith(PREFIX) else c for c in criteria or ()] or None
    common = {**options, "progress": None, "criteria": specs}
    paths = [Path(item) for given in (model, *data.values()) for item in _names(given) if Path(item).exists()]
    fitted = profile if train is not None or profile is None or isinstance(profile, Profile) else Profile.load(profile)
    with connect_cluster(where, paths) as cluster:
        if train is not None:
            (fitted,) = _results(cluster, [partial(_call, files, fit, model, train, **common)], "Reference", report)
        (first, step), count = parse_shard(shard) or (0, 1), cluster.size or SHARDS
        job = partial(_call, files, measure, model, data["test"], profile=fitted, originals=data["originals"], **common)
        jobs = [partial(job, shard=(first + step * at, step * count)) for at in range(count)]
        run = combine(_results(cluster, jobs, "Shards", report))
    if train is not None and isinstance(fitted, Profile) and profile is not None and not isinstance(profile, Profile):
        fitted.save(profile)
    return replace(run, shards=() if shard is None else ((first, step),))


def _check(data: Mapping[str, Any], criteria: Sequence[Criterion]) -> None:
    if ordered := [criterion.label for criterion in criteria if not criterion.order_free]:
        raise UsageError(
            f"Shards of {format_list(ordered)} cannot be merged. Leave it out, or measure without workers."
        )
    if unknown := [criterion.label for criterion in criteria if criterion.name not in registered_criteria()]:
        raise UsageError(f"Shards are merged by the criterion's name. Decorate {unknown[0]} with @nncov.register.")
    for name, given in data.items():
        shuffles = name != "train" and "Random" in type(getattr(given, "sampler", None)).__name__
        if hasattr(given, "__next__") or shuffles:
            raise UsageError(
                f"Each worker reads {name} itself, so it must not shuffle or run out. Give a path or a Dataset."
            )


def _names(given: Any) -> Iterator[str | Path]:
    for item in given if isinstance(given, list | tuple) and len(given) < 1000 else [given]:
        if isinstance(item, Path) or (isinstance(item, str) and 0 < len(item.encode()) < 255):
            yield item


def _call(files: Sequence[str], function: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    for file in files:
        load_module(file)
    return function(*arguments, **more)


def _results(cluster: Cluster, jobs: Sequence[Callable[[], Any]], stage: str, report: Progress) -> list[Any]:
    found: dict[int, Any] = {}
    report(stage, 0, len(jobs))
    for at, result in cluster.finished(
        [cluster.submit(job) for job in jobs], partial(report, "No workers yet", 0, None)
    ):
        if isinstance(result, WorkerDied):
            raise result
        found[at] = result
        report(stage, len(found), len(jobs))
    return [found[at] for at in range(len(jobs))]
