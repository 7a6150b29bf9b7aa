"""Tells notebooks how to show each kind of result. Importing this module registers the functions in it.

Every public function imports this module, so it loads the templates only when a notebook shows a result.
"""

import html

from nncov.adversarial.results import AttackReport, DefenceResult, RobustnessResult
from nncov.capture.layer_list import LayerList
from nncov.diagnosis.results import Diagnosis
from nncov.fuzzing.results import Campaign
from nncov.fuzzing.sweep.results import Sweep
from nncov.reports import summaries
from nncov.reports.summary import Summary
from nncov.results import notebook_html
from nncov.runs.comparison import Diff
from nncov.runs.run import Run
from nncov.selection.results import Ranking, Subset


def wrap_in_frame(page: str) -> str:
    """Wrap a whole HTML page in a frame, which keeps it apart from the notebook's styles and scripts."""
    style = "width:100%;height:720px;border:0"
    sandbox = "allow-scripts allow-downloads"
    return f'<iframe title="nncov report" sandbox="{sandbox}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def summary_html(summary: Summary) -> str:
    """Render a summary as plain paragraphs and tables, which take the notebook's own style."""
    from nncov.reports.pages import render_fragment

    return render_fragment(summary)


@notebook_html.register
def run_html(run: Run) -> str:
    return summary_html(summaries.run_summary(run))


@notebook_html.register
def diagnosis_html(diagnosis: Diagnosis) -> str:
    from nncov.reports.diagnosis_page import diagnosis_page

    return wrap_in_frame(diagnosis_page(diagnosis, diagnosis.gates))


@notebook_html.register
def diff_html(diff: Diff) -> str:
    return summary_html(summaries.diff_summary(diff))


@notebook_html.register
def layers_html(layers: LayerList) -> str:
    return summary_html(summaries.layer_summary(layers))


@notebook_html.register
def ranking_html(ranking: Ranking) -> str:
    return summary_html(summaries.ranking_summary(ranking))


@notebook_html.register
def subset_html(subset: Subset) -> str:
    return summary_html(summaries.subset_summary(subset))


@notebook_html.register
def campaign_html(campaign: Campaign) -> str:
    from nncov.reports.campaigns import campaign_page

    return wrap_in_frame(campaign_page(campaign))


@notebook_html.register
def sweep_html(sweep: Sweep) -> str:
    from nncov.reports.sweeps import sweep_documents

    return wrap_in_frame(sweep_documents(sweep, ["html"])["html"])


@notebook_html.register
def attack_html(result: AttackReport) -> str:
    from nncov.reports.attacks import attack_page

    return wrap_in_frame(attack_page(result))


@notebook_html.register
def robustness_html(result: RobustnessResult) -> str:
    from nncov.reports.robustness import robustness_page

    return wrap_in_frame(robustness_page(result))


@notebook_html.register
def defence_html(result: DefenceResult) -> str:
    from nncov.reports.attacks import defence_summary

    return summary_html(defence_summary(result))
