"""Draws a mask over its image, with a legend."""

import colorsys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nncov.tasks.mask_labels import IGNORED
from nncov.tasks.score_maps import resample_mask

SIDE = 240
LEGEND_CLASSES = 6
_LINE_HEIGHT = 22
_OPACITY = 0.55
# Steps of the golden angle keep the hues of neighbouring classes far apart.
_HUE_STEP = 0.381966


def draw_mask(image: Image.Image, mask: np.ndarray | None, name_of: Callable[[int], str]) -> Image.Image:
    """Return the image with a colour over each class but the background, and stripes over the ignored pixels."""
    width, height = (max(1, round(side * SIDE / max(image.size))) for side in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    if mask is None:
        return Image.fromarray(pixels.astype(np.uint8))
    mask = resample_mask(mask, (height, width))
    indices, areas = np.unique(mask[mask != IGNORED], return_counts=True)
    shown = [
        index for index in indices[np.argsort(-areas)].tolist() if name_of(index).lower() not in ("0", "background")
    ]
    for index in shown:
        pixels[mask == index] += _OPACITY * (_colour(index) - pixels[mask == index])
    stripes = np.add.outer(np.arange(height), np.arange(width)) % 8 < 2
    pixels[stripes & (mask == IGNORED)] = 200
    picture = Image.new("RGB", (max(width, SIDE // 2), height + _LINE_HEIGHT * len(shown[:LEGEND_CLASSES])), "white")
    picture.paste(Image.fromarray(pixels.astype(np.uint8)))
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(17)
    for line, index in enumerate(shown[:LEGEND_CLASSES]):
        top = height + line * _LINE_HEIGHT
        pen.rectangle((3, top + 5, 16, top + 18), _colour(index))
        pen.text((22, top + 1), " ".join(name_of(index).split()), "black", font)
    return picture


def _colour(index: int) -> tuple[int, ...]:
    return tuple(
        round(255 * level) for level in colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.9, 1 - index // 8 % 2 * 0.3)
    )
