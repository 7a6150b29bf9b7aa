"""Defines VGG, ResNet, GoogLeNet and MobileNetV2, with batch norm and with a stem that suits small images.

Attribute names are the keys of saved weights, and the order in which layers are made decides the seeded weights.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
"""For each depth, the number of convolutions in each stage."""

RESNET_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
"""For each depth, the number of blocks in each stage."""

GOOGLENET_BLOCKS = {12: 4, 16: 6, 22: 9}
"""For each depth, how many of the nine Inception blocks are kept."""

# A row has the channels of an Inception block at width 64, in the order of that class's arguments.
_INCEPTION_CHANNELS = [
    (64, 96, 128, 16, 32, 32),
    (128, 128, 192, 32, 96, 64),
    (192, 96, 208, 16, 48, 64),
    (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64),
    (112, 144, 288, 32, 64, 64),
    (256, 160, 320, 32, 128, 128),
    (256, 160, 320, 32, 128, 128),
    (384, 192, 384, 48, 128, 128),
]

# A row has a stage's expansion, its channels at width 32, its number of blocks and its stride.
_MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def _conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Build a convolution that is followed by a batch norm and an activation."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation())


def _max_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


class Residual(nn.Module):
    """Adds a branch to a shortcut, and then applies an activation."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module, activation: type[nn.Module]) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut
        self.then = activation()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.then(self.branch(x) + self.shortcut(x))
        return output


class ConvNet(nn.Module):
    """Runs a 3x3 stem, a body that ends in `features` channels, the mean over positions, and one linear layer."""

    def __init__(self, channels: int, width: int, body: Iterable[nn.Module], features: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.body = nn.Sequential(*body)
        self.linear = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        feature_maps = self.body(F.relu(self.bn1(self.conv1(x))))
        logits: Tensor = self.linear(feature_maps.mean((2, 3)))
        return logits


class Vgg(ConvNet):
    """This is VGG (Simonyan and Zisserman 2015). Its hidden linear layers are as wide as the last convolution."""

    def __init__(self, depth: int = 11, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body: list[nn.Module] = []
        in_channels = width
        for stage, convolutions in enumerate(VGG_STAGES[depth]):
            if stage == 0:
                convolutions -= 1  # The stem is the first.
            out_channels = width * min(8, 2**stage)
            for _ in range(convolutions):
                body.append(_conv_block(in_channels, out_channels, 3))
                in_channels = out_channels
            body.append(_max_pool())
        # On the one position that is left of a small image, a 1x1 convolution is a linear layer.
        body.append(_conv_block(in_channels, in_channels, 1))
        body.append(_conv_block(in_channels, in_channels, 1))
        super().__init__(channels, width, body, in_channels, classes)


class ResNet(ConvNet):
    """This is the ImageNet residual network of He et al. 2016. From 50 layers on, its blocks are bottlenecks."""

    def __init__(self, depth: int = 18, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body = []
        has_bottlenecks = depth >= 50
        in_channels = width
        for stage, block_count in enumerate(RESNET_STAGES[depth]):
            hidden = width * 2**stage
            out_channels = 4 * hidden if has_bottlenecks else hidden
            for block in range(block_count):
                stride = 2 if stage > 0 and block == 0 else 1
                if has_bottlenecks:
                    branch = nn.Sequential(
                        _conv_block(in_channels, hidden, 1),
                        _conv_block(hidden, hidden, 3, stride),
                        _conv_block(hidden, out_channels, 1, activation=nn.Identity),
                    )
                else:
                    branch = nn.Sequential(
                        _conv_block(in_channels, hidden, 3, stride),
                        _conv_block(hidden, out_channels, 3, activation=nn.Identity),
                    )
                # A small last batch norm starts each block near the identity, so deep networks learn in few steps.
                nn.init.constant_(branch[-1].get_parameter("1.weight"), 0.1)
                shortcut: nn.Module = nn.Identity()
                if in_channels != out_channels:
                    shortcut = _conv_block(in_channels, out_channels, 1, stride, activation=nn.Identity)
                body.append(Residual(branch, shortcut, nn.ReLU))
                in_channels = out_channels
        super().__init__(channels, width, body, in_channels, classes)


class Inception(nn.Module):
    """Concatenates a 1x1, a 3x3, a 5x5 and a pooling branch."""

    def __init__(
        self, in_channels: int, out_1x1: int, in_3x3: int, out_3x3: int, in_5x5: int, out_5x5: int, out_pooled: int
    ) -> None:
        super().__init__()
        self.one = _conv_block(in_channels, out_1x1, 1)
        self.three = nn.Sequential(_conv_block(in_channels, in_3x3, 1), _conv_block(in_3x3, out_3x3, 3))
        self.five = nn.Sequential(_conv_block(in_channels, in_5x5, 1), _conv_block(in_5x5, out_5x5, 5))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv_block(in_channels, out_pooled, 1))
        self.out_channels = out_1x1 + out_3x3 + out_5x5 + out_pooled

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], dim=1)


class GoogLeNet(ConvNet):
    """This is GoogLeNet (Szegedy et al. 2015). The shallower versions keep only its first blocks."""

    def __init__(self, depth: int = 22, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body: list[nn.Module] = [_conv_block(width, width, 1), _conv_block(width, 3 * width, 3), _max_pool()]
        in_channels = 3 * width
        for index, sizes in enumerate(_INCEPTION_CHANNELS[: GOOGLENET_BLOCKS[depth]]):
            if index in (2, 7):  # These blocks start a new stage.
                body.append(_max_pool())
            block = Inception(in_channels, *(max(1, size * width // 64) for size in sizes))
            body.append(block)
            in_channels = block.out_channels
        super().__init__(channels, width, body, in_channels, classes)


class MobileNetV2(ConvNet):
    """This is MobileNetV2 (Sandler et al. 2018), with two strides fewer for small images."""

    def __init__(self, classes: int = 10, width: int = 32, channels: int = 3) -> None:
        body: list[nn.Module] = []
        in_channels = width
        for expansion, size, block_count, stride in _MOBILENET_STAGES:
            out_channels = max(1, size * width // 32)
            body.append(_inverted_bottleneck(in_channels, out_channels, expansion, stride))
            for _ in range(block_count - 1):
                branch = _inverted_bottleneck(out_channels, out_channels, expansion, stride=1)
                body.append(Residual(branch, nn.Identity(), nn.Identity))
            in_channels = out_channels
        features = 40 * width
        body.append(_conv_block(in_channels, features, 1, activation=nn.ReLU6))
        super().__init__(channels, width, body, features, classes)


def _inverted_bottleneck(in_channels: int, out_channels: int, expansion: int, stride: int) -> nn.Sequential:
    hidden = in_channels * expansion
    layers = nn.Sequential()
    if expansion > 1:
        layers.append(_conv_block(in_channels, hidden, 1, activation=nn.ReLU6))
    layers.append(_conv_block(hidden, hidden, 3, stride, groups=hidden, activation=nn.ReLU6))
    layers.append(_conv_block(hidden, out_channels, 1, activation=nn.Identity))
    return layers
