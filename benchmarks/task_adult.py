"""Regression and multi-label models on the Adult table: equality with scikit-learn, findings, and overhead."""

import json
import sys
from collections.abc import Iterator

import numpy as np
import pandas
import torch
from sklearn import metrics

import nncov
from benchmarks import adult_models
from benchmarks.figures import Figure
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process

CASES = {
    "regression": (adult_models.age_regressor, adult_models.age_tables, ["age"]),
    "multilabel": (adult_models.trait_model, adult_models.trait_tables, adult_models.TRAITS),
}
FREE_COLUMNS = ["race", "native_country"]


def reference() -> Iterator[Figure]:
    for task in CASES:
        model, rows, targets = _load(task)
        run = nncov.measure(model, (rows, targets))
        assert run.task == task
        for name, plain in _plain_metrics(task, model, rows, targets).items():
            detail = f"{run.metrics[name]:.6f} against {plain:.6f}"
            yield Figure(f"Adult, {name} against scikit-learn", run.metrics[name] / plain, detail, 1.00001, 0.99999)


def findings(budget: int = 6000) -> Iterator[str]:
    """Fuzz with the default small steps in numbers, and then with two columns that should not matter."""
    for task, options in (("regression", {"tolerance": 5}), ("multilabel", {})):
        model, rows, targets = _load(task)
        for name, mutation in (("numbers", {}), (" or ".join(FREE_COLUMNS), {"free": FREE_COLUMNS})):
            campaign = nncov.fuzz(model, (rows, targets), limit=1000, budget=budget, **options, **mutation)
            yield f"Adult, {task}, changing {name}: {campaign.seeds_broken} of {campaign.seeds} seeds broken"


def overhead(copies: int = 25) -> Iterator[Figure]:
    """Each side runs in a process of its own, and encodes the rows and computes the metrics within its time."""
    for task in CASES:
        plain, ours = (run_in_process(__name__, side, task, copies) for side in ("plain", "nncov"))
        yield overhead_figure(f"Adult, {task}", f"{2000 * copies:,} rows", plain, ours)


def _load(task: str, copies: int = 1):
    build, tables, columns = CASES[task]
    table = pandas.concat([tables()[1]] * copies, ignore_index=True)
    return build(), table.drop(columns=columns), table[columns].to_numpy()


def _plain_metrics(task: str, model, rows: pandas.DataFrame, targets: np.ndarray) -> dict[str, float]:
    with torch.inference_mode():
        outputs = model.module(torch.tensor(model.encoder.function(rows), dtype=torch.float32)).numpy()
    if task == "multilabel":
        averages = {"f1": "micro", "f1_macro": "macro"}
        return {name: metrics.f1_score(targets, outputs > 0, average=how) for name, how in averages.items()}
    return {
        "mae": metrics.mean_absolute_error(targets, outputs),
        "rmse": metrics.mean_squared_error(targets, outputs) ** 0.5,
        "r2": metrics.r2_score(targets, outputs),
    }


def _time(side: str, task: str, copies: int) -> dict[str, float]:
    model, rows, targets = _load(task, copies)
    measure = nncov.measure
    watch = Stopwatch()
    if side == "plain":
        _plain_metrics(task, model, rows, targets)
    else:
        measure(model, (rows, targets))
    return watch.read()


if __name__ == "__main__":
    print(json.dumps(_time(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
