"""Models from timm and torchvision, each with its own preprocessing."""

from typing import Any

from torch import nn

from nncov.data.classes import Classes
from nncov.errors import NncovError, describe_error, suggest_choice
from nncov.io.user_code import import_extra
from nncov.models.model import Model
from nncov.models.weights import Weights, head_size


def timm_model(name: str, weights: Weights | None) -> Model:
    timm = import_extra("timm", "vision")
    if ":" not in name and not timm.is_model(name):
        raise NncovError(f"timm has no model '{name}'. {suggest_choice(name, timm.list_models())}")
    try:
        module = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise _unavailable(f"timm:{name}", error) from error
    head = module.pretrained_cfg.get("classifier")
    size = head_size(weights, head) if weights and isinstance(head, str) else None
    if size not in (None, module.num_classes):
        module = timm.create_model(name, num_classes=size)
    config = timm.data.resolve_data_config({}, model=module)
    steps = timm.data.create_transform(**config).transforms
    geometry = [step for step in steps if "Resize" in type(step).__name__ or "Crop" in type(step).__name__]
    classes = None
    if weights is None and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        rows = {i: [info.index_to_description(i).split(",")[0], wnid] for i, wnid in enumerate(info.label_names())}
        classes = Classes.from_rows(rows, f"timm:{name}")
    return Model(
        module,
        f"timm:{name}",
        tuple(config["mean"]),
        tuple(config["std"]),
        tuple(config["input_size"][1:]),
        import_extra("torchvision.transforms", "vision").Compose(geometry),
        classes,
    )


def torchvision_model(spec: str, weights: Weights | None) -> Model:
    """`spec` is a model name, or a name and a set of weights, as in 'resnet50.IMAGENET1K_V1'."""
    vision = import_extra("torchvision", "vision")
    name, _, tag = spec.partition(".")
    known = vision.models.list_models(vision.models)
    if name not in known:
        raise NncovError(f"torchvision has no classifier '{name}'. {suggest_choice(name, known)}")
    sets = vision.models.get_model_weights(name).__members__
    if (tag := tag.upper() or "DEFAULT") not in sets:
        raise NncovError(f"torchvision:{name} has no weights '{tag}'. Choose from: {', '.join(sets)}.")
    preset, classes = sets[tag].transforms(), None
    if weights is None:
        try:
            module = vision.models.get_model(name, weights=sets[tag], progress=False)
        except Exception as error:
            raise _unavailable(f"torchvision:{spec}", error) from error
        names = sets[tag].meta["categories"]
        classes = Classes.from_rows({index: [text] for index, text in enumerate(names)}, f"torchvision:{name}")
    else:
        module = _sized_for(vision, name, weights)
    crop = preset.crop_size[0]
    steps = [
        vision.transforms.Resize(preset.resize_size, preset.interpolation),
        vision.transforms.CenterCrop(crop),
    ]
    resize = vision.transforms.Compose(steps)
    return Model(module, f"torchvision:{spec}", tuple(preset.mean), tuple(preset.std), (crop, crop), resize, classes)


def _sized_for(vision: Any, name: str, weights: Weights) -> nn.Module:
    # These two rescale their input inside the network when built for the published weights.
    options = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    module: nn.Module = vision.models.get_model(name, **options)
    head, layer = [(k, m) for k, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    size = head_size(weights, head)
    if size not in (None, len(layer.weight)):
        module = vision.models.get_model(name, num_classes=size, **options)
    return module


def _unavailable(name: str, error: Exception) -> NncovError:
    return NncovError(
        f"Could not get the pretrained weights of {name}: {describe_error(error)}. "
        "Check the name and the network, or give a local file with --weights."
    )
