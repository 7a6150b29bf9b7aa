"""Runs mutants through the model, and asks the oracles which of them fail."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Predictions
from nncov.capture.extractor import ActivationExtractor
from nncov.findings.oracles import PASSED, ROUNDING_MARGIN, Oracle, OracleInput, apply_oracles
from nncov.fuzzing.chains import Mutant, MutationEngine
from nncov.fuzzing.seeds import Seeds

# An input with more values than this is large.
_LARGE_INPUT = 2**15


class Failure(NamedTuple):
    """This identifies a distinct failure. Checkpoints store the fields in this order."""

    seed: int
    """The seed's position among the seeds."""
    oracle: int
    """The oracle's position in `Executor.oracles`."""
    mode: int
    """The oracle's failure mode, which for a classifier is the wrong class."""


@dataclass(frozen=True, eq=False)
class Execution:
    """Holds what one run of a batch of mutants showed."""

    seeds: Sequence[int]
    """The seed of each mutant."""
    predictions: Predictions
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
        modes = self.modes[row].tolist()
        return [Failure(self.seeds[row], oracle, mode) for oracle, mode in enumerate(modes) if mode != PASSED]


class Executor:
    """Runs mutants of the seeds through the model under test, and judges the outputs.

    Args:
        extractor: The model under test.
        oracles: The oracles that define a failure.
        engine: The engine that mutates the seeds.
        expected: What the task expects as the prediction for each seed's mutants.
        seed_outputs: The model's outputs for the unchanged seeds.
    """

    def __init__(
        self,
        extractor: ActivationExtractor,
        oracles: Sequence[Oracle],
        engine: MutationEngine,
        expected: Tensor,
        seed_outputs: Tensor,
    ) -> None:
        self.extractor = extractor
        self.oracles = oracles
        self.engine = engine
        self.expected = expected
        self.seed_outputs = seed_outputs
        self.seeds = engine.seeds
        self.round_size = _choose_round_size(engine.seeds)
        self._first_target_of_oracle: dict[int, int] = {}

    def run(self, inputs: Any, seeds: Sequence[int]) -> Execution:
        """Run inputs in the form of `Seeds.values`, each of which was made from the seed at its place in `seeds`."""
        batch = self.seeds.make_batch(inputs)
        predictions = self.extractor.predict(batch)
        seed_rows = torch.tensor(seeds)
        case = OracleInput(
            task=self.extractor.task,
            batch=batch,
            outputs=predictions.outputs,
            expected=self.expected[seed_rows],
            original_outputs=self.seed_outputs[seed_rows],
            rounding=max(ROUNDING_MARGIN, self.extractor.tolerance),
        )
        verdicts = apply_oracles(self.oracles, case)
        modes = torch.stack([verdict.modes for verdict in verdicts], dim=1)
        margins = torch.zeros(len(batch), 0)
        for oracle, verdict in enumerate(verdicts):
            if verdict.margins is not None:
                self._first_target_of_oracle[oracle] = margins.shape[1]
                margins = torch.cat([margins, verdict.margins.float()], dim=1)
        return Execution(seeds, predictions, modes.numpy(), margins.numpy())

    def target_of(self, failure: Failure) -> int | None:
        """Return the failure's column in `Execution.margins`, or None if it has none. Call `run` once before."""
        if failure.oracle not in self._first_target_of_oracle:
            return None
        return self._first_target_of_oracle[failure.oracle] + failure.mode

    def reproduce(self, mutants: Sequence[Mutant], failures: Sequence[Failure]) -> tuple[list[bool], int]:
        """Return whether each mutant is valid and shows its failure, and how many mutants had to be run."""
        rendered = self.engine.render(mutants)
        valid_rows = np.flatnonzero(rendered.valid).tolist()
        reproduced = [False] * len(mutants)
        if valid_rows:
            execution = self.run(rendered.inputs[valid_rows], [mutants[row].seed for row in valid_rows])
            for position, row in enumerate(valid_rows):
                reproduced[row] = failures[row] in execution.failures(position)
        return reproduced, len(valid_rows)


def _choose_round_size(seeds: Seeds) -> int:
    """Return the number of mutants in a round. With few seeds, the corpus needs feedback more often.

    This is independent of the batch size, which must not change the findings.
    """
    if math.prod(seeds.values.shape[1:]) > _LARGE_INPUT:
        return 32
    if len(seeds) < 256:
        return 128
    if len(seeds) < 768:
        return 256
    return 384
