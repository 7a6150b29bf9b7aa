"""Draws a mask over its image, with a legend."""

import colorsys
from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nncov.tasks.mask_labels import IGNORED
from nncov.tasks.score_maps import resample_mask

SIDE = 240
LEGEND_CLASSES = 6
_LINE_HEIGHT = 22
_OPACITY = 140
_STRIPE = (200, 200, 200, 255)
# Steps of the golden angle keep the hues of neighbouring classes far apart.
_HUE_STEP = 0.381966


def draw_mask(image: Image.Image, mask: np.ndarray | None, name_of: Callable[[int], str]) -> Image.Image:
    """Return the image with a colour over each class but the background, and stripes over the ignored pixels."""
    width, height = (max(1, round(side * SIDE / max(image.size))) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    if mask is None:
        return image
    areas = np.bincount(mask.ravel() - IGNORED)[1:]
    largest_first = np.argsort(-areas)[: np.count_nonzero(areas)].tolist()
    shown = [index for index in largest_first if name_of(index).lower() not in ("0", "background")]
    # The last two entries are for the stripes and the gaps between them.
    palette = np.zeros((len(areas) + 2, 4), np.uint8)
    for index in shown:
        palette[index] = (*_colour(index), _OPACITY)
    palette[-2] = _STRIPE
    mask = resample_mask(mask, (height, width))
    if mask.min() == IGNORED:
        mask = mask - ((mask == IGNORED) & (np.add.outer(np.arange(height), np.arange(width)) % 8 < 2))
    overlay = Image.fromarray(palette.take(mask, axis=0))
    image.paste(overlay, mask=overlay)
    picture = Image.new("RGB", (max(width, SIDE // 2), height + _LINE_HEIGHT * len(shown[:LEGEND_CLASSES])), "white")
    picture.paste(image)
    pen = ImageDraw.Draw(picture)
    for line, index in enumerate(shown[:LEGEND_CLASSES]):
        top = height + line * _LINE_HEIGHT
        pen.rectangle((3, top + 5, 16, top + 18), _colour(index))
        pen.text((22, top + 1), " ".join(name_of(index).split()), "black", _font())
    return picture


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(17)


def _colour(index: int) -> tuple[int, ...]:
    return tuple(
        round(255 * level) for level in colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.9, 1 - index // 8 % 2 * 0.3)
    )
