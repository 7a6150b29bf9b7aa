"""Defines the small network of `nncov demo`."""

import torch.nn.functional as F
from torch import Tensor, nn


class DigitsNet(nn.Module):
    """Classifies 8x8 grey digits with two convolutions and two linear layers."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.hidden = nn.Linear(32 * 4 * 4, 32)
        self.linear = nn.Linear(32, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        logits: Tensor = self.linear(F.relu(self.hidden(x.flatten(1))))
        return logits
