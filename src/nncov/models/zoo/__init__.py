"""Reference networks. They come without weights; `nncov train` makes those."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from nncov.config.specs import split_spec
from nncov.errors import NncovError, UsageError, suggest_choice
from nncov.models.model import Model
from nncov.models.weights import Weights, head_size, weight_of
from nncov.models.zoo import googlenet, lenet, resnet, vgg
from nncov.models.zoo.cifar_resnet import CifarResNet
from nncov.models.zoo.digits import DigitsNet
from nncov.models.zoo.generator import Generator
from nncov.models.zoo.lstm import HashedWords, TextLstm
from nncov.models.zoo.mobilenet import MobileNetV2

_FAMILIES: dict[str, tuple[Callable[..., nn.Module], list[int]]] = {
    "lenet": (lenet.LeNet, list(lenet.PLANS)),
    "vgg": (vgg.Vgg, list(vgg.PLANS)),
    "resnet": (resnet.ResNet, list(resnet.PLANS)),
    "cifar-resnet": (CifarResNet, [20, 32, 44, 56]),
    "googlenet": (googlenet.GoogLeNet, list(googlenet.BLOCKS)),
}
# `width` is the channels of the first layer. In an image classifier that is `conv1`, and the last is `linear`.
ZOO: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...]]] = {
    **{f"{family}{depth}": (build, (depth,)) for family, (build, depths) in _FAMILIES.items() for depth in depths},
    "mobilenetv2": (MobileNetV2, ()),
    "digits-cnn": (DigitsNet, ()),
    "lstm": (TextLstm, ()),
    "generator": (Generator, ()),
}
_LIMITS = {"classes": 100_000, "channels": 1024, "width": 512}


def zoo_model(spec: str, weights: Weights | None) -> Model:
    """`spec` is such as 'vgg11:width=16'. What it leaves out follows the weights."""
    name, texts = split_spec(spec)
    if name not in ZOO:
        raise NncovError(f"The zoo has no '{name}'. {suggest_choice(name, ZOO)}")
    build, depth = ZOO[name]
    known = [key for key in inspect.signature(build).parameters if key in _LIMITS]
    params = _shown_by(build, weights or {}, known)
    for key, text in texts.items():
        if key not in known:
            raise UsageError(f"zoo:{name} has no parameter '{key}'. {suggest_choice(key, known)}")
        if not (text.isdecimal() and 0 < int(text) <= _LIMITS[key]):
            raise UsageError(f"zoo:{name}: {key} must be a whole number from 1 to {_LIMITS[key]:,}, not '{text}'.")
        params[key] = int(text)
    module = build(*depth, **params)
    # The public weights are for one size, on which a network with average pooling would not insist.
    side = 32 if name.startswith("cifar") and params.get("channels", 3) == 3 else 8 if name == "digits-cnn" else None
    warnings = () if weights else (f"zoo:{name} is untrained: give its weights with --weights.",)
    model = Model(module, f"zoo:{spec}", image_size=(side, side) if side else None, warnings=warnings)
    return replace(model, encoder=HashedWords()) if name == "lstm" else model


def _shown_by(build: Any, weights: Weights, known: list[str]) -> dict[str, int]:
    first = weight_of(weights, "conv1")
    found = {"classes": head_size(weights, "linear")}
    if first is not None and first.ndim == 4:
        found |= {"width": first.shape[0], "channels": first.shape[1]}
    if hasattr(build, "shown_by"):
        found = build.shown_by({key: value.shape for key, value in weights.items() if hasattr(value, "shape")})
    return {key: value for key, value in found.items() if value and key in known and value <= _LIMITS[key]}


def open_parameters(spec: str) -> set[str]:
    """Those that the network has and `spec` does not set."""
    name, texts = split_spec(spec)
    return inspect.signature(ZOO[name][0]).parameters.keys() - texts.keys() if name in ZOO else set()
