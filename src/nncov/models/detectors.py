"""Loads object detectors, so that each takes images of any size and returns a dict of boxes for every image.

A detector runs one image at a time. In a larger batch the images would be padded to one size, and padding changes
the boxes that a detector finds.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from nncov.data.classes import Classes
from nncov.errors import NncovError
from nncov.models.model import Model
from nncov.models.weights import WeightsFile, download_error, find_weight
from nncov.models.wrappers import unwrap

_COCO_CLASSES = 91


@dataclass(frozen=True, eq=False)
class DetectorProcessor:
    """Runs a transformers image processor before a detector, and that processor's post-processing after it."""

    processor: Any

    def preprocess(self, images: Tensor) -> dict[str, Tensor]:
        """Return the model's keyword arguments for (inputs, channels, height, width) images."""
        if images.dtype != torch.uint8:
            if images.min() < 0 or images.max() > 1:
                raise NncovError(
                    f"These images range from {float(images.min()):.3g} to {float(images.max()):.3g}. The detector's "
                    "own processor normalises them, so give 8-bit images, or floats from 0 to 1."
                )
            images = (images * 255).round().to(torch.uint8)
        pixels = images.cpu().expand(-1, 3, -1, -1).movedim(1, -1).numpy()
        return dict(self.processor([Image.fromarray(image) for image in pixels], return_tensors="pt"))

    def postprocess(self, output: Any, size: tuple[int, int]) -> list[dict[str, Tensor]]:
        """Return every box of each image, however low its score, in pixels of an image of this height and width."""
        sizes = [size] * len(output.logits)
        return list(self.processor.post_process_object_detection(output, threshold=0.0, target_sizes=sizes))


def is_hub_detector(module: nn.Module) -> bool:
    """Return whether a transformers model detects a fixed list of classes. One that takes text prompts does not."""
    return type(module).__name__.endswith("ForObjectDetection") and module.main_input_name == "pixel_values"


def add_detector_processor(model: Model, processor: Any) -> Model:
    """Give a transformers detector its image processor, which gets the images at their own size."""
    return replace(model, processor=DetectorProcessor(processor), task="detection", fixed_batch=1, channels=3)


def mark_torchvision_detector(model: Model) -> Model:
    """Set the task of a torchvision detector, and return any other model unchanged."""
    transform = getattr(unwrap(model.module), "transform", None)
    if type(transform).__name__ != "GeneralizedRCNNTransform":
        return model
    return replace(model, task="detection", fixed_batch=1)


def load_torchvision_detector(torchvision: Any, name: str, published: Any, weights: WeightsFile | None) -> Model:
    """Build a torchvision detector with its `published` weights, or with the number of classes that `weights` have."""
    spec = f"torchvision:{name}"
    if weights is not None:
        module = torchvision.models.get_model(name, weights_backbone=None, num_classes=_COCO_CLASSES)
        class_count = _count_classes(module, weights)
        if class_count != _COCO_CLASSES:
            module = torchvision.models.get_model(name, weights_backbone=None, num_classes=class_count)
        return mark_torchvision_detector(Model(module, spec))
    try:
        module = torchvision.models.get_model(name, weights=published, progress=False)
    except Exception as error:
        raise download_error(spec, error) from error
    return mark_torchvision_detector(
        Model(module, spec, classes=Classes.from_names(published.meta["categories"], spec))
    )


def _count_classes(module: nn.Module, weights: WeightsFile) -> int:
    """Return the classes that `weights` are for. Each output of the class head belongs to one class and one anchor."""
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) % _COCO_CLASSES == 0:
            saved = find_weight(weights, path)
            if saved is not None:
                return len(saved) * _COCO_CLASSES // len(layer.weight)
    return _COCO_CLASSES
