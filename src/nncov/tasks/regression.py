"""Defines regression, where the model returns one or more numbers for each input."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.batch import Batch
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, format_count, option
from nncov.models.outputs import scores_in
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.outcomes import Metric, MetricTable, Outcomes, hash_texts
from nncov.tasks.plain_values import describe_numbers, name_input

# With more outputs, a run would grow by a map for each input, so it keeps only their mean errors.
MAX_SEPARATE_OUTPUTS = 64


class Regression(Task):
    """The error of an input is the absolute difference from its targets, averaged over the outputs.

    The rows of an outcome hold the target and the prediction of each output. Beyond `MAX_SEPARATE_OUTPUTS` there is
    one row, with the mean squared error.
    """

    name = "regression"
    metric_kinds = (
        Metric("mae", higher_is_better=False, is_fraction=False),
        Metric("rmse", higher_is_better=False, is_fraction=False),
        Metric("r2", is_fraction=False),
    )
    error_name = "mean absolute error"
    reads_scores = True
    tolerance_limits_movement = True

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether there is a numeric target for each of the model's outputs."""
        scores = scores_in(output.value, len(output.batch))
        targets = output.targets
        if scores is None or not isinstance(targets, np.ndarray) or targets.dtype.kind not in "iuf":
            return False
        width = scores.shape[1]
        if targets.size != len(targets) * width or width > MAX_SEPARATE_OUTPUTS:
            return False
        # Rows of counts may be votes for classes, and rows of probabilities have been read as classes already.
        are_counts = ((targets >= 0) & (targets == np.round(targets))).all()
        return width == 1 or not (are_counts or output.label_summary.has_classes)

    def decode(self, output: ModelOutput) -> Tensor:
        """Return the model's numbers as an (inputs, outputs) tensor on the CPU."""
        count = len(output.batch)
        values = scores_in(output.value, count)
        if values is None:
            values = next(
                (x for x in tensors_in(output.value) if x.is_floating_point() and x.shape[:1] == (count,)), None
            )
        if values is None or not values.numel():
            raise NncovError(
                "A regressor returns numbers for each input, and this model does not. "
                f"Choose one of its outputs with {option('output')}, or another {option('task')}."
            )
        values = values.detach().reshape(count, -1)
        self.facts["outputs"] = values.shape[1]
        return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)

    def read_labels(self, batch: Batch) -> Sequence[np.ndarray | None]:
        """Return the targets of each input as a vector. An input that lacks any of them has no label."""
        targets = batch.targets
        if targets is None:
            return [None] * len(batch)
        if isinstance(targets, np.ndarray) and targets.dtype.kind in "biuf":
            rows = targets.astype(np.float64).reshape(len(batch), -1)
            is_complete = np.asarray(~np.isnan(rows).any(1))
            if not np.isinf(rows).any() and (is_complete | np.isnan(rows).all(1)).all():
                return [row if has_label else None for row, has_label in zip(rows, is_complete.tolist(), strict=True)]
        return [self._read_label(target, batch, row) for row, target in enumerate(targets)]

    def error(self, output: Any, label: Any) -> float:
        return float(np.abs(np.asarray(output, np.float64) - np.asarray(label, np.float64)).mean())

    def judge_batch(self, outputs: Tensor, labels: Sequence[np.ndarray | None]) -> Outcomes:
        predictions = outputs.double().numpy()
        count, width = predictions.shape
        labelled = np.array([label is not None for label in labels], bool)
        present = [label for label in labels if label is not None]
        other_width = next((len(label) for label in present if len(label) != width), None)
        if other_width is not None:
            raise NncovError(
                f"The model gives {format_count(width, 'number')} for an input, and a label has {other_width:,}. "
                f"Give a target for each output, or choose another output with {option('output')}."
            )
        targets = np.array(present).reshape(-1, width)
        differences = predictions[labelled] - targets
        error = np.full(count, np.nan)
        error[labelled] = np.abs(differences).mean(1)
        if width <= MAX_SEPARATE_OUTPUTS:
            rows = np.stack([targets.ravel(), predictions[labelled].ravel()], axis=1)
        else:
            rows = np.square(differences).mean(1, keepdims=True)
            message = f"With more than {MAX_SEPARATE_OUTPUTS} outputs, r2 is not computed, and rmse is over all values."
            self.warn("many-outputs", message)
        texts = [describe_numbers(row) for row in predictions]
        return Outcomes(
            labelled=labelled,
            failed=labelled & ~(np.isfinite(error) & (error <= (np.inf if self.tolerance is None else self.tolerance))),
            error=error,
            weight=np.ones(count),
            keys=hash_texts(texts),
            label_keys=np.zeros(count, np.uint64),
            rows=rows,
            row_counts=labelled.astype(np.int64) * (width if width <= MAX_SEPARATE_OUTPUTS else 1),
            predicted_texts=texts,
            expected_texts=["" if label is None else describe_numbers(label) for label in labels],
        )

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Return the metrics as scikit-learn does: each is computed for each output, and then averaged."""
        if outcomes.rows.shape[1] == 1:
            return {"mae": outcomes.error.mean(), "rmse": np.sqrt(outcomes.rows.mean()), "r2": None}
        return {name: values.mean() for name, values in _measure_outputs(outcomes).items()}

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        if outcomes.row_counts.max() < 2:
            return ()
        metrics = _measure_outputs(outcomes)
        rows = [[self.class_name(output), *values] for output, values in enumerate(zip(*metrics.values(), strict=True))]
        return [MetricTable("By output", ["output", *metrics], rows)]

    def _read_label(self, target: Any, batch: Batch, row: int) -> np.ndarray | None:
        if target is None:
            return None
        if isinstance(target, Mapping):  # These are several columns of a table.
            self.class_names = self.class_names or dict(enumerate(map(str, target)))
            target = list(target.values())
        try:
            if isinstance(target, str) and target.lstrip().startswith("["):
                target = json.loads(target)
            values = np.asarray(target.cpu() if isinstance(target, Tensor) else target, np.float64).reshape(-1)
        except (TypeError, ValueError):
            raise NncovError(
                f"The label of {name_input(batch, row)} is not a number, and regression needs numbers. "
                f"Correct it, or choose another {option('task')}."
            ) from None
        if np.isinf(values).any():
            raise NncovError(f"The label of {name_input(batch, row)} is infinite. Correct it, or leave it empty.")
        if np.isnan(values).any() and not np.isnan(values).all():
            self.warn("incomplete-targets", "Some inputs lack some of their targets, and count as unlabelled.")
        return None if np.isnan(values).any() else values


def _measure_outputs(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Return each metric for each output."""
    if outcomes.row_counts.min() != outcomes.row_counts.max():
        raise NncovError("The model's number of outputs differs between inputs, so they cannot be scored together.")
    targets, predictions = outcomes.rows.T.reshape(2, len(outcomes), -1)
    with np.errstate(all="ignore"):
        squared_error = np.square(predictions - targets).mean(0)
        variance = targets.var(0)
        # For constant targets, scikit-learn gives 1 to a perfect prediction and 0 to any other.
        r2 = np.where(variance > 0, 1 - squared_error / variance, squared_error == 0)
        r2[~np.isfinite(squared_error) | (len(outcomes) < 2)] = np.nan
        return {"mae": np.abs(predictions - targets).mean(0), "rmse": np.sqrt(squared_error), "r2": r2}
