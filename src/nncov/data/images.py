"""Decodes image files."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nncov.errors import NncovError, cause

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif"
EXTENSIONS = frozenset(_SUFFIXES.split())
MAX_PIXELS = 2**27
# Pillow picks a decoder by content. Some of the others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")


class UnreadableImage(NncovError):
    pass


def open_image(path: Path) -> Image.Image:
    """Decoded, and turned upright as its EXIF data says."""
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
                return ImageOps.exif_transpose(image)
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        reason = "not a known image format" if isinstance(error, UnidentifiedImageError) else cause(error)
        raise UnreadableImage(
            f"Cannot read the image {path}: {reason}. Replace it, or pass --skip-unreadable."
        ) from error


def is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and not image.mode.startswith("P")


def to_pixels(image: Image.Image, colours: int, resize: Callable[[Image.Image], Image.Image] | None) -> np.ndarray:
    """8-bit (height, width, colours). Transparency is dropped, as training pipelines drop it."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255, where they have to be scaled.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert({1: "L", 4: "RGBA"}.get(colours, "RGB"))
    return np.atleast_3d(np.asarray(image if resize is None else resize(image)))
