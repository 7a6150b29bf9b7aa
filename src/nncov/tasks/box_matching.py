"""Matches one image's confident boxes with its objects, and sorts the errors as TIDE does (Bolya et al. 2020)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nncov.data.boxes import Objects, box_areas

MATCH_IOU = 0.5
"""A box finds an object if their intersection over union is at least this."""
BACKGROUND_IOU = 0.1
"""A box that overlaps no object by more than this is on the background."""


class MatchKind(IntEnum):
    """Says what became of a box or an object. Runs store these numbers."""

    FOUND = 0
    WRONG_CLASS = 1
    POOR_BOX = 2
    BOTH = 3
    DUPLICATE = 4
    BACKGROUND = 5
    MISSED = 6
    IGNORED = 7
    """The object is a crowd, or the box lies in a crowd of its class."""

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True, eq=False)
class Matching:
    """This holds the verdict on each box and on each object of one image."""

    boxes: np.ndarray
    objects: np.ndarray
    """An object that was not found has the verdict of the box that was meant for it, or else is missed."""
    partners: np.ndarray
    """For each box, the object that it found or was meant for, or -1."""

    @property
    def false_boxes(self) -> np.ndarray:
        """Whether each box is an error."""
        return ~np.isin(self.boxes, (MatchKind.FOUND, MatchKind.IGNORED))

    @property
    def lost_objects(self) -> np.ndarray:
        """Whether each object should have been found and was not."""
        return ~np.isin(self.objects, (MatchKind.FOUND, MatchKind.IGNORED))


def overlaps(boxes: np.ndarray, others: np.ndarray, is_region: np.ndarray | None = None) -> np.ndarray:
    """Return the IoU of each box with each other box. For a region, it is the share of the box that lies in it."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    intersections = sides.clip(0).prod(2)
    areas = box_areas(boxes)[:, None]
    unions = areas + box_areas(others) - intersections
    if is_region is not None:
        unions = np.where(is_region, areas, unions)
    shares: np.ndarray = intersections / np.maximum(unions, 1e-12)
    return shares


def match_boxes(detections: Objects, objects: Objects) -> Matching:
    """Give each object to the best-scored box of its class that overlaps it. The boxes come sorted by score."""
    is_crowd = objects["iscrowd"]
    all_ious = overlaps(detections["boxes"], objects["boxes"], is_crowd)
    same_class = detections["labels"][:, None] == objects["labels"]
    ious = all_ious * ~is_crowd
    box_verdicts = np.full(len(ious), MatchKind.BACKGROUND)
    object_verdicts = np.where(is_crowd, MatchKind.IGNORED, MatchKind.MISSED)
    partners = np.full(len(ious), -1)
    if not len(is_crowd):
        return Matching(box_verdicts, object_verdicts, partners)

    for box, row in enumerate(ious * same_class):
        free = row * (object_verdicts == MatchKind.MISSED)
        if free.max() >= MATCH_IOU:
            partners[box] = len(free) - 1 - free[::-1].argmax()  # pycocotools gives a tie to the later object.
            box_verdicts[box] = MatchKind.FOUND
            object_verdicts[partners[box]] = MatchKind.FOUND
        elif (all_ious[box] * same_class[box] * is_crowd).max() >= MATCH_IOU:
            box_verdicts[box] = MatchKind.IGNORED

    for box in np.flatnonzero(box_verdicts == MatchKind.BACKGROUND).tolist():
        verdict, partner = _sort_error(ious[box], same_class[box])
        box_verdicts[box] = verdict
        partners[box] = partner
        if verdict in (MatchKind.WRONG_CLASS, MatchKind.POOR_BOX) and object_verdicts[partner] == MatchKind.MISSED:
            object_verdicts[partner] = verdict
    return Matching(box_verdicts, object_verdicts, partners)


def _sort_error(ious: np.ndarray, same_class: np.ndarray) -> tuple[MatchKind, int]:
    """Return the kind of a false box, and the object that it was meant for."""
    own = ious * same_class
    other = ious * ~same_class
    if BACKGROUND_IOU <= own.max() < MATCH_IOU:
        return MatchKind.POOR_BOX, int(own.argmax())
    if other.max() >= MATCH_IOU:
        return MatchKind.WRONG_CLASS, int(other.argmax())
    if own.max() >= MATCH_IOU:
        return MatchKind.DUPLICATE, int(own.argmax())
    if ious.max() <= BACKGROUND_IOU:
        return MatchKind.BACKGROUND, -1
    return MatchKind.BOTH, int(ious.argmax())
