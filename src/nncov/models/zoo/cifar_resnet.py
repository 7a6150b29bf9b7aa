"""Defines the residual networks for 32x32 images of He et al. 2016, with parameter-free shortcuts."""

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Adds two 3x3 convolutions to a shortcut. A block that adds channels also halves the height and width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, stride=2 if self.added_channels else 1, padding=1, bias=False
        )
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.added_channels:
            zeros_before = self.added_channels // 2
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, zeros_before, self.added_channels - zeros_before))
        return F.relu(residual + x)


class CifarResNet(nn.Module):
    """Runs three stages of n blocks each, so that `depth` is 6n + 2."""

    def __init__(self, depth: int = 20, classes: int = 10, width: int = 16, channels: int = 3) -> None:
        super().__init__()

        def build_stage(in_channels: int, out_channels: int) -> nn.Sequential:
            blocks = nn.Sequential()
            for _ in range((depth - 2) // 6):
                blocks.append(Block(in_channels, out_channels))
                in_channels = out_channels
            return blocks

        self.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = build_stage(width, width)
        self.layer2 = build_stage(width, 2 * width)
        self.layer3 = build_stage(2 * width, 4 * width)
        self.linear = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        logits: Tensor = self.linear(features.mean((2, 3)))
        return logits
