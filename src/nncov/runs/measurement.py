"""`measure` and `layers`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nncov.capture.blocks import ActivationBlock, iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.layer_list import LayerList, MeasuredLayer
from nncov.capture.skipped_layers import skipped_layers
from nncov.config.options import ModelOptions
from nncov.criteria.base import Criterion
from nncov.data.findings_folder import findings_folder, originals_of
from nncov.data.suite import Shard, Suite
from nncov.errors import NncovError, UsageError
from nncov.io.cluster import ClusterConfig
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable
from nncov.models.loader import ModelLike
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import CriteriaLike, choose_criteria, guard_limits, reference_for
from nncov.runs.resume import MeasureCheckpoint
from nncov.runs.run import Run
from nncov.runs.run_builder import RunBuilder
from nncov.runs.shards import measure_sharded

LISTING_INPUTS = 32


def measure(
    model: ModelLike,
    test: Any,
    *,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    criteria: CriteriaLike | None = None,
    shard: str | Shard | None = None,
    originals: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Run:
    """Measure what `test` exercises in `model`, every criterion in one pass.

    `test` and `train` are paths, arrays, `(x, y)`, Datasets or iterables of batches. A `profile` path is
    written when `train` is given and read otherwise. The model is handed back as it was. `originals` holds, row
    for row, what the inputs of `test` were derived from, for MC/DC with `pairs=given`.
    The run is saved to `out`, with a checkpoint beside it meanwhile, from which `resume` goes on. With `workers` or
    `scheduler` the suite is measured in shards, on Dask.

        run = nncov.measure(model, test_loader, train=train_loader, criteria=["nlc", "kmnc:k=100"])
        run["kmnc"].value
    """
    chosen = choose_criteria(criteria, train is not None or profile is not None)
    checkpoint, where = MeasureCheckpoint(out, resume), ClusterConfig(workers, scheduler)
    if out is not None:
        check_replaceable(out, "run")
    if where and resume:
        raise UsageError("--resume is for one process. On Dask, a lost shard is measured again. Drop one of them.")
    if where:
        data, named = {"test": test, "train": train, "originals": originals}, None if criteria is None else chosen
        run = measure_sharded(measure, where, model, data, profile, named, shard, options)
    else:
        extractor = ActivationExtractor(model, ModelOptions.parse(options), thumbnails=True)
        before = _open_originals(extractor, test, originals, [c for c in chosen if c.needs_originals], shard)
        with suite_pass(extractor, test, train, profile, chosen, criteria is not None, shard, checkpoint) as job:
            for block in job.blocks:
                job.builder.add(block)
            for block in checkpoint.blocks(extractor, before, "Originals", job.builder) if before else ():
                job.builder.add_originals(block)
            if before and (extra := job.builder.without_originals):
                more = "fewer" if extra > 0 else "more"
                raise NncovError(f"There are {abs(extra):,} {more} originals than inputs. Give one for each, in order.")
            run = job.finish()
    if out is not None:
        run.save(out)
        checkpoint.remove()
    return run


def _open_originals(
    extractor: ActivationExtractor, test: Any, originals: Any, paired: list[Criterion], shard: str | Shard | None
) -> Suite | None:
    if not paired:
        if originals is not None:
            raise UsageError("Originals are for MC/DC on given pairs. Ask for that, as in -c ss:pairs=given.")
        return None
    if originals is None and (folder := findings_folder(test)):
        originals = originals_of(folder)
    if originals is None:
        raise UsageError(f"{paired[0].label} needs --originals DATA, or a findings folder as --test.")
    return extractor.reader.open_other(originals, extractor.options.limit, shard)


def layers(model: ModelLike, test: Any, **options: Any) -> LayerList:
    """What `measure` would measure and what it would skip, from the first 32 inputs or `limit` of them."""
    extractor = ActivationExtractor(
        model, ModelOptions.parse({**options, "limit": options.get("limit") or LISTING_INPUTS})
    )
    suite = extractor.reader.open(test)
    with extractor.running():
        if not sum(len(block) for block in iter_blocks(extractor, suite, "Trying")):
            raise NncovError("The data is empty. Give at least one input.")
        measured = [MeasuredLayer(name, extractor.plan.kinds[name], width) for name, width in extractor.widths.items()]
        trace = str(extractor.trace) if extractor.trace else None
        remarks = [*extractor.warnings(), *extractor.notes()]
        return LayerList(tuple(measured), tuple(skipped_layers(extractor)), trace, tuple(remarks))


@dataclass(frozen=True)
class SuitePass:
    suite: Suite
    builder: RunBuilder
    blocks: Iterator[ActivationBlock]

    def finish(self) -> Run:
        return self.builder.finish(self.suite.names, self.suite.shard)


@contextmanager
def suite_pass(
    extractor: ActivationExtractor,
    test: Any,
    train: Any,
    profile: Profile | PathLike | None,
    criteria: Sequence[Criterion],
    strict: bool = True,
    shard: str | Shard | None = None,
    checkpoint: MeasureCheckpoint | None = None,
) -> Iterator[SuitePass]:
    """Fits the criteria and opens the suite."""
    suite, checkpoint = extractor.reader.open(test, shard=shard), checkpoint or MeasureCheckpoint()
    known = all(source.length is not None for source in suite.sources)
    guard_limits(extractor, criteria, strict, suite.estimate if known else None)
    with reference_for(extractor, train, profile, criteria, checkpoint) as fit, extractor.running():
        settings = {
            "criterion": [criterion.label for criterion in criteria],
            "shard": suite.shard and "{}/{}".format(*suite.shard),
            "train": train is not None,
        }
        given = fit() if train is None else None
        checkpoint.adopt(extractor, settings, given.origin.reference if given else None)
        batches = extractor.batches(suite)
        builder = RunBuilder(extractor, criteria, fit(), strict)
        yield SuitePass(suite, builder, checkpoint.blocks(extractor, suite, "Suite", builder, batches))
