"""Find the part of an image that a model's resizing keeps, so that a mask can be cut to the same part."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from nncov.errors import NncovError, option

Window = tuple[slice, slice]

# Interpolation bends a ramp near the edges, so this share at each end is left out of the fit.
_EDGE = 0.1
# An edge this near to the frame, as a share of the side, is taken to be the frame.
_SNAP = 0.004


def find_crop_window(resize: Callable[[Image.Image], Image.Image], height: int, width: int, mode: str) -> Window:
    """Return the rows and columns of an image of this size that are still in view after `resize`.

    Resizing is any function, so it is measured on images that brighten evenly from one edge to the other.
    """
    across = np.broadcast_to(_ramp(width), (height, width))
    down = np.broadcast_to(_ramp(height)[:, None], (height, width))
    columns, rows = (
        np.asarray(resize(Image.fromarray(ramp.copy()).convert(mode)).convert("L")) for ramp in (across, down)
    )
    return _fit_span(rows[:, rows.shape[1] // 2], height), _fit_span(columns[len(columns) // 2], width)


def _ramp(length: int) -> np.ndarray:
    return ((np.arange(length) + 0.5) * (255 / length)).round().astype(np.uint8)


def _fit_span(levels: np.ndarray, length: int) -> slice:
    """Return the stretch of an axis of `length` pixels that a line of the resized ramp shows."""
    positions = (np.arange(len(levels)) + 0.5) / len(levels)
    inner = (positions > _EDGE) & (positions < 1 - _EDGE)
    slope, start = np.polyfit(positions[inner], levels[inner] / 255, 1)
    stop = start + slope
    is_straight = np.abs(start + slope * positions[inner] - levels[inner] / 255).max() < 0.02 + 0.5 / length
    if not is_straight or start < -5 * _SNAP or stop > 1 + 5 * _SNAP:
        raise NncovError(
            "The model's preprocessing pads images, so its output cannot be aligned with the masks. "
            f"Give the model's size with {option('image_size')}, or pass images and masks that are padded alike."
        )
    return slice(0 if start < _SNAP else round(start * length), length if stop > 1 - _SNAP else round(stop * length))
