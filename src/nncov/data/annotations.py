"""Holds the objects of images as a file or a user's code gives them, and makes labels of them for one model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nncov.data.boxes import BoxReader, ImageSize, Objects, make_objects
from nncov.data.classes import Classes
from nncov.errors import NncovError, ResultWarning, format_list, option
from nncov.results import Assumption

Category = int | str

# Each key of boxes goes with the format that its library uses.
_BOX_KEYS = {"boxes": "xyxy", "bbox": "xywh", "bboxes": "xywh"}
_CATEGORY_KEYS = ("labels", "category_id", "category", "categories", "class_labels", "label")
_UNUSED_CLASS_NAMES = ("n/a", "__background__", "background")
_MAX_CATEGORY_ID = 2**31


@dataclass(frozen=True, eq=False)
class Annotation:
    """These are the objects of one image as they are stored."""

    boxes: np.ndarray
    box_format: str
    """The format that the file type or the keys suggest."""
    categories: list[Category]
    iscrowd: np.ndarray | None = None
    area: np.ndarray | None = None
    image_size: ImageSize | None = None
    """The size of the image that was annotated, if it is stated."""


@dataclass(eq=False)
class AnnotationFile:
    """This holds the annotations of a folder of images."""

    origin: str
    by_image: dict[str, Annotation]
    """The annotation of each image, by its path in the folder."""
    names: dict[int, str] = field(default_factory=dict)
    """The name of each category id, if the file has them."""
    warnings: list[ResultWarning] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class ImageLabel:
    """This is the finished label of an image, which a file's reader has checked and converted."""

    objects: Objects
    class_names: Mapping[int, str]
    """The data's own class names, if the model has none."""


def has_boxes(target: Any) -> bool:
    """Tell whether a target holds the objects of one image: a dict of arrays, or a list with a dict for each object."""
    if isinstance(target, list | tuple):
        return bool(target) and all(
            isinstance(item, Mapping) and np.shape(item.get("bbox", ())) == (4,) for item in target
        )
    if not isinstance(target, Mapping):
        return False
    return any(key in target and getattr(target[key], "ndim", 2) <= 2 for key in _BOX_KEYS)


def pair_with_objects(images: Any, targets: Any, origin: str) -> list[tuple[Any, Any]] | None:
    """Return (image, objects) samples, if `images` are several images and `targets` has boxes. Else return None."""
    is_stacked = isinstance(targets, Mapping) and any(getattr(targets.get(key), "ndim", 0) == 3 for key in _BOX_KEYS)
    if is_stacked and getattr(images, "ndim", None) == 4:
        targets = [{key: values[row] for key, values in targets.items()} for row in range(len(images))]
    is_list = isinstance(images, list | tuple) and not any(isinstance(image, list | tuple) for image in images)
    if not (is_list or getattr(images, "ndim", None) == 4):
        return None
    if has_boxes(targets) and isinstance(targets, Mapping):
        targets = [targets]
    if not isinstance(targets, list | tuple) or not any(map(has_boxes, targets)):
        return None
    if len(targets) != len(images):
        raise NncovError(f"{origin} has {len(targets):,} labels for {len(images):,} images. Give one for each image.")
    return list(zip(images, targets, strict=True))


def read_annotation(target: Any, origin: str) -> Annotation:
    """Read the objects of one image from a dict of arrays, or from a list with a dict for each object."""
    if isinstance(target, list | tuple) and all(isinstance(item, Mapping) for item in target):
        keys = dict.fromkeys(["bbox", *(key for item in target for key in item)])
        target = {key: [item.get(key) for item in target] for key in keys}
    box_key = next((key for key in _BOX_KEYS if isinstance(target, Mapping) and key in target), None)
    if box_key is None:
        raise NncovError(f"{origin} has no 'boxes'. Give each image a dict with 'boxes' and 'labels'.")
    category_key = next((key for key in _CATEGORY_KEYS if key in target), None)
    boxes = _to_numbers(target[box_key], f"The boxes of {origin}")
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise NncovError(f"The boxes of {origin} have the shape {boxes.shape}. Give four numbers for each box.")
    boxes = boxes.reshape(-1, 4)
    categories = np.ravel(np.array(_to_list(target[category_key]) if category_key else [], object)).tolist()
    columns = {
        key: _to_numbers(target[key], f"The values of '{key}' in {origin}").ravel()
        for key in ("iscrowd", "area")
        if target.get(key) is not None
    }
    for key, values in {category_key or "labels": categories, **columns}.items():
        if len(values) != len(boxes):
            raise NncovError(f"{origin} has {len(boxes):,} boxes and {len(values):,} '{key}'. Give one for each box.")
    box_format = _BOX_KEYS[box_key]
    if category_key == "class_labels":  # These come from a transformers processor.
        box_format = "cxcywhn"
    elif hasattr(getattr(target[box_key], "format", None), "name"):  # These are torchvision's BoundingBoxes.
        box_format = target[box_key].format.name.lower()
    iscrowd = columns["iscrowd"] > 0 if "iscrowd" in columns else None
    parsed = [parse_category(category, origin) for category in categories]
    return Annotation(boxes, box_format, parsed, iscrowd, columns.get("area"))


def parse_category(value: Any, origin: str) -> Category:
    """Return a category as an id, or as a name if it is text and no number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str):
            return value
        number = np.nan
    if not number.is_integer() or not 0 <= number < _MAX_CATEGORY_ID:
        raise NncovError(f"{origin} has the category {value!r}. Give a name, or a whole number from 0.")
    return int(number)


class AnnotationReader:
    """Makes labels of the annotations of one data set: corners in pixels, and the model's class indices."""

    def __init__(
        self, origin: str, classes: Classes | None, box_format: str | None, names: Mapping[int, str] | None = None
    ) -> None:
        """`classes` are the user's or else the model's, and `names` are those of the data's category ids."""
        self.boxes = BoxReader(origin, box_format)
        self.assumptions: list[Assumption] = []
        self._origin = origin
        self._classes = classes
        self._names = dict(names or {})
        self._indices: dict[Category, int] = {}
        self._renamed: dict[str, str] = {}
        self._numbering = _find_numbering(self._names, classes) if classes else {}

    def to_objects(self, annotation: Annotation, size: ImageSize, image: str) -> Objects:
        """Return the label of the image called `image`. Call `boxes.check` after some or all images."""
        corners = self.boxes.convert(annotation.boxes, annotation.box_format, size, image)
        self.match_categories(annotation.categories)
        labels = [self._indices[category] for category in annotation.categories]
        return make_objects(corners, labels, annotation.iscrowd, annotation.area)

    def match_categories(self, categories: Collection[Category]) -> None:
        """Find the model's index of each category, or raise an error that names those that the model lacks."""
        found = {category: self._find_index(category) for category in categories if category not in self._indices}
        unknown = [self._describe(category) for category, index in found.items() if index is None]
        if unknown:
            owner = "the model" if self._classes else "the model, which has no class names"
            raise NncovError(
                f"{self._origin} has categories that are not classes of {owner}: {format_list(unknown, 10)}. Give the "
                f"model's index of each name with {option('classes')}, or renumber or remove these objects."
            )
        self._indices |= {category: index for category, index in found.items() if index is not None}

    def warnings(self) -> list[ResultWarning]:
        """Warn of boxes that do not fit their images, and of categories that were matched only by their numbers."""
        warnings = self.boxes.warnings()
        if self._renamed:
            pairs = format_list((f"'{name}' as '{other}'" for name, other in self._renamed.items()), 10)
            message = (
                f"Some categories of {self._origin} have other names in the model. As all the rest are in the model's "
                f"order, they are taken so: {pairs}. If that is wrong, give their indices with {option('classes')}."
            )
            warnings.append(ResultWarning("categories-matched-by-order", message))
        return warnings

    def _find_index(self, category: Category) -> int | None:
        classes = self._classes
        if isinstance(category, str):
            return classes.index(category) if classes else None
        if classes and self._names:
            if category not in self._names:
                return None
            index = classes.index(self._names[category])
            if index is None and _is_class(classes, self._numbering.get(category)):
                index = self._numbering[category]
                self._renamed[self._names[category]] = classes.names[index]
            return index
        if not self.assumptions:
            message = f"The category ids of {self._origin} are the model's class indices."
            self.assumptions.append(Assumption("class-order", message, "classes"))
        return category if classes is None or _is_class(classes, category) else None

    def _describe(self, category: Category) -> str:
        if isinstance(category, int) and category in self._names:
            return f"'{self._names[category]}' (id {category})"
        return f"'{category}'" if isinstance(category, str) else f"id {category}"


def _is_class(classes: Classes, index: int | None) -> bool:
    """Tell whether a model can predict this index. COCO's ids have gaps, which models fill with a placeholder."""
    return index is not None and index in classes.names and classes.names[index].lower() not in _UNUSED_CLASS_NAMES


def _find_numbering(names: Mapping[int, str], classes: Classes) -> dict[int, int]:
    """Return the index of every category id, if most names are the model's and all of those follow one numbering."""
    known = {category: classes.index(name) for category, name in names.items() if classes.index(name) is not None}
    if 2 * len(known) <= len(names):
        return {}
    ids = sorted(names)
    numberings: list[Sequence[int]] = [ids, range(len(ids)), range(1, len(ids) + 1)]
    for indices in numberings:
        numbering = dict(zip(ids, indices, strict=True))
        if known.items() <= numbering.items():
            return numbering
    return {}


def _to_list(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return values.tolist() if hasattr(values, "tolist") else values


def _to_numbers(values: Any, description: str) -> np.ndarray:
    try:
        return np.array(_to_list(values), np.float64)
    except (TypeError, ValueError, OverflowError):
        raise NncovError(f"{description} are not numbers in rows of one length. Correct them.") from None
