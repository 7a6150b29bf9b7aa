"""Decode image files with Pillow. Several threads may do so at once."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from nncov.errors import NncovError, ResultWarning, describe_error, option
from nncov.results import Assumption

_SUFFIXES = ".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif .hif"
EXTENSIONS = frozenset(_SUFFIXES.split())
MAX_PIXELS = 2**27
# Pillow picks a decoder by content. Some decoders that are not listed here start outside programs.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
# The brightest 8-bit level of 14-bit data in a 16-bit file. That of 12-bit data is 16.
_DARK_LEVEL = 64


class UnreadableImage(NncovError):
    """An image file cannot be decoded."""


class PixelScaleLog:
    """This notes how the images with a wide range were scaled by default, so that a result can say so."""

    def __init__(self) -> None:
        self._whites: set[float] = set()
        self._greatest_levels: set[int] = set()  # Threads may add to a set at once.

    def add(self, image: Image.Image, pixels: np.ndarray) -> None:
        """Note an image and the 8-bit pixels that were made of it."""
        if has_wide_range(image):
            self._whites.add(default_pixel_range(image)[1])
            self._greatest_levels.add(int(pixels[..., 0].max()))

    def assumptions(self, name: str) -> list[Assumption]:
        """Return the default scales that were used on the data called `name`."""
        return [
            Assumption(
                "scaling", f"In the images of {name} with over 8 bits, 0 is black and {white} white.", "pixel_range"
            )
            for white in sorted(self._whites)
        ]

    def warnings(self, name: str) -> list[ResultWarning]:
        """Warn if the images use so little of their range that the model sees nearly black."""
        if not self._greatest_levels or max(self._greatest_levels) > _DARK_LEVEL:
            return []
        message = (
            f"The images of {name} with over 8 bits use only the darkest part of the range from 0 to "
            f"{max(self._whites)}. Give the values of black and white with {option('pixel_range')}."
        )
        return [ResultWarning("images-nearly-black", message)]


def is_image_name(name: str) -> bool:
    """Tell whether a file name has the suffix of an image."""
    return PurePosixPath(name).suffix.lower() in EXTENSIONS


def open_image(path: Path, data: bytes | None = None) -> Image.Image:
    """Decode an image, and turn it upright as its EXIF data says. With the file's `data`, `path` only names it."""
    Image.init()
    file = path if data is None else io.BytesIO(data)
    try:
        with Image.open(file, formats=[name for name in _DECODERS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            # After turning the pixels Pillow rewrites the EXIF data, and fails on the odd tags of some cameras.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return image
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise UnreadableImage(
            f"Cannot read the image {path}: {_describe_failure(path, data, error)}, "
            f"or pass {option('skip_unreadable', True)}."
        ) from error


def _describe_failure(path: Path, data: bytes | None, error: Exception) -> str:
    """Say why an image could not be decoded, and what to do about it."""
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS:,} pixels. Scale it down"
    if not isinstance(error, UnidentifiedImageError):
        return f"{describe_error(error)}. Replace it"
    with path.open("rb") if data is None else io.BytesIO(data) as file:
        brand = file.read(12)[4:]
    if brand.startswith(_HEIC_BRANDS):
        return "it is HEIC, which Pillow does not decode. Export it as JPEG"
    if brand.startswith(b"ftypavi") and "AVIF" not in Image.OPEN:
        return "it is AVIF, which this Pillow does not decode. Upgrade Pillow"
    return "not a known image format. Replace it"


def is_greyscale(image: Image.Image) -> bool:
    """Tell whether an image has one channel of grey. A palette may hold any colours."""
    return Image.getmodebase(image.mode) == "L" and not image.mode.startswith("P")


def has_wide_range(image: Image.Image) -> bool:
    """Tell whether an image holds 16-bit or 32-bit integers, or floats."""
    return image.mode.startswith(("I", "F"))


def default_pixel_range(image: Image.Image) -> tuple[float, float]:
    """Return the values that stand for black and white in an image with a wide range, unless the user gives them."""
    return (0, 1) if image.mode == "F" else (0, 65535)


def _scale_to_8_bits(image: Image.Image, pixel_range: tuple[float, float] | None) -> Image.Image:
    """Map a wide range to 8 bits, where Pillow would clip at 255.

    The scale never depends on the image's content, so that a brighter image stays brighter.
    """
    values = np.asarray(image)
    is_unsigned_tiff = isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1
    if image.mode == "I" and is_unsigned_tiff:
        values = values.view(np.uint32)  # Pillow reads these as signed.
    name = getattr(image, "filename", "") or "An image"
    least = float(values.min())
    greatest = float(values.max())
    if np.isnan(least):
        raise NncovError(f"{name} has pixels that are NaN. Replace them with numbers.")
    black, white = pixel_range or default_pixel_range(image)
    half_level = (white - black) / 255 / 2
    if pixel_range is None and (least < black - half_level or greatest > white + half_level):
        raise NncovError(
            f"The values of {name} range from {least:g} to {greatest:g}, and would be clipped to {black} to {white}. "
            f"Give the values of black and white with {option('pixel_range')}, or give the images as an array."
        )
    levels = (values.astype(np.result_type(values, np.float32)) - black) * (255 / (white - black))
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def to_pixels(
    image: Image.Image,
    channels: int,
    resize: Callable[[Image.Image], Image.Image] | None,
    pixel_range: tuple[float, float] | None = None,
) -> np.ndarray:
    """Convert an image to uint8 (height, width, channels). Transparency is dropped, as in training pipelines.

    `pixel_range` gives black and white for an image with a wide range.
    """
    if has_wide_range(image):
        image = _scale_to_8_bits(image, pixel_range)
    elif image.mode == "P":
        image = image.convert("RGBA")
    mode = {1: "L", 4: "RGBA"}.get(channels, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image if resize is None else resize(image)))
