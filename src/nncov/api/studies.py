"""The functions that train models, run the papers' experiments and correlate their results."""

from typing import Any

from nncov.api.calls import engine_keywords, finish_call, start_call
from nncov.api.signatures import takes_options
from nncov.config.study_options import AuditOptions, CorrelateOptions, StudyDataOptions, StudyOptions, TrainOptions
from nncov.errors import UsageError, option
from nncov.io.files import PathLike
from nncov.models.loader import ModelLike
from nncov.studies import correlating, driver
from nncov.studies.auditing import driver as audit_driver
from nncov.studies.auditing.result import Audit
from nncov.studies.correlating import Correlations
from nncov.studies.driver import Study
from nncov.studies.plan import own_plan
from nncov.training.results import TrainingResult
from nncov.training.trainer import train_model


@takes_options(TrainOptions)
def train(model: ModelLike, train: Any, **keywords: Any) -> TrainingResult:
    """Train a classifier or the zoo's generator. A module is trained in place.

    Returns:
        The trained `model`, its `accuracy`, and the `losses` along the way.

    Example:
        nncov.train("zoo:digits-cnn", "train.npz", test="test.npz", epochs=10, out="weights.safetensors").accuracy
    """
    options = TrainOptions(model=model, train=train, **keywords)
    start_call(options)
    return finish_call(train_model(options), options)


@takes_options(StudyOptions)
def study(name: str, out: PathLike, **keywords: Any) -> Study:
    """Run a paper's experiment into a folder, on the reference networks or on your own.

    Only the tasks that the folder, or just its results.csv, does not hold are run.

    Returns:
        The `rows` of results.csv, the analyses as `tables`, and the tasks that ended in `failures`.

    Example:
        nncov.study("depth", "depth-study", preset="smoke").rows
    """
    options = StudyOptions(name=name, out=out, **keywords)
    start_call(options)
    result = driver.study(
        options.name,
        options.out,
        preset=options.preset,
        data=options.data,
        plan=_choose_plan(options),
        only=options.only,
        redraw=options.redraw,
        method=options.method,
        device=options.device,
        workers=options.workers,
        scheduler=options.scheduler,
        progress=options.progress,
    )
    return finish_call(result, options, Study._page)


def _choose_plan(options: StudyOptions) -> Any:
    """Return the plan that was given, or the one that the options for models, data and criteria stand for."""
    keywords = options.keywords()
    plan: dict[str, Any] = {name: keywords[name] for name in ("seed", "extra_criteria", "metrics") if name in keywords}
    data = options.keywords(StudyDataOptions)
    has_own_models = bool(options.models or options.model_weights or data)
    if options.plan:
        if plan or has_own_models:
            raise UsageError(
                f"With {option('plan')}, the models, data, criteria, metrics and seed belong in that plan. "
                "Leave out their options."
            )
        return options.plan
    if has_own_models:
        plan |= own_plan(options.models or [], options.model_weights or [], data)
    return plan


@takes_options(AuditOptions)
def audit(model: ModelLike, test: Any, **keywords: Any) -> Audit:
    """Find out which criterion, if any, follows the failures of this model.

    Many suites are drawn from the labelled data. They differ in class balance, redundancy and corruption. Every input
    passes through the model once.

    Returns:
        A verdict on each criterion, and the one that is `recommended`.

    Example:
        nncov.audit(model, test_loader, train=train_loader).recommended
    """
    options = AuditOptions(model=model, test=test, **keywords)
    start_call(options)
    return finish_call(audit_driver.audit(**engine_keywords(options)), options, Audit._page)


@takes_options(CorrelateOptions)
def correlate(table: Any, **keywords: Any) -> Correlations:
    """Correlate the columns of numbers in a table, with corrected p-values and intervals.

    Where the table's rows are not independent, name the column that they share as `cluster`.

    Returns:
        The `pairs` of columns, each with its `statistic`, `p` and `n`.

    Example:
        nncov.correlate("models.csv", by="dataset", cluster="arch").pairs[0]["statistic"]
    """
    options = CorrelateOptions(table=table, **keywords)
    start_call(options)
    return finish_call(correlating.correlate(**engine_keywords(options)), options, Correlations._page)
