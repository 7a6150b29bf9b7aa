"""Defines a class-conditional generator of 32x32 images, trained as the decoder of a variational autoencoder."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT_SIZE = 32
"""The length of the generator's noise vectors."""

_IMAGE_SIDE = 32
_RECONSTRUCTION_WEIGHT = 5


class Generator(nn.Module):
    """Turns standard normal vectors and class indices into images in [0, 1]."""

    def __init__(self, classes: int = 10, width: int = 16, channels: int = 3) -> None:
        super().__init__()
        self.classes = classes
        self.width = width
        self.channels = channels
        self.linear = nn.Linear(LATENT_SIZE + classes, 4 * width * 16)
        self.up1 = nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1)
        self.up2 = nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
        self.up3 = nn.ConvTranspose2d(width, channels, 4, 2, 1)

    @staticmethod
    def infer_sizes(shapes: dict[str, torch.Size]) -> dict[str, int]:
        """Return the constructor arguments that the shapes of saved weights imply."""
        sizes = dict(zip(("width", "channels"), shapes.get("up3.weight", ()), strict=False))
        if "linear.weight" in shapes:
            sizes["classes"] = shapes["linear.weight"][-1] - LATENT_SIZE
        return sizes

    def forward(self, z: Tensor, y: Tensor) -> Tensor:
        conditioned = torch.cat([z, F.one_hot(y, self.classes).to(z)], dim=1)
        x = self.linear(conditioned).relu().view(len(z), -1, 4, 4)
        images: Tensor = self.up3(self.up2(self.up1(x).relu()).relu()).sigmoid()
        return images


class Autoencoder(nn.Module):
    """Returns a generator's training loss on images in [0, 1]. Only the generator's weights are saved."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.generator = generator
        sizes = [generator.channels, generator.width, 2 * generator.width, 4 * generator.width]
        self.encoder = nn.Sequential()
        for in_channels, out_channels in itertools.pairwise(sizes):
            self.encoder.extend([nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.ReLU()])
        self.encoder.extend([nn.Flatten(), nn.Linear(sizes[-1] * 4 * 4, 2 * LATENT_SIZE)])

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = F.interpolate(x, _IMAGE_SIDE, mode="bilinear", antialias=True)
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        reconstruction = self.generator(mean + torch.randn_like(mean) * (log_variance / 2).exp(), y)
        kl_divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        loss: Tensor = (_RECONSTRUCTION_WEIGHT * (reconstruction - x).square().sum() + kl_divergence) / len(x)
        return loss
