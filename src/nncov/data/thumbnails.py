"""Small pictures of inputs, as pixels and as JPEG files."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

THUMBNAIL_SIDE = 64
PER_STRIP = 512
_START_OF_SCAN, _RESTART, _END = b"\xff\xda", re.compile(rb"\xff[\xd0-\xd7]"), b"\xff\xd9"


def thumbnails_of(pictures: Tensor, bounds: tuple[float, float] | None) -> Tensor:
    """8-bit (inputs, height, width, colours), at most 64 pixels a side."""
    shrink = THUMBNAIL_SIDE / max(pictures.shape[2:])
    pixels = pictures.dtype == torch.uint8
    small = pictures.detach().cpu() if pixels else pictures.detach().float().cpu().nan_to_num(0, 0, 0)
    if shrink < 1:
        size = [max(1, round(side * shrink)) for side in pictures.shape[2:]]
        small = F.interpolate(small, size, mode="bilinear", antialias=True)
    if not pixels:
        # A picture outside the declared range was normalised, and is stretched back to be seen at all.
        low, high = bounds or (0.0, 1.0)
        least = small.amin((1, 2, 3), keepdim=True).clamp(max=low)
        most = small.amax((1, 2, 3), keepdim=True).clamp(min=high)
        small = ((small - least) * (255 / (most - least))).round().to(torch.uint8)
    return small.movedim(1, -1).clone(memory_format=torch.contiguous_format)


def jpegs(pictures: Sequence[np.ndarray | None]) -> list[bytes | None]:
    by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
    for at, picture in enumerate(pictures):
        if picture is not None:
            by_shape[picture.shape][at] = picture
    files: dict[int, bytes] = {}
    for alike in by_shape.values():
        pixels = list(alike.values())
        strips = (np.stack(pixels[start : start + PER_STRIP]) for start in range(0, len(pixels), PER_STRIP))
        files.update(zip(alike, (file for strip in strips for file in _cut_from_strip(strip)), strict=True))
    return [files.get(at) for at in range(len(pictures))]


def _cut_from_strip(pictures: np.ndarray) -> list[bytes]:
    """Setting up the encoder costs more than a thumbnail. So all go into one file, which restarts at each picture."""
    padded = np.pad(pictures, [(0, 0), (0, -pictures.shape[1] % 8), (0, 0), (0, 0)], mode="edge")
    _, scan = _parts(_jpeg(padded.reshape(-1, *padded.shape[2:]), restart_marker_rows=padded.shape[1] // 8))
    scans = _RESTART.split(scan)
    if len(scans) != len(pictures):  # Pillow writes restart markers from version 10.2 on.
        return [_jpeg(picture) for picture in pictures]
    header, _ = _parts(_jpeg(pictures[0]))
    return [header + scan + _END for scan in scans]


def _jpeg(pixels: np.ndarray, **options: int) -> bytes:
    file, image = io.BytesIO(), Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, "JPEG", quality=90, subsampling=0, **options)
    return file.getvalue()


def _parts(file: bytes) -> tuple[bytes, bytes]:
    """The header and the coded pixels."""
    at = file.index(_START_OF_SCAN) + 2
    at += int.from_bytes(file[at : at + 2], "big")
    return file[:at], file[at : -len(_END)]
