"""Runs the conditions of a sweep through one model or two, and turns their outcomes into points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from nncov.data.batch import content_hashes
from nncov.fuzzing.seeds import Seeds
from nncov.fuzzing.sweep.conditions import Condition, ConditionSeries
from nncov.fuzzing.sweep.intervals import MetricEstimate
from nncov.fuzzing.sweep.results import CLEAN, SweepPoint, SweepScore
from nncov.fuzzing.sweep.scorer import PREDICTION, Scorer
from nncov.results import to_json_value
from nncov.tasks.classification import Classification
from nncov.tasks.outcomes import Outcomes

# Mutants are made this many at a time, or fewer if they are large.
_MAX_CHUNK_INPUTS = 1024
_CHUNK_BYTES = 2**21


@dataclass(frozen=True, eq=False)
class ConditionOutcomes:
    """Holds what became of all inputs under one condition."""

    hashes: np.ndarray
    """The hash of each changed input, and 0 for one that stayed as it was."""
    by_model: Sequence[Outcomes]
    changed_predictions: Sequence[np.ndarray]
    """For each model, whether it predicts each input otherwise than when it is clean."""


class SeriesEvaluator:
    """Makes each mutant once, and has every model judge it. The first scorer is that of the model under test."""

    def __init__(self, seeds: Seeds, scorers: Sequence[Scorer], total_conditions: int) -> None:
        self._seeds = seeds
        self._scorers = scorers
        self._total = total_conditions * len(seeds)
        self._done = 0
        self._chunk_size = max(1, min(_MAX_CHUNK_INPUTS, _CHUNK_BYTES // max(1, seeds.input_bytes)))
        unchanged = [np.zeros(len(seeds), bool)] * len(scorers)
        self._clean = ConditionOutcomes(np.zeros(len(seeds), np.uint64), [each.clean for each in scorers], unchanged)
        # Without labels, two models may have a prediction to keep for different inputs.
        self.scored = np.logical_and.reduce([scorer.clean.labelled for scorer in scorers])
        self._clean_estimates = self._estimate(self._clean)

    def clean_point(self) -> SweepPoint:
        """Return the scores of the unchanged inputs."""
        return replace(self._make_point(self._clean, CLEAN, None), fingerprint=self._seeds.fingerprint)

    def skip(self, series: ConditionSeries) -> None:
        """Count a series that was finished earlier as done."""
        self._done += len(series.conditions) * len(self._seeds)

    def evaluate(self, series: ConditionSeries) -> tuple[list[SweepPoint], dict[str, Any] | None]:
        """Return the points of a series, and the input to show with its predictions if the series has strengths."""
        if series.takes_worst:
            worst = self._clean
            for condition in series.conditions:
                worst = _keep_worst(worst, self._run(condition, self._clean))
            return [self._make_point(worst, series.mutator, series.column)], None
        points = []
        history = [self._clean]
        for condition in series.conditions:
            outcomes = self._run(condition, history[-1])
            point = self._make_point(outcomes, series.mutator, series.column)
            points.append(replace(point, strength=condition.strength, category=condition.category))
            if condition.strength is not None:
                history.append(outcomes)
        return points, _choose_example(history)

    def _run(self, condition: Condition, weaker: ConditionOutcomes) -> ConditionOutcomes:
        """Judge all inputs. One that is unchanged, or the same as under the `weaker` condition, is not run again."""
        count = len(self._seeds)
        hashes = np.zeros(count, np.uint64)
        parts = [[clean, earlier] for clean, earlier in zip(self._clean.by_model, weaker.by_model, strict=True)]
        # Each input's position among the joined parts: the clean ones, the weaker ones, and then those that were run.
        sources = np.arange(count)
        next_source = 2 * count
        moves_labels = self._scorers[0].task.moves_labels
        for start in range(0, count, self._chunk_size):
            rows = np.arange(start, min(count, start + self._chunk_size))
            inputs, is_changed = condition.render(rows.tolist())
            batches = self._seeds.make_batches(inputs)
            hashes[rows] = np.concatenate([content_hashes(batch) for batch in batches]) * is_changed.astype(np.uint64)
            is_repeated = is_changed & (hashes[rows] == weaker.hashes[rows])
            sources[rows[is_repeated]] += count
            new = np.flatnonzero(is_changed & ~is_repeated)
            if len(new):
                new_rows = rows[new].tolist()
                motions = [condition.motion(row) if moves_labels else None for row in new_rows]
                for scorer, own_parts in zip(self._scorers, parts, strict=True):
                    own_parts.append(scorer.judge(inputs[new.tolist()], new_rows, motions))
                sources[new_rows] = np.arange(next_source, next_source + len(new))
                next_source += len(new)
            self._done += len(rows)
            self._scorers[0].extractor.report_progress("Sweep", self._done, self._total)
        by_model = [Outcomes.join(own_parts).take(sources) for own_parts in parts]
        changed = [each.keys != clean.keys for each, clean in zip(by_model, self._clean.by_model, strict=True)]
        return ConditionOutcomes(hashes, by_model, changed)

    def _estimate(self, outcomes: ConditionOutcomes) -> list[MetricEstimate]:
        return [
            MetricEstimate.of(own.without_texts().take(self.scored), scorer.summarise, scorer.metric_kinds[0])
            for scorer, own in zip(self._scorers, outcomes.by_model, strict=True)
        ]

    def _make_point(self, outcomes: ConditionOutcomes, mutator: str, column: str | None) -> SweepPoint:
        is_clean = outcomes is self._clean
        estimates = self._clean_estimates if is_clean else self._estimate(outcomes)
        has_failures = self._scorers[0].has_failures
        scores = []
        for model, estimate in enumerate(estimates):
            predictions = outcomes.by_model[model].scores.get(PREDICTION)
            has_classes = isinstance(self._scorers[model].task, Classification)
            score = SweepScore(
                estimate.metrics,
                estimate.interval(),
                None if is_clean else estimate.minus(self._clean_estimates[model], has_failures),
                int(outcomes.changed_predictions[model].sum()) if has_classes else None,
                None if predictions is None else to_json_value(predictions.mean()),
            )
            scores.append(score)
        fingerprint = xxhash.xxh3_64_hexdigest(outcomes.hashes.astype("<u8").tobytes())
        point = SweepPoint(mutator, column, None, None, int(np.count_nonzero(outcomes.hashes)), fingerprint, scores[0])
        if len(scores) == 1:
            return point
        return replace(point, against=scores[1], difference=estimates[0].minus(estimates[1], has_failures))


def _keep_worst(worst: ConditionOutcomes, new: ConditionOutcomes) -> ConditionOutcomes:
    """Take each input's new outcome if it is worse. An error that is not a number is the worst of all."""
    by_model = []
    for old, candidate in zip(worst.by_model, new.by_model, strict=True):
        old_error, new_error = (np.nan_to_num(each.error, nan=np.inf) for each in (old, candidate))
        is_worse = np.where(old.failed == candidate.failed, new_error > old_error, candidate.failed)
        chosen = Outcomes.join([old, candidate]).take(np.arange(len(old)) + len(old) * is_worse)
        by_model.append(replace(chosen, scores={}))  # The mean of each row's worst prediction would say nothing.
    changed = [old | now for old, now in zip(worst.changed_predictions, new.changed_predictions, strict=True)]
    return ConditionOutcomes(worst.hashes + new.hashes, by_model, changed)


def _choose_example(history: Sequence[ConditionOutcomes]) -> dict[str, Any] | None:
    """Choose the first input that the strongest condition breaks, or else the first that it changes."""
    outcomes = [each.by_model[0] for each in history]
    is_changed = history[-1].hashes != 0
    if not is_changed.any():
        return None
    is_broken = outcomes[-1].failed & ~outcomes[0].failed
    row = int((is_broken if is_broken.any() else is_changed).argmax())
    return {
        "row": row,
        "predictions": [each.predicted_texts[row] if each.predicted_texts else "" for each in outcomes],
        "failed": [bool(each.failed[row]) for each in outcomes],
    }
