"""Measures a suite on Dask: one worker fits the reference, each measures a shard, and the runs are combined."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nncov.config.coverage_options import CheckOptions, FitOptions, MeasureOptions
from nncov.config.declarations import Options
from nncov.config.options import ModelOptions, Progress
from nncov.criteria.base import Criterion
from nncov.criteria.registry import registered_criteria
from nncov.data.suite import parse_shard
from nncov.errors import (
    OptionFormatter,
    UsageError,
    current_option_formatter,
    format_list,
    option,
    use_option_formatter,
)
from nncov.io.cluster import Cluster, ClusterConfig, WorkerDied, connect_cluster
from nncov.io.user_code import load_module
from nncov.runs.combination import combine
from nncov.runs.measurement import measure_suite
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import choose_criteria, fit_profile, profile_destination
from nncov.runs.run import Run
from nncov.tasks.registry import create_task

# A scheduler whose workers have yet to arrive gets this many shards.
DEFAULT_SHARDS = 8
# `load_module` starts the names of the modules that it makes of files with this.
FILE_MODULE_PREFIX = "_nncov_"
# A longer list holds inputs rather than paths, and a longer text cannot be a file name.
_MAX_PATHS = 1000
_MAX_NAME_BYTES = 255


def measure_sharded(options: MeasureOptions) -> Run:
    """Measure a suite in shards on a Dask cluster, and save the run if the options name a file for it."""
    criteria = [] if options.criteria is None else choose_criteria(options.criteria, options.has_reference)
    cluster_config = ClusterConfig(options.workers, options.scheduler)
    _check_shardable(options, criteria)
    create_task(options.task)  # Combining the shards may need the code of a user's task.
    profile = options.profile
    destination = None
    if options.train is not None:
        destination = profile_destination(profile)
    elif profile is not None and not isinstance(profile, Profile):
        profile = Profile.load(profile)

    files, portable_criteria = _make_portable(criteria)
    keywords = options.keywords(ModelOptions)
    keywords |= {"model": options.model, "criteria": portable_criteria or None, "progress": None}
    job = partial(_run_on_worker, files, current_option_formatter())
    progress = options.progress or (lambda stage, done, total: None)
    first, step = parse_shard(options.shard) or (0, 1)
    is_check = isinstance(options, CheckOptions)
    new = options.keywords().get("new")
    paths = _existing_paths([options.model, options.test, options.train, options.originals, new])

    with connect_cluster(cluster_config, paths) as cluster:
        if options.train is not None:
            fit_job = partial(
                job, partial(fit_profile, diagnose=is_check), FitOptions, {**keywords, "train": options.train}
            )
            (profile,) = _run_jobs(cluster, [fit_job], "Reference", progress)
        keywords |= {"test": options.test, "originals": options.originals, "profile": profile}
        if is_check:
            keywords["new"] = new
        count = cluster.size or DEFAULT_SHARDS
        shards = [(first + step * number, step * count) for number in range(count)]
        jobs = [partial(job, measure_suite, type(options), {**keywords, "shard": shard}) for shard in shards]
        run = combine(_run_jobs(cluster, jobs, "Shards", progress))

    run = replace(run, shards=() if options.shard is None else ((first, step),))
    if destination is not None:
        profile.save(destination)
    if options.out is not None:
        run.save(options.out)
    return run


def _check_shardable(options: MeasureOptions, criteria: Sequence[Criterion]) -> None:
    """Refuse criteria whose shards cannot be merged, and data that workers cannot each read for themselves."""
    if options.resume:
        raise UsageError(
            f"{option('resume', True)} is for one process. On Dask, a lost shard is measured again. Drop one of them."
        )
    ordered = [criterion.label for criterion in criteria if not criterion.order_free]
    if ordered:
        raise UsageError(
            f"Shards of {format_list(ordered)} cannot be merged. Leave it out, or measure without workers."
        )
    unknown = [criterion.label for criterion in criteria if criterion.name not in registered_criteria()]
    if unknown:
        raise UsageError(f"Shards are merged by the criterion's name. Decorate {unknown[0]} with @nncov.register.")
    for name in ("test", "train", "originals", "new"):
        data = options.keywords().get(name)
        shuffles = name != "train" and "Random" in type(getattr(data, "sampler", None)).__name__
        if hasattr(data, "__next__") or shuffles:
            raise UsageError(
                f"Each worker reads {name} itself, so it must not shuffle or run out. Give a path or a Dataset."
            )


def _make_portable(criteria: Sequence[Criterion]) -> tuple[list[str], list[Criterion | str]]:
    """Return the files that a worker has to load, and the criteria in a form that can be sent to it.

    A criterion from a file has no module that a worker could import, so it travels as its label.
    """
    files = []
    portable: list[Criterion | str] = []
    for criterion in criteria:
        module = type(criterion).__module__
        if module.startswith(FILE_MODULE_PREFIX):
            files.append(str(sys.modules[module].__file__))
            portable.append(criterion.label)
        else:
            portable.append(criterion)
    return list(dict.fromkeys(files)), portable


def _existing_paths(arguments: Iterable[Any]) -> list[Path]:
    """Return the files and folders that the arguments name, which the workers have to see too."""
    paths = []
    for argument in arguments:
        is_short_list = isinstance(argument, list | tuple) and len(argument) < _MAX_PATHS
        for item in argument if is_short_list else [argument]:
            may_be_path = isinstance(item, Path) or (isinstance(item, str) and 0 < len(item.encode()) < _MAX_NAME_BYTES)
            if may_be_path and Path(item).exists():
                paths.append(Path(item))
    return paths


def _run_on_worker(
    files: Sequence[str],
    formatter: OptionFormatter,
    engine: Callable[[Any], Any],
    options_class: type[Options],
    keywords: dict[str, Any],
) -> Any:
    with use_option_formatter(formatter):
        for file in files:
            load_module(file)
        return engine(options_class.parse(keywords))


def _run_jobs(cluster: Cluster, jobs: Sequence[Callable[[], Any]], stage: str, progress: Progress) -> list[Any]:
    """Run jobs on the cluster, and return their results in the same order."""
    results: dict[int, Any] = {}
    progress(stage, 0, len(jobs))
    futures = [cluster.submit(job) for job in jobs]
    for position, result in cluster.finished(futures, partial(progress, "No workers yet", 0, None)):
        if isinstance(result, WorkerDied):
            raise result
        results[position] = result
        progress(stage, len(results), len(jobs))
    return [results[position] for position in range(len(jobs))]
