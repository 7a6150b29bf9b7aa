"""The LeNets of LeCun et al. 1998, with ReLU and max pooling, as the testing literature uses them."""

import itertools

import torch.nn.functional as F
from torch import Tensor, nn

# The channels of the two convolutions, and the hidden units.
PLANS = {1: ((4, 12), ()), 4: ((4, 16), (120,)), 5: ((6, 16), (120, 84))}


class LeNet(nn.Module):
    """For pictures of 28 or 32 pixels a side. The other layers keep their proportion to `width`."""

    def __init__(self, version: int = 5, classes: int = 10, width: int | None = None, channels: int = 1) -> None:
        super().__init__()
        factor = 1 if width is None else width / PLANS[version][0][0]
        (first, second), hidden = ([round(factor * size) for size in sizes] for sizes in PLANS[version])
        self.conv1 = nn.Conv2d(channels, first, 5)
        self.conv2 = nn.Conv2d(first, second, 5)
        sizes = [second * 5 * 5, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(before, after) for before, after in itertools.pairwise(sizes))
        self.linear = nn.Linear(sizes[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (2, 2, 2, 2)) if x.shape[-1] == 28 else x
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2).flatten(1)
        for layer in self.hidden:
            x = F.relu(layer(x))
        logits: Tensor = self.linear(x)
        return logits
