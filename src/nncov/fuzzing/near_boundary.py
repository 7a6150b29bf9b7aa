"""Finds the seeds that almost fail unchanged. Any change may break them, so they say little about causes."""

import numpy as np

from nncov.fuzzing.executor import Executor
from nncov.tasks.classification import Classification

# Both limits are relative to the median seed, because models differ widely in how sure they are.
MARGIN_SHARE = 0.2
CONFIDENCE_SHARE = 0.5


def find_near_boundary(executor: Executor, seed_margins: np.ndarray) -> np.ndarray:
    """Return whether each seed has a far smaller margin than most seeds, or a far lower confidence in its class.

    Args:
        executor: It holds the seeds and the model's outputs for them.
        seed_margins: Each seed's margins to its nearest targets, for tasks other than classification.
    """
    if not any(oracle.asks_task for oracle in executor.oracles):
        return np.zeros(len(executor.seeds), bool)  # Only a prediction has a boundary.
    if not isinstance(executor.task, Classification):
        return _is_far_below_median(seed_margins.min(1, initial=np.inf), MARGIN_SHARE)
    top_logits = executor.seed_outputs.topk(2).values.numpy()
    confidences = executor.task.uncertainty(executor.seed_outputs)["confidence"].numpy()
    has_small_margin = _is_far_below_median(top_logits[:, 0] - top_logits[:, 1], MARGIN_SHARE)
    return np.asarray(has_small_margin | _is_far_below_median(confidences, CONFIDENCE_SHARE))


def _is_far_below_median(values: np.ndarray, share: float) -> np.ndarray:
    finite = values[np.isfinite(values)]
    median = np.median(finite) if len(finite) else 0.0
    return np.asarray((values < share * median) & (median > 0))
