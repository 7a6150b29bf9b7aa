"""Image models so simple that their failures can be worked out by hand."""

import numpy as np
import torch
from torch import nn


def brightness_classifier(*edges, side=12):
    """Its class is the number of `edges` that the picture's mean is above."""
    layer = nn.Linear(side * side, len(edges) + 1)
    layer.weight.data = torch.arange(len(edges) + 1.0)[:, None].expand(-1, side * side) * (50 / side**2)
    layer.bias.data = -50 * torch.tensor([0, *edges]).cumsum(0)
    return nn.Sequential(nn.Flatten(), layer)


def textured(*means, side=12):
    """8-bit grey pictures with exactly these means, which are whole levels."""
    pattern = np.where(np.add.outer(np.arange(side) // 3, np.arange(side) // 3) % 2, 40, -40)
    return np.stack([pattern + mean for mean in means]).astype(np.uint8)
