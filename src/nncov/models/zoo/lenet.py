"""Defines the LeNets of LeCun et al. 1998, with ReLU and max pooling, as the testing literature uses them."""

import itertools

import torch.nn.functional as F
from torch import Tensor, nn

LENET_SIZES = {1: ((4, 12), ()), 4: ((4, 16), (120,)), 5: ((6, 16), (120, 84))}
"""For each version, the channels of the two convolutions, and the units of the hidden layers."""


class LeNet(nn.Module):
    """Classifies images of 28 or 32 pixels a side. All layers keep their proportion to `width`."""

    def __init__(self, version: int = 5, classes: int = 10, width: int | None = None, channels: int = 1) -> None:
        super().__init__()
        convolution_sizes, hidden_sizes = LENET_SIZES[version]
        factor = 1 if width is None else width / convolution_sizes[0]
        first_channels, second_channels = (round(factor * size) for size in convolution_sizes)
        self.conv1 = nn.Conv2d(channels, first_channels, 5)
        self.conv2 = nn.Conv2d(first_channels, second_channels, 5)
        sizes = [second_channels * 5 * 5, *(round(factor * size) for size in hidden_sizes)]
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(sizes))
        self.linear = nn.Linear(sizes[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] == 28:
            x = F.pad(x, (2, 2, 2, 2))
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2).flatten(1)
        for layer in self.hidden:
            x = F.relu(layer(x))
        logits: Tensor = self.linear(x)
        return logits
