"""Decode image files with Pillow. Several threads may do so at once."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nncov.errors import NncovError, describe_error, option

_SUFFIXES = ".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif .hif"
EXTENSIONS = frozenset(_SUFFIXES.split())
MAX_PIXELS = 2**27
# Pillow picks a decoder by content. Some decoders that are not listed here start outside programs.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")


class UnreadableImage(NncovError):
    """An image file cannot be decoded."""


def is_image_name(name: str) -> bool:
    """Tell whether a file name has the suffix of an image."""
    return PurePosixPath(name).suffix.lower() in EXTENSIONS


def open_image(path: Path) -> Image.Image:
    """Decode an image, and turn it upright as its EXIF data says."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _DECODERS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            # After turning the pixels Pillow rewrites the EXIF data, and fails on the odd tags of some cameras.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return image
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise UnreadableImage(
            f"Cannot read the image {path}: {_describe_failure(path, error)}, "
            f"or pass {option('skip_unreadable', True)}."
        ) from error


def _describe_failure(path: Path, error: Exception) -> str:
    """Say why an image could not be decoded, and what to do about it."""
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS:,} pixels. Scale it down"
    if not isinstance(error, UnidentifiedImageError):
        return f"{describe_error(error)}. Replace it"
    with path.open("rb") as file:
        brand = file.read(12)[4:]
    if brand.startswith(_HEIC_BRANDS):
        return "it is HEIC, which Pillow does not decode. Export it as JPEG"
    if brand.startswith(b"ftypavi") and "AVIF" not in Image.OPEN:
        return "it is AVIF, which this Pillow does not decode. Upgrade Pillow"
    return "not a known image format. Replace it"


def is_greyscale(image: Image.Image) -> bool:
    """Tell whether an image has one channel of grey. A palette may hold any colours."""
    return Image.getmodebase(image.mode) == "L" and not image.mode.startswith("P")


def to_pixels(image: Image.Image, channels: int, resize: Callable[[Image.Image], Image.Image] | None) -> np.ndarray:
    """Convert an image to uint8 (height, width, channels). Transparency is dropped, as in training pipelines."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255, where they have to be scaled.
        image = Image.fromarray(((np.asarray(image, np.int32).clip(0, 65535) + 128) // 257).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    mode = {1: "L", 4: "RGBA"}.get(channels, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image if resize is None else resize(image)))
