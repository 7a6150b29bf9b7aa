"""What the networks with batch norm share."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor, nn


def unit(
    before: int, after: int, size: int, stride: int = 1, groups: int = 1, then: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), then())


def halving() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module, then: type[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut, self.then = branch, shortcut, then()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.then(self.branch(x) + self.shortcut(x))
        return output


class Network(nn.Module):
    """A 3x3 stem that suits small pictures, a body, the mean over positions, and one linear layer."""

    def __init__(self, channels: int, width: int, body: Iterable[nn.Module], features: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.body = nn.Sequential(*body)
        self.linear = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.body(F.relu(self.bn1(self.conv1(x)))).mean((2, 3)))
        return logits
