"""Chooses the findings that illustrate each cause, and measures the model's confidence before and after the change."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nncov.capture.judging import report_task_errors
from nncov.findings.rows import are_finite
from nncov.fuzzing.cause_results import CampaignCause, CauseExample
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.confirmation import ConfirmedFindings, draw_finding
from nncov.fuzzing.executor import Execution, Executor
from nncov.tasks.base import Task
from nncov.tasks.classification import Classification

EXAMPLES_PER_CAUSE = 4
# Every confirmed cause gets examples. The others do until this many causes have some.
MIN_ILLUSTRATED_CAUSES = 4


def add_examples(
    executor: Executor, confirmed: ConfirmedFindings, causes: Sequence[CampaignCause], too_weak: set[int]
) -> list[CampaignCause]:
    """Return the causes with their examples, and add the drawings of those to `confirmed`.

    The findings at the rows `too_weak` are below the strength that their cause states, so they are shown last.
    """
    spare = MIN_ILLUSTRATED_CAUSES - sum(cause.confirmed for cause in causes)
    illustrated = []
    for cause in causes:
        if not cause.confirmed:
            spare -= 1
        rows = _choose_rows(confirmed, cause, too_weak) if cause.confirmed or spare >= 0 else []
        illustrated.append(replace(cause, examples=tuple(_measure_example(executor, confirmed, row) for row in rows)))
    return illustrated


def _choose_rows(confirmed: ConfirmedFindings, cause: CampaignCause, too_weak: set[int]) -> list[int]:
    """Choose findings of different seeds: those with the fewest steps, and then those with the surest seeds."""

    def order(row: int) -> tuple[bool, int, float]:
        finding = confirmed.findings[row]
        return row in too_weak, len(finding.steps), -(finding.seed_confidence or 0)

    row_of_seed: dict[int, int] = {}
    for row in sorted(cause.rows, key=order):
        row_of_seed.setdefault(confirmed.mutants[row].seed, row)
    return list(row_of_seed.values())[:EXAMPLES_PER_CAUSE]


def _measure_example(executor: Executor, confirmed: ConfirmedFindings, row: int) -> CauseExample:
    task = executor.task
    finding = confirmed.findings[row]
    mutant = confirmed.mutants[row]
    if isinstance(task, Classification):
        return CauseExample(row, finding.seed_confidence, finding.confidence, finding.expected_confidence)
    if not task.has_outcomes:
        return CauseExample(row, None, None, None)

    # The outputs of other tasks may be large, so they were not kept, and the seed and the finding are run again.
    before = executor.run(executor.seeds.values[[mutant.seed]], [Mutant(mutant.seed)])
    inputs = confirmed.inputs[[row]]
    after = executor.run(inputs, [mutant])
    oracle = [oracle.name for oracle in executor.oracles].index(finding.oracle)
    if executor.extractor.options.samples and row not in confirmed.drawings:
        drawing = draw_finding(executor, inputs, after, 0, oracle)
        if drawing is not None:
            confirmed.drawings[row] = drawing
    return CauseExample(row, _read_confidence(task, before, oracle), _read_confidence(task, after, oracle), None)


def _read_confidence(task: Task, execution: Execution, oracle: int) -> float | None:
    """Return the task's confidence in the output for a single input, if it has that score."""
    outputs = execution.predictions.outputs
    if type(task).judge is Task.judge or not are_finite(outputs)[0]:
        return None
    # A `judge` that the search has called with targets may not expect to be called without one.
    label = execution.target(0, oracle) if type(task).compare is Task.compare else None
    with report_task_errors(task):
        confidence = float(task.judge(outputs[0], label).scores.get("confidence", math.nan))
    return confidence if math.isfinite(confidence) else None
