"""A small model with a known weakness, and data in which it shows."""

import numpy as np
import torch
from torch import nn

SIDE = 16


def sides_classifier():
    """Says class 1 if an image's right half is brighter than its left by 0.12. A darkened image is always class 0."""
    torch.manual_seed(0)
    first, second = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
    hidden, output = nn.Linear(6 * SIDE**2, 8), nn.Linear(8, 2)
    with torch.no_grad():
        for layer in (first, second, hidden):
            layer.weight[0] = 0
            layer.bias[0] = 0
        first.weight[0, 0, 1, 1] = second.weight[0, 0, 1, 1] = 1
        hidden.weight[0, : SIDE**2] = torch.where(torch.arange(SIDE**2) % SIDE < SIDE // 2, -2.0, 2.0) / SIDE**2
        output.weight.zero_()
        output.weight[1, 0] = 100
        output.bias.copy_(torch.tensor([12.0, 0.0]))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), hidden, output).eval()


def sides(count, seed, dark=0):
    """Images whose halves differ by 0.3, and their labels. The first `dark` have a fifth of the light."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    is_right = np.arange(SIDE) >= SIDE // 2
    images = random.uniform(0.1, 0.6, (count, SIDE, SIDE)) + 0.3 * (is_right == labels[:, None, None])
    images[:dark] /= 5
    return (images * 255).round().astype(np.uint8), labels
