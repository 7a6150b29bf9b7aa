"""Decode a segmentation mask, from a file or from memory, into an array of class indices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor
from torch import Tensor

from nncov.data.formats.npy import read_npy
from nncov.data.images import open_image
from nncov.errors import NncovError, UsageError, option

WHITE = 255
# JPEG leaves nearly all pixels of a black-and-white picture within this many levels of black or white.
_JPEG_NOISE = 48
_JPEG_CLEAN_SHARE = 0.98


def open_mask(path: Path) -> Image.Image | np.ndarray:
    """Read an image or a .npy file, for `as_mask`."""
    return read_npy(path, "test").inputs.whole() if path.suffix.lower() == ".npy" else open_image(path)


def read_palette(label: Any) -> list[tuple[int, ...]]:
    """Return the colour of each index of a palette image. Any other label, or a palette of greys, has none."""
    if not isinstance(label, Image.Image) or label.mode != "P":
        return []
    palette = np.reshape(label.getpalette() or [], (-1, 3))
    return [] if (palette == palette[:, :1]).all() else list(map(tuple, palette.tolist()))


def as_mask(label: Any, origin: str, colours: Sequence[str] = ()) -> np.ndarray:
    """Convert a PIL image, a tensor or an array to a (height, width) array of integers.

    `colours` has the colour of each class, if the mask holds colours.
    """
    if isinstance(label, Image.Image):
        label = _read_pixels(label, origin, colours)
    elif isinstance(label, Tensor):
        label = (label.float() if label.is_floating_point() else label).detach().cpu()
    values = np.asarray(label)
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or not values.size:
        raise NncovError(f"{origin} is no mask. A mask has a class index for each pixel, in the shape (height, width).")
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**31).all() or (values != values.round()).any():
            raise NncovError(
                f"{origin} holds values that are not whole numbers, and a mask holds class indices. Resize masks with "
                "nearest-neighbour interpolation, and do not pass them through ToTensor, which divides by 255."
            )
        values = values.astype(np.int32)
    elif values.dtype.kind == "b":
        values = values.astype(np.uint8)
    return values if values.ndim == 2 else _merge_channels(values, origin, colours)


def _read_pixels(image: Image.Image, origin: str, colours: Sequence[str]) -> np.ndarray:
    """Return an image's values. Those of a palette image are its indices, unless the palette holds only greys."""
    if image.format in ("JPEG", "MPO"):
        return _threshold_jpeg(np.asarray(image.convert("L")), origin)
    if colours:
        return np.asarray(image.convert("RGB"))
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        # Programs that shrink PNG files turn grey levels into such a palette, and number its entries anew.
        if len(palette) and palette.any() and (palette == palette[:, :1]).all():
            return np.asarray(image.convert("RGBA"))[..., 0]
    if image.mode in ("LA", "RGBA"):
        values = np.asarray(image)[..., :-1]
        if (values == values[0, 0]).all() and np.ptp(np.asarray(image)[..., -1]):
            raise NncovError(f"{origin} differs only in transparency. Save the class indices as grey levels.")
        return np.asarray(image.convert("RGB"))
    return np.asarray(image)


def _threshold_jpeg(levels: np.ndarray, origin: str) -> np.ndarray:
    """Restore a black-and-white mask. Any other has lost its class indices to compression."""
    is_white = levels > WHITE // 2
    is_clean = (levels < _JPEG_NOISE) | (levels > WHITE - _JPEG_NOISE)
    if is_clean.mean() < _JPEG_CLEAN_SHARE or (levels.any() and not is_white.any()):
        raise NncovError(f"{origin} is a JPEG file, whose compression changes class indices. Save the masks as PNG.")
    return is_white.astype(np.uint8) * np.uint8(WHITE)


def _merge_channels(values: np.ndarray, origin: str, colours: Sequence[str]) -> np.ndarray:
    """Make class indices of a mask with one channel, with colours, or with a plane of 0 and 1 for each class."""
    if values.shape[0] == 1:
        return np.asarray(values[0])
    if values.shape[2] == 1:
        return values[..., 0]
    axis = 0 if values.shape[0] < values.shape[2] else 2
    planes = np.moveaxis(values, axis, 0)
    if len(planes) == 3 and colours:
        return _look_up_colours(planes, origin, colours)
    if len(planes) == 3 and (planes == planes[0]).all():
        return np.asarray(planes[0])
    if planes.min() >= 0 and (planes.sum(0) == 1).all():
        return np.asarray(planes.argmax(0).astype(np.int32))
    if len(planes) == 3 and planes.max() > 1:
        raise NncovError(
            f"{origin} holds colours, and not class indices. List the colour of each class, in the model's order, "
            f"as in {option('mask_colours', 'black,#800000,#008000')}."
        )
    raise NncovError(
        f"{origin} has the shape {values.shape}, and does not give each pixel one class. "
        "Give a class index for each pixel, in the shape (height, width)."
    )


def _look_up_colours(planes: np.ndarray, origin: str, colours: Sequence[str]) -> np.ndarray:
    """Replace each colour with its position in `colours`."""
    known = np.array([_parse_colour(colour) for colour in colours])
    if len(set(known.tolist())) < len(known):
        raise UsageError(f"{option('mask_colours')} lists a colour twice. Give each class its own.")
    red, green, blue = planes.astype(np.int32)
    packed = red << 16 | green << 8 | blue
    order = known.argsort().astype(np.int32)
    indices: np.ndarray = order[np.searchsorted(known[order], packed).clip(max=len(known) - 1)]
    unknown = packed[known[indices] != packed]
    if unknown.size:
        raise NncovError(
            f"{origin} has the colour #{unknown[0]:06x}, which {option('mask_colours')} does not list. "
            "Add it, or save the masks without smoothing their edges."
        )
    return indices


def _parse_colour(colour: str) -> int:
    for spelling in (colour.strip(), f"#{colour.strip()}"):
        try:
            red, green, blue = ImageColor.getrgb(spelling)[:3]
        except ValueError:
            continue
        return red << 16 | green << 8 | blue
    raise UsageError(f"{option('mask_colours')} takes colours such as red or #800000, not '{colour}'.")
