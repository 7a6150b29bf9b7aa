"""Runs a whole fuzzing campaign: the dry run of the seeds, the search, shrinking, the control, and the summary."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import FuzzOptions
from nncov.config.specs import split_column_names
from nncov.errors import NncovError, UsageError, format_list, option
from nncov.findings.folder import CHECKPOINT, check_folder_unused
from nncov.findings.models import replay_settings, running_together, second_model
from nncov.findings.oracles import Oracle, choose_oracles
from nncov.fuzzing.campaign_builder import build_campaign
from nncov.fuzzing.chains import MutationEngine
from nncov.fuzzing.dry_run import DryRun
from nncov.fuzzing.guide import Guide, choose_guide
from nncov.fuzzing.interrupts import Interrupts, RoundInterrupted
from nncov.fuzzing.mutation_config import MutationConfig
from nncov.fuzzing.results import Campaign, write_campaign
from nncov.fuzzing.search import Search
from nncov.fuzzing.seeds import ImageSeeds, Seeds, read_seeds
from nncov.fuzzing.shrinker import shrink_failures
from nncov.io.checkpoint import Checkpoint
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import reference_for
from nncov.tasks.multilabel import Multilabel
from nncov.tasks.other import Other
from nncov.tasks.registry import Undecided

DEFAULT_BUDGET = 20_000
CHECKPOINT_SECONDS = 10.0
# Saving checkpoints may take at most a twentieth of the time.
WORK_PER_SAVE = 20

# These settings may change when a campaign is resumed.
_CHANGEABLE_SETTINGS = ("budget", "time", "control", "model", "sources", "against")
# Errors use these phrases for the settings that are not options, or whose values are too long to show.
_SETTING_NOUNS = {
    "weights": "the weights",
    "against_weights": "the second model's weights",
    "seeds": "the seeds",
    "targets": "the labels",
    "listed_classes": "the classes",
    "task_options": "the task's options",
    "records": "the seeds' columns",
    "colour_axis": "the seeds' layout",
    "made_for_model": "the seeds' layout",
    "reference": "the reference data",
    "criterion": "the criterion",
    "mutators": "the mutators",
    "transfers": "whether failures are tried on other seeds",
    "exhaustive": "whether all categories are tried",
    "validity": "the validity bounds",
}


def run_campaign(options: FuzzOptions) -> Campaign:
    """Fuzz a model, and store the findings if `options.out` names a folder."""
    _check_limits(options)
    guide = choose_guide(options.guide, options.preset, options.has_reference)
    mutation = MutationConfig(
        preset=options.preset,
        mutators=options.mutators,
        validity=options.validity,
        free=split_column_names(options.free),
        freeze=split_column_names(options.freeze),
    )
    checkpoint = _open_checkpoint(options)
    saved_searches = checkpoint.load()

    if guide.name == "auto" and checkpoint.stored_settings and "transfers" not in checkpoint.stored_settings:
        guide = replace(guide, transfers=False)  # Without margins, the `auto` of nncov 0.1 followed coverage.
    if options.task == "auto" and checkpoint.stored_settings.get("task") == "other":
        # nncov 0.1 inferred this task for every model that is not a classifier.
        options = options.model_copy(update={"task": "other"})
    extractor = ActivationExtractor(options.model, options)
    suite = extractor.reader.open(options.test)
    suite.check_order()
    second = None if options.against is None else second_model(extractor, options.against, options.against_weights)
    judge = None if options.judge is None else second_model(extractor, options.judge, options.judge_weights)
    oracles = choose_oracles(options.oracles, second, options.tolerance, extractor.task)

    with (
        reference_for(extractor, options.train, options.profile, [guide.criterion]) as get_profile,
        running_together(extractor, second, judge),
    ):
        seeds = read_seeds(extractor, suite)
        if judge is not None:
            judge.predict(next(seeds.chunks()).take(slice(2)))  # This makes a wrong judge fail before the search.
        _keep_raw_outputs(extractor, oracles, seeds)
        profile = get_profile()
        dry_run = DryRun(extractor, oracles, guide, mutation, suite, seeds, profile)
        settings = {
            **replay_settings(extractor, seeds.batch),
            **_strategy_settings(guide, dry_run.executor.engine, mutation),
            **_data_settings(suite.names, seeds, profile),
            **_option_settings(options, oracles, second),
        }
        if guide.uses_transfer(dry_run.seed_margins):
            settings["transfers"] = True
        if extractor.task.has_outcomes:
            settings["targets"] = None if seeds.batch.targets is None else seeds.targets_fingerprint
        with checkpoint.report_damage():
            differences = Origin.of(extractor).checkpoint_differences(checkpoint.stored_settings)
        ignored = (*_CHANGEABLE_SETTINGS, "encoder")
        checkpoint.identify(settings, ignore=ignored, nouns=_SETTING_NOUNS, other_differences=differences)
        with Interrupts().installed() as interrupts:
            runner = SearchRunner(options, dry_run, checkpoint, saved_searches, interrupts)
            search, control, stop_reason = runner.run()
        campaign = build_campaign(dry_run, search, control, stop_reason, judge, settings, options.test_causes)
    if second is not None:
        campaign = replace(campaign, warnings=tuple(dict.fromkeys([*campaign.warnings, *second.warnings()])))
    if options.out is not None:
        write_campaign(campaign, Path(options.out))
    return campaign


class SearchRunner:
    """Runs the search, shrinks its failures and runs the control, with checkpoints and progress reports."""

    def __init__(
        self,
        options: FuzzOptions,
        dry_run: DryRun,
        checkpoint: Checkpoint,
        saved_searches: dict[str, Any],
        interrupts: Interrupts,
    ) -> None:
        self._options = options
        self._dry_run = dry_run
        self._checkpoint = checkpoint
        self._saved_searches = saved_searches
        self._interrupts = interrupts
        self._report_progress = dry_run.executor.extractor.report_progress
        self._searches: dict[str, Search] = {}
        self._has_saved = False

    def run(self) -> tuple[Search, Search | None, str]:
        """Return the search, its control if one was asked for, and the reason why the search stopped."""
        search = self._start_search("search")
        stop_reason = self._run_rounds(search, "Fuzzing", _choose_budget(self._options), self._options.time)
        if stop_reason == "rejected" and not search.stats.evaluations:
            names = format_list((mutator.name for mutator in search.executor.engine.mutators), 12)
            raise NncovError(
                f"All {search.stats.proposals:,} mutants were rejected, as out of bounds or unchanged. "
                f"Change the strength of {names}, or the bounds with {option('validity')}."
            )
        if self._options.shrink and not self._interrupts.received:
            with suppress(RoundInterrupted):
                self._shrink(search)
        control = None
        if self._options.control:
            control = self._start_search("control")
            self._run_rounds(control, "Control", search.stats.evaluations, None)
        self._checkpoint.save(self._state)
        if self._interrupts.received:
            stop_reason = "interrupted"
        return search, control, stop_reason

    def _start_search(self, key: str) -> Search:
        """Create the search that has this key in the checkpoint, and restore it if it was saved."""
        search = self._dry_run.create_search(control=key == "control")
        if key in self._saved_searches:
            with self._checkpoint.report_damage():
                search.load_state(self._saved_searches.pop(key))
        self._searches[key] = search
        return search

    def _run_rounds(self, search: Search, stage: str, budget: int | None, seconds: float | None) -> str:
        """Run rounds until the search has to stop, and return the reason."""
        while True:
            stop_reason = search.stop_reason(budget, seconds)
            if stop_reason is not None:
                return stop_reason
            if self._interrupts.received:
                return "interrupted"
            try:
                search.run_round(budget, seconds, self._interrupts)
            except RoundInterrupted:
                return "interrupted"
            # A search that has only rejected mutants may end in an error, which should leave no folder behind.
            if search.stats.evaluations:
                self._save_progress()
            self._report_progress(stage, search.stats.evaluations, budget)
            if self._options.watch is not None:
                self._options.watch(search.status())

    def _shrink(self, search: Search) -> None:
        for finished in shrink_failures(search, self._interrupts):
            self._report_progress("Shrinking", finished, len(search.failures))
            self._save_progress()
            if self._interrupts.received:
                return

    def _save_progress(self) -> None:
        """Save a checkpoint if one is due. The first is saved at once, so that a full disk shows early."""
        if self._has_saved:
            self._checkpoint.save_if_due(self._state)
        else:
            self._checkpoint.save(self._state)
            self._has_saved = True

    def _state(self) -> dict[str, Any]:
        """Return the content of the checkpoint. A saved control that has not been restored yet stays in it."""
        return {**self._saved_searches, **{key: search.state() for key, search in self._searches.items()}}


def _keep_raw_outputs(extractor: ActivationExtractor, oracles: Sequence[Oracle], seeds: Seeds) -> None:
    """Do not infer the task `multilabel` for a tolerance or a user's oracle, which were written for the raw outputs.

    That task would turn logits into probabilities, on which the same tolerance finds nothing.
    """
    if extractor.options.task != "auto" or not any(oracle.reads_originals for oracle in oracles):
        return
    if isinstance(extractor.task, Undecided):
        extractor.predict(next(seeds.chunks()))
    if isinstance(extractor.task, Multilabel) and not any(oracle.asks_task for oracle in oracles):
        extractor.use_task(Other())


def _check_limits(options: FuzzOptions) -> None:
    for name, limit in (("budget", options.budget), ("time", options.time)):
        if limit is not None and not 0 < limit < float("inf"):
            raise UsageError(f"{option(name)} must be more than 0, not {limit}.")


def _choose_budget(options: FuzzOptions) -> int | None:
    if options.budget is None and options.time is None:
        return DEFAULT_BUDGET
    return options.budget


def _open_checkpoint(options: FuzzOptions) -> Checkpoint:
    """Return the campaign's checkpoint. A folder that holds other work is refused before any work is done."""
    path = None
    if options.out is not None:
        path = Path(options.out, CHECKPOINT)
        if not path.exists():
            check_folder_unused(path.parent)
        elif not options.resume:
            check_folder_unused(path.parent, f"Go on with {option('resume')}, or choose another {option('out')}.")
    return Checkpoint(
        path,
        "checkpoint",
        resume=options.resume,
        seconds=CHECKPOINT_SECONDS,
        work_per_save=WORK_PER_SAVE,
        remedy=f"choose another {option('out')}",
    )


# The keys that the next three functions return are stored in findings.json and in the checkpoint.


def _strategy_settings(guide: Guide, engine: MutationEngine, mutation: MutationConfig) -> dict[str, Any]:
    # A search that drew its mutants at random cannot be resumed as one that tries them in turn.
    exhaustive = {"exhaustive": True} if engine.all_chains else {}
    return {
        **exhaustive,
        "guide": guide.name,
        "criterion": {"name": guide.criterion.name, **guide.criterion.params},
        "preset": guide.preset,
        "mutators": {mutator.name: mutator.params for mutator in engine.mutators},
        "validity": engine.validity.params,
        "free": mutation.free,
        "freeze": mutation.freeze,
    }


def _data_settings(sources: Sequence[str], seeds: Seeds, profile: Profile | None) -> dict[str, Any]:
    return {
        "sources": sources,
        "seeds": seeds.fingerprint,
        "colour_axis": seeds.channel_axis if isinstance(seeds, ImageSeeds) else None,
        "reference": None if profile is None else profile.origin.fingerprints["reference"],
    }


def _option_settings(
    options: FuzzOptions, oracles: Sequence[Oracle], second: ActivationExtractor | None
) -> dict[str, Any]:
    return {
        "oracles": [oracle.name for oracle in oracles],
        "tolerance": options.tolerance,
        "samples": options.samples,
        "against": None if second is None else second.runner.model.name,
        "against_weights": None if second is None else Origin.of(second).weights,
        "seed": options.seed,
        "budget": _choose_budget(options),
        "time": options.time,
        "control": options.control,
    }
