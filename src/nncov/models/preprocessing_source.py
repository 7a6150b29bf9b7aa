"""Gives a model the image preprocessing of another, as an ONNX file needs that of the model it was exported from."""

from dataclasses import replace
from typing import Any

from nncov.errors import NncovError, option
from nncov.io.user_code import import_extra
from nncov.models.loader import ModelLike, load_model
from nncov.models.model import Model


def copy_preprocessing(model: Model, source: ModelLike) -> Model:
    """Return `model` with the resizing and the normalisation of `source`. No timm or torchvision weights are loaded."""
    prefix, _, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    if prefix == "timm":
        fields = _read_timm_preprocessing(name)
    elif prefix == "torchvision":
        fields = _read_torchvision_preprocessing(name)
    else:
        other = load_model(source)
        if other.mean is None and other.std is None and other.resize is None:
            raise NncovError(
                f"{other.name} brings no preprocessing for {option('preprocessing')} to copy. "
                f"Use {option('mean')}, {option('std')} and {option('image_size')}."
            )
        fields = {key: getattr(other, key) for key in ("mean", "std", "image_size", "resize", "reverses_channels")}
    return replace(model, **fields)


def _read_timm_preprocessing(name: str) -> dict[str, Any]:
    timm = import_extra("timm", "vision")
    if not timm.is_model(name):
        raise NncovError(f"timm has no model '{name}'. Check {option('preprocessing')}.")
    config = timm.data.resolve_data_config({}, pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    steps = timm.data.create_transform(**config).transforms
    geometric_steps = [step for step in steps if "Resize" in type(step).__name__ or "Crop" in type(step).__name__]
    return {
        "mean": tuple(config["mean"]),
        "std": tuple(config["std"]),
        "image_size": tuple(config["input_size"][1:]),
        "resize": import_extra("torchvision.transforms", "vision").Compose(geometric_steps),
    }


def _read_torchvision_preprocessing(spec: str) -> dict[str, Any]:
    torchvision = import_extra("torchvision", "vision")
    name, _, tag = spec.partition(":")[0].partition(".")
    try:
        preset = torchvision.models.get_model_weights(name)[tag.upper() or "DEFAULT"].transforms()
        side = preset.crop_size[0]
    except (ValueError, KeyError, AttributeError):
        raise NncovError(f"torchvision has no classifier '{spec}'. Check {option('preprocessing')}.") from None
    transforms = torchvision.transforms
    steps = [transforms.Resize(preset.resize_size, preset.interpolation), transforms.CenterCrop(side)]
    return {
        "mean": tuple(preset.mean),
        "std": tuple(preset.std),
        "image_size": (side, side),
        "resize": transforms.Compose(steps),
    }
