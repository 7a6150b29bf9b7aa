"""Says which objects a detector has to keep finding when an image is changed, and which new boxes are failures.

A detector's boxes always jitter, and scores near the threshold cross it at the least change. So only objects that
were found firmly have to stay, and only their clear loss is a failure.
"""

from dataclasses import dataclass

import numpy as np

from nncov.data.boxes import ImageSize, Objects, make_objects
from nncov.data.mutators.geometry import Motion
from nncov.tasks.box_matching import BACKGROUND_IOU, MATCH_IOU, MatchKind, match_boxes, overlaps

# An object has to stay if its box had the firm IoU, and is lost if no box of its class has even the loose one.
_FIRM_IOU = 0.7
_LOOSE_IOU = 0.3
# Both sides of a box have to be this share of the image's shorter side. A person may not recognise a smaller object.
_MIN_SIDE = 0.15
_MIN_SHARE_IN_FRAME = 0.9


@dataclass(frozen=True, eq=False)
class Departure:
    """This says how the boxes of a changed image depart from its target."""

    lost: dict[int, int | None]
    """For each lost object, the confident box of another class that took its place, if there is one."""
    new_boxes: list[int]
    margin: float


def firm_score(min_score: float) -> float:
    """Return the score from which a box is well clear of the threshold."""
    return (1 + min_score) / 2


def select_boxes(detections: Objects, min_score: float) -> Objects:
    """Return the boxes that have at least this score."""
    return {key: values[detections["scores"] >= min_score] for key, values in detections.items()}


def make_target(objects: Objects | None, detections: Objects, size: ImageSize, min_score: float) -> Objects | None:
    """Return the firmly found objects of a seed, or None if it has objects and none of them was found firmly.

    The target also has "known_boxes", where anything was labelled or suspected, and "frame", the part of the image
    that shows the seed. A box is new only inside the frame and away from the known boxes.
    """
    firm = select_boxes(detections, firm_score(min_score))
    if objects is None:
        objects = make_objects(firm["boxes"], firm["labels"])
    matching = match_boxes(firm, objects)
    finders = np.flatnonzero(matching.boxes == MatchKind.FOUND)
    found = matching.partners[finders]
    boxes = objects["boxes"][found]
    is_close = overlaps(firm["boxes"][finders], boxes).diagonal() >= _FIRM_IOU
    # What is labelled both as a chair and as a couch is not lost while the model calls it either.
    other_class = objects["labels"][found][:, None] != objects["labels"]
    has_two_classes = (other_class & (overlaps(boxes, objects["boxes"]) >= _FIRM_IOU)).any(1)
    kept = np.sort(found[is_close & _are_large(boxes, min(size)) & ~has_two_classes])
    if len(objects["boxes"]) and not len(kept):
        return None
    return make_objects(objects["boxes"][kept], objects["labels"][kept]) | {
        "known_boxes": np.vstack([objects["boxes"], select_boxes(detections, min_score / 2)["boxes"]]),
        "frame": np.array([[0.0, 0.0, *size]]),
    }


def move_objects(objects: Objects, motion: Motion) -> Objects:
    """Move a label or a target with its image. An object that partly leaves the frame no longer counts."""
    boxes, shares = motion.move_boxes(objects["boxes"])
    keys: list[str] = ["known_boxes", "frame"]
    moved = {key: motion.move_boxes(objects[key])[0] for key in keys if key in objects}
    is_ignored = np.asarray(objects["iscrowd"]) | (shares < _MIN_SHARE_IN_FRAME)
    return {**objects, **moved, "boxes": boxes, "iscrowd": is_ignored}


def find_departure(target: Objects, detections: Objects, min_score: float) -> Departure:
    """Return the objects of a target that are clearly lost, and the firm boxes where nothing was before."""
    boxes = detections["boxes"]
    scores = detections["scores"]
    ious = overlaps(boxes, target["boxes"])
    same_class = detections["labels"][:, None] == target["labels"]
    leads = (scores[:, None] * (same_class & (ious >= _LOOSE_IOU))).max(0, initial=0) - min_score / 2
    leads[target["iscrowd"]] = 1
    lost: dict[int, int | None] = {}
    for position in np.flatnonzero(leads <= 0).tolist():
        # A box that fits another known object better has not replaced this one.
        fits_best = ious[:, position] >= np.max(ious, axis=1)
        rivals = np.flatnonzero((ious[:, position] >= MATCH_IOU) & fits_best & (scores >= min_score))
        lost[position] = int(rivals[0]) if len(rivals) else None
    known = target["known_boxes"]
    is_unknown = overlaps(boxes, known, np.ones(len(known), bool)).max(1, initial=0) <= BACKGROUND_IOU
    is_in_frame = overlaps(boxes, target["frame"], np.ones(1, bool))[:, 0] >= _MIN_SHARE_IN_FRAME
    is_large = _are_large(boxes, (target["frame"][0, 2:] - target["frame"][0, :2]).min())
    shortfalls = np.where(is_unknown & is_in_frame & is_large, firm_score(min_score) - scores, 1)
    margin = min(leads.min(initial=1), shortfalls.min(initial=1))
    return Departure(lost, np.flatnonzero(shortfalls <= 0).tolist(), float(margin))


def _are_large(boxes: np.ndarray, shorter_side: float) -> np.ndarray:
    return np.asarray(np.all(boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE * shorter_side, axis=1))
