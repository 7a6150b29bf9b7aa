"""MobileNetV2 (Sandler et al.), with two strides fewer for small pictures."""

from torch import nn

from nncov.models.zoo.parts import Network, Residual, unit

# At width 32: each stage's expansion, channels, blocks and stride.
_STAGES = [(1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


class MobileNetV2(Network):
    def __init__(self, classes: int = 10, width: int = 32, channels: int = 3) -> None:
        body: list[nn.Module] = []
        before = width
        for expansion, size, count, stride in _STAGES:
            after = max(1, size * width // 32)
            for at in range(count):
                inner = before * expansion
                branch = nn.Sequential(
                    *([unit(before, inner, 1, then=nn.ReLU6)] if expansion > 1 else []),
                    unit(inner, inner, 3, 1 if at else stride, groups=inner, then=nn.ReLU6),
                    unit(inner, after, 1, then=nn.Identity),
                )
                body.append(Residual(branch, nn.Identity(), nn.Identity) if at else branch)
                before = after
        super().__init__(channels, width, [*body, unit(before, 40 * width, 1, then=nn.ReLU6)], 40 * width, classes)
