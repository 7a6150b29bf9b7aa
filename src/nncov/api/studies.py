"""The functions that train models, run the papers' experiments and correlate their results."""

from typing import Any

from nncov.api.calls import finish_call, start_call
from nncov.api.signatures import takes_options
from nncov.config.study_options import AuditOptions, CorrelateOptions, StudyOptions, TrainOptions
from nncov.io.files import PathLike
from nncov.models.loader import ModelLike
from nncov.studies.audit.result import Audit
from nncov.studies.audit.runner import run_audit
from nncov.studies.correlate.result import Correlations
from nncov.studies.correlate.runner import run_correlate
from nncov.studies.result import Study
from nncov.studies.runner import run_study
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
    return finish_call(run_study(options), options, Study._page)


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
    return finish_call(run_audit(options), options, Audit._page)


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
    return finish_call(run_correlate(options), options, Correlations._page)
