"""Loads models from timm and torchvision, each with the preprocessing that it was trained with."""

from typing import Any

from torch import nn

from nncov.data.classes import Classes
from nncov.errors import NncovError, describe_error, option, suggest_choice
from nncov.io.user_code import import_extra
from nncov.models.model import Model
from nncov.models.weights import StateDict, head_size


def load_timm_model(name: str, weights: StateDict | None) -> Model:
    """Build a timm model with its pretrained weights, or with an output layer that fits `weights`."""
    timm = import_extra("timm", "vision")
    if ":" not in name and not timm.is_model(name):
        raise NncovError(f"timm has no model '{name}'. {suggest_choice(name, timm.list_models())}")
    try:
        module = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise _download_error(f"timm:{name}", error) from error
    head_name = module.pretrained_cfg.get("classifier")
    if weights and isinstance(head_name, str):
        class_count = head_size(weights, head_name)
        if class_count not in (None, module.num_classes):
            module = timm.create_model(name, num_classes=class_count)
    config = timm.data.resolve_data_config({}, model=module)
    steps = timm.data.create_transform(**config).transforms
    geometric_steps = [step for step in steps if "Resize" in type(step).__name__ or "Crop" in type(step).__name__]
    return Model(
        module,
        f"timm:{name}",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        image_size=tuple(config["input_size"][1:]),
        resize=import_extra("torchvision.transforms", "vision").Compose(geometric_steps),
        classes=_imagenet_classes(timm, module, name) if weights is None else None,
    )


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


def load_torchvision_model(spec: str, weights: StateDict | None) -> Model:
    """Build a torchvision classifier. `spec` may name a set of weights too, as in 'resnet50.IMAGENET1K_V1'."""
    torchvision = import_extra("torchvision", "vision")
    name, _, tag = spec.partition(".")
    classifiers = torchvision.models.list_models(torchvision.models)
    if name not in classifiers:
        raise NncovError(f"torchvision has no classifier '{name}'. {suggest_choice(name, classifiers)}")
    published = torchvision.models.get_model_weights(name).__members__
    tag = tag.upper() or "DEFAULT"
    if tag not in published:
        raise NncovError(f"torchvision:{name} has no weights '{tag}'. Choose from: {', '.join(published)}.")
    classes = None
    if weights is None:
        try:
            module = torchvision.models.get_model(name, weights=published[tag], progress=False)
        except Exception as error:
            raise _download_error(f"torchvision:{spec}", error) from error
        names = published[tag].meta["categories"]
        classes = Classes.from_rows({index: [text] for index, text in enumerate(names)}, f"torchvision:{name}")
    else:
        module = _build_for_weights(torchvision, name, weights)
    preset = published[tag].transforms()
    side = preset.crop_size[0]
    transforms = torchvision.transforms
    steps = [transforms.Resize(preset.resize_size, preset.interpolation), transforms.CenterCrop(side)]
    return Model(
        module,
        f"torchvision:{spec}",
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        image_size=(side, side),
        resize=transforms.Compose(steps),
        classes=classes,
    )


def _build_for_weights(torchvision: Any, name: str, weights: StateDict) -> nn.Module:
    """Build a torchvision model with as many classes as `weights` have."""
    # These two rescale their input inside the network when built for the published weights.
    options = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    module: nn.Module = torchvision.models.get_model(name, **options)
    layers = [(path, part) for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    head_name, head = layers[-1]
    class_count = head_size(weights, head_name)
    if class_count not in (None, len(head.weight)):
        module = torchvision.models.get_model(name, num_classes=class_count, **options)
    return module


def _download_error(name: str, error: Exception) -> NncovError:
    return NncovError(
        f"Could not get the pretrained weights of {name}: {describe_error(error)}. "
        f"Check the name and the network, or give a local file with {option('weights')}."
    )
