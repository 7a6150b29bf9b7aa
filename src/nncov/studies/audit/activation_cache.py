"""Keeps what each input does to every criterion, so that any suite of those inputs is scored without the model."""

import copy
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from nncov.capture.activations import Activations
from nncov.capture.blocks import ActivationBlock, iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.base import Criterion
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.share import ShareCriterion
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, command, option
from nncov.selection.cover import GreedyCover
from nncov.tasks.base import NO_LABEL

MAX_VALUES = 2**29
_GAIN_BATCH_SIZE = 256


class ActivationCache:
    """Holds a row for each input that was added, numbered in that order.

    For a share criterion it keeps the cells that each input covers. For the other criteria it keeps the activations.
    The criteria must be fitted and empty.
    """

    def __init__(self, extractor: ActivationExtractor, criteria: Sequence[Criterion]) -> None:
        self.criteria = criteria
        self.columns: dict[str, np.ndarray] = {
            "label": np.zeros(0, np.int64),
            "predicted": np.zeros(0, np.int64),
            "failed": np.zeros(0, bool),
            "hash": np.zeros(0, np.int64),
            "gini": np.zeros(0),
        }
        self._extractor = extractor
        self._covers: dict[Criterion, GreedyCover] = {}
        self._empty_states = {}
        for criterion in criteria:
            if isinstance(criterion, ShareCriterion):
                self._covers[criterion] = GreedyCover([criterion])
            else:
                self._empty_states[criterion] = copy.deepcopy(criterion.state())
        self._surprise_scores: dict[Criterion, list[np.ndarray]] = {}
        self._activations: list[Activations] = []
        self._value_count = 0

    def __len__(self) -> int:
        return len(self.columns["label"])

    def add(self, suite: Suite, stage: str, batches: Iterator[Batch] | None = None) -> np.ndarray:
        """Run a suite, or the `batches` that stand for it, through the model, and return the new rows."""
        first_row = len(self)
        parts = [self.columns]
        for block in iter_blocks(self._extractor, suite, stage, batches):
            parts.append(self._predict(block))
            self._count_values(block)
            for cover in self._covers.values():
                cover.add(block)
            self._keep_surprise_scores(block.activations)
            if self._empty_states:
                # Taking all rows makes a copy without what the criteria have left in the memo.
                self._activations.append(block.activations.take(slice(None)))
        self.columns = {name: np.concatenate([part[name] for part in parts]) for name in self.columns}
        return np.arange(first_row, len(self))

    def score(self, rows: np.ndarray) -> list[float]:
        """Return each criterion's value, or NaN, for the suite of these rows, which may repeat."""
        distinct_rows = np.unique(rows).tolist()
        batches = list(self._take(rows))
        values = []
        for criterion in self.criteria:
            if isinstance(criterion, ShareCriterion):
                cover = self._covers[criterion]
                total_cells = max(1, cover.cells, sum(map(len, criterion.counts.values())))
                values.append(cover.covered(distinct_rows)[0] / total_cells)
            else:
                self._reset_and_update(criterion, batches)
                value = criterion.value()
                values.append(np.nan if value is None else value)
        return values

    def priorities(self, criterion: Criterion, baseline_rows: np.ndarray) -> np.ndarray:
        """Return a number for each row that is higher the earlier the criterion would pick it.

        It is the row's surprise, its place in a greedy cover, or else its gain over the suite of `baseline_rows`.
        """
        scores = self._surprise_scores.get(criterion, [])
        if sum(map(len, scores)) == len(self):
            return np.asarray(np.nan_to_num(np.concatenate(scores), nan=np.inf))
        if isinstance(criterion, ShareCriterion):
            picked_rows = [row for row, _ in self._covers[criterion].greedy()]
            priorities = np.zeros(len(self))
            priorities[picked_rows] = np.arange(len(picked_rows), 0, -1)
            return priorities
        self._reset_and_update(criterion, self._take(baseline_rows))
        # NLC's exact gain costs a matrix for each input. `admit` goes by a bound, which costs one for each batch.
        gain = criterion.admit if isinstance(criterion, NeuralCoverage) and not criterion.greedy else criterion.gain
        gains = [
            gain(part.take(slice(start, start + _GAIN_BATCH_SIZE)))
            for part in self._activations
            for start in range(0, len(part), _GAIN_BATCH_SIZE)
        ]
        return torch.cat(gains).numpy()

    def _predict(self, block: ActivationBlock) -> dict[str, np.ndarray]:
        """Return the block's part of `columns`. An input with values that are not finite has no prediction."""
        task = self._extractor.task
        outputs = block.activations.outputs
        if outputs is None:
            raise NncovError(
                f"An audit counts misclassified inputs, and this model has no classes. Try {command('study')}."
            )
        not_finite = ~block.activations.finite.cpu()
        predictions = task.predict(outputs).cpu().masked_fill(not_finite, NO_LABEL)
        return {
            "label": block.labels.numpy(),
            "predicted": predictions.numpy(),
            "failed": task.failed(predictions, block.labels).numpy(),
            "hash": block.hashes.view(np.int64),
            "gini": task.uncertainty(outputs)["gini"].cpu().masked_fill(not_finite, 1).numpy(),
        }

    def _count_values(self, block: ActivationBlock) -> None:
        self._value_count += len(block) * sum(block.activations.widths.values())
        if self._value_count > MAX_VALUES:
            raise NncovError(
                f"An audit keeps every neuron's value, and these inputs pass the limit of {MAX_VALUES:,}. "
                f"Use fewer inputs with {option('limit')}, or fewer layers with {option('layers')}."
            )

    def _keep_surprise_scores(self, activations: Activations) -> None:
        """Keep the first score that each criterion gives to single inputs, if it gives any."""
        finite = activations.finite.cpu().numpy()
        if not finite.any():
            return
        for criterion in self.criteria:
            first_scores = next(iter(criterion.scores(activations.only_finite()).values()), None)
            if first_scores is not None:
                scores = np.full(len(activations), np.nan)
                scores[finite] = first_scores.cpu().numpy()
                self._surprise_scores.setdefault(criterion, []).append(scores)

    def _reset_and_update(self, criterion: Criterion, batches: Iterable[Activations]) -> None:
        criterion.load_state(self._empty_states[criterion])
        for batch in batches:
            criterion.update(batch)

    def _take(self, rows: np.ndarray) -> Iterator[Activations]:
        """Yield the activations of these rows. They come in several parts if inputs took different paths."""
        if len(self._activations) > 1 and all(self._activations[0].fits(part) for part in self._activations):
            self._activations = [Activations.join(self._activations)]
        start = 0
        for part in self._activations:
            rows_in_part = rows[(rows >= start) & (rows < start + len(part))]
            if len(rows_in_part):
                yield part.take(torch.from_numpy(rows_in_part - start).to(part.device))
            start += len(part)
