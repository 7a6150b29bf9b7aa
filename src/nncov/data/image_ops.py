"""Filters and comparisons for pictures: float (inputs, colours, height, width) in [0, 1]."""

import io
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

ChannelAxis = Literal["first", "last", "none"]

WINDOW = 7
MAX_JPEG_SIDE = 65_500


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """The structural similarity (Wang et al. 2004) of each pair.

    As scikit-image's default: flat windows of 7 pixels, and sample variances. A smaller picture gets the largest
    odd window that fits.
    """
    size = min(WINDOW, (min(first.shape[2:]) - 1) | 1)
    unbiased = size**2 / max(1, size**2 - 1)

    def local(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, (size, 1), 1), (1, size), 1)

    a, b = first.cpu().double(), second.cpu().double()
    mean_a, mean_b = local(a), local(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = unbiased * (local(a * b) - product), unbiased * (local(a * a + b * b) - squares)
    c1, c2 = 0.01**2, 0.03**2
    similarity: Tensor = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean((1, 2, 3))


def apply_kernels(images: Tensor, kernels: Tensor) -> Tensor:
    """Each picture convolved along both axes with its own row of `kernels`, which has an odd length."""
    count, colours, reach = *images.shape[:2], kernels.shape[1] // 2
    weights = (kernels / kernels.sum(1, keepdim=True)).repeat_interleave(colours, dim=0)
    planes = F.pad(images, (reach,) * 4, mode="replicate").flatten(0, 1)[None]
    for shape in ((-1, 1), (1, -1)):
        planes = F.conv2d(planes, weights.view(count * colours, 1, *shape), groups=count * colours)
    return planes.view_as(images)


def gaussian_kernels(sigma: Tensor, largest: float) -> Tensor:
    """The width follows `largest`, so that a picture's result does not depend on the rest of its batch."""
    reach = math.ceil(3 * largest)
    return torch.exp(-((torch.arange(-reach, reach + 1) / sigma.view(-1, 1).clamp(min=1e-3)) ** 2) / 2)


def jpeg_round_trip(images: Tensor, qualities: Sequence[int], full_colour: bool = True) -> Tensor:
    """Each picture saved by Pillow at its quality, and read again. Pillow's default is not `full_colour`."""
    count, colours, height, width = images.shape
    if colours not in (1, 3):
        planes = images.reshape(-1, 1, height, width)
        return jpeg_round_trip(planes, np.repeat(qualities, colours).tolist()).view_as(images)
    # With full colour the blocks of 8 pixels are independent, so pictures of one quality can share a file.
    padded = F.pad(images, (0, 0, 0, -height % 8), mode="replicate") if full_colour and height % 8 else images
    pixels = (padded * 255).round_().to(torch.uint8).movedim(1, -1).contiguous().cpu().numpy()
    at_once = max(1, MAX_JPEG_SIDE // pixels.shape[1]) if full_colour else 1
    for quality in set(qualities):
        alike = [row for row in range(count) if qualities[row] == quality]
        for rows in (alike[start : start + at_once] for start in range(0, len(alike), at_once)):
            strip, file = pixels[rows].reshape(-1, width, colours), io.BytesIO()
            image = Image.fromarray(strip if colours == 3 else strip[..., 0])
            image.save(file, "JPEG", quality=quality, subsampling=0 if full_colour else -1)
            pixels[rows] = np.asarray(Image.open(file, formats=["JPEG"])).reshape(len(rows), *pixels.shape[1:])
    return torch.from_numpy(pixels[:, :height]).movedim(-1, 1).contiguous() / 255


def to_channels_first(x: Tensor, axis: ChannelAxis | None) -> Tensor:
    """From the layout of the data. Inputs that are not pictures stay as they are."""
    return x[:, None] if axis == "none" else x.movedim(-1, 1) if axis == "last" else x


def from_channels_first(x: Tensor, axis: ChannelAxis | None) -> Tensor:
    return x[:, 0] if axis == "none" else x.movedim(1, -1) if axis == "last" else x
