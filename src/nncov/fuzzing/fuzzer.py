"""`fuzz`."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.config.specs import split_column_names
from nncov.criteria.registry import CriterionLike
from nncov.errors import NncovError, UsageError, format_list
from nncov.findings.models import replay_settings, second_model
from nncov.findings.oracles import OracleLike, choose_oracles
from nncov.fuzzing.checkpoints import Checkpoints
from nncov.fuzzing.harvest import harvest
from nncov.fuzzing.outfitting import MutatorLike, Outfit
from nncov.fuzzing.results import Campaign
from nncov.fuzzing.search import CURVE, Search
from nncov.fuzzing.seeds import read_seeds
from nncov.fuzzing.shrinking import shrink_all
from nncov.fuzzing.staging import Stage, set_stage, with_start
from nncov.fuzzing.strategy import choose_strategy
from nncov.io.files import PathLike, check_document
from nncov.models.loader import ModelLike
from nncov.reports.campaigns import campaign_page
from nncov.reports.pages import write_page
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import reference_for

BUDGET = 20_000
Watcher = Callable[[dict[str, Any]], None]


def fuzz(
    model: ModelLike,
    test: Any,
    *,
    guide: CriterionLike | None = None,
    budget: int | None = None,
    time: float | None = None,
    control: bool = False,
    preset: str = "default",
    mutators: MutatorLike | Iterable[MutatorLike] | None = None,
    validity: str | None = None,
    free: str | Sequence[str] | None = None,
    freeze: str | Sequence[str] | None = None,
    oracles: OracleLike | Iterable[OracleLike] | None = None,
    tolerance: float | None = None,
    against: ModelLike | None = None,
    against_weights: PathLike | None = None,
    judge: ModelLike | None = None,
    judge_weights: PathLike | None = None,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    shrink: bool = True,
    out: PathLike | None = None,
    html: PathLike | None = None,
    resume: bool = False,
    watch: Watcher | None = None,
    **options: Any,
) -> Campaign:
    """Mutate the images, texts or rows in `test` in search of inputs that the model fails on.

    The search ends after `budget` mutants have been judged (20,000 unless `time` is given) or `time` seconds.
    Ctrl-C ends it early and returns what was found. With `out`, the findings and a report are stored there,
    for `replay`, and `resume` goes on from there.

        campaign = nncov.fuzz(model, (images, labels), budget=5000, out="findings")
        campaign.distinct_failures
    """
    budget = BUDGET if budget is None and time is None else budget
    for name, amount in (("budget", budget), ("time", time)):
        if amount is not None and not 0 < amount < float("inf"):
            raise UsageError(f"--{name} must be more than 0, not {amount}.")
    for name, spec, weights in (("against", against, against_weights), ("judge", judge, judge_weights)):
        if spec is None and weights is not None:
            raise UsageError(f"--{name}-weights needs --{name}, the model that they are for.")
    strategy = with_start(choose_strategy(guide, preset), train is not None or profile is not None)
    outfit = Outfit(preset, mutators, validity, split_column_names(free), split_column_names(freeze))
    checkpoints = Checkpoints(out, resume)
    if html is not None:
        check_document(html)
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    suite = extractor.reader.open(test)
    suite.check_order()
    second = None if against is None else second_model(extractor, against, against_weights)
    witness = None if judge is None else second_model(extractor, judge, judge_weights)
    judges = choose_oracles(oracles, second, tolerance)
    with ExitStack() as stack:
        fit = stack.enter_context(reference_for(extractor, train, profile, [strategy.criterion]))
        for each in filter(None, (extractor, second, witness)):
            stack.enter_context(each.running())
        seeds = read_seeds(extractor, suite)
        if witness:
            witness.predict(seeds.batch.take(slice(2)))  # So that a wrong model fails before the search.
        stage = set_stage(extractor, judges, strategy, outfit, suite, seeds, fitted := fit())
        settings = {
            **replay_settings(extractor, seeds.batch),
            **strategy.settings(),
            **stage.arena.workshop.settings(),
            "free": outfit.free,
            "freeze": outfit.freeze,
            "sources": suite.names,
            "seeds": seeds.fingerprint,
            "colour_axis": getattr(seeds, "colour_axis", None),
            "reference": fitted and fitted.origin.fingerprints["reference"],
            "oracles": [oracle.name for oracle in judges],
            "tolerance": tolerance,
            "samples": options.get("samples", True),
            "against": second and second.runner.model.name,
            "against_weights": second and Origin.of(second).weights,
            **{"seed": extractor.options.seed, "budget": budget, "time": time, "control": control},
        }
        checkpoints.adopt(settings)
        with _stopping() as stopped:
            searches, reason = _campaign(stage, checkpoints, budget, time, control, shrink, stopped, watch)
        campaign = harvest(stage, searches["search"], searches.get("control"), reason, witness or extractor, settings)
    if out is not None:
        campaign._save(Path(out))
    write_page(lambda: campaign_page(campaign), html, out)
    return campaign


def _campaign(
    stage: Stage,
    checkpoints: Checkpoints,
    budget: int | None,
    seconds: float | None,
    control: bool,
    shrink: bool,
    stopped: threading.Event,
    watch: Watcher | None,
) -> tuple[dict[str, Search], str]:
    report, searches = stage.arena.extractor.report_progress, {}

    def run(name: str, budget: int | None, seconds: float | None) -> str:
        search = searches[name] = checkpoints.restore(name, stage.search(control=name == "control"))
        while not (reason := search.stop_reason(budget, seconds) or ("interrupted" if stopped.is_set() else None)):
            search.play(budget)
            if search.tally.evaluations:
                checkpoints.save(searches)
            report("Fuzzing" if name == "search" else "Control", search.tally.evaluations, budget)
            if watch:
                now = [search.tally.evaluations, len(search.found), search.seeds_broken, search.tally.curve[-1][-1]]
                more = {"seconds": search.tally.seconds, "criterion": search.criterion.label}
                watch({**dict(zip(CURVE, now, strict=True)), **more, "kind": search.criterion.kind})
        return reason

    reason, search = run("search", budget, seconds), searches["search"]
    if reason == "rejected" and not search.tally.evaluations:
        names = format_list((mutator.name for mutator in stage.arena.workshop.mutators), 12)
        raise NncovError(
            f"All {search.tally.proposals:,} mutants were rejected, as out of bounds or unchanged. "
            f"Change the strength of {names}, or the bounds with --validity."
        )
    if shrink and not stopped.is_set():
        for done in shrink_all(search):
            report("Shrinking", done, len(search.found))
            checkpoints.save(searches)
            if stopped.is_set():
                break
    if control:
        run("control", search.tally.evaluations, None)
    checkpoints.save(searches, now=True)
    return searches, "interrupted" if stopped.is_set() else reason


@contextmanager
def _stopping() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the round end, so that the state stays whole. The second acts as usual."""
    stopped = threading.Event()
    usual: dict[int, Any] = {}

    def stop(number: int, _: object) -> None:
        stopped.set()
        signal.signal(number, usual[number])

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                usual[int(number)] = signal.signal(number, stop)
    try:
        yield stopped
    finally:
        for known, handler in usual.items():
            signal.signal(known, handler)
