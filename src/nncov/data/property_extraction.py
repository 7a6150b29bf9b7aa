"""Compute the plain properties and the signature of each input of a batch.

The arithmetic is NumPy's, one input at a time along the first axis, so that no value depends on the rest of the batch.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from nncov.data.audio_properties import compute_audio_properties
from nncov.data.batch import Batch
from nncov.data.chats import full_text
from nncov.data.properties import SIGNATURE_SIDE, InputProperties, format_cell, make_column
from nncov.data.records import Records

MAX_TABLE_COLUMNS = 64
MAX_CELL_LENGTH = 40

_MIN_IMAGE_SIDE = 3
_CHUNK_PIXELS = 2**16  # Intermediate arrays of this size stay in the processor's cache.
_JPEG_BLOCK = 8
_TINY = 1e-6
_NEGATION = re.compile(r"\b(no|not|never|none|nobody|nothing|neither|nor|nowhere|without|cannot)\b|n['\u2019]t\b")
_SEPARATORS = re.compile(r"[\W_]+")


def compute_properties(batch: Batch, images: Tensor | None, bounds: tuple[float, float] | None) -> InputProperties:
    """Compute the properties of a batch of any kind.

    Args:
        batch: The inputs, as they were read.
        images: The same inputs as grey or RGB images with the channels first, or None if they are no images.
        bounds: The values of black and white in images of floats, if they are not 0 and 1.

    Returns:
        At most 147 bytes for an image, 16 for a text, and 8 for a row of a table plus 4 for each column.
    """
    if batch.records is not None:
        if batch.records.is_text:
            return _compute_text_properties(batch.records)
        return _compute_table_properties(batch.records)
    if batch.sampling_rate:
        return compute_audio_properties(batch.clips(), batch.sampling_rate)
    if images is not None and min(images.shape[2:]) >= _MIN_IMAGE_SIDE:
        properties = compute_image_properties(images, bounds)
        if batch.image_sizes is None:
            return properties
        width, height = batch.image_sizes.T.astype(np.float32, order="C")
        return replace(properties, columns={**properties.columns, "width": width, "height": height})
    inputs = batch.inputs
    if isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point():
        values = inputs.detach().cpu().to_dense()[:, :MAX_TABLE_COLUMNS].float().numpy()
        columns = {f"column {position}": column.copy() for position, column in enumerate(values.T)}
        return InputProperties("table", len(batch), columns)
    return InputProperties("other", len(batch))


def compute_image_properties(images: Tensor, bounds: tuple[float, float] | None = None) -> InputProperties:
    """Compute the properties and signatures of grey or RGB images, of shape (inputs, channels, height, width)."""
    black, white = bounds or (0.0, 1.0)
    if images.dtype == torch.uint8:
        black, white = (0.0, 255.0)
    parts = []
    for chunk in images.detach().split(max(1, _CHUNK_PIXELS // (images.shape[2] * images.shape[3]))):
        values = chunk.cpu().float().nan_to_num(0, 0, 0).contiguous().numpy()
        with np.errstate(all="ignore"):
            pixels = (values - np.float32(black)) / np.float32(white - black)
            grey = pixels[:, 0]
            columns = {}
            if pixels.shape[1] == 3:
                red, green, blue = pixels.swapaxes(0, 1)
                grey = 0.299 * red + 0.587 * green + 0.114 * blue
                columns = _measure_saturation_and_tint(red, green, blue)
            columns = {name: column.astype(np.float16) for name, column in (_measure_grey(grey) | columns).items()}
            parts.append(InputProperties("image", len(chunk), columns, _compute_image_signatures(grey)))
    return InputProperties.join(parts)


def _measure_grey(grey: np.ndarray) -> dict[str, np.ndarray]:
    """Measure the tones and the detail of grey images, of shape (inputs, height, width)."""
    brightness = _mean(grey)
    steps_down = np.diff(grey, axis=1)
    steps_across = np.diff(grey, axis=2)
    bends_down = np.diff(steps_down, axis=1)
    bends_across = np.diff(steps_across, axis=2)
    step_energy = _mean(steps_down**2) + _mean(steps_across**2)
    bend_energy = _mean(bends_down**2) + _mean(bends_across**2)
    # This filter (Immerkaer 1996) cancels most of a scene. For Gaussian noise, its median size is 4.05 deviations.
    residuals = np.abs(np.diff(bends_down, n=2, axis=2)).reshape(len(grey), -1)
    middle = residuals.shape[1] // 2
    return {
        "brightness": brightness,
        "contrast": np.sqrt(_mean((grey - brightness[:, None, None]) ** 2)),
        # The ratio does not change with the contrast. It is 0 for a smooth ramp and 1 for a chessboard of pixels.
        "sharpness": np.sqrt(bend_energy / (4 * step_energy + _TINY**2)),
        "noise": np.partition(residuals, middle, axis=1)[:, middle] / 4.05,
        "flatness": _mean((steps_down[:, :, 1:] == 0) & (steps_across[:, 1:] == 0)),
        "blockiness": (_measure_block_edges(steps_down) + _measure_block_edges(steps_across.swapaxes(1, 2))) / 2,
    }


def _measure_block_edges(steps: np.ndarray) -> np.ndarray:
    """Compare the steps between rows at the edges of JPEG's blocks with all steps. Without blocks, the ratio is 1."""
    sizes = np.abs(steps)
    at_edges = sizes[:, _JPEG_BLOCK - 1 :: _JPEG_BLOCK]
    if not at_edges.size:
        return np.ones(len(steps))
    return np.asarray((_mean(at_edges) + _TINY) / (_mean(sizes) + _TINY))


def _measure_saturation_and_tint(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> dict[str, np.ndarray]:
    """Measure how colourful images are, and their tint from blue to orange and from purple to green."""
    highest = np.maximum(np.maximum(red, green), blue)
    lowest = np.minimum(np.minimum(red, green), blue)
    return {
        "saturation": _mean(highest - lowest) / (_mean(np.abs(highest)) + _TINY),
        "warmth": _mean(red - blue),
        "greenness": _mean(green - (red + blue) / 2),
    }


def _mean(images: np.ndarray) -> np.ndarray:
    return np.asarray(np.ascontiguousarray(images).reshape(len(images), -1).mean(axis=1))


def _compute_image_signatures(grey: np.ndarray) -> np.ndarray:
    """Keep only the lowest frequencies of each image, as a thumbnail with mean 0 that fills the range of int8."""
    thumbnails = _low_pass_filter(grey.shape[1]) @ grey @ _low_pass_filter(grey.shape[2]).T
    values = thumbnails.reshape(len(grey), -1)
    values -= values.mean(axis=1, keepdims=True)
    # The floor leaves a flat image at 0, where rounding errors would otherwise be blown up into a pattern.
    peaks = np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-3)
    return np.asarray(np.nan_to_num(values * (127 / peaks)).round().astype(np.int8))


@lru_cache(maxsize=16)
def _low_pass_filter(pixels: int) -> np.ndarray:
    """Return the matrix that samples the lowest terms of a line's Fourier series, starting at the image's edge."""
    highest = min(SIGNATURE_SIDE // 2, (pixels - 1) // 2)
    frequencies = np.arange(-highest, highest + 1)[:, None, None]
    offsets = np.arange(SIGNATURE_SIDE)[:, None] / SIGNATURE_SIDE - (np.arange(pixels) + 0.5) / pixels
    return np.asarray(np.cos(2 * np.pi * frequencies * offsets).sum(axis=0) / pixels, dtype=np.float32)


def _compute_text_properties(records: Records) -> InputProperties:
    texts = [" ".join(row) for row in records.rows]
    capitals = [sum(map(str.isupper, text)) / max(1, sum(map(str.isalpha, text))) for text in texts]
    columns: dict[str, np.ndarray] = {
        "length": np.array([len(text.split()) for text in texts], dtype=np.float32),
        "negation": np.array([_NEGATION.search(text.lower()) is not None for text in texts], dtype=np.float16),
        "capitals": np.array(capitals, dtype=np.float16),
    }
    signatures = _hash_rows((_normalise_text(full_text(text)) for text in row) for row in records.rows)
    return InputProperties("text", len(records), columns, signatures)


def _normalise_text(text: str) -> str:
    """Drop letter case, spacing and punctuation. Symbols, emoji and accents carry meaning, and stay."""
    folded = unicodedata.normalize("NFKC", text).casefold()

    def keep_meaningful(match: re.Match[str]) -> str:
        before = folded[match.start() - 1 : match.start()]
        after = folded[match.end() : match.end() + 1]
        if before.isdigit() and after.isdigit():  # 1.5 is not 15.
            return "".join(match[0].split()) or " "
        return "".join(character for character in match[0] if unicodedata.category(character)[0] in "SM")

    return _SEPARATORS.sub(keep_meaningful, folded) or folded


def _compute_table_properties(records: Records) -> InputProperties:
    columns = {}
    for position, name in enumerate(records.columns[:MAX_TABLE_COLUMNS]):
        cells = [_shorten_cell(cell) for cell in records.column(position)]
        columns[name] = make_column(cells, np.float32)
    order = sorted(range(len(records.columns)), key=records.columns.__getitem__)
    signatures = _hash_rows((_normalise_cell(row[position]) for position in order) for row in records.rows)
    return InputProperties("table", len(records), columns, signatures)


def _shorten_cell(cell: Any) -> Any:
    return str(cell)[:MAX_CELL_LENGTH] if isinstance(cell, str | list | dict) else cell


def _normalise_cell(cell: Any) -> str:
    """Write a cell without letter case, extra spaces, or the digits that another file format may have rounded."""
    return " ".join((format_cell(cell) or "").casefold().split())


def _hash_rows(rows: Iterable[Iterable[str]]) -> np.ndarray:
    encoded = ("\0".join(row).encode(errors="surrogatepass") for row in rows)
    return np.array([xxhash.xxh3_64_intdigest(row) for row in encoded], dtype=np.uint64)
