"""Builds a model from a specification such as 'zoo:cifar-resnet20' or 'net.py:build'.

A model can take the image preprocessing of another, as an ONNX file needs that of the model it was exported from.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from PIL import Image, ImageOps
from torch import nn

from nncov.errors import NncovError, UsageError, option
from nncov.io.files import PathLike, first_bytes
from nncov.io.user_code import call_factory, import_extra, load_object, names_user_code
from nncov.models.checkpoint_file import reject_unsupported_format, torchscript_error
from nncov.models.detectors import mark_torchvision_detector
from nncov.models.encoders import Encoder, UserEncoder
from nncov.models.exported import load_exported_program
from nncov.models.hubs import (
    load_timm_model,
    load_torchvision_model,
    set_timm_preprocessing,
    set_torchvision_preprocessing,
)
from nncov.models.huggingface import is_pipeline, load_hf_encoder, load_hf_model, load_pipeline
from nncov.models.model import Model
from nncov.models.onnx.loader import load_onnx_model
from nncov.models.sentence_embedding import is_sentence_transformer, load_sentence_transformer
from nncov.models.weights import WeightsFile, load_weights, read_weights
from nncov.models.wrappers import unwrap
from nncov.models.zoo import load_zoo_model

ModelLike = nn.Module | Model | PathLike
EncoderLike = str | Callable[[Any], Any]
ChannelValues = float | Sequence[float]

MAX_IMAGE_SIDE = 16_384
_LOADERS_BY_PREFIX = {
    "zoo": load_zoo_model,
    "timm": load_timm_model,
    "torchvision": load_torchvision_model,
    "hf": load_hf_model,
}
_SPECIFICATION_FORMS = (
    "file.py:factory, package.module:factory, zoo:NAME, timm:NAME, torchvision:NAME, hf:NAME, or a .onnx or .pt2 file"
)


def load_model(
    model: ModelLike,
    *,
    weights: PathLike | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    image_size: int | tuple[int, int] | None = None,
    encode: EncoderLike | None = None,
    seed: int = 0,
) -> Model:
    """Load a model with its preprocessing, so that it can be measured any number of times.

    `mean`, `std`, `image_size` and `encode` replace what a model from a hub brings.

    Args:
        model: A module, or a specification: "file.py:factory", "package.module:factory", "zoo:NAME", "timm:NAME",
            "torchvision:NAME", "hf:NAME", or a .onnx or .pt2 file. A factory and a .pt2 file run their own code.
            A transformers pipeline stands for its model and its preprocessing.
        weights: A safetensors file or a torch checkpoint to load into the module. Reading it runs no code. If it
            holds several sets of weights, name one, as in "last.pt:state_dict_ema".
        mean: The value to subtract from each channel, after 8-bit images have been scaled to [0, 1].
        std: The value to divide each channel by.
        image_size: The side, or the height and width, to which 8-bit images are resized and centre-cropped.
        encode: A function from texts or a DataFrame to the model's inputs, or "file.py:function" or "hf:NAME".
        seed: Decides the weights of a model that has none saved.

    Returns:
        The module with its preprocessing. Every function that takes a model takes this.

    Example:
        >>> model = load_model("zoo:lenet5", mean=0.13, std=0.31)
        >>> model.name, model.mean
        ('zoo:lenet5', (0.13,))
    """
    means = _parse_channel_values("mean", mean)
    stds = _parse_channel_values("std", std)
    if stds is not None and min(stds) <= 0:
        raise UsageError(f"{option('std')} must be positive, not {min(stds):g}.")
    weights_file = None if weights is None else read_weights(weights)
    if isinstance(model, str | Path):
        # The seed makes a model without saved weights the same one every time.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            loaded = _build_model(str(model), weights_file)
    else:
        loaded = _wrap_object(model, "", "The model")
        loaded = replace(loaded, name=loaded.name or type(unwrap(loaded.module)).__name__)
    if weights_file is not None:
        weight_warnings, assumptions = load_weights(loaded.module, weights_file)
        loaded = replace(
            loaded, warnings=(*loaded.warnings, *weight_warnings), assumptions=(*loaded.assumptions, *assumptions)
        )
    if means is not None:
        loaded = replace(loaded, assumptions=tuple(guess for guess in loaded.assumptions if guess.option != "mean"))
    if image_size is not None:
        loaded = _set_image_size(loaded, image_size)
    if encode is not None:
        loaded = replace(loaded, encoder=_load_encoder(encode))
    return replace(loaded, mean=means or loaded.mean, std=stds or loaded.std)


def _build_model(spec: str, weights: WeightsFile | None) -> Model:
    """Build the model that a specification names. `weights` only decide its sizes, and are not loaded here."""
    prefix, colon, name = spec.partition(":")
    if colon and prefix in _LOADERS_BY_PREFIX:
        return replace(_LOADERS_BY_PREFIX[prefix](name, weights), movable=True)
    path = Path(spec)
    if path.suffix.lower() == ".onnx":
        if weights is not None:
            raise UsageError(f"{spec} holds its own weights. Leave out {option('weights')}.")
        return load_onnx_model(path)
    if path.suffix.lower() == ".pt2":
        return load_exported_program(path)
    if path.suffix == ".py":
        raise UsageError(f"Name the function or model in {spec} too, as in {option('model', spec + ':build')}.")
    if not colon or path.exists():
        _reject_path(spec)
    target = load_object(spec)
    if callable(target) and not isinstance(target, nn.Module) and not is_pipeline(target):
        target = call_factory(spec, target)
    return replace(_wrap_object(target, spec, f"What {spec} gives"), movable=True)


def _wrap_object(value: object, name: str, description: str) -> Model:
    """Return a module or a transformers pipeline as a `Model`. `description` names the value in errors."""
    if isinstance(value, Model):
        return value
    if is_pipeline(value):
        return load_pipeline(value, name)
    if is_sentence_transformer(value):
        return load_sentence_transformer(value, name)
    return mark_torchvision_detector(Model(_require_module(value, description), name))


def _reject_path(spec: str) -> NoReturn:
    """Say why a file or folder cannot be loaded as a model, and what would work."""
    path = Path(spec)
    if not path.suffix and not path.exists():
        raise UsageError(f"Cannot tell what model '{spec}' is. Use {_SPECIFICATION_FORMS}.")
    if not path.is_dir():
        first_bytes(path)  # This explains a file that is missing or unreadable.
    reject_unsupported_format(path)
    raise NncovError(
        f"{spec} holds weights or a pickled model, and unpickling could run code. Pass the architecture as "
        f"{option('model', 'file.py:factory')}, and its state dict as {option('weights')}."
    )


def _set_image_size(model: Model, image_size: int | tuple[int, int]) -> Model:
    height, width = (image_size, image_size) if isinstance(image_size, int) else (image_size[0], image_size[1])
    if min(height, width) < 1 or max(height, width) > MAX_IMAGE_SIDE:
        raise UsageError(f"{option('image_size')} must be from 1 to {MAX_IMAGE_SIDE:,} pixels a side.")
    if model.resize is not None and model.image_size == (height, width):
        return model
    resize = partial(ImageOps.fit, size=(width, height), method=Image.Resampling.BILINEAR)
    return replace(model, image_size=(height, width), resize=resize)


def _load_encoder(encode: EncoderLike) -> Encoder:
    if isinstance(encode, str) and encode.startswith("hf:"):
        return load_hf_encoder(encode.removeprefix("hf:"))
    function = load_object(encode) if isinstance(encode, str) and names_user_code(encode, ()) else encode
    if not callable(function):
        raise UsageError(f"{option('encode')} takes file.py:function or hf:NAME, not {encode!r}.")
    return UserEncoder(function)


def _require_module(value: object, description: str) -> nn.Module:
    if isinstance(value, torch.jit.ScriptModule):
        raise torchscript_error(description)
    if not isinstance(value, nn.Module):
        is_keras = type(value).__module__.startswith(("keras", "tensorflow", "tf_keras"))
        remedy = "Export it to ONNX, and pass that file." if is_keras else "Pass or return the module itself."
        raise NncovError(f"{description} is a {type(value).__name__}, not a torch.nn.Module. {remedy}")
    return value


def _parse_channel_values(option_name: str, values: ChannelValues | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UsageError(f"{option(option_name)} needs finite numbers, one for each channel.")
    return numbers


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
