"""Runs each failure of a search again as the very bytes that will be stored, and describes those that still fail."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.judging import report_task_errors
from nncov.data.source import chunks
from nncov.findings.folder import FindingDetails, FindingInputs, shown_rows
from nncov.findings.rows import Rows, are_finite, is_matrix, take_rows
from nncov.findings.targets import target_to_stored
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.executor import Execution, Executor, Failure
from nncov.fuzzing.results import Finding
from nncov.fuzzing.search import Search
from nncov.fuzzing.seeds import to_stored_array
from nncov.tasks.base import NO_LABEL
from nncov.tasks.classification import Classification


@dataclass(eq=False)
class ConfirmedFindings:
    """Holds the failures that failed again. Each field has a row for each of them."""

    inputs: Any
    """The failing inputs, in the form of `Seeds.values`."""
    findings: list[Finding] = field(default_factory=list)
    mutants: list[Mutant] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    """The outputs in parts, if they are rows of numbers."""
    drawings: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The drawings of the findings that a report shows."""

    @property
    def seeds(self) -> Tensor:
        """The position of each finding's seed."""
        return torch.tensor([mutant.seed for mutant in self.mutants], dtype=torch.long)


def confirm_failures(search: Search, near_boundary: np.ndarray) -> ConfirmedFindings:
    """Return the failures of a search that fail again in the same way. `near_boundary` has a flag for each seed."""
    executor = search.executor
    failures = sorted(search.failures)
    # This copy is filled in place, so that the inputs are never in memory twice.
    confirmed = ConfirmedFindings(executor.seeds.values[[failure.seed for failure in failures]])
    is_drawn = executor.task.has_outcomes and executor.extractor.options.samples
    drawn = set(shown_rows(len(failures))) if is_drawn else set()
    for chunk in chunks(range(len(failures)), executor.round_size):
        # Several failures may have one mutant, such as two objects that are missed in one image.
        of_failure = [Mutant(failures[index].seed, search.failures[failures[index]].chain) for index in chunk]
        positions = {mutant: row for row, mutant in enumerate(dict.fromkeys(of_failure))}
        rendered = executor.engine.render(list(positions))
        execution = executor.run(rendered.inputs, list(positions))
        similarities = rendered.similarities()
        start = len(confirmed.findings)
        rows = []
        for index, mutant in zip(chunk, of_failure, strict=True):
            row = positions[mutant]
            if not rendered.valid[row] or failures[index] not in execution.failures(row):
                continue
            oracle = failures[index].oracle
            drawing = draw_finding(executor, rendered.inputs, execution, row, oracle) if index in drawn else None
            if drawing is not None:
                confirmed.drawings[len(confirmed.findings)] = drawing
            finding = _make_finding(search, failures[index], execution, row, similarities[row])
            if near_boundary[mutant.seed] and executor.oracles[oracle].asks_task:
                finding = replace(finding, near_boundary=True)
            confirmed.findings.append(finding)
            confirmed.mutants.append(mutant)
            rows.append(row)
        confirmed.inputs[start : start + len(rows)] = rendered.inputs[rows]
        if is_matrix(execution.predictions.outputs):
            confirmed.outputs.append(execution.predictions.outputs[rows])
        executor.extractor.report_progress("Checking", chunk.stop, len(failures))
    confirmed.inputs = confirmed.inputs[: len(confirmed.findings)]
    return confirmed


def _make_finding(search: Search, failure: Failure, execution: Execution, row: int, ssim: float | None) -> Finding:
    executor = search.executor
    task = executor.task
    keeps_samples = executor.extractor.options.samples
    record = search.failures[failure]
    oracle = executor.oracles[failure.oracle]
    seeds = executor.seeds.batch
    finding = Finding(
        source=int(seeds.indices[failure.seed]),
        name=seeds.names[failure.seed] if seeds.names and keeps_samples else None,
        oracle=oracle.name,
        expected=None,
        predicted=None,
        wrong=None,
        confidence=None,
        steps=tuple(executor.engine.describe(step, failure.seed) for step in record.chain),
        steps_found=record.steps_found,
        evaluation=record.evaluation,
        ssim=ssim,
    )
    outputs: Rows = execution.predictions.outputs[row : row + 1]
    is_finite = bool(are_finite(outputs)[0])
    if isinstance(task, Classification):
        expected = int(executor.expected[failure.seed])
        return replace(
            finding,
            expected=expected,
            predicted=int(task.predict(outputs)) if is_finite else None,
            wrong=failure.mode if oracle.asks_task else None,
            confidence=float(task.uncertainty(outputs)["confidence"]) if is_finite else None,
            seed_confidence=float(executor.seed_outputs[failure.seed].double().softmax(0)[expected]),
            expected_confidence=float(outputs[0].double().softmax(0)[expected]) if is_finite else None,
        )
    # A task's words may quote the input, as an answer or the name of an entity does.
    if not task.has_outcomes or not keeps_samples or not is_finite:
        return finding
    changes = execution.verdicts[failure.oracle].changes
    target = execution.target(row, failure.oracle)
    with report_task_errors(task):
        return replace(
            finding,
            failure=None if changes is None else str(changes[row].failures[failure.mode]),
            expected_text=None if target is None else task.describe_label(target),
            predicted_text=task.describe_output(outputs[0]),
        )


def draw_finding(executor: Executor, inputs: Any, execution: Execution, row: int, oracle: int) -> dict[str, Any] | None:
    """Have the task draw one mutant's output beside what the oracle at this position expected."""
    outputs = execution.predictions.outputs[row : row + 1]
    if not are_finite(outputs)[0]:
        return None
    (batch,) = executor.seeds.make_batches(inputs[[row]])
    with report_task_errors(executor.task):
        drawing = executor.task.draw(batch, outputs[0], execution.target(row, oracle))
    return None if drawing is None else drawing.to_json()


def collect_inputs(executor: Executor, confirmed: ConfirmedFindings) -> FindingInputs:
    """Gather what a findings folder stores beside findings.json."""
    seeds = confirmed.seeds
    if isinstance(executor.task, Classification):
        expected = executor.expected[seeds].numpy()
        classes = [NO_LABEL if finding.predicted is None else finding.predicted for finding in confirmed.findings]
        predicted = np.array(classes, np.int64)
    elif is_matrix(executor.seed_outputs):
        expected = executor.seed_outputs[seeds].numpy()
        predicted = torch.cat([executor.seed_outputs[:0], *confirmed.outputs]).numpy()
    else:
        expected = predicted = np.full(len(seeds), NO_LABEL)
    data_indices = executor.seeds.batch.indices
    broken_seeds = seeds.unique().tolist()
    details = None
    if executor.task.has_outcomes:
        motions = map(executor.engine.motion, confirmed.mutants)
        details = FindingDetails(
            targets=[target_to_stored(target) for target in take_rows(executor.expected, broken_seeds)],
            motions=[None if motion is None else asdict(motion) for motion in motions],
            drawings=confirmed.drawings,
        )
    return FindingInputs(
        x=to_stored_array(confirmed.inputs),
        y=expected,
        predicted=predicted,
        source=data_indices[seeds].numpy(),
        original_x=to_stored_array(executor.seeds.values[broken_seeds]),
        original_source=data_indices[broken_seeds].numpy(),
        details=details,
    )
