"""Gives a model the image preprocessing of another, as an ONNX file needs that of the model it was exported from."""

from dataclasses import replace

from nncov.errors import NncovError, option
from nncov.io.user_code import import_extra
from nncov.models.hubs import set_timm_preprocessing, set_torchvision_preprocessing
from nncov.models.loader import ModelLike, load_model
from nncov.models.model import Model


def copy_preprocessing(model: Model, source: ModelLike) -> Model:
    """Return `model` with the resizing and the normalisation of `source`. No timm or torchvision weights are loaded."""
    prefix, _, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    if prefix == "timm":
        return _copy_from_timm(model, name)
    if prefix == "torchvision":
        return _copy_from_torchvision(model, name)
    other = load_model(source)
    if other.mean is None and other.std is None and other.resize is None:
        raise NncovError(
            f"{other.name} brings no preprocessing for {option('preprocessing')} to copy. "
            f"Use {option('mean')}, {option('std')} and {option('image_size')}."
        )
    fields = {key: getattr(other, key) for key in ("mean", "std", "image_size", "resize", "reverses_channels")}
    return replace(model, **fields)


def _copy_from_timm(model: Model, name: str) -> Model:
    timm = import_extra("timm", "vision")
    if not timm.is_model(name):
        raise NncovError(f"timm has no model '{name}'. Check {option('preprocessing')}.")
    config = timm.data.resolve_data_config({}, pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    return set_timm_preprocessing(model, config)


def _copy_from_torchvision(model: Model, spec: str) -> Model:
    torchvision = import_extra("torchvision", "vision")
    name, _, tag = spec.partition(":")[0].partition(".")
    try:
        preset = torchvision.models.get_model_weights(name)[tag.upper() or "DEFAULT"].transforms()
        return set_torchvision_preprocessing(model, preset)
    except (ValueError, KeyError, AttributeError):
        raise NncovError(f"torchvision has no classifier '{spec}'. Check {option('preprocessing')}.") from None
