"""Where mutants are judged: the model, the oracles, and what is known of the seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor, Predictions
from nncov.findings.oracles import PASSED, ROUNDING_MARGIN, Oracle, OracleInput, apply_oracles
from nncov.fuzzing.chains import Mutant, Workshop

Failure = tuple[int, int, int]
"""A distinct failure: the seed's row, the oracle's number, and the way of failing."""


@dataclass(frozen=True, eq=False)
class Judgement:
    answers: Predictions
    ways: np.ndarray
    """(inputs, oracles)"""
    gaps: np.ndarray
    """(inputs, aims): how far each input is from each way of failing that has a distance."""

    def failures(self, row: int, seed: int) -> list[Failure]:
        return [(seed, oracle, way) for oracle, way in enumerate(self.ways[row].tolist()) if way != PASSED]


class Arena:
    def __init__(
        self,
        extractor: ActivationExtractor,
        oracles: Sequence[Oracle],
        workshop: Workshop,
        expected: Tensor,
        outputs: Tensor,
    ) -> None:
        """`expected` and `outputs` are the seeds' right classes and the model's answers to them."""
        self.extractor, self.oracles, self.workshop = extractor, oracles, workshop
        self.expected, self.outputs = expected, outputs
        self.seeds = workshop.seeds
        # Not the batch size, which must not change the findings. Few seeds need feedback more often.
        small = math.prod(self.seeds.values.shape[1:]) <= 2**15
        self.round_size = 32 if not small else 128 if len(self.seeds) < 256 else 256 if len(self.seeds) < 768 else 384
        self._first_aim: dict[int, int] = {}

    def judge(self, inputs: Any, seeds: Sequence[int]) -> Judgement:
        batch, rows = self.seeds.like(inputs), torch.tensor(seeds)
        answers = self.extractor.predict(batch)
        slack = max(ROUNDING_MARGIN, self.extractor.tolerance)
        found = apply_oracles(
            self.oracles, OracleInput(batch, answers.outputs, self.expected[rows], self.outputs[rows], slack)
        )
        gaps = torch.zeros(len(batch), 0)
        for number, verdict in enumerate(found):
            if verdict.gaps is not None:
                self._first_aim[number] = gaps.shape[1]
                gaps = torch.cat([gaps, verdict.gaps.float()], dim=1)
        return Judgement(answers, torch.stack([verdict.way for verdict in found], dim=1).numpy(), gaps.numpy())

    def aim(self, failure: Failure) -> int | None:
        """The failure's column in `Judgement.gaps`."""
        _, oracle, way = failure
        return self._first_aim[oracle] + way if oracle in self._first_aim else None

    def still_fail(self, mutants: Sequence[Mutant], failures: Sequence[Failure]) -> tuple[list[bool], int]:
        """Whether each is valid and fails as given, and how many had to be run."""
        rendered, answers = self.workshop.render(mutants), [False] * len(mutants)
        rows = np.flatnonzero(rendered.valid).tolist()
        if rows:
            judged = self.judge(rendered.inputs[rows], [mutants[row].seed for row in rows])
            for at, row in enumerate(rows):
                answers[row] = failures[row] in judged.failures(at, mutants[row].seed)
        return answers, len(rows)
