"""Shrink input images to thumbnails for reports, and encode them as JPEG files."""

import io
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

THUMBNAIL_SIDE = 64
JPEG_QUALITY = 90


def make_thumbnails(images: Tensor, bounds: tuple[float, float] | None) -> Tensor:
    """Shrink channels-first images to uint8 (inputs, height, width, channels), at most 64 pixels a side."""
    shrink = THUMBNAIL_SIDE / max(images.shape[2:])
    is_8_bit = images.dtype == torch.uint8
    small = images.detach().cpu() if is_8_bit else images.detach().float().cpu().nan_to_num(0, 0, 0)
    if shrink < 1:
        size = [max(1, round(side * shrink)) for side in images.shape[2:]]
        small = F.interpolate(small, size, mode="bilinear", antialias=True)
    if not is_8_bit:
        # An image outside the declared range was normalised, and is stretched back to be seen at all.
        low, high = bounds or (0.0, 1.0)
        least = small.amin((1, 2, 3), keepdim=True).clamp(max=low)
        most = small.amax((1, 2, 3), keepdim=True).clamp(min=high)
        small = ((small - least) * (255 / (most - least))).round().to(torch.uint8)
    return small.movedim(1, -1).clone(memory_format=torch.contiguous_format)


def encode_jpegs(thumbnails: Sequence[np.ndarray | None]) -> list[bytes | None]:
    """Encode each thumbnail as a JPEG file. An input without a thumbnail gives None."""
    return [None if pixels is None else _encode_jpeg(pixels) for pixels in thumbnails]


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return file.getvalue()
