"""Builds a model from a specification such as 'zoo:cifar-resnet20' or 'net.py:build'."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import nn

from nncov.errors import NncovError, UsageError
from nncov.files import PathLike, first_bytes
from nncov.models.hubs import timm_model, torchvision_model
from nncov.models.model import Model
from nncov.models.unwrapping import unwrap
from nncov.models.weights import SCRIPT_ROUTE, Weights, foreign_format, load_weights, read_weights
from nncov.models.zoo import zoo_model
from nncov.usercode import call_factory, load_object

ModelLike = nn.Module | Model | PathLike
Numbers = float | Sequence[float]

MAX_IMAGE_SIDE = 16_384
_SOURCES = {"zoo": zoo_model, "timm": timm_model, "torchvision": torchvision_model}
_FORMS = "file.py:factory, package.module:factory, zoo:NAME, timm:NAME or torchvision:NAME"


def load_model(
    model: ModelLike,
    *,
    weights: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    image_size: int | tuple[int, int] | None = None,
    seed: int = 0,
) -> Model:
    """A model with its preprocessing, ready to be measured any number of times.

    A factory is code that you choose to run. `weights` are read without running any, and are loaded
    into the module. `mean`, `std` and `image_size` replace what the model brings. `seed` decides the weights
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
            loaded = replace(_build(str(model), state), movable=True)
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
    return replace(loaded, mean=means or loaded.mean, std=stds or loaded.std)


def _build(spec: str, weights: Weights | None) -> Model:
    source, colon, name = spec.partition(":")
    if source in _SOURCES and colon:
        return _SOURCES[source](name, weights)
    path = Path(spec)
    if source == "hf" or path.suffix.lower() in (".onnx", ".pt2"):
        raise NncovError(
            f"This version cannot load {spec}. Build the PyTorch module in a factory: --model file.py:factory."
        )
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


def _checked(module: object, what: str) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise NncovError(f"{what} is TorchScript, which {SCRIPT_ROUTE}")
    if not isinstance(module, nn.Module):
        keras = type(module).__module__.startswith(("keras", "tensorflow", "tf_keras"))
        remedy = "Set KERAS_BACKEND=torch before importing Keras." if keras else "Pass or return the module itself."
        raise NncovError(f"{what} is a {type(module).__name__}, not a torch.nn.Module. {remedy}")
    return module


def _numbers(name: str, values: Numbers | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UsageError(f"--{name} needs finite numbers, one for each channel.")
    return numbers
