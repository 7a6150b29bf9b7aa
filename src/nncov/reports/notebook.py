"""Results as HTML fragments, for Jupyter and its like."""

import html
from typing import TYPE_CHECKING

from nncov.adversarial.results import AttackReport, DefenceResult, RobustnessResult
from nncov.capture.layer_list import LayerList
from nncov.fuzzing.results import Campaign
from nncov.reports import summaries
from nncov.reports.attacks import assessment_page, defence_summary
from nncov.reports.campaigns import campaign_page
from nncov.reports.pages import fragment
from nncov.reports.robustness import robustness_page
from nncov.runs.comparison import Diff
from nncov.runs.run import Run

if TYPE_CHECKING:
    from nncov.selection.priority import Ranking
    from nncov.selection.subset import Subset


def framed(page: str) -> str:
    """A whole page, kept from the notebook's styles and scripts."""
    style = "width:100%;height:720px;border:0"
    return (
        f'<iframe title="nncov report" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
    )


def campaign_html(campaign: Campaign) -> str:
    return framed(campaign_page(campaign))


def assessment_html(result: AttackReport) -> str:
    return framed(assessment_page(result))


def robustness_html(result: RobustnessResult) -> str:
    return framed(robustness_page(result))


def defence_html(result: DefenceResult) -> str:
    return fragment(defence_summary(result))


def run_html(run: Run) -> str:
    return fragment(summaries.run_summary(run))


def diff_html(diff: Diff) -> str:
    return fragment(summaries.diff_summary(diff))


def layers_html(found: LayerList) -> str:
    return fragment(summaries.layer_summary(found))


def ranking_html(ranking: "Ranking") -> str:
    return fragment(summaries.ranking_summary(ranking))


def subset_html(subset: "Subset") -> str:
    return fragment(summaries.subset_summary(subset))
