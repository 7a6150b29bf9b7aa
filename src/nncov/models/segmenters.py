"""Loads semantic segmenters from torchvision and transformers, with their class names and preprocessing."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nncov.data.classes import Classes
from nncov.models.detectors import DetectorProcessor
from nncov.models.image_processor import add_image_processor
from nncov.models.model import Model
from nncov.models.weights import WeightsFile, download_error, head_size

# These predict a set of masks with a class each, which only their own post-processing turns into one map.
_MASK_CLASSIFIERS = ("MaskFormerForInstanceSegmentation", "Mask2FormerForUniversalSegmentation")


@dataclass(frozen=True, eq=False)
class MaskSetProcessor:
    """Runs the image processor of a model such as Mask2Former, and merges the masks that the model predicts."""

    processor: Any

    def preprocess(self, images: Tensor) -> dict[str, Tensor]:
        """Return the model's keyword arguments for (inputs, channels, height, width) images."""
        return DetectorProcessor(self.processor).preprocess(images)

    def postprocess(self, output: Any, size: tuple[int, int]) -> Tensor:
        """Return the class of each pixel, as (inputs, height, width)."""
        sizes = [size] * len(output.class_queries_logits)
        return torch.stack(self.processor.post_process_semantic_segmentation(output, target_sizes=sizes))


def is_hub_segmenter(module: nn.Module) -> bool:
    """Return whether a transformers model gives each pixel one of a fixed list of classes."""
    name = type(module).__name__
    return name.endswith("ForSemanticSegmentation") or name in _MASK_CLASSIFIERS


def add_segmenter_processor(model: Model, processor: Any, channels: int) -> Model:
    """Give a transformers segmenter its task and its image processor."""
    model = replace(model, task="segmentation")
    if type(model.module).__name__ in _MASK_CLASSIFIERS:
        return replace(model, processor=MaskSetProcessor(processor), fixed_batch=1, channels=channels)
    return add_image_processor(model, processor, channels)


def load_torchvision_segmenter(torchvision: Any, name: str, published: Any, weights: WeightsFile | None) -> Model:
    """Build a torchvision segmenter with its `published` weights, or with the classes and heads that `weights` have."""
    spec = f"torchvision:{name}"
    classes = None
    if weights is None:
        try:
            module = torchvision.models.get_model(name, weights=published, progress=False)
        except Exception as error:
            raise download_error(spec, error) from error
        names = ["background", *published.meta["categories"][1:]]
        classes = Classes.from_names(names, spec)
    else:
        module = _build_for_weights(torchvision, name, weights)
    preset = published.transforms()
    resize = torchvision.transforms.Resize(preset.resize_size, preset.interpolation)
    mean, std = tuple(preset.mean), tuple(preset.std)
    return Model(module, spec, mean, std, resize=resize, classes=classes, task="segmentation", channels=3)


def _build_for_weights(torchvision: Any, name: str, weights: WeightsFile) -> nn.Module:
    heads = ("classifier.4", "classifier.high_classifier")
    class_count = next(filter(None, (head_size(weights, head) for head in heads)), None)
    auxiliary_count = head_size(weights, "aux_classifier.4")
    options = {"aux_loss": True} if auxiliary_count else {}
    module: Any = torchvision.models.get_model(name, weights_backbone=None, num_classes=class_count, **options)
    if auxiliary_count:  # Fine-tuning often replaces the main head alone.
        module.aux_classifier[4] = nn.Conv2d(module.aux_classifier[4].in_channels, auxiliary_count, 1)
    built: nn.Module = module
    return built
