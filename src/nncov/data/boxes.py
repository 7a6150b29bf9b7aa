"""Converts the boxes of one image to corners in pixels, and finds out whether they are in the format that is assumed.

The label of an image is a dict, as torchvision has it: "boxes" holds a row of x1, y1, x2, y2 for each object, and
"labels", "iscrowd" and "area" hold a number for each.
"""

from collections import Counter
from typing import Any

import numpy as np

from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option, suggest_choice

Objects = dict[str, Any]
ImageSize = tuple[int, int]
"""The width and the height of an image."""

BOX_FORMATS = {
    "xyxy": "two corners in pixels",
    "xywh": "the top left corner, the width and the height in pixels",
    "cxcywh": "the centre, the width and the height in pixels",
    "xyxyn": "two corners as shares of the image",
    "xywhn": "the top left corner, the width and the height as shares of the image",
    "cxcywhn": "the centre, the width and the height as shares of the image",
}
MAX_OBJECTS = 10_000

# Annotation tools round, so a box may pass the edge by this share of the image.
_EDGE_TOLERANCE = 0.01
# Boxes are taken to be in another format if this share of them do not fit, and all fit in the other.
_MISFIT_SHARE = 0.2
_MIN_MISFITS = 3
_EXAMPLES = 5


def to_corners(values: np.ndarray, box_format: str, size: ImageSize) -> np.ndarray:
    """Convert (boxes, 4) values to x1, y1, x2, y2 in pixels."""
    if box_format.endswith("n"):
        values = values * np.tile(size, 2)
    first = values[:, :2]
    second = values[:, 2:]
    if box_format.startswith("xywh"):
        return np.hstack([first, first + second])
    if box_format.startswith("cxcywh"):
        return np.hstack([first - second / 2, first + second / 2])
    return values


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each box that is given by its corners."""
    areas: np.ndarray = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
    return areas


def make_objects(boxes: np.ndarray, labels: Any, iscrowd: Any = None, area: Any = None) -> Objects:
    """Make the label of one image. An object without a stated area has that of its box."""
    stated_areas = np.full(len(boxes), np.nan) if area is None else np.asarray(area, np.float64)
    return {
        "boxes": boxes,
        "labels": np.asarray(labels, np.int64),
        "iscrowd": np.zeros(len(boxes), bool) if iscrowd is None else np.asarray(iscrowd, bool),
        "area": np.where(stated_areas > 0, stated_areas, box_areas(boxes)),
    }


class BoxReader:
    """Converts the boxes of one data set, image by image, and counts how many fit their images in each format."""

    def __init__(self, origin: str, user_format: str | None) -> None:
        if user_format is not None and user_format not in BOX_FORMATS:
            raise UsageError(f"Unknown box format '{user_format}'. {suggest_choice(user_format, BOX_FORMATS)}")
        self._origin = origin
        self._user_format = user_format
        self._format = user_format or "xyxy"
        self._box_count = 0
        self._misfits: Counter[str] = Counter()
        self._misfit_examples: list[str] = []
        self._first_reversed: str | None = None

    def convert(self, values: np.ndarray, usual_format: str, size: ImageSize, image: str) -> np.ndarray:
        """Return the corners of one image's boxes, which are in `usual_format` unless the user gave another."""
        if len(values) > MAX_OBJECTS:
            raise NncovError(f"{self._origin} has over {MAX_OBJECTS:,} boxes for {image}. Cut the image into tiles.")
        if not np.isfinite(values).all():
            raise NncovError(f"{self._origin} has a box for {image} that is not four finite numbers. Correct it.")
        self._format = self._user_format or usual_format
        self._box_count += len(values)
        misfits = {name: int((~_fit(to_corners(values, name, size), size)).sum()) for name in BOX_FORMATS}
        self._misfits.update(misfits)
        if misfits[self._format] and len(self._misfit_examples) < _EXAMPLES:
            self._misfit_examples.append(image)
        corners = to_corners(values, self._format, size)
        reversed_rows = np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(1))
        if len(reversed_rows) and self._first_reversed is None:
            numbers = ", ".join(f"{value:g}" for value in values[reversed_rows[0]])
            self._first_reversed = f"The box [{numbers}] of {image}"
        return corners

    def check(self, is_complete: bool = True) -> None:
        """Raise an error if the boxes so far cannot be in the format that they were read in."""
        misfits = self._misfits[self._format]
        fitting = [name for name in BOX_FORMATS if self._misfits[name] <= misfits // 10]
        choices = " or ".join(f"{option('box_format', name)} for {BOX_FORMATS[name]}" for name in fitting)
        reading = f"when read as {BOX_FORMATS[self._format]} ({self._format})"
        if self._first_reversed is not None:
            remedy = f"Use {choices}, or correct it." if fitting else "Correct it."
            raise NncovError(f"{self._first_reversed} in {self._origin} has a negative size {reading}. {remedy}")
        has_evidence = misfits >= _MIN_MISFITS or (is_complete and misfits == self._box_count > 0)
        if has_evidence and misfits >= _MISFIT_SHARE * self._box_count and fitting and self._user_format is None:
            raise NncovError(
                f"{misfits:,} of {format_count(self._box_count, 'box', 'boxes')} in {self._origin} do not fit their "
                f"images {reading}. Use {choices}, or {option('box_format', self._format)} if they are right as read."
            )

    def warnings(self) -> list[ResultWarning]:
        """Warn of the boxes that do not fit their images."""
        if not self._misfit_examples:
            return []
        message = (
            f"{self._origin} has {format_count(self._misfits[self._format], 'box', 'boxes')} partly outside the "
            f"image or under a pixel in size, as in {format_list(self._misfit_examples)}. "
            f"They are scored as they are. Correct them, or check {option('box_format')}."
        )
        return [ResultWarning("boxes-outside-image", message)]


def _fit(corners: np.ndarray, size: ImageSize) -> np.ndarray:
    """Return, for each box, whether it lies in the image and has a size. Shares read as pixels have hardly any."""
    tolerance = np.maximum(1, _EDGE_TOLERANCE * np.array(size))
    sides = corners[:, 2:] - corners[:, :2]
    is_inside = (corners[:, :2] >= -tolerance).all(1) & (corners[:, 2:] <= size + tolerance).all(1)
    fits: np.ndarray = is_inside & (sides > 0).all(1) & (sides > 1).any(1)
    return fits
