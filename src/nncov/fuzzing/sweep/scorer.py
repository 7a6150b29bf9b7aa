"""Judges one model's outputs for the unchanged inputs of a sweep, and for changed copies of them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.capture.judging import report_task_errors
from nncov.data.batch import Batch
from nncov.data.mutators.geometry import Motion
from nncov.data.suite import Suite
from nncov.data.tensors import leaves, tensors_in
from nncov.errors import NncovError, option
from nncov.findings.rows import Rows, are_finite, count_bytes, is_matrix, join_rows, take_rows
from nncov.findings.targets import compare_outputs, move_targets, predicted_targets
from nncov.fuzzing.seeds import MAX_BYTES, Seeds
from nncov.fuzzing.sweep.results import AGREEMENT, OUTPUT_CHANGE
from nncov.results import to_json_value
from nncov.tasks.base import NO_LABEL, Task
from nncov.tasks.classification import Classification
from nncov.tasks.other import Other
from nncov.tasks.outcomes import Metric, Outcome, Outcomes
from nncov.tasks.regression import Regression

PREDICTION = "prediction"
"""The score of an outcome that holds the prediction as one number, for two classes or one regression output."""

_MIN_MAP_SIDE = 4


class Scorer:
    """Runs the seeds when it is created, and then judges changed copies against the seeds' labels.

    Without labels, the model's own outputs for the seeds take their place. The metric is then the share of inputs
    that keep their prediction, or the mean change of the output if nothing says when a prediction is kept.
    """

    def __init__(self, extractor: ActivationExtractor, seeds: Seeds, suite: Suite) -> None:
        self.extractor = extractor
        self._seeds = seeds
        self._targets: list[Any] = []
        parts: list[Outcomes] = []
        held_bytes = 0
        for chunk in seeds.chunks():
            outputs = self._predict(chunk)
            # Once it has judged, the extractor warns of options that the task does not read. Here `other` has one.
            with nullcontext() if isinstance(self.task, Other) else extractor.judging():
                if not parts:
                    self.has_labels = self._has_usable_labels(suite)
                targets = self._read_labels(chunk) if self.has_labels else self._own_targets(outputs)
                parts.append(self._judge_outputs(outputs, targets))
            self._targets += targets
            held_bytes += count_bytes(targets)
            if held_bytes / len(self._targets) * len(seeds) > MAX_BYTES:
                raise NncovError(
                    f"The labels or outputs of {len(seeds):,} inputs would take over {MAX_BYTES // 2**30} GiB. "
                    f"Use fewer, with {option('limit')}."
                )
            extractor.report_progress("Clean inputs", len(self._targets), len(seeds))
        self.clean = Outcomes.join(parts)
        if not self.clean.labelled.any():
            raise NncovError(
                "There is nothing to score, because no input has a label or a prediction that its copies could keep. "
                f"Check the labels and {option('task')}."
            )
        if self.has_labels and self.task.has_outcomes:
            with report_task_errors(self.task):
                self.task.summarise(self.clean.take(self.clean.labelled))  # A task may doubt the labels here.

    @property
    def task(self) -> Task:
        return self.extractor.task

    @property
    def metric_kinds(self) -> tuple[Metric, ...]:
        """The metrics that `summarise` returns, with the main one first."""
        if self.has_labels:
            return tuple(self.task.metric_kinds)
        return (AGREEMENT if self.has_failures else OUTPUT_CHANGE,)

    @property
    def has_failures(self) -> bool:
        """Whether an input can fail, and does not only have an error."""
        if isinstance(self.task, Other):
            return self.extractor.options.tolerance is not None
        return not self.task.has_outcomes or (self.task.has_failures if self.has_labels else self.task.can_compare)

    @property
    def has_unmoved_maps(self) -> bool:
        """Whether the labels or outputs look like maps of the image, and the task does not move them with it."""
        task = self.task
        first = next(target for target in self._targets if target is not None)
        shapes: list[Sequence[int]]
        if isinstance(task, Other):
            shapes = [tensor.shape[1:] for tensor in tensors_in(task.unflatten(first[None]))]
        else:
            shapes = [getattr(leaf, "shape", ()) for leaf in leaves(first)]
        return not task.moves_labels and any(len(shape) >= 2 and min(shape[-2:]) >= _MIN_MAP_SIDE for shape in shapes)

    def judge(self, inputs: Any, rows: Sequence[int], motions: Sequence[Motion | None]) -> Outcomes:
        """Run and judge changed copies of the seeds at these positions. They have the form of `Seeds.values`."""
        outputs = join_rows([self._predict(batch) for batch in self._seeds.make_batches(inputs)])
        targets = take_rows(self._targets, rows)
        if self.task.moves_labels:
            targets = move_targets(self.task, targets, motions)
        if self.has_labels and self.task.has_outcomes:
            with report_task_errors(self.task):
                pairs = zip(targets, outputs, strict=True)
                targets = [None if label is None else self.task.align_label(label, output) for label, output in pairs]
        return self._judge_outputs(outputs, targets)

    def summarise(self, outcomes: Outcomes) -> dict[str, float | None]:
        """Return the metrics of some labelled inputs, with None for one that is undefined."""
        task = self.task
        if self.has_labels and task.has_outcomes:
            warnings = list(task.warnings)
            with report_task_errors(task):
                values = dict(task.summarise(outcomes))
            # A low score under a strong mutator is no reason to doubt the labels.
            task.warnings[:] = warnings
        else:
            mean_error = outcomes.error.mean()
            values = {self.metric_kinds[0].name: (~outcomes.failed).mean() if self.has_failures else mean_error}
        return {kind.name: to_json_value(values.get(kind.name)) for kind in self.metric_kinds}

    def _predict(self, batch: Batch) -> Rows:
        with self.extractor.outputs_only():
            return self.extractor.predict(batch).outputs

    def _has_usable_labels(self, suite: Suite) -> bool:
        batch = self._seeds.batch
        if self.task.has_outcomes:
            return batch.targets is not None and any(target is not None for target in batch.targets)
        if isinstance(self.task, Other) or batch.labels is None:
            return False
        return self.extractor.labels_are_usable(suite) and bool((batch.labels != NO_LABEL).any())

    def _read_labels(self, chunk: Batch) -> list[Any]:
        if not self.task.has_outcomes:
            assert chunk.labels is not None
            return [None if label == NO_LABEL else label for label in chunk.labels.tolist()]
        with report_task_errors(self.task):
            return list(self.task.read_labels(chunk))

    def _own_targets(self, outputs: Rows) -> list[Any]:
        """Return what takes the place of each label, or None where the model gave nothing to keep."""
        if self.task.has_outcomes and self.task.can_compare:
            return predicted_targets(self.task, outputs)
        if isinstance(self.task, Classification):
            return [None if index == NO_LABEL else index for index in self.task.predict(outputs).tolist()]
        return [output if is_finite else None for output, is_finite in zip(outputs, are_finite(outputs), strict=True)]

    def _judge_outputs(self, outputs: Rows, targets: Sequence[Any]) -> Outcomes:
        task = self.task
        if isinstance(task, Classification):
            return self._judge_classes(outputs, targets)
        with report_task_errors(task):
            if self.has_labels:
                outcomes = task.judge_batch(outputs, targets)
            else:
                outcomes = Outcomes.of(self._compare(outputs, targets), [target is not None for target in targets])
        is_one_number = isinstance(task, Regression) and is_matrix(outputs) and outputs.shape[1] == 1
        return replace(outcomes, scores={PREDICTION: outputs[:, 0].double().numpy()} if is_one_number else {})

    def _judge_classes(self, outputs: Tensor, targets: Sequence[int | None]) -> Outcomes:
        task = self.task
        predicted = task.predict(outputs).cpu()
        labels = torch.tensor([NO_LABEL if target is None else target for target in targets])
        labelled = (labels != NO_LABEL).numpy()
        failed = task.failed(predicted, labels).numpy()
        count = len(targets)
        names = self.extractor.reader.class_names
        return Outcomes(
            labelled=labelled,
            failed=failed,
            error=np.where(labelled, failed, np.nan),
            weight=np.ones(count),
            keys=(predicted - NO_LABEL).numpy().astype(np.uint64),
            label_keys=np.zeros(count, np.uint64),
            rows=np.zeros((0, 0)),
            row_counts=np.zeros(count, np.int64),
            scores={PREDICTION: (predicted == 1).double().numpy()} if task.classes == 2 else {},
            predicted_texts=[names.get(index, f"class {index}") for index in predicted.tolist()],
        )

    def _compare(self, outputs: Rows, targets: Sequence[Any]) -> list[Outcome]:
        """Judge each output against the model's own for the seed."""
        task = self.task
        is_broken = (~are_finite(outputs)).tolist()
        texts = [task.describe_output(output) for output in outputs]
        if task.can_compare:
            changes = compare_outputs(task, targets, outputs)
            failed = [bool(change.failures) or broken for change, broken in zip(changes, is_broken, strict=True)]
            return [Outcome(text, fails, float(fails)) for text, fails in zip(texts, failed, strict=True)]
        tolerance = self.extractor.options.tolerance
        outcomes = []
        for output, target, text in zip(outputs, targets, texts, strict=True):
            if target is None:
                outcomes.append(Outcome(text))
            elif task.has_outcomes:
                outcomes.append(Outcome(text, error=float(task.error(output, target))))
            else:
                moves = _measure_moves(output, target)
                fails = tolerance is not None and not bool(moves.max() <= tolerance)
                outcomes.append(Outcome(text, fails, float(moves.mean())))
        return outcomes


def _measure_moves(output: Tensor, original: Tensor) -> Tensor:
    if output.shape != original.shape or not output.numel():
        raise NncovError(
            "The model's output has no numbers, or changes its size with the input, so it cannot be compared with "
            f"the clean one. Say what it means with {option('task')}."
        )
    return (output.double() - original.double()).abs()
