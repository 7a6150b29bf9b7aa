"""Reference networks. They come without weights."""

from collections.abc import Callable
from functools import partial

from torch import nn

from nncov.errors import NncovError, suggest
from nncov.models.model import Model
from nncov.models.weights import Weights, head_size
from nncov.models.zoo.cifar_resnet import CifarResNet
from nncov.models.zoo.digits import DigitsNet
from nncov.models.zoo.lenet import LeNet

# Each entry takes the number of classes, and names its image size. Every output layer is called `linear`.
ZOO: dict[str, tuple[Callable[[int], nn.Module], int]] = {
    **{f"cifar-resnet{depth}": (partial(CifarResNet, depth), 32) for depth in (20, 32, 44, 56)},
    "digits-cnn": (DigitsNet, 8),
    "lenet5": (partial(LeNet, 5), 28),
}


def zoo_model(name: str, weights: Weights | None) -> Model:
    if name not in ZOO:
        raise NncovError(f"The zoo has no '{name}'. {suggest(name, ZOO)}")
    build, side = ZOO[name]
    warnings = () if weights else (f"zoo:{name} is untrained: give its weights with --weights.",)
    module = build(head_size(weights or {}, "linear") or 10)
    return Model(module, f"zoo:{name}", image_size=(side, side), warnings=warnings)
