"""Object detection: a model gives boxes with classes and scores, and each object has to be found exactly once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nncov.data.annotations import AnnotationReader, ImageLabel, has_boxes, read_annotation
from nncov.data.batch import Batch
from nncov.data.boxes import ImageSize, Objects
from nncov.data.classes import Classes
from nncov.data.mutators.geometry import Motion
from nncov.errors import NncovError, UsageError, format_count, format_list, option
from nncov.io.user_code import import_extra
from nncov.results import Assumption
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.box_drawing import IGNORED, RIGHT, WRONG, DrawnBox, draw_boxes
from nncov.tasks.box_matching import Matching, MatchKind, match_boxes
from nncov.tasks.detection_tables import DetectionTables, make_rows
from nncov.tasks.detection_targets import find_departure, make_target, move_objects, select_boxes
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes

DEFAULT_MIN_SCORE = 0.5

_BOX_COLOURS = {MatchKind.FOUND: RIGHT, MatchKind.IGNORED: IGNORED}
_OUTPUT_KEYS = ("boxes", "scores", "labels")
# With this many objects, classes that are mostly wrong or boxes that are never found point to the labels.
_MIN_OBJECTS_TO_DOUBT = 10


class Detection(Task):
    """An image fails if an object is not found, or if a confident box is false. Its error is 1 minus its F1 score.

    An output is a dict with "boxes" (x1, y1, x2, y2 in pixels), "scores", "labels" and "image_size" (width, height).
    """

    name = "detection"
    metric_kinds = (Metric("map"), Metric("map50"))
    error_name = "detection error"
    slices_test_error = True  # Nearly every crowded image fails, however good the detector is.
    option_names = ("min_score", "box_format")
    fuzz_mutators = ("shift:most=0.05", "brightness", "contrast", "noise", "blur", "jpeg")
    fuzz_validity = "steps=2"

    min_score = DEFAULT_MIN_SCORE

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        value = output.value
        first = value[0] if isinstance(value, list | tuple) and value else value
        return isinstance(first, Mapping) and all(key in first for key in _OUTPUT_KEYS)

    def prepare(self) -> None:
        options = self.options
        model = self.runner.model
        self.min_score = DEFAULT_MIN_SCORE if options.min_score is None else options.min_score
        if not 0 < self.min_score < 1:
            raise UsageError(f"{option('min_score')} must lie between 0 and 1, not {self.min_score:g}.")
        if model.resize is not None and "detection" not in (options.task, model.task):
            raise NncovError(
                f"{model.name} gives boxes. Pass {option('task', 'detection')}, so that no image is cropped."
            )
        self.runner.preprocessor.stretches_images = True
        rows = {index: [name] for index, name in self.class_names.items()}
        classes = Classes.from_rows(rows, "the model") if rows else None
        self._reader = AnnotationReader("the data", classes, options.box_format)

    def decode(self, output: ModelOutput) -> list[dict[str, Any]]:
        batch = output.batch
        size = self._image_size(batch)
        model = self.runner.model
        seen_size = size if model.image_size is None or model.processor else model.image_size[::-1]
        scale = torch.tensor([size[0] / seen_size[0], size[1] / seen_size[1]] * 2)
        items = []
        for item in _split_by_image(output.value, len(batch), model.name):
            item = {key: value.detach().cpu() if torch.is_tensor(value) else value for key, value in item.items()}
            boxes, scores, labels = (torch.as_tensor(item[key]) for key in _OUTPUT_KEYS)
            if scores.ndim != 1 or labels.shape != scores.shape or boxes.numel() != 4 * len(scores):
                shapes = ", ".join(f"{key} {tuple(np.shape(item[key]))}" for key in _OUTPUT_KEYS)
                raise NncovError(f"{model.name} gives an image {shapes}. They must be (n, 4), (n,) and (n,).")
            boxes = boxes.reshape(-1, 4).float() * scale
            items.append(item | {"boxes": boxes, "scores": scores.float(), "labels": labels, "image_size": size})
        return items

    def read_labels(self, batch: Batch) -> Sequence[Objects | None]:
        if batch.targets is None:
            return [None] * len(batch)
        import_extra("pycocotools", "vision")
        labels: list[Objects | None] = []
        for target, index in zip(batch.targets, batch.indices.tolist(), strict=True):
            if isinstance(target, ImageLabel):
                self.class_names |= target.class_names
                labels.append(target.objects)
            else:
                labels.append(None if target is None else self._read_target(target, self._image_size(batch), index))
        return labels

    def judge(self, output: Mapping[str, Any], label: Objects | None) -> Outcome:
        detections = _to_arrays(output)
        confident = select_boxes(detections, self.min_score)
        is_finite = len(detections["scores"]) == len(output["scores"])
        prediction = self._count_classes(confident["labels"]) if is_finite else "boxes that are not finite"
        scores = {"confidence": _confidence(detections["scores"], self.min_score) if is_finite else 0.0}
        if label is None:
            return Outcome(prediction, scores=scores)
        matching = match_boxes(confident, label)
        errors = int(matching.false_boxes.sum() + matching.lost_objects.sum())
        found = int((matching.objects == MatchKind.FOUND).sum())
        return Outcome(
            prediction,
            failed=errors > 0 or not is_finite,
            error=errors / max(1, errors + 2 * found) if is_finite else 1.0,
            scores=scores,
            rows=make_rows(detections, confident, label, matching),
            expected=self.describe_label(label),
        )

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        tables = DetectionTables(outcomes.rows)
        metrics = tables.metrics()
        self._doubt_labels(tables.count_objects())
        return metrics

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        tables = DetectionTables(outcomes.rows)
        return tables.by_size(), tables.by_class(self.class_name)

    def draw(self, batch: Batch, output: Mapping[str, Any], label: Objects | None) -> Drawing | None:
        image = self.image_of(batch)
        if image is None:
            return None
        boxes = select_boxes(_to_arrays(output), self.min_score)
        texts = [f"{self.class_name(c)} {score:.2f}" for c, score in zip(boxes["labels"], boxes["scores"], strict=True)]
        box_colours = [RIGHT] * len(texts)
        caption = self.describe_output(output)
        expected = Panel.of_image(draw_boxes(image, []), "no label")
        if label is not None:
            if "frame" in label:
                lost, box_colours, caption = self._mark_departure(label, output, len(texts))
            else:
                matching = match_boxes(boxes, label)
                lost = matching.lost_objects
                box_colours = [_BOX_COLOURS.get(kind, WRONG) for kind in matching.boxes.tolist()]
                caption = self._describe_errors(matching, boxes, label) or caption
            colours = np.where(label["iscrowd"], IGNORED, np.where(lost, WRONG, RIGHT)).tolist()
            drawn = list(map(DrawnBox, label["boxes"].tolist(), colours, map(self.class_name, label["labels"])))
            expected = Panel.of_image(draw_boxes(image, drawn), self.describe_label(label))
        drawn = list(map(DrawnBox, boxes["boxes"].tolist(), box_colours, texts))
        return Drawing(expected, Panel.of_image(draw_boxes(image, drawn), caption))

    def fuzz_target(self, label: Objects | None, output: Mapping[str, Any]) -> Objects | None:
        return make_target(label, _to_arrays(output), output["image_size"], self.min_score)

    def move_label(self, label: Objects, motion: Motion) -> Objects:
        return move_objects(label, motion)

    def compare(self, target: Objects, output: Mapping[str, Any]) -> Change:
        detections = _to_arrays(output)
        departure = find_departure(target, detections, self.min_score)
        failures = {}
        for position, rival in departure.lost.items():
            name = self.class_name(target["labels"][position])
            if rival is None:
                failures[position] = f"missed the {name}"
            else:
                failures[position] = f"labelled the {name} as {self.class_name(detections['labels'][rival])}"
        if departure.new_boxes:
            names = self._count_classes(detections["labels"][departure.new_boxes])
            failures[len(target["labels"])] = f"found {names} on the background"
        return Change(failures, departure.margin)

    def describe_label(self, label: Objects) -> str:
        return self._count_classes(label["labels"][~label["iscrowd"]])

    def describe_output(self, output: Mapping[str, Any]) -> str:
        return self._count_classes(select_boxes(_to_arrays(output), self.min_score)["labels"])

    def _image_size(self, batch: Batch) -> ImageSize:
        images = self.runner.as_images(batch)
        shape = batch.input_shape if images is None else images.shape
        if len(shape) < 2:
            raise NncovError(f"Detection needs images, and these inputs are none. Check the data, or {option('task')}.")
        return shape[-1], shape[-2]

    def _read_target(self, target: Any, size: ImageSize, index: int) -> Objects:
        """Read the objects that the user's code gave for one image."""
        reader = self._reader
        annotation = read_annotation(target, f"The label of input {index}")
        if has_boxes(target) and self.options.box_format is None and annotation.box_format != "xyxy":
            message = f"The boxes of the labels are in the format {annotation.box_format}, as their keys suggest."
            self.assume(Assumption("labels", message, "box_format"))
        objects = reader.to_objects(annotation, size, f"input {index}")
        reader.boxes.check(is_complete=False)
        for assumption in reader.assumptions:
            self.assume(assumption)
        # The counts in these warnings grow with every image.
        warnings = reader.warnings()
        codes = {warning.code for warning in warnings}
        self.warnings[:] = [*(warning for warning in self.warnings if warning.code not in codes), *warnings]
        return objects

    def _doubt_labels(self, verdicts: Counter[int]) -> None:
        """Warn if the errors are those of labels that are numbered, or boxes that are written, in another way."""
        found = verdicts[MatchKind.FOUND]
        wrong_class = verdicts[MatchKind.WRONG_CLASS]
        if wrong_class >= _MIN_OBJECTS_TO_DOUBT and wrong_class > found:
            message = (
                "Most objects that the model locates get another class than their label, so the labels may be "
                f"numbered differently from the model's classes. Check {option('classes')} and the category ids."
            )
            self.warn("category-ids-doubtful", message)
        elif verdicts.total() >= _MIN_OBJECTS_TO_DOUBT and found + wrong_class < 0.05 * verdicts.total():
            message = (
                "Hardly any object is located by a confident box. Check that the model gives corners in pixels, that "
                f"its scores reach {option('min_score')}, and the labels' {option('box_format')}."
            )
            self.warn("objects-never-found", message)

    def _count_classes(self, labels: np.ndarray) -> str:
        counts = sorted(Counter(labels.tolist()).items(), key=lambda pair: (-pair[1], pair[0]))
        parts = [
            self.class_name(label) if count == 1 else f"{self.class_name(label)} x{count}" for label, count in counts
        ]
        return ", ".join(parts) or "nothing"

    def class_name(self, index: int) -> str:
        return self.class_names.get(int(index), f"class {int(index)}")

    def _describe_errors(self, matching: Matching, boxes: Objects, objects: Objects) -> str:
        groups = {verdict: boxes["labels"][matching.boxes == verdict] for verdict in MatchKind}
        groups[MatchKind.MISSED] = objects["labels"][matching.objects == MatchKind.MISSED]
        return "; ".join(
            f"{verdict.words}: {self._count_classes(labels)}"
            for verdict, labels in groups.items()
            if len(labels) and verdict not in (MatchKind.FOUND, MatchKind.IGNORED)
        )

    def _mark_departure(self, target: Objects, output: Mapping[str, Any], count: int) -> tuple[Any, list[str], str]:
        """Return which objects of a target are lost, the colours of the `count` confident boxes, and a caption."""
        departure = find_departure(target, _to_arrays(output), self.min_score)
        wrong = {*departure.new_boxes, *departure.lost.values()}
        colours = [WRONG if box in wrong else IGNORED for box in range(count)]
        return np.isin(range(len(target["labels"])), list(departure.lost)), colours, self.describe_output(output)


def _split_by_image(value: Any, count: int, model_name: str) -> list[Mapping[str, Any]]:
    """Return a dict for each image, from a list of them or from one dict whose tensors have a row for each."""
    items = value
    if isinstance(value, Mapping) and all(key in value for key in _OUTPUT_KEYS):
        is_batched = np.ndim(value["scores"]) > 1
        rows = zip(*(value[key] for key in _OUTPUT_KEYS), strict=False)
        items = [dict(zip(_OUTPUT_KEYS, row, strict=True)) for row in rows] if is_batched else [value]
    is_list = isinstance(items, list | tuple) and len(items) == count
    if is_list and all(isinstance(item, Mapping) and all(key in item for key in _OUTPUT_KEYS) for item in items):
        return list(items)
    found = f"a dict of {format_list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
    remedy = "Convert its output in a module of your own."
    if isinstance(value, Mapping) and "pred_boxes" in value:
        remedy = f"Pass {option('model', 'hf:NAME')} or a pipeline, which bring the model's post-processing."
    raise NncovError(
        f"{model_name} returns {found} for {format_count(count, 'image')}. Detection needs a dict for each image, "
        f"with 'boxes' (corners in pixels), 'scores' and 'labels'. {remedy}"
    )


def _to_arrays(output: Mapping[str, Any]) -> Objects:
    """Return an output's finite boxes as arrays, with the highest score first."""
    boxes, scores, labels = (np.asarray(output[key], np.float64) for key in _OUTPUT_KEYS)
    order = np.argsort(-scores, kind="stable")
    order = order[(np.isfinite(boxes).all(1) & np.isfinite(scores + labels))[order]]
    return {"boxes": boxes[order], "scores": scores[order], "labels": labels[order].astype(np.int64)}


def _confidence(scores: np.ndarray, min_score: float) -> float:
    """Return the F1 score to be expected of an image, if each box is an object with the probability of its score."""
    scores = scores.clip(0, 1)
    confident = scores[scores >= min_score]
    # Finding nothing is right if the image is empty.
    chance_empty = (1 - scores).prod()
    return float((2 * confident.sum() + chance_empty) / (len(confident) + scores.sum() + chance_empty))
