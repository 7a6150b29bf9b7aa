"""Runs mutants through the model, and asks the oracles which of them fail."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nncov.capture.activations import Predictions
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.ragged import is_ragged
from nncov.findings.oracles import PASSED, ROUNDING_MARGIN, Oracle, OracleInput, Verdict, apply_oracles
from nncov.findings.rows import Rows, join_rows, take_rows
from nncov.findings.targets import move_targets
from nncov.fuzzing.chains import Mutant, MutationEngine
from nncov.fuzzing.seeds import Seeds
from nncov.tasks.base import Task

# An input with more values than this is large.
_LARGE_INPUT = 2**15


class Failure(NamedTuple):
    """This identifies a distinct failure. Checkpoints store the fields in this order."""

    seed: int
    """The seed's position among the seeds."""
    oracle: int
    """The oracle's position in `Executor.oracles`."""
    mode: int
    """The oracle's failure mode, such as the wrong class, or the number of an object that was missed."""


@dataclass(frozen=True, eq=False)
class Execution:
    """Holds what one run of a batch of mutants showed."""

    seeds: Sequence[int]
    """The seed of each mutant."""
    predictions: Predictions
    expected: Rows
    """The class or the moved target of each mutant."""
    verdicts: Sequence[Verdict]
    modes: np.ndarray
    """The failure mode, or PASSED, as (mutants, oracles)."""
    margins: np.ndarray
    """The distance to each target, as (mutants, targets). A target is a failure mode of an oracle that has margins."""

    @property
    def failed(self) -> np.ndarray:
        """Whether each mutant fails any oracle."""
        return np.asarray((self.modes != PASSED).any(1))

    def failures(self, row: int) -> list[Failure]:
        """Return the failures of one mutant."""
        failures = []
        for oracle, mode in enumerate(self.modes[row].tolist()):
            if mode != PASSED:
                changes = self.verdicts[oracle].changes
                modes = [mode] if changes is None else sorted(changes[row].failures)
                failures += [Failure(self.seeds[row], oracle, int(each)) for each in modes]
        return failures

    def target(self, row: int, oracle: int) -> Any:
        """Return what the oracle at this position expected of one mutant."""
        targets = self.verdicts[oracle].targets
        return self.expected[row] if targets is None else targets[row]


class Executor:
    """Runs mutants of the seeds through the model under test, and judges the outputs.

    Args:
        extractor: The model under test.
        oracles: The oracles that define a failure.
        engine: The engine that mutates the seeds.
        expected: Each seed's class, or else the target that its mutants have to keep.
        seed_outputs: The model's outputs for the unchanged seeds. Items of a list are None if no oracle reads them.
    """

    def __init__(
        self,
        extractor: ActivationExtractor,
        oracles: Sequence[Oracle],
        engine: MutationEngine,
        expected: Rows,
        seed_outputs: Rows,
    ) -> None:
        self.extractor = extractor
        self.oracles = oracles
        self.engine = engine
        engine.model_device = extractor.runner.device
        self.expected = expected
        self.seed_outputs = seed_outputs
        self.seeds = engine.seeds
        self.round_size = _choose_round_size(engine.seeds)
        self.seconds_per_input = 0.0
        """How long the last call of `run` took for each of its inputs."""
        self._first_target_of_oracle: dict[int, int] = {}

    @property
    def task(self) -> Task:
        return self.extractor.task

    def run(self, inputs: Any, mutants: Sequence[Mutant]) -> Execution:
        """Run and judge inputs in the form of `Seeds.values`, which are what these mutants were rendered as."""
        start = time.perf_counter()
        execution = self.start(inputs, mutants)()
        self.seconds_per_input = (time.perf_counter() - start) / len(mutants)
        return execution

    def start(self, inputs: Any, mutants: Sequence[Mutant]) -> Callable[[], Execution]:
        """Begin what `run` does, and return a function that finishes it. An accelerator computes in between."""
        started = [(batch, self.extractor.start_predicting(batch)) for batch in self.seeds.make_batches(inputs)]
        return lambda: self._judge([(batch, finish()) for batch, finish in started], mutants)

    def _judge(self, predicted: Sequence[tuple[Batch, Predictions]], mutants: Sequence[Mutant]) -> Execution:
        """Ask the oracles about the model's outputs for consecutive batches of these mutants."""
        seeds = [mutant.seed for mutant in mutants]
        expected = take_rows(self.expected, seeds)
        if self.task.moves_labels:
            expected = move_targets(self.task, expected, map(self.engine.motion, mutants))
        seed_outputs = take_rows(self.seed_outputs, seeds)
        rounding = max(ROUNDING_MARGIN, self.extractor.tolerance)
        parts = [part for _, part in predicted]
        verdict_parts = []
        for batch, part in predicted:
            rows = slice(int(batch.indices[0]), int(batch.indices[-1]) + 1)
            case = OracleInput(self.task, batch, part.outputs, expected[rows], seed_outputs[rows], rounding)
            verdict_parts.append(apply_oracles(self.oracles, case))
        activations = [activations for part in parts for activations in part.activations]
        predictions = Predictions(join_rows([part.outputs for part in parts]), activations)
        verdicts = [Verdict.join(of_oracle) for of_oracle in zip(*verdict_parts, strict=True)]

        modes = torch.stack([verdict.modes for verdict in verdicts], dim=1)
        margins = torch.zeros(len(seeds), 0)
        for oracle, verdict in enumerate(verdicts):
            if verdict.margins is not None:
                self._first_target_of_oracle[oracle] = margins.shape[1]
                margins = torch.cat([margins, verdict.margins.float()], dim=1)
        return Execution(seeds, predictions, expected, verdicts, modes.numpy(), margins.numpy())

    def target_of(self, failure: Failure) -> int | None:
        """Return the failure's column in `Execution.margins`, or None if it has none. Call `run` once before."""
        if failure.oracle not in self._first_target_of_oracle:
            return None
        # A classifier has a margin for each class. Other tasks have one for all the ways to fail.
        return self._first_target_of_oracle[failure.oracle] + (0 if self.task.has_outcomes else failure.mode)


def _choose_round_size(seeds: Seeds) -> int:
    """Return the number of mutants in a round. With few seeds, the corpus needs feedback more often.

    This is independent of the batch size, which must not change the findings.
    """
    if is_ragged(seeds.values) or math.prod(seeds.values.shape[1:]) > _LARGE_INPUT:
        return 32
    if len(seeds) < 256:
        return 128
    if len(seeds) < 768:
        return 256
    return 384
