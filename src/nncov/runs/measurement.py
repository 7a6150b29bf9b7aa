"""`measure` and `layers`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nncov.capture.skipped_layers import skipped_layers
from nncov.io.cluster import ClusterConfig
from nncov.criteria.base import Criterion
from nncov.data.findings_folder import findings_folder, originals_of
from nncov.data.suite import Shard, Suite
from nncov.errors import NncovError, UsageError
from nncov.io.files import PathLike
from nncov.capture.layer_list import LayerList, MeasuredLayer
from nncov.models.loader import ModelLike
from nncov.capture.blocks import ActivationBlock
from nncov.runs.run_builder import RunBuilder
from nncov.runs.reference_fit import CriteriaLike, choose_criteria, guard_limits, reference_for
from nncov.runs.instrument import Instrument
from nncov.config.options import Options
from nncov.runs.profile import Profile
from nncov.runs.resume import MeasureCheckpoint
from nncov.runs.run import Run
from nncov.runs.shards import measure_sharded
from nncov.io.storage import check_replaceable

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    **options: "Unpack[Options]",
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
        instrument = Instrument(model, options)
        before = _open_originals(instrument, test, originals, [c for c in chosen if c.needs_originals], shard)
        with suite_pass(instrument, test, train, profile, chosen, criteria is not None, shard, checkpoint) as job:
            for block in job.blocks:
                job.builder.add(block)
            for block in checkpoint.blocks(instrument, before, "Originals", job.builder) if before else ():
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
    instrument: Instrument, test: Any, originals: Any, paired: list[Criterion], shard: str | Shard | None
) -> Suite | None:
    if not paired:
        if originals is not None:
            raise UsageError("Originals are for MC/DC on given pairs. Ask for that, as in -c ss:pairs=given.")
        return None
    if originals is None and (folder := findings_folder(test)):
        originals = originals_of(folder)
    if originals is None:
        raise UsageError(f"{paired[0].label} needs --originals DATA, or a findings folder as --test.")
    return instrument.open_other(originals, instrument.options.get("limit"), shard)


def layers(model: ModelLike, test: Any, **options: "Unpack[Options]") -> LayerList:
    """What `measure` would measure and what it would skip, from the first 32 inputs or `limit` of them."""
    instrument = Instrument(model, {**options, "limit": options.get("limit") or LISTING_INPUTS}, pictures=False)
    suite, capture = instrument.open(test), instrument.capture
    with instrument.running():
        if not sum(len(block) for block in instrument.blocks(suite, "Trying")):
            raise NncovError("The data is empty. Give at least one input.")
        measured = [MeasuredLayer(name, capture.plan.kinds[name], width) for name, width in capture.widths.items()]
        trace = str(capture.trace) if capture.trace else None
        remarks = [*instrument.warnings(), *capture.notes()]
        return LayerList(tuple(measured), tuple(skipped_layers(capture)), trace, tuple(remarks))


@dataclass(frozen=True)
class SuitePass:
    suite: Suite
    builder: RunBuilder
    blocks: Iterator[ActivationBlock]

    def finish(self) -> Run:
        return self.builder.finish(self.suite.names, self.suite.shard)


@contextmanager
def suite_pass(
    instrument: Instrument,
    test: Any,
    train: Any,
    profile: Profile | PathLike | None,
    criteria: Sequence[Criterion],
    strict: bool = True,
    shard: str | Shard | None = None,
    checkpoint: MeasureCheckpoint | None = None,
) -> Iterator[SuitePass]:
    """Fits the criteria and opens the suite."""
    suite, checkpoint = instrument.open(test, shard=shard), checkpoint or MeasureCheckpoint()
    known = all(source.length is not None for source in suite.sources)
    guard_limits(instrument, criteria, strict, suite.estimate if known else None)
    with reference_for(instrument, train, profile, criteria, checkpoint) as fit, instrument.running():
        settings = {
            "criterion": [criterion.label for criterion in criteria],
            "shard": suite.shard and "{}/{}".format(*suite.shard),
            "train": train is not None,
        }
        given = fit() if train is None else None
        checkpoint.adopt(instrument, settings, given.origin.reference if given else None)
        batches = instrument.start(suite)
        builder = RunBuilder(instrument, criteria, fit(), strict)
        yield SuitePass(suite, builder, checkpoint.blocks(instrument, suite, "Suite", builder, batches))
