"""A class-conditional generator of 32x32 pictures, trained as the decoder of a variational autoencoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT, SIDE = 32, 32


class Generator(nn.Module):
    """Takes standard normal vectors of 32, and classes."""

    def __init__(self, classes: int = 10, width: int = 16, channels: int = 3) -> None:
        super().__init__()
        self.classes, self.width, self.channels = classes, width, channels
        self.linear = nn.Linear(LATENT + classes, 4 * width * 16)
        self.up1 = nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1)
        self.up2 = nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
        self.up3 = nn.ConvTranspose2d(width, channels, 4, 2, 1)

    @staticmethod
    def shown_by(shapes: dict[str, torch.Size]) -> dict[str, int]:
        found = dict(zip(("width", "channels"), shapes.get("up3.weight", ()), strict=False))
        return found | ({"classes": shapes["linear.weight"][-1] - LATENT} if "linear.weight" in shapes else {})

    def forward(self, z: Tensor, y: Tensor) -> Tensor:
        x = self.linear(torch.cat([z, F.one_hot(y, self.classes).to(z)], dim=1)).relu().view(len(z), -1, 4, 4)
        pictures: Tensor = self.up3(self.up2(self.up1(x).relu()).relu()).sigmoid()
        return pictures


class Autoencoder(nn.Module):
    """Gives the loss of a generator on pictures in [0, 1]. Only the generator's weights are kept."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator, sizes = generator, [generator.channels, *(generator.width * 2**stage for stage in range(3))]
        steps = [part for at in range(3) for part in (nn.Conv2d(sizes[at], sizes[at + 1], 4, 2, 1), nn.ReLU())]
        self.encoder = nn.Sequential(*steps, nn.Flatten(), nn.Linear(sizes[-1] * 16, 2 * LATENT))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = F.interpolate(x, SIDE, mode="bilinear", antialias=True)
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        made = self.generator(mean + torch.randn_like(mean) * (log_variance / 2).exp(), y)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        loss: Tensor = (5 * (made - x).square().sum() + divergence) / len(x)
        return loss
