"""Filter and compare images, shrink them to thumbnails for reports, and encode them as JPEG.

Unless a function says otherwise, images are float (inputs, channels, height, width) in [0, 1].
"""

import io
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nncov.data.tensors import upload
from nncov.data.waveforms import PREVIEW_RATE, encode_mp3

ChannelAxis = Literal["first", "last", "none"]
"""Where the data has its channel axis. Greyscale images may have none."""

SSIM_WINDOW = 7
MAX_JPEG_SIDE = 65_500

THUMBNAIL_SIDE = 64
JPEG_QUALITY = 90


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the structural similarity (Wang et al. 2004) of each pair of images.

    It follows scikit-image's defaults: flat windows of 7 pixels, and sample variances. A smaller image gets the
    largest odd window that fits.
    """
    size = min(SSIM_WINDOW, (min(first.shape[2:]) - 1) | 1)
    unbiased = size**2 / max(1, size**2 - 1)

    def window_mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, (size, 1), 1), (1, size), 1)

    a = first.cpu().double()
    b = second.cpu().double()
    mean_a = window_mean(a)
    mean_b = window_mean(b)
    product = mean_a * mean_b
    squares = mean_a**2 + mean_b**2
    covariance = unbiased * (window_mean(a * b) - product)
    variances = unbiased * (window_mean(a * a + b * b) - squares)
    # The paper's constants keep the ratios finite in flat regions.
    c1 = 0.01**2
    c2 = 0.03**2
    similarity: Tensor = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean((1, 2, 3))


def apply_kernels(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each image along both axes with its own row of `kernels`, which has an odd length."""
    radius = kernels.shape[1] // 2
    weights = upload(kernels / kernels.sum(1, keepdim=True), images.device).T[..., None].unbind()
    padded = F.pad(images, (radius,) * 4, mode="replicate").contiguous()
    # This sums shifted copies, because a grouped convolution is compiled anew for each number of images. In a
    # flattened image, the next row is one width further on, and the next column one value.
    values = padded.flatten(1)
    for stride in (padded.shape[3], 1):
        shifted = values.unfold(1, values.shape[1] - 2 * radius * stride, stride).unbind(1)
        values = shifted[0] * weights[0]
        for neighbours, weight in zip(shifted[1:], weights[1:], strict=True):
            values.addcmul_(neighbours, weight)
    return values.as_strided(images.shape, (values.shape[1], padded[0, 0].numel(), padded.shape[3], 1)).contiguous()


def gaussian_kernels(sigma: Tensor, largest: float) -> Tensor:
    """Return a kernel for each `sigma`. Their length follows `largest`, so that it does not depend on the batch."""
    radius = math.ceil(3 * largest)
    return torch.exp(-((torch.arange(-radius, radius + 1) / sigma.view(-1, 1).clamp(min=1e-3)) ** 2) / 2)


def jpeg_round_trip(images: Tensor, qualities: Sequence[int], full_chroma: bool = True) -> Tensor:
    """Save each image as JPEG at its quality, and read it again. `full_chroma` turns chroma subsampling off."""
    channels, height, width = images.shape[1:]
    if channels not in (1, 3):
        planes = images.reshape(-1, 1, height, width)
        return jpeg_round_trip(planes, np.repeat(qualities, channels).tolist()).view_as(images)
    # With full chroma the blocks of 8 pixels are independent, so images of one quality can share a file.
    padded = F.pad(images, (0, 0, 0, -height % 8), mode="replicate") if full_chroma and height % 8 else images
    pixels = levels_to_bytes((padded * 255).round_(), "last").cpu().numpy()
    per_file = max(1, MAX_JPEG_SIDE // pixels.shape[1]) if full_chroma else 1
    for quality in set(qualities):
        same_quality = np.flatnonzero(np.equal(qualities, quality))
        for rows in (same_quality[start : start + per_file] for start in range(0, len(same_quality), per_file)):
            strip = pixels[rows].reshape(-1, width, channels)
            file = io.BytesIO()
            image = Image.fromarray(strip if channels == 3 else strip[..., 0])
            image.save(file, "JPEG", quality=quality, subsampling=0 if full_chroma else -1)
            pixels[rows] = np.asarray(Image.open(file, formats=["JPEG"])).reshape(len(rows), *pixels.shape[1:])
    decoded = upload(torch.from_numpy(pixels), images.device)[:, :height].movedim(-1, 1)
    return decoded.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def levels_to_bytes(levels: Tensor, axis: ChannelAxis) -> Tensor:
    """Convert channels-first images of whole numbers from 0 to 255 to uint8, with their channels at `axis`."""
    pixels = levels.new_empty(from_channels_first(levels, axis).shape, dtype=torch.uint8)
    # With channels innermost, one copy would work three values at a time.
    for target, source in zip(to_channels_first(pixels, axis).unbind(1), levels.unbind(1), strict=True):
        target.copy_(source)
    return pixels


def to_channels_first(x: Tensor, axis: ChannelAxis | None) -> Tensor:
    """Bring images from the data's layout to channels first. With `axis` None, the inputs are not images."""
    if axis == "none":
        return x[:, None]
    return x.movedim(-1, 1) if axis == "last" else x


def from_channels_first(x: Tensor, axis: ChannelAxis | None) -> Tensor:
    """Bring images from channels first back to the data's layout."""
    if axis == "none":
        return x[:, 0]
    return x.movedim(1, -1) if axis == "last" else x


def make_thumbnails(images: Tensor, bounds: tuple[float, float] | None, side: int = THUMBNAIL_SIDE) -> Tensor:
    """Shrink channels-first images to uint8 (inputs, height, width, channels), at most `side` pixels a side."""
    shrink = side / max(images.shape[2:])
    is_8_bit = images.dtype == torch.uint8
    small = images.detach().cpu() if is_8_bit else images.detach().float().cpu().nan_to_num(0, 0, 0)
    if shrink < 1:
        size = [max(1, round(length * shrink)) for length in images.shape[2:]]
        small = F.interpolate(small, size, mode="bilinear", antialias=True)
    if not is_8_bit:
        # An image outside the declared range was normalised, and is stretched back to be seen at all.
        low, high = bounds or (0.0, 1.0)
        least = small.amin((1, 2, 3), keepdim=True).clamp(max=low)
        most = small.amax((1, 2, 3), keepdim=True).clamp(min=high)
        small = ((small - least) * (255 / (most - least))).round().to(torch.uint8)
    return small.movedim(1, -1).clone(memory_format=torch.contiguous_format)


def encode_thumbnails(thumbnails: Sequence[np.ndarray | None]) -> list[bytes | None]:
    """Encode each thumbnail as a JPEG file, or as MP3 if it is a clip's preview. An input without one gives None."""
    return [None if pixels is None else _encode_thumbnail(pixels) for pixels in thumbnails]


def _encode_thumbnail(pixels: np.ndarray) -> bytes:
    if pixels.ndim == 1:
        return encode_mp3(pixels, PREVIEW_RATE)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return file.getvalue()
