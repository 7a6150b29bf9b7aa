"""The functions that search for failures by mutating inputs, and that replay what was found."""

from typing import Any

from nncov.api.calls import engine_keywords, finish_call, start_call
from nncov.api.signatures import takes_options
from nncov.config.search_options import FuzzOptions, ReplayOptions
from nncov.findings.replay import Replay
from nncov.findings.replay import replay as replay_findings
from nncov.fuzzing import fuzzer
from nncov.fuzzing.results import Campaign
from nncov.io.files import PathLike
from nncov.models.loader import ModelLike
from nncov.reports.campaigns import campaign_page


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
    return finish_call(fuzzer.fuzz(**engine_keywords(options)), options, campaign_page)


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
    return finish_call(replay_findings(**engine_keywords(options)), options)
