"""GoogLeNet (Szegedy et al.) with batch norm. The shallower ones keep the first of its nine blocks."""

import torch
from torch import Tensor, nn

from nncov.models.zoo.parts import Network, halving, unit

BLOCKS = {12: 4, 16: 6, 22: 9}
# At width 64: the channels of 1x1; before and of 3x3; before and of 5x5; after pooling.
_CHANNELS = [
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


class Inception(nn.Module):
    def __init__(self, before: int, one: int, to_three: int, three: int, to_five: int, five: int, pooled: int) -> None:
        super().__init__()
        self.one = unit(before, one, 1)
        self.three = nn.Sequential(unit(before, to_three, 1), unit(to_three, three, 3))
        self.five = nn.Sequential(unit(before, to_five, 1), unit(to_five, five, 5))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(before, pooled, 1))
        self.after = one + three + five + pooled

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], dim=1)


class GoogLeNet(Network):
    def __init__(self, depth: int = 22, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body: list[nn.Module] = [unit(width, width, 1), unit(width, 3 * width, 3), halving()]
        before = 3 * width
        for at, plan in enumerate(_CHANNELS[: BLOCKS[depth]]):
            block = Inception(before, *(max(1, size * width // 64) for size in plan))
            body += [halving(), block] if at in (2, 7) else [block]
            before = block.after
        super().__init__(channels, width, body, before, classes)
