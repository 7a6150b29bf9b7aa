"""A small segmentation problem with exact masks: MNIST digits pasted on CIFAR-10 photos, and a network for it."""

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn

from benchmarks import material
from nncov.io.files import write_bytes

SIDE = 48
DIGITS = 4
CLASSES = ("background", "zero", "one", "two", "three")


def scenes(split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images with one digit from 0 to 3 each, and their masks. `split` is "train" or "test"."""
    rng = np.random.default_rng(split == "test")
    digits, labels = material.mnist("train" if split == "train" else "t10k")
    rows = np.flatnonzero(labels < DIGITS)
    photos = torch.from_numpy(material.cifar("train-0" if split == "train" else "test")[0][:count])
    images = F.interpolate(photos.permute(0, 3, 1, 2).float(), SIDE, mode="bilinear").permute(0, 2, 3, 1).numpy() * 0.7
    masks = np.zeros((count, SIDE, SIDE), np.uint8)
    for image, mask, row in zip(images, masks, np.resize(rows, count), strict=True):
        top, left = rng.integers(SIDE - 27, size=2)
        window = np.s_[top : top + 28, left : left + 28]
        ink = digits[row, ..., None] / 255
        image[window] = image[window] * (1 - ink) + ink * rng.uniform(170, 255, 3)
        mask[window] = (ink[..., 0] > 0.5) * (labels[row] + 1)
    return images.round().astype(np.uint8), masks


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(nn.Module):
    """Finds edges at full size, and tells the digits apart at a quarter of it."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _block(3, 16)
        self.context = nn.Sequential(
            _block(16, 24, stride=2), _block(24, 32, stride=2), _block(32, 32, dilation=2), _block(32, 16, dilation=2)
        )
        self.mix = _block(16, 16)
        self.head = nn.Conv2d(16, len(CLASSES), 1)

    def forward(self, images: Tensor) -> Tensor:
        edges = self.stem(images)
        context = F.interpolate(self.context(edges), edges.shape[2:], mode="bilinear")
        return self.head(self.mix(edges + context))


def segmenter() -> nn.Module:
    """Return the network, which is trained once from a fixed seed."""
    torch.manual_seed(0)
    return _load_or_train(Segmenter(), "segmenter", len(CLASSES), 8000, epochs=2)


def ink_finder() -> nn.Module:
    """Return a network that only tells digits from the background. It has no strides, so it is shift-equivariant."""
    torch.manual_seed(0)
    network = nn.Sequential(_block(3, 8), _block(8, 8, dilation=2), nn.Conv2d(8, 2, 1))
    return _load_or_train(network, "ink-finder", 2, 3200, epochs=1)


def _load_or_train(network: nn.Module, name: str, classes: int, count: int, epochs: int) -> nn.Module:
    weights = material.CACHE / f"{name}.safetensors"
    if not weights.exists():
        images, masks = map(torch.from_numpy, scenes("train", count))
        _train(network.to(memory_format=torch.channels_last), images, masks.clamp(max=classes - 1), epochs)
        write_bytes(weights, save({key: values.contiguous() for key, values in network.state_dict().items()}))
    network.load_state_dict(load_file(weights))
    return network.eval()


def _train(network: nn.Module, images: Tensor, masks: Tensor, epochs: int) -> None:
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=epochs * len(images) // 16)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(16):
            optimiser.zero_grad()
            F.cross_entropy(network(images[rows].permute(0, 3, 1, 2) / 255), masks[rows].long()).backward()
            optimiser.step()
            schedule.step()
