"""Builds the confusion matrix that a page shows. Of many classes, it keeps those that are confused most."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nncov.diagnosis.results import Diagnosis

MAX_CLASSES = 20
MAX_MISTAKES = 5


@dataclass(frozen=True)
class ConfusionMatrix:
    """This counts the test inputs by their label, in rows, and their predicted class, in columns."""

    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    is_complete: bool
    """Whether every class that is a label or a prediction has its row."""
    largest_mistake: int
    """The largest count off the diagonal."""
    common_mistakes: Sequence[str]


def build_confusion_matrix(diagnosis: Diagnosis) -> ConfusionMatrix | None:
    """Return the matrix of a diagnosis, or None if there is nothing to show."""
    cells = Counter({(label, predicted): count for label, predicted, count in diagnosis.confusions})
    mistakes = [(pair, count) for pair, count in cells.most_common() if pair[0] != pair[1]]
    classes = {index for pair in cells for index in pair}
    is_complete = len(classes) <= MAX_CLASSES
    if not is_complete:
        classes = set()
        for pair, count in mistakes:
            # Among many classes, a mistake that was made once is no pattern.
            if count == 1 or len(classes.union(pair)) > MAX_CLASSES:
                break
            classes.update(pair)
    if not classes:
        return None
    order = sorted(classes)
    return ConfusionMatrix(
        names=[diagnosis.class_name(index) for index in order],
        counts=[[cells[label, predicted] for predicted in order] for label in order],
        is_complete=is_complete,
        largest_mistake=mistakes[0][1] if mistakes else 0,
        common_mistakes=[
            f"{diagnosis.class_name(label)} taken for {diagnosis.class_name(predicted)} ({count:,} times)"
            for (label, predicted), count in mistakes[:MAX_MISTAKES]
            if count > 1
        ],
    )
