"""Computes COCO's average precision with pycocotools, in two steps, so that no box has to be kept.

Each image is matched as soon as the model has seen it. What remains of a box is its class, its score, and at which
of the ten IoU thresholds it found an object or was ignored. The precision of any set of images follows from that.
"""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from nncov.data.boxes import Objects, box_areas
from nncov.io.user_code import import_extra

MAX_BOXES = 100
"""COCO counts this many boxes of each class in an image."""

_THRESHOLDS = 10
_BITS = 1 << np.arange(2 * _THRESHOLDS)
_ALL_AREAS = [0, 1e10]


def match_at_all_thresholds(detections: Objects, objects: Objects) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the boxes that count, and the matches of each as bits. They come sorted by score."""
    evaluator = _create_evaluator()
    matches = np.zeros(len(detections["labels"]), np.int64)
    counts = np.ones(len(matches), bool)
    for label in np.unique(detections["labels"]).tolist():
        positions = np.flatnonzero(detections["labels"] == label)
        counts[positions[MAX_BOXES:]] = False
        if label not in objects["labels"]:
            continue
        positions = positions[:MAX_BOXES]
        evaluator._dts[0, label] = _to_entries(detections, positions)
        evaluator._gts[0, label] = _to_entries(objects, np.flatnonzero(objects["labels"] == label))
        evaluator.ious = {(0, label): evaluator.computeIoU(0, label)}
        result = evaluator.evaluateImg(0, label, _ALL_AREAS, MAX_BOXES)
        matches[positions] = _BITS @ np.vstack([result["dtMatches"] > 0, result["dtIgnore"]])
    return np.flatnonzero(counts), matches[counts]


def average_precisions(
    object_labels: np.ndarray, labels: np.ndarray, scores: np.ndarray, matches: np.ndarray
) -> dict[int, tuple[float, float]]:
    """Return each class's average precision over all thresholds, and at an IoU of 0.5.

    `object_labels` has the class of every object that is no crowd. The other arrays describe the boxes.
    """
    classes, object_counts = np.unique(object_labels, return_counts=True)
    precisions = {}
    for label, object_count in zip(classes.tolist(), object_counts.tolist(), strict=True):
        chosen = labels == label
        flags = (matches[chosen].astype(np.int64) & _BITS[:, None]) > 0
        # All boxes of the class are handed over as those of one image, for they are matched already.
        evaluator = _create_evaluator()
        evaluator.params.catIds = [label]
        evaluator.params.maxDets = [len(scores)]
        evaluator._paramsEval = evaluator.params
        evaluator.evalImgs = [
            {
                "dtScores": scores[chosen],
                "dtMatches": flags[:_THRESHOLDS],
                "dtIgnore": flags[_THRESHOLDS:],
                "gtIgnore": np.zeros(object_count),
            }
        ]
        with redirect_stdout(io.StringIO()):
            evaluator.accumulate()
        curves = evaluator.eval["precision"]
        precisions[int(label)] = (float(curves.mean()), float(curves[0].mean()))
    return precisions


def _create_evaluator() -> Any:
    evaluator = import_extra("pycocotools.cocoeval", "vision").COCOeval(iouType="bbox")
    evaluator.params.imgIds = [0]
    evaluator.params.areaRng = [_ALL_AREAS]
    return evaluator


def _to_entries(objects: Objects, positions: np.ndarray) -> list[dict[str, Any]]:
    """Write some boxes as pycocotools holds them. Their ids count from 1, because 0 stands for no match."""
    boxes = objects["boxes"][positions]
    rows = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    entries = []
    for position, row, area in zip(positions.tolist(), rows, box_areas(boxes).tolist(), strict=True):
        entry = {"id": position + 1, "bbox": row, "area": area}
        if "scores" in objects:
            entry["score"] = float(objects["scores"][position])
        else:
            entry["iscrowd"] = int(objects["iscrowd"][position])
            entry["ignore"] = entry["iscrowd"]
        entries.append(entry)
    return entries
