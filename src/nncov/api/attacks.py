"""The functions that attack a model, estimate its robustness and judge a defence."""

from functools import cache
from typing import Any

from nncov.adversarial.defence_metrics import evaluate_defence
from nncov.adversarial.evaluation import attack_model
from nncov.adversarial.results import AttackReport, DefenceResult, RobustnessResult
from nncov.adversarial.robustness_estimates import estimate_robustness
from nncov.api.calls import finish_call, start_call
from nncov.api.signatures import takes_options
from nncov.config.search_options import AttackOptions, DefenceOptions, RobustnessOptions
from nncov.models.loader import ModelLike
from nncov.reports.attacks import attack_page, defence_summary
from nncov.reports.pages import summary_page, write_page
from nncov.reports.robustness import robustness_page


@takes_options(AttackOptions)
def attack(model: ModelLike, test: Any, **keywords: Any) -> AttackReport:
    """Attack every input that the model gets right, and give the robust accuracy and the attack metrics.

    An attack is text such as "auto:eps=8/255", or a function from (model, x, y) to the changed x. The default attack
    is a quick look. For a robust accuracy to report, use "auto".

    Returns:
        The `robust_accuracy`, the figures of each of the `attacks`, and the `examples`.

    Example:
        result = nncov.attack(model, test_loader, attacks="auto", eps=[2 / 255, 8 / 255])
        result.robust_accuracy
    """
    options = AttackOptions(model=model, test=test, **keywords)
    start_call(options)
    render_page = cache(attack_page)  # The same page may go to `html` and into the folder `out`.
    report = finish_call(attack_model(options), options, render_page)
    write_page(lambda: render_page(report), None, options.out)
    return report


@takes_options(RobustnessOptions)
def robustness(model: ModelLike, test: Any, **keywords: Any) -> RobustnessResult:
    """Estimate each input's distance to another class with CLEVER, and bound the model's Lipschitz constant.

    It looks at the first 100 inputs, or `limit` of them. CLEVER is an estimate, not a certificate.

    Returns:
        The scores as `clever`, and the bound as `lipschitz`.

    Example:
        nncov.robustness(model, images, norm="inf", limit=20).clever.scores
    """
    options = RobustnessOptions(model=model, test=test, **keywords)
    start_call(options)
    return finish_call(estimate_robustness(options), options, robustness_page)


@takes_options(DefenceOptions)
def defence(model: ModelLike, test: Any, **keywords: Any) -> DefenceResult:
    """Compare a defended model with the original, on labelled clean inputs.

    None of the five metrics measures robustness. With `attacks` or `eps`, both models are also attacked afresh.

    Returns:
        The defence metrics `cav`, `crr`, `csr`, `ccv` and `cos`.

    Example:
        nncov.defence(model, test_loader, defended=hardened_model).cav
    """
    options = DefenceOptions(model=model, test=test, **keywords)
    start_call(options)
    return finish_call(evaluate_defence(options), options, _defence_page)


def _defence_page(result: DefenceResult) -> str:
    return summary_page("defence", defence_summary(result))
