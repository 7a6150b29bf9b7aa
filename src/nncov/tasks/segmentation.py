"""Defines semantic segmentation, where the prediction is a class for each pixel."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nncov.data.batch import Batch
from nncov.data.masks import WHITE, as_mask
from nncov.data.mutators.geometry import Motion
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, option
from nncov.results import Assumption
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change
from nncov.tasks.mask_changes import find_changes, least_area, move_regions
from nncov.tasks.mask_drawing import SIDE, draw_mask
from nncov.tasks.mask_labels import IGNORED, MaskReader, StoredMask
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.score_maps import Size, classify_pixels, find_score_maps, resample_mask

MIN_IOU = 0.5
# A class that the mask lacks enters an image's IoU from this share of the pixels on, so stray pixels do not halve it.
FALSE_CLASS_SHARE = 0.01
# The fuzzer tests the classes that have this IoU on the seed.
SEED_IOU = 0.7
# Confidence is averaged over an even grid of about this many pixels.
_SAMPLED_PIXELS = 1024
_NO_CLASS = -1


class Segmentation(Task):
    """The model returns (inputs, classes, height, width) scores of any resolution, or the classes themselves.

    An outcome has one row (class in the mask, predicted class, pixels) for each pair of classes that occurs.
    """

    name = "segmentation"
    metric_kinds = (Metric("miou"), Metric("pixel_accuracy"))
    error_name = "1 - IoU"
    option_names = ("min_iou", "ignore_index", "reduce_labels", "mask_colours")
    # Occlusion is left out, because a square can hide a small object.
    fuzz_mutators = ("shift", "scale", "rotate", "shear", "blur", "contrast", "brightness", "gamma", "noise", "jpeg")

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        """Return whether the model gives maps and the labels are masks, or the output is named as torchvision's is."""
        maps = find_score_maps(output.value, len(output.batch))
        if maps is None or len(output.batch.input_shape) < 2:
            return False
        target = next(
            (target for target in (() if output.targets is None else output.targets) if target is not None), None
        )
        if target is None:
            return maps.ndim == 4 and isinstance(output.value, Mapping) and "out" in output.value
        if isinstance(target, Path):
            return True
        try:
            mask = as_mask(target, "The mask")
        except NncovError:
            return False
        # The target of an autoencoder is its input. That of a denoiser has more grey levels than there are channels.
        if np.array_equal(mask.ravel(), output.batch.inputs[0].detach().cpu().float().numpy().ravel()):
            return False
        return maps.ndim == 4 and len(np.unique(mask[(mask > 0) & (mask != WHITE)])) <= min(maps.shape[1:])

    def prepare(self) -> None:
        self._masks = MaskReader(self)
        if self.options.ignore_index is not None:
            self.facts["ignored_class"] = self.options.ignore_index - self._masks.reduces_labels
        self._min_iou = MIN_IOU if self.options.min_iou is None else self.options.min_iou
        self._are_probabilities = None if self.options.scores is None else self.options.scores == "probabilities"

    def decode(self, output: ModelOutput) -> list[Tensor]:
        """Return (classes, height, width) scores for each input, or (height, width) classes if the model gives them."""
        maps = find_score_maps(output.value, len(output.batch))
        if maps is None:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(output.value)) or "no tensor"
            raise NncovError(
                f"A segmenter returns (inputs, classes, height, width), and this model gave {shapes}. "
                f"Check {option('task')} and {option('output')}."
            )
        maps = maps.detach().dequantize() if maps.is_quantized else maps.detach()
        if not maps.is_floating_point():
            return list(maps.reshape(len(maps), *maps.shape[-2:]).to("cpu", torch.long).clamp(min=0))
        maps = maps.to("cpu", torch.float32, copy=True)
        if maps.ndim == 3:
            maps = maps[:, None]
        elif maps.shape[2:] != maps.shape[1:3] and maps.shape[1:3] == self._image_size(output.batch):
            maps = maps.movedim(3, 1)
        self._decide_on_probabilities(maps)
        if maps.shape[1] == 1:
            maps = torch.cat([1 - maps if self._are_probabilities else torch.zeros_like(maps), maps], 1)
        self.facts["classes"] = maps.shape[1]
        return list(maps)

    def read_labels(self, batch: Batch) -> Sequence[StoredMask | None]:
        return self._masks.read(batch, self._image_size(batch))

    def judge(self, output: Tensor, label: StoredMask | None) -> Outcome:
        """Score one image by its mean IoU. The prediction is resized to the mask, and the mask never to it."""
        classes = self._classify(output, _size_of(output))
        is_broken = _has_nan(output)
        prediction = "no usable output" if is_broken else self.describe_label(classes)
        scores = self._uncertainty(output, classes)
        if label is None:
            return Outcome(prediction, scores=scores)
        mask = self._to_indices(label, output)
        if is_broken:
            classes = np.full(mask.shape, _NO_CLASS)
        elif mask.shape != classes.shape:
            classes = self._classify(output, mask.shape)
        pairs = count_pairs(mask, classes)
        if not len(pairs):
            return Outcome(prediction, scores=scores, expected="all ignored")
        both, expected, predicted = count_by_class(pairs)
        counted = (expected > 0) | (predicted >= FALSE_CLASS_SHARE * expected.sum())
        iou = float(np.mean(both[counted] / (expected + predicted - both)[counted]))
        return Outcome(prediction, iou < self._min_iou, 1 - iou, scores, pairs, self._describe_areas(expected))

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Pool the pixels of all images. A class that is neither in a mask nor predicted is left out of the mean."""
        if not len(outcomes.rows):
            return {"miou": None, "pixel_accuracy": None}
        both, expected, predicted = count_by_class(outcomes.rows)
        union = expected + predicted - both
        counted = self._counted_classes(union)
        miou = float(np.mean(both[counted] / union[counted]))
        return {"miou": miou, "pixel_accuracy": float(both.sum() / expected.sum())}

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        """List each class's IoU, and the class that most of its wrong pixels were given."""
        pairs = outcomes.rows
        if not len(pairs):
            return ()
        both, expected, predicted = count_by_class(pairs)
        union = expected + predicted - both
        mistakes = pairs[(pairs[:, 0] != pairs[:, 1]) & (pairs[:, 1] != _NO_CLASS)]
        rows = []
        for index in self._counted_classes(union).tolist():
            own = mistakes[mistakes[:, 0] == index]
            other = self.class_name(int(np.bincount(own[:, 1].astype(int), own[:, 2]).argmax())) if len(own) else None
            recall = float(both[index] / expected[index]) if expected[index] else None
            rows.append(
                (self.class_name(index), float(both[index] / union[index]), recall, int(expected[index]), other)
            )
        return [MetricTable("IoU by class", ("class", "IoU", "recall", "pixels", "most often taken for"), rows)]

    def draw(self, batch: Batch, output: Tensor, label: StoredMask | np.ndarray | None) -> Drawing | None:
        image = self.image_of(batch)
        if image is None:
            return None
        mask = None if label is None else self._to_indices(label, output)
        image.thumbnail((SIDE, SIDE))
        classes = self._classify(output, (image.height, image.width))
        return Drawing(
            Panel.of_image(draw_mask(image, mask, self.class_name), "" if mask is None else self.describe_label(mask)),
            Panel.of_image(draw_mask(image, classes, self.class_name), self.describe_output(output)),
        )

    def describe_label(self, label: StoredMask | np.ndarray) -> str:
        """Name the classes of a mask with their shares of it, the largest first."""
        mask = self._masks.to_indices(label, self.facts.get("classes")) if isinstance(label, dict) else label
        return self._describe_areas(np.bincount(np.asarray(mask).ravel() + 1)[1:])

    def describe_output(self, output: Tensor) -> str:
        return self.describe_label(self._classify(output, _size_of(output)))

    def fuzz_target(self, label: StoredMask | None, output: Tensor) -> np.ndarray | None:
        """Return the pixels that the model got right, of the classes that it segments well."""
        if _has_nan(output):
            return None
        if label is None:
            return self._classify(output, _size_of(output)).astype(np.int16)
        if self.judge(output, label).failed:
            return None
        mask = self._to_indices(label, output)
        classes = self._classify(output, mask.shape)
        pairs = count_pairs(mask, classes)
        if not len(pairs):
            return None
        both, expected, predicted = count_by_class(pairs)
        is_good = both >= SEED_IOU * (expected + predicted - both)
        target = np.where((mask == classes) & is_good[mask], mask, IGNORED).astype(np.int16)
        return target if (target != IGNORED).any() else None

    def move_label(self, label: StoredMask | np.ndarray, motion: Motion) -> np.ndarray:
        if isinstance(label, dict):  # A metric counts all that stays in view, where a target drops what is cut.
            return motion.move_mask(self._masks.to_indices(label, self.facts.get("classes")), IGNORED)
        return move_regions(np.asarray(label), motion)

    def compare(self, target: np.ndarray, output: Tensor) -> Change:
        """Report the classes that have lost most of their pixels, or that have taken a large region from others."""
        target = np.asarray(target)
        # An outline is no sharper than a pixel of the model's output.
        slack = math.ceil(max(target.shape) / max(_size_of(output)))
        failures = {}
        for change in find_changes(target, self._classify(output, target.shape), slack):
            old, new = self.class_name(change.expected), self.class_name(change.predicted)
            if change.is_lost:
                failures[change.expected] = f"lost {change.share:.0%} of '{old}', mostly to '{new}'"
            else:
                failures[change.predicted] = f"found '{new}' on {change.share:.0%} of the image, in place of '{old}'"
        if output.ndim == 2:
            return Change(failures)
        return Change(failures, -1.0 if failures else self._least_probability(target, output))

    def _least_probability(self, target: np.ndarray, output: Tensor) -> float:
        """Return the lowest mean probability that a class has on its own pixels."""
        coarse = resample_mask(target, _size_of(output)).astype(np.int64)
        counts = coarse != IGNORED
        own = self._probabilities(output).gather(0, torch.from_numpy(coarse.clip(0, len(output) - 1))[None])[0].numpy()
        areas = np.bincount(coarse[counts])
        is_tested = areas * (target.size / coarse.size) >= least_area(target)
        means = np.bincount(coarse[counts], own[counts])[is_tested] / areas[is_tested]
        return max(float(means.min(initial=1)), 1e-6)

    def _uncertainty(self, output: Tensor, classes: np.ndarray) -> dict[str, float]:
        """Average over the pixels of each predicted class and then over the classes, so that small objects count."""
        if output.ndim == 2:
            return {}
        step = math.ceil(math.sqrt(classes.size / _SAMPLED_PIXELS))
        probabilities = self._probabilities(output[:, ::step, ::step]).numpy().reshape(len(output), -1)
        sampled = classes[::step, ::step].ravel()
        weights = 1 / np.bincount(sampled)[sampled]
        weights /= weights.sum()
        return {
            "confidence": float(probabilities[sampled, np.arange(len(sampled))] @ weights),
            "gini": float(1 - np.square(probabilities).sum(0) @ weights),
        }

    def _probabilities(self, scores: Tensor) -> Tensor:
        return scores if self._are_probabilities else scores.softmax(0)

    def _decide_on_probabilities(self, maps: Tensor) -> None:
        """Take the scores as probabilities if those of the first batch could be."""
        if self._are_probabilities is None and not maps.isnan().any():
            sums_to_one = maps.shape[1] == 1 or bool(((maps.sum(1) - 1).abs() < 5e-3).all())
            self._are_probabilities = sums_to_one and bool(maps.min() >= 0 and maps.max() <= 1)
            if self._are_probabilities:
                self.assume(Assumption("scores", "The scores are taken as probabilities, not logits.", "scores"))
        if self._are_probabilities and (maps.min() < -1e-3 or maps.max() > 1 + 1e-3):
            raise NncovError(
                "The model's scores were taken as probabilities, and some lie outside 0 to 1. "
                f"If they are logits, use {option('scores', 'logits')}."
            )

    def _classify(self, output: Tensor, size: Size) -> np.ndarray:
        return classify_pixels(output if _size_of(output) == size else output.to(self.runner.device), size)

    def _to_indices(self, label: StoredMask | np.ndarray, output: Tensor) -> np.ndarray:
        """Return a label as class indices, which the fuzzer's targets are already."""
        if not isinstance(label, dict):
            return np.asarray(label)
        return self._masks.to_indices(label, len(output) if output.ndim == 3 else len(self.class_names) or None)

    def _counted_classes(self, union: np.ndarray) -> np.ndarray:
        """Return the classes that occur. One whose index marks ignored pixels has no IoU, even if it is predicted."""
        indices = np.flatnonzero(union)
        return np.asarray(indices[indices != self.facts.get("ignored_class")])

    def _image_size(self, batch: Batch) -> Size:
        images = self.runner.as_images(batch)
        images = next((x for x in tensors_in(batch.inputs) if x.ndim > 2), None) if images is None else images
        if images is None:
            raise NncovError(f"A segmenter takes images, and these inputs are none. Check {option('task')}.")
        return _size_of(images)

    def _describe_areas(self, areas: np.ndarray) -> str:
        total = int(areas.sum()) or 1
        shares = sorted(((round(100 * area / total), index) for index, area in enumerate(areas.tolist())), reverse=True)
        return ", ".join(f"{self.class_name(index)} ({share}%)" for share, index in shares if share)


def count_pairs(mask: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the cells of the confusion matrix that are not zero, as rows (class in the mask, predicted, pixels)."""
    width = int(predicted.max()) + 2
    counts = np.bincount(((mask.astype(np.intp) + 1) * width + predicted + 1).ravel())[width:]
    cells = np.flatnonzero(counts)
    return np.stack([cells // width, cells % width - 1, counts[cells]], 1)


def count_by_class(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each class the pixels that are right, those that are in the masks, and those that are predicted."""
    expected, predicted = pairs[:, :2].astype(np.intp).T
    pixels = pairs[:, 2]
    classes = int(pairs[:, :2].max()) + 1
    return (
        np.bincount(expected, pixels * (expected == predicted), classes),
        np.bincount(expected, pixels, classes),
        np.bincount(predicted + 1, pixels, classes + 1)[1:],
    )


def _size_of(values: Tensor) -> Size:
    return values.shape[-2], values.shape[-1]


def _has_nan(output: Tensor) -> bool:
    return output.ndim == 3 and math.isnan(output.max())
