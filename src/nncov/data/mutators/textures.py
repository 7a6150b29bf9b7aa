"""Makes the random fields, coordinates and kernels that camera and weather conditions are built from.

Each image's field depends only on its own draws, so a mutant comes out alike in any batch.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_PATTERNS = 2**18


def random_field(draws: Tensor, shape: Sequence[int], normal: bool = False) -> Tensor:
    """Return independent values of this shape for each row of draws: uniform in [0, 1), or standard normal."""
    size = math.prod(shape)
    starts = ((draws[:, 2].double() + draws[:, 3] / 10_000) * _PATTERNS).long()
    # Taking a stretch of one long sequence is far faster than seeding a generator for each image.
    sequence = _random_sequence(2 ** (size + _PATTERNS).bit_length(), normal)
    return sequence.unfold(0, size, 1).index_select(0, starts).view(-1, *shape)


@lru_cache(maxsize=4)
def _random_sequence(length: int, normal: bool) -> Tensor:
    """Return a fixed sequence. A longer one starts with the same values."""
    generator = np.random.default_rng(1)
    draw = generator.standard_normal if normal else generator.random
    return torch.from_numpy(draw(length, np.float32))


def smooth_field(draws: Tensor, size: Sequence[int], cells: int) -> Tensor:
    """Return (inputs, 1, height, width) values from 0 to 1 that vary over about `cells` patches to a side."""
    coarse = random_field(draws, (1, cells, cells))
    return F.interpolate(coarse, tuple(size), mode="bicubic", align_corners=True).clamp_(0, 1)


def coordinates(size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each pixel's x as a row and its y as a column. Both run from -1 to 1 between the image's edges."""
    y, x = ((2 * torch.arange(length) + 1) / length - 1 for length in size)
    return x, y[:, None]


def per_image(values: Tensor) -> Tensor:
    """Shape one value for each image so that it broadcasts over a batch."""
    return values.reshape(-1, 1, 1, 1)


def line_kernels(length: Tensor, angle: Tensor, longest: float) -> Tensor:
    """Return (inputs, 1, side, side) lines through the centre, one pixel wide, with values up to 1.

    The side follows `longest`, so that it does not depend on the batch. The angle is in radians from the x axis.
    """
    x, y = _kernel_offsets(math.ceil(longest / 2))
    cos, sin = per_image(angle.cos()), per_image(angle.sin())
    along = (x * cos + y * sin).abs()
    across = (y * cos - x * sin).abs()
    return (per_image(length) / 2 + 0.5 - along).clamp(0, 1) * (1 - across).clamp(min=0)


def disc_kernels(radius: Tensor, largest: float) -> Tensor:
    """Return (inputs, 1, side, side) discs with soft edges. A radius of 0 gives a single pixel."""
    x, y = _kernel_offsets(math.ceil(largest))
    return (per_image(radius) + 1 - torch.hypot(x, y)).clamp(0, 1)


def _kernel_offsets(radius: int) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(-radius, radius + 1.0)
    return offsets, offsets[:, None]


def convolve_each(images: Tensor, kernels: Tensor, padding: str = "replicate") -> Tensor:
    """Convolve all channels of each image with its own (1, side, side) kernel."""
    count, channels = images.shape[:2]
    planes = F.pad(images, (kernels.shape[-1] // 2,) * 4, mode=padding).flatten(0, 1)[None]
    weights = kernels.repeat_interleave(channels, dim=0)
    return F.conv2d(planes, weights, groups=count * channels).view(images.shape)
