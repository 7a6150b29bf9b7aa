"""What each input does to every criterion, kept so that any suite of them is scored without the model."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nncov.capture.activations import Activations
from nncov.capture.blocks import ActivationBlock
from nncov.criteria.base import Criterion
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.share import ShareCriterion
from nncov.errors import NncovError
from nncov.selection.cover import GreedyCover
from nncov.tasks.classification import Classification

MAX_VALUES = 2**29
_STEP = 256


class Bank:
    """Rows are numbered in the order added. A share keeps each row's cells, and the rest get its activations."""

    def __init__(self, criteria: Sequence[Criterion]) -> None:
        """The criteria are fitted, and empty."""
        self.criteria = criteria
        self.columns: dict[str, Any] = {key: np.zeros(0, np.int64) for key in ("label", "predicted", "hash", "gini")}
        self._covers = {c: GreedyCover([c]) for c in criteria if isinstance(c, ShareCriterion)}
        self._empty = {c: copy.deepcopy(c.state()) for c in criteria if c not in self._covers}
        self._scores: dict[Criterion, list[np.ndarray]] = {}
        self._parts: list[Activations] = []
        self._values = 0

    def __len__(self) -> int:
        return len(self.columns["label"])

    def add(self, blocks: Iterable[ActivationBlock]) -> np.ndarray:
        """Gives the new rows."""
        start, found, parts = len(self), [self.columns], self._parts
        for block in blocks:
            batch, finite = block.activations, block.activations.finite.cpu().numpy()
            if batch.outputs is None:
                raise NncovError(
                    "An audit counts misclassified inputs, and this model has no classes. Try 'nncov study'."
                )
            self._values += len(block) * sum(batch.widths.values())
            if self._values > MAX_VALUES:
                raise NncovError(
                    f"An audit keeps every neuron's value, and these inputs pass the limit of {MAX_VALUES:,}. "
                    "Use fewer with --limit, or fewer --layers."
                )
            for cover in self._covers.values():
                cover.add(block)
            for criterion in self.criteria if finite.any() else ():
                for values in list(criterion.scores(batch.only_finite()).values())[:1]:
                    scores = np.full(len(block), np.nan)
                    scores[finite] = values.cpu().numpy()
                    self._scores.setdefault(criterion, []).append(scores)
            found.append(
                {
                    "label": block.labels.numpy(),
                    "predicted": np.where(finite, batch.predicted.cpu().numpy(), -1),
                    "hash": block.hashes.view(np.int64),
                    "gini": np.where(finite, Classification().uncertainty(batch.outputs)["gini"].cpu().numpy(), 1),
                }
            )
            parts += [batch.take(slice(None))] if self._empty else []  # Without what criteria left in its memo.
        self.columns = {key: np.concatenate([part[key] for part in found]) for key in self.columns}
        return np.arange(start, len(self))

    def values(self, rows: np.ndarray) -> list[float]:
        """Each criterion's value for the suite of these rows, which may repeat. NaN where it is undefined."""
        distinct, batches = np.unique(rows).tolist(), list(self._taken(rows))
        found = []
        for criterion in self.criteria:
            if isinstance(criterion, ShareCriterion):
                cover = self._covers[criterion]
                found.append(cover.covered(distinct)[0] / max(1, cover.cells, sum(map(len, criterion.counts.values()))))
            else:
                value = self._after(criterion, batches).value()
                found.append(np.nan if value is None else value)
        return found

    def priorities(self, criterion: Criterion, seen: np.ndarray) -> np.ndarray:
        """How early the criterion would pick each row so far: by surprise, by a greedy cover, or by its gain.

        A gain is over the suite of the rows `seen`.
        """
        if criterion in self._scores and sum(map(len, self._scores[criterion])) == len(self):
            return np.asarray(np.nan_to_num(np.concatenate(self._scores[criterion]), nan=np.inf))
        if isinstance(criterion, ShareCriterion):
            picks, priority = [row for row, _ in self._covers[criterion].greedy()], np.zeros(len(self))
            priority[picks] = np.arange(len(picks), 0, -1)
            return priority
        self._after(criterion, self._taken(seen))
        pieces = (part.take(slice(at, at + _STEP)) for part in self._parts for at in range(0, len(part), _STEP))
        # NLC's exact gain costs a matrix for each input. `admit` goes by a bound, which costs one for each batch.
        gain = criterion.admit if isinstance(criterion, NeuralCoverage) and not criterion.greedy else criterion.gain
        return torch.cat([gain(piece) for piece in pieces]).numpy()

    def _after(self, criterion: Criterion, batches: Iterable[Activations]) -> Criterion:
        criterion.load_state(self._empty[criterion])
        for batch in batches:
            criterion.update(batch)
        return criterion

    def _taken(self, rows: np.ndarray) -> Iterator[Activations]:
        if len(self._parts) > 1 and all(self._parts[0].fits(part) for part in self._parts):
            self._parts = [Activations.join(self._parts)]
        start = 0
        for part in self._parts:
            if len(own := rows[(rows >= start) & (rows < start + len(part))]):
                yield part.take(torch.from_numpy(own - start).to(part.device))
            start += len(part)
