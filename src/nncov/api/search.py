"""The functions that search for failures by mutating inputs, and that replay what was found."""

from pathlib import Path
from typing import Any, Literal, overload

from nncov.api.calls import add_warnings, finish_call, start_call, unused_option_warnings, write_document
from nncov.api.signatures import takes_options
from nncov.config.search_options import FuzzOptions, ReplayOptions
from nncov.errors import UsageError, option
from nncov.findings.folder import REPORT
from nncov.findings.replay import replay_findings
from nncov.findings.results import Replay
from nncov.fuzzing.fuzzer import run_campaign
from nncov.fuzzing.results import Campaign
from nncov.fuzzing.sweep.gates import GATE_OPTIONS
from nncov.fuzzing.sweep.results import SWEEP_FILE, Sweep
from nncov.fuzzing.sweep.runner import run_sweep
from nncov.io.files import PathLike, write_text
from nncov.models.loader import ModelLike
from nncov.reports.campaigns import campaign_page, replay_summary
from nncov.reports.notebook import summary_html
from nncov.reports.sweeps import PLOT, sweep_documents
from nncov.results import notebook_html


@overload
def fuzz(model: ModelLike, test: Any, *, sweep: Literal[False] = False, **keywords: Any) -> Campaign: ...


@overload
def fuzz(model: ModelLike, test: Any, *, sweep: Literal[True], **keywords: Any) -> Sweep: ...


@takes_options(FuzzOptions)
def fuzz(model: ModelLike, test: Any, **keywords: Any) -> Campaign | Sweep:
    """Mutate the images, texts or rows of a suite in search of inputs that the model fails on.

    The search ends when its `budget` or `time` is used up. Ctrl-C ends it early, and returns what was found.
    With `sweep`, there is no search: the task's metric is measured under each mutator at five strengths.

    Returns:
        The campaign, with its `findings`, their `causes` and the number of `distinct_failures`. With `sweep`, it is a
        `Sweep`, with the `clean` point, the other `points`, and whether its gates `passed`.

    Example:
        campaign = nncov.fuzz(model, (images, labels), budget=5000, out="findings")
        campaign.distinct_failures
        nncov.fuzz(model, (images, labels), sweep=True).to_frame()
    """
    options = FuzzOptions(model=model, test=test, **keywords)
    start_call(options)
    if options.sweep:
        return _sweep(options)
    for name in GATE_OPTIONS:
        # A warning would leave a CI job with a gate that can never fail.
        if getattr(options, name) is not None:
            raise UsageError(f"{option(name)} is a gate on a sweep. Add {option('sweep', True)}, or leave it out.")
    campaign = run_campaign(options)
    if options.out is not None:
        write_text(Path(options.out, REPORT), campaign_page(campaign))
    return finish_call(campaign, options, campaign_page)


def _sweep(options: FuzzOptions) -> Sweep:
    """Run a sweep, and write its folder and the documents that were asked for."""
    sweep, checkpoint = run_sweep(options)
    sweep = add_warnings(sweep, unused_option_warnings(options))
    asked = {"html": options.html, "markdown": options.markdown, "junit": options.junit, "json": options.json_file}
    destinations = [(name, destination) for name, destination in asked.items() if destination is not None]
    if options.out is not None:
        files = {"json": SWEEP_FILE, "svg": PLOT, "html": REPORT}
        destinations = [*((name, Path(options.out, file)) for name, file in files.items()), *destinations]
    documents = sweep_documents(sweep, (name for name, _ in destinations))
    for name, destination in destinations:
        write_document(destination, documents[name])
    checkpoint.remove()
    return sweep


@takes_options(ReplayOptions)
def replay(folder: PathLike, model: ModelLike, **keywords: Any) -> Replay:
    """Run the findings of `fuzz` or `attack` through a model, and say which still fail.

    The preprocessing is the stored one, unless it is given or the model brings its own. The folder never runs code,
    so findings of `against` or of your own oracle need that to be given again.

    Returns:
        The numbers of `findings` and of those `still_failing`, and whether the replay `passed`.

    Example:
        assert nncov.replay("findings", retrained_model).passed
    """
    options = ReplayOptions(folder=folder, model=model, **keywords)
    start_call(options)
    return finish_call(replay_findings(options), options)


@notebook_html.register
def _replay_html(result: Replay) -> str:
    return summary_html(replay_summary(result))
