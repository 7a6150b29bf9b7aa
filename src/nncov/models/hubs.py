"""Loads models from timm and torchvision, each with the preprocessing that it was trained with."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import nn

from nncov.config.specs import split_spec
from nncov.data.classes import Classes
from nncov.errors import NncovError, ResultWarning, UsageError, option, suggest_choice
from nncov.io.user_code import import_extra
from nncov.models.detectors import load_torchvision_detector
from nncov.models.model import Model
from nncov.models.segmenters import load_torchvision_segmenter
from nncov.models.weights import WeightsFile, download_error, find_weight, head_size
from nncov.results import Assumption

MAX_INPUT_CHANNELS = 1024

_IMAGENET_CLASSES = 1000
# These two can rescale their input inside the network. The value names the last layers of their auxiliary heads.
_AUXILIARY_HEADS = {"googlenet": ("aux1.fc2", "aux2.fc2"), "inception_v3": ("AuxLogits.fc",)}


def load_timm_model(name: str, weights: WeightsFile | None) -> Model:
    """Build a timm model with its pretrained weights, or with the channels and classes that `weights` have."""
    timm = import_extra("timm", "vision")
    if ":" not in name and not timm.is_model(name):
        raise NncovError(f"timm has no model '{name}'. {suggest_choice(name, timm.list_models())}")
    try:
        module = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise download_error(f"timm:{name}", error) from error
    config = timm.data.resolve_data_config({}, model=module)
    channels = config["input_size"][0]
    if weights is not None:
        class_count = head_size(weights, _first_name(module.pretrained_cfg.get("classifier")))
        channels = _count_channels(module, _first_name(module.pretrained_cfg.get("first_conv")), channels, weights)
        if class_count not in (None, module.num_classes) or channels != config["input_size"][0]:
            module = timm.create_model(name, num_classes=class_count, in_chans=channels)
    classes = _imagenet_classes(timm, module, name) if weights is None else None
    model = set_timm_preprocessing(Model(module, f"timm:{name}", classes=classes), config)
    return _set_channels(model, channels)


def set_timm_preprocessing(model: Model, config: dict[str, Any]) -> Model:
    """Return `model` with the resizing and the normalisation that a data configuration of timm describes."""
    steps = import_extra("timm", "vision").data.create_transform(**config).transforms
    geometric_steps = [step for step in steps if "Resize" in type(step).__name__ or "Crop" in type(step).__name__]
    return replace(
        model,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        image_size=tuple(config["input_size"][1:]),
        resize=import_extra("torchvision.transforms", "vision").Compose(geometric_steps),
    )


def _first_name(names: str | tuple[str, ...] | None) -> str:
    """Return the layer that an entry of timm's configuration names. A distilled model names two heads."""
    if isinstance(names, tuple | list):
        return names[0]
    return names or ""


def _count_channels(module: nn.Module, first_layer: str, channels: int, weights: WeightsFile) -> int:
    """Return the image channels that `weights` are for. `module` was built for `channels`."""
    saved = find_weight(weights, first_layer)
    built = dict(module.named_parameters()).get(f"{first_layer}.weight")
    if saved is None or built is None or saved.ndim != built.ndim:
        return channels
    # Some stems fold a patch of pixels into the channels, so it is the ratio that counts.
    saved_channels = channels * saved.shape[1] // built.shape[1]
    return saved_channels if 0 < saved_channels <= MAX_INPUT_CHANNELS else channels


def _set_channels(model: Model, channels: int) -> Model:
    """Record a model's image channels. If its normalisation is for another number, each gets the average."""
    assert model.mean is not None and model.std is not None
    if len(model.mean) in (1, channels):
        return replace(model, channels=channels)
    mean = round(fmean(model.mean), 4)
    std = round(fmean(model.std), 4)
    message = f"The weights are not for RGB, so each channel has the average mean {mean:g} and deviation {std:g}."
    assumptions = (*model.assumptions, Assumption("scaling", message, "mean"))
    return replace(model, channels=channels, mean=(mean,), std=(std,), assumptions=assumptions)


def _imagenet_classes(timm: Any, module: nn.Module, name: str) -> Classes | None:
    """Return each class's description and WordNet id, if the model was trained on a part of ImageNet."""
    subset = timm.data.infer_imagenet_subset(module)
    if not subset:
        return None
    info = timm.data.ImageNetInfo(subset)
    rows = {
        index: [info.index_to_description(index).split(",")[0], wordnet_id]
        for index, wordnet_id in enumerate(info.label_names())
    }
    return Classes.from_rows(rows, f"timm:{name}")


def load_torchvision_model(spec: str, weights: WeightsFile | None) -> Model:
    """Build a torchvision classifier. `spec` is like 'resnet50.IMAGENET1K_V1' or 'googlenet:transform_input=false'."""
    torchvision = import_extra("torchvision", "vision")
    name_and_tag, parameters = split_spec(spec)
    name, _, tag = name_and_tag.partition(".")
    classifiers = torchvision.models.list_models(torchvision.models)
    detectors = torchvision.models.list_models(torchvision.models.detection)
    segmenters = torchvision.models.list_models(torchvision.models.segmentation)
    if name not in classifiers + detectors + segmenters:
        raise NncovError(f"torchvision has no classifier '{name}'. {suggest_choice(name, classifiers)}")
    published = torchvision.models.get_model_weights(name).__members__
    tag = tag.upper() or "DEFAULT"
    if tag not in published:
        raise NncovError(f"torchvision:{name} has no weights '{tag}'. Choose from: {', '.join(published)}.")
    transform_input = _parse_transform_input(name, parameters)
    if name in segmenters:
        return load_torchvision_segmenter(torchvision, name, published[tag], weights)
    if name in detectors:
        return load_torchvision_detector(torchvision, name, published[tag], weights)
    classes = None
    if weights is None:
        try:
            module = torchvision.models.get_model(name, weights=published[tag], progress=False)
        except Exception as error:
            raise download_error(f"torchvision:{spec}", error) from error
        names = published[tag].meta["categories"]
        classes = Classes.from_rows({index: [text] for index, text in enumerate(names)}, f"torchvision:{name}")
    else:
        module = _build_for_weights(torchvision, name, weights)
    model = Model(module, f"torchvision:{spec}", classes=classes)
    model = set_torchvision_preprocessing(model, published[tag].transforms())
    if name in _AUXILIARY_HEADS:
        model = _set_transform_input(model, transform_input, weights)
    return _set_channels(model, _list_layers(module)[0][1].weight.shape[1])


def set_torchvision_preprocessing(model: Model, preset: Any) -> Model:
    """Return `model` with the resizing and the normalisation of the transforms of torchvision's weights."""
    transforms = import_extra("torchvision.transforms", "vision")
    side = preset.crop_size[0]
    resize = transforms.Compose(
        [transforms.Resize(preset.resize_size, preset.interpolation), transforms.CenterCrop(side)]
    )
    return replace(model, mean=tuple(preset.mean), std=tuple(preset.std), image_size=(side, side), resize=resize)


def _build_for_weights(torchvision: Any, name: str, weights: WeightsFile) -> nn.Module:
    """Build a torchvision model with the classes, image channels and auxiliary heads that `weights` have."""
    auxiliary_sizes = {head: head_size(weights, head) for head in _AUXILIARY_HEADS.get(name, ())}
    options = {"aux_logits": all(auxiliary_sizes.values()), "init_weights": False} if auxiliary_sizes else {}
    module: nn.Module = torchvision.models.get_model(name, **options)
    head_name, head = _list_layers(module)[-1]
    class_count = head_size(weights, head_name)
    if class_count not in (None, len(head.weight)):
        module = torchvision.models.get_model(name, num_classes=class_count, **options)
    if options.get("aux_logits"):
        # Fine-tuning often replaces the main head alone.
        for path, size in auxiliary_sizes.items():
            module.set_submodule(path, nn.Linear(module.get_parameter(f"{path}.weight").shape[1], size or 0))
    first_name, first = _list_layers(module)[0]
    channels = _count_channels(module, first_name, 3, weights)
    if isinstance(first, nn.Conv2d) and channels != first.in_channels:
        first.in_channels = channels
        first.weight = nn.Parameter(first.weight.new_zeros(first.out_channels, channels, *first.kernel_size))
    return module


def _list_layers(module: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    return [(path, part) for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]


def _parse_transform_input(name: str, parameters: dict[str, str]) -> bool | None:
    """Return the `transform_input` of a specification, which is the only parameter that it can have."""
    if not parameters:
        return None
    value = parameters.get("transform_input", "").lower()
    if name not in _AUXILIARY_HEADS or len(parameters) > 1 or value not in ("true", "false"):
        raise UsageError(
            "Only torchvision:googlenet and torchvision:inception_v3 have a parameter, which is transform_input=true "
            f"or transform_input=false. Build any other variant in a factory: {option('model', 'file.py:factory')}."
        )
    return value == "true"


def _set_transform_input(model: Model, stated: bool | None, weights: WeightsFile | None) -> Model:
    """Decide whether GoogLeNet or Inception rescales its input, which saved weights do not show."""
    vars(model.module)["transform_input"] = stated is not False
    if stated is not None or weights is None:
        return replace(model, is_variant=stated is False)
    message = "The network has transform_input=True, like the published weights and those fine-tuned from them."
    model = replace(model, assumptions=(Assumption("scaling", message, "model"),))
    if head_size(weights, "fc") == _IMAGENET_CLASSES:
        return model
    message += (
        f" If it was trained anew, pass {option('model', f'{model.name}:transform_input=false')}; "
        "transform_input=true confirms the guess."
    )
    return replace(model, warnings=(ResultWarning("input-transform-guessed", message),))
