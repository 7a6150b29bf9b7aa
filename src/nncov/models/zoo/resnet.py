"""The ImageNet residual networks of He et al., with a stem for small pictures."""

from torch import nn

from nncov.models.zoo.parts import Network, Residual, unit

# Blocks in each stage. From 50 layers on they are bottlenecks.
PLANS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class ResNet(Network):
    def __init__(self, depth: int = 18, classes: int = 10, width: int = 64, channels: int = 3) -> None:
        body, before = [], width
        for stage, count in enumerate(PLANS[depth]):
            inner = width * 2**stage
            after = inner if depth < 50 else 4 * inner
            for at in range(count):
                stride = 2 if stage and not at else 1
                if depth < 50:
                    branch = [unit(before, inner, 3, stride), unit(inner, after, 3, then=nn.Identity)]
                else:
                    branch = [
                        unit(before, inner, 1),
                        unit(inner, inner, 3, stride),
                        unit(inner, after, 1, then=nn.Identity),
                    ]
                # Each block starts near the identity, which lets the deep ones learn in few steps.
                nn.init.constant_(branch[-1].get_parameter("1.weight"), 0.1)
                shortcut = nn.Identity() if before == after else unit(before, after, 1, stride, then=nn.Identity)
                body.append(Residual(nn.Sequential(*branch), shortcut, nn.ReLU))
                before = after
        super().__init__(channels, width, body, before, classes)
