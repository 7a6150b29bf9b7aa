"""Keeps a few numbers for each box and object of an image, and makes the metrics and tables of a detector of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nncov.data.boxes import Objects, box_areas
from nncov.tasks.average_precision import average_precisions, match_at_all_thresholds
from nncov.tasks.box_matching import Matching, MatchKind
from nncov.tasks.outcomes import MetricTable

# Every row is (kind, class, value, code), and runs store them.
_RANKED_BOX = 0
"""The value is the box's score, and the code has its matches at COCO's thresholds."""
_OBJECT = 1
"""The value is the object's area, and the code is its verdict."""
_FALSE_BOX = 2
"""The value is the area of the object that a confident box was meant for, or else its own. The code is its verdict."""

_SIZE_NAMES = ("small (under 32x32)", "medium", "large (from 96x96)")
_SIZE_BOUNDS = (32**2, 96**2)
_BOX_ERRORS = (MatchKind.WRONG_CLASS, MatchKind.POOR_BOX, MatchKind.BOTH, MatchKind.DUPLICATE, MatchKind.BACKGROUND)
_COUNT_COLUMNS = ("Objects", "Found", *(verdict.words.capitalize() for verdict in (*_BOX_ERRORS, MatchKind.MISSED)))


def make_rows(detections: Objects, confident: Objects, objects: Objects, matching: Matching) -> np.ndarray:
    """Return the rows of one image. `matching` is that of its `confident` boxes."""
    positions, matches = match_at_all_thresholds(detections, objects)
    areas = box_areas(confident["boxes"])
    has_partner = matching.partners >= 0
    areas[has_partner] = objects["area"][matching.partners[has_partner]]
    groups = [
        (_RANKED_BOX, np.column_stack([detections["labels"][positions], detections["scores"][positions], matches])),
        (_OBJECT, np.column_stack([objects["labels"], objects["area"], matching.objects])[~objects["iscrowd"]]),
        (_FALSE_BOX, np.column_stack([confident["labels"], areas, matching.boxes])[matching.false_boxes]),
    ]
    return np.vstack([np.insert(rows, 0, kind, axis=1) for kind, rows in groups])


@dataclass(frozen=True, eq=False)
class DetectionTables:
    """This computes the figures of some images from all their rows."""

    rows: np.ndarray

    @cached_property
    def precisions(self) -> dict[int, tuple[float, float]]:
        """For each class that has objects, its average precision over COCO's thresholds and at an IoU of 0.5."""
        return average_precisions(self._of_kind(_OBJECT)[:, 0], *self._of_kind(_RANKED_BOX).T)

    def metrics(self) -> dict[str, float | None]:
        """Return the means of the classes' average precisions. They are undefined if no image has an object."""
        if not self.precisions:
            return {"map": None, "map50": None}
        mean, mean_at_50 = np.mean(list(self.precisions.values()), axis=0).tolist()
        return {"map": mean, "map50": mean_at_50}

    def count_objects(self) -> Counter[int]:
        """Return the number of objects with each verdict."""
        return Counter(self._of_kind(_OBJECT)[:, 2].astype(int).tolist())

    def by_size(self) -> MetricTable:
        """Count the errors of each kind for COCO's three sizes of objects, and for all of them."""
        sizes = np.digitize(self._table[:, 2], _SIZE_BOUNDS)
        rows: list[list[str | int]] = [[name, *self._count(sizes == size)] for size, name in enumerate(_SIZE_NAMES)]
        rows.append(["all", *self._count(sizes >= 0)])
        return MetricTable("Errors by object size", ("Size", *_COUNT_COLUMNS), rows)

    def by_class(self, class_name: Callable[[int], str]) -> MetricTable:
        """List each class's precision and errors, with the most errors first. A box counts for its predicted class."""
        labels = self._table[:, 1]
        classes = np.unique(labels[self._table[:, 0] != _RANKED_BOX]).astype(int).tolist()
        counts = {label: self._count(labels == label) for label in classes}
        classes.sort(key=lambda label: -sum(counts[label][2:]))
        rows = [[class_name(label), *self.precisions.get(label, (None, None)), *counts[label]] for label in classes]
        return MetricTable("Errors by class", ("Class", "AP", "AP50", *_COUNT_COLUMNS), rows)

    @property
    def _table(self) -> np.ndarray:
        return self.rows.reshape(-1, 4)

    def _of_kind(self, kind: int) -> np.ndarray:
        rows: np.ndarray = self._table[self._table[:, 0] == kind, 1:]
        return rows

    def _count(self, chosen: np.ndarray) -> list[int]:
        """Return the values of `_COUNT_COLUMNS` for the chosen rows."""
        kinds, _, _, codes = self._table[chosen].T.astype(np.int64)
        objects = np.bincount(codes[kinds == _OBJECT], minlength=len(MatchKind))
        boxes = np.bincount(codes[kinds == _FALSE_BOX], minlength=len(MatchKind))
        counts = [objects.sum(), objects[MatchKind.FOUND], *boxes[list(_BOX_ERRORS)], objects[MatchKind.MISSED]]
        return [int(count) for count in counts]
