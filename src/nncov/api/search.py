"""The functions that search for failures by mutating inputs, and that replay what was found."""

from pathlib import Path
from typing import Any

from nncov.api.calls import finish_call, start_call
from nncov.api.signatures import takes_options
from nncov.config.search_options import FuzzOptions, ReplayOptions
from nncov.findings.folder import REPORT
from nncov.findings.replay import replay_findings
from nncov.findings.results import Replay
from nncov.fuzzing.fuzzer import run_campaign
from nncov.fuzzing.results import Campaign
from nncov.io.files import PathLike, write_text
from nncov.models.loader import ModelLike
from nncov.reports.campaigns import campaign_page, replay_summary
from nncov.reports.notebook import summary_html
from nncov.results import notebook_html


@takes_options(FuzzOptions)
def fuzz(model: ModelLike, test: Any, **keywords: Any) -> Campaign:
    """Mutate the images, texts or rows of a suite in search of inputs that the model fails on.

    The search ends when its `budget` or `time` is used up. Ctrl-C ends it early, and returns what was found.

    Returns:
        The campaign, with its `findings` and the number of `distinct_failures`.

    Example:
        campaign = nncov.fuzz(model, (images, labels), budget=5000, out="findings")
        campaign.distinct_failures
    """
    options = FuzzOptions(model=model, test=test, **keywords)
    start_call(options)
    campaign = run_campaign(options)
    if options.out is not None:
        write_text(Path(options.out, REPORT), campaign_page(campaign))
    return finish_call(campaign, options, campaign_page)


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
