"""Builds a model from a specification such as 'zoo:cifar-resnet20' or 'net.py:build'."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn

from nncov.errors import NncovError, UsageError
from nncov.io.files import PathLike, first_bytes
from nncov.io.user_code import call_factory, load_object, names_user_code
from nncov.models.encoders import Encoder, UserEncoder
from nncov.models.exported import exported_model
from nncov.models.hubs import timm_model, torchvision_model
from nncov.models.huggingface import hf_encoder, hf_model
from nncov.models.model import Model
from nncov.models.onnx.loader import onnx_model
from nncov.models.weights import SCRIPT_ROUTE, Weights, foreign_format, load_weights, read_weights
from nncov.models.wrappers import unwrap
from nncov.models.zoo import zoo_model

ModelLike = nn.Module | Model | PathLike
EncoderLike = str | Callable[[Any], Any]
Numbers = float | Sequence[float]

MAX_IMAGE_SIDE = 16_384
_SOURCES = {"zoo": zoo_model, "timm": timm_model, "torchvision": torchvision_model, "hf": hf_model}
_FILES = {".onnx": onnx_model, ".pt2": exported_model}
_FORMS = (
    "file.py:factory, package.module:factory, zoo:NAME, timm:NAME, torchvision:NAME, hf:NAME, or a .onnx or .pt2 file"
)


def load_model(
    model: ModelLike,
    *,
    weights: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    image_size: int | tuple[int, int] | None = None,
    encode: EncoderLike | None = None,
    seed: int = 0,
) -> Model:
    """A model with its preprocessing, ready to be measured any number of times.

    A factory is code that you choose to run. `weights` are read without running any, and are loaded
    into the module. `mean`, `std`, `image_size` and `encode` replace what the model brings. `seed` decides the weights
    of a model that has none saved.
    """
    means, stds = _numbers("mean", mean), _numbers("std", std)
    if stds is not None and min(stds) <= 0:
        raise UsageError(f"--std must be positive, not {min(stds):g}.")
    state = None if weights is None else read_weights(weights)
    if isinstance(model, str | Path):
        # Seeded, so that a model without saved weights is the same one every time.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            loaded = _build(str(model), state)
        loaded = replace(loaded, movable=Path(model).suffix.lower() not in _FILES)
    else:
        loaded = model if isinstance(model, Model) else Model(_checked(model, "The model"), "")
        loaded = replace(loaded, name=loaded.name or type(unwrap(loaded.module)).__name__)
    if state is not None:
        load_weights(loaded.module, state, str(weights))
    if image_size is not None:
        size = (image_size, image_size) if isinstance(image_size, int) else (image_size[0], image_size[1])
        if not 0 < min(size) <= max(size) <= MAX_IMAGE_SIDE:
            raise UsageError(f"--image-size must be from 1 to {MAX_IMAGE_SIDE:,} pixels a side.")
        if loaded.resize is None or size != loaded.image_size:
            fit = partial(ImageOps.fit, size=size[::-1], method=Image.Resampling.BILINEAR)
            loaded = replace(loaded, image_size=size, resize=fit)
    if encode is not None:
        loaded = replace(loaded, encoder=_encoder(encode))
    return replace(loaded, mean=means or loaded.mean, std=stds or loaded.std)


def _build(spec: str, weights: Weights | None) -> Model:
    source, colon, name = spec.partition(":")
    if source in _SOURCES and colon:
        return _SOURCES[source](name, weights)
    path = Path(spec)
    if path.suffix.lower() in _FILES:
        if weights is not None and path.suffix.lower() == ".onnx":
            raise UsageError(f"{spec} holds its own weights. Drop --weights.")
        return _FILES[path.suffix.lower()](path)
    if path.suffix == ".py":
        raise UsageError(f"Name the function or model in {spec} too, as in --model {spec}:build.")
    if not colon or path.exists():
        if not path.suffix and not path.exists():
            raise UsageError(f"Cannot tell what model '{spec}' is. Use {_FORMS}.")
        if not path.is_dir():
            first_bytes(path)
        raise NncovError(
            foreign_format(path)
            or f"{spec} holds weights or a pickled model, and unpickling could run code. "
            "Pass the architecture as --model file.py:factory, and its state dict as --weights."
        )
    found = load_object(spec)
    if not isinstance(found, nn.Module) and callable(found):
        found = call_factory(spec, found)
    return found if isinstance(found, Model) else Model(_checked(found, f"What {spec} gives"), spec)


def _encoder(encode: EncoderLike) -> Encoder:
    if isinstance(encode, str) and encode.startswith("hf:"):
        return hf_encoder(encode.removeprefix("hf:"))
    function = load_object(encode) if isinstance(encode, str) and names_user_code(encode, ()) else encode
    if not callable(function):
        raise UsageError(f"--encode takes file.py:function or hf:NAME, not {encode!r}.")
    return UserEncoder(function)


def _checked(module: object, what: str) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise NncovError(f"{what} is TorchScript, which {SCRIPT_ROUTE}")
    if not isinstance(module, nn.Module):
        keras = type(module).__module__.startswith(("keras", "tensorflow", "tf_keras"))
        remedy = "Export it to ONNX, and pass that file." if keras else "Pass or return the module itself."
        raise NncovError(f"{what} is a {type(module).__name__}, not a torch.nn.Module. {remedy}")
    return module


def _numbers(name: str, values: Numbers | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UsageError(f"--{name} needs finite numbers, one for each channel.")
    return numbers
