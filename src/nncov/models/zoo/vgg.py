"""VGG (Simonyan and Zisserman) with batch norm. Its three linear layers are as wide as the last convolution."""

from torch import nn

from nncov.models.zoo.parts import Network, halving, unit

# Convolutions in each of the five stages.
PLANS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class Vgg(Network):
    def __init__(self, depth: int = 11, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body: list[nn.Module] = []
        before = width
        for stage, count in enumerate(PLANS[depth]):
            after = width * min(8, 2**stage)
            body += [unit(after if at else before, after, 3) for at in range(count - (stage == 0))]
            body.append(halving())
            before = after
        # On the one position that is left of a small picture, a 1x1 convolution is a linear layer.
        super().__init__(channels, width, [*body, unit(before, before, 1), unit(before, before, 1)], before, classes)
