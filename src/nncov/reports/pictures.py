"""Stored inputs as pictures for a page."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

LOSSLESS_SIDE, LARGEST_SIDE = 64, 160


def as_pixels(x: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """One input as float (height, width, 1 or 3) in [0, 1], by the settings of its findings folder."""
    low, high = (0, 255) if x.dtype == np.uint8 else settings["bounds"] or (0, 1)
    values = np.atleast_3d(np.moveaxis(x, 0, -1) if settings["colour_axis"] == "first" else x).astype(np.float32)
    shown: np.ndarray = (values[..., : 3 if values.shape[2] >= 3 else 1] - low) / (high - low)
    return shown.clip(0, 1)


def data_uri(pixels: np.ndarray) -> str:
    """Small pictures stay exact, because compression would hide the very changes that are to be seen."""
    values = (pixels * 255).round().astype(np.uint8)
    image, file = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), io.BytesIO()
    kind = "png" if max(image.size) <= LOSSLESS_SIDE else "jpeg"
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    image.save(file, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
