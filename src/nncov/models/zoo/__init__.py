"""Builds the reference networks that `zoo:NAME` stands for. They come without weights; `nncov train` makes those.

In every network, `width` is the number of channels in the first layer. In an image classifier that layer is
`conv1` and the last is `linear`, so that the sizes can be read from a weights file.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from nncov.config.specs import split_spec
from nncov.errors import NncovError, ResultWarning, UsageError, option, suggest_choice
from nncov.models.model import Model
from nncov.models.weights import WeightsFile, find_weight, head_size
from nncov.models.zoo.cifar_resnet import CifarResNet
from nncov.models.zoo.convnets import GOOGLENET_BLOCKS, RESNET_STAGES, VGG_STAGES, GoogLeNet, MobileNetV2, ResNet, Vgg
from nncov.models.zoo.digits import DigitsNet
from nncov.models.zoo.generator import Generator
from nncov.models.zoo.lenet import LENET_SIZES, LeNet
from nncov.models.zoo.lstm import HashedWordEncoder, TextLstm

NetworkClass = Callable[..., nn.Module]

ZOO: dict[str, tuple[NetworkClass, tuple[int, ...]]] = {
    **{f"lenet{version}": (LeNet, (version,)) for version in LENET_SIZES},
    **{f"vgg{depth}": (Vgg, (depth,)) for depth in VGG_STAGES},
    **{f"resnet{depth}": (ResNet, (depth,)) for depth in RESNET_STAGES},
    **{f"cifar-resnet{depth}": (CifarResNet, (depth,)) for depth in (20, 32, 44, 56)},
    **{f"googlenet{depth}": (GoogLeNet, (depth,)) for depth in GOOGLENET_BLOCKS},
    "mobilenetv2": (MobileNetV2, ()),
    "digits-cnn": (DigitsNet, ()),
    "lstm": (TextLstm, ()),
    "generator": (Generator, ()),
}
"""For each name, the network's class and its positional arguments."""

_PARAMETER_LIMITS = {"classes": 100_000, "channels": 1024, "width": 512}


def load_zoo_model(spec: str, weights: WeightsFile | None) -> Model:
    """Build the network of a specification such as 'vgg11:width=16'. Sizes that it leaves out follow the weights."""
    name, stated_sizes = split_spec(spec)
    if name not in ZOO:
        raise NncovError(f"The zoo has no '{name}'. {suggest_choice(name, ZOO)}")
    network_class, arguments = ZOO[name]
    settable = [key for key in inspect.signature(network_class).parameters if key in _PARAMETER_LIMITS]
    sizes = {
        key: size
        for key, size in _infer_sizes(network_class, weights).items()
        if size and key in settable and size <= _PARAMETER_LIMITS[key]
    }
    for key, text in stated_sizes.items():
        if key not in settable:
            raise UsageError(f"zoo:{name} has no parameter '{key}'. {suggest_choice(key, settable)}")
        limit = _PARAMETER_LIMITS[key]
        if not (text.isdecimal() and 0 < int(text) <= limit):
            raise UsageError(f"zoo:{name}: {key} must be a whole number from 1 to {limit:,}, not '{text}'.")
        sizes[key] = int(text)

    model = Model(network_class(*arguments, **sizes), f"zoo:{spec}")
    if network_class is CifarResNet and sizes.get("channels", 3) == 3:
        # The public weights are for this size, on which a network with average pooling would not insist.
        model = replace(model, image_size=(32, 32))
    elif network_class is DigitsNet:
        model = replace(model, image_size=(8, 8))
    elif network_class is TextLstm:
        model = replace(model, encoder=HashedWordEncoder())
    if weights is None:
        message = f"zoo:{name} is untrained: give its weights with {option('weights')}."
        model = replace(model, warnings=(ResultWarning("model-untrained", message),))
    return model


def unset_parameters(spec: str) -> set[str]:
    """Return the parameters that a zoo network has and that its specification does not set."""
    name, stated_sizes = split_spec(spec)
    if name not in ZOO:
        return set()
    network_class, _ = ZOO[name]
    return inspect.signature(network_class).parameters.keys() - stated_sizes.keys()


def _infer_sizes(network_class: NetworkClass, weights: WeightsFile | None) -> dict[str, int | None]:
    """Read a network's sizes from the shapes of its weights."""
    if weights is None:
        return {}
    sizes = {"classes": head_size(weights, "linear")}
    if hasattr(network_class, "infer_sizes"):
        # These networks have no nested modules, so anything before a layer's name is a prefix.
        shapes = {".".join(key.split(".")[-2:]): tensor.shape for key, tensor in weights.tensors.items()}
        return dict(network_class.infer_sizes(shapes))
    first_weight = find_weight(weights, "conv1")
    if first_weight is not None and first_weight.ndim == 4:
        sizes["width"] = first_weight.shape[0]
        sizes["channels"] = first_weight.shape[1]
    return sizes
