"""Draws boxes on an image: those that are right in blue, errors in orange, and those that do not count in grey."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from nncov.tasks.drawings import MAX_IMAGE_SIDE

RIGHT = "#0072b2"
WRONG = "#d55e00"
IGNORED = "#8c8c8c"

_FONT_SIZE = 11
_MAX_TEXT = 32


class DrawnBox(NamedTuple):
    """This is a box in the pixels of its image, with its colour and the text at its corner."""

    corners: Sequence[float]
    colour: str
    text: str


def draw_boxes(image: Image.Image, boxes: Sequence[DrawnBox]) -> Image.Image:
    """Return a copy of an image at the size of a report's panel, with the boxes on it. Errors are drawn on top."""
    scale = MAX_IMAGE_SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(_FONT_SIZE)
    ordered = sorted(boxes, key=lambda box: (IGNORED, RIGHT, WRONG).index(box.colour))
    corners = [_scale_into(box.corners, scale, size) for box in ordered]
    for box, rectangle in zip(ordered, corners, strict=True):
        pen.rectangle(rectangle, outline=box.colour, width=1 if box.colour == IGNORED else 2)
    # A text that would cover an earlier one is left out, so errors get theirs first.
    taken: list[tuple[float, float, float, float]] = []
    for box, (left, top, _, _) in reversed(list(zip(ordered, corners, strict=True))):
        text = " ".join(box.text.split())[:_MAX_TEXT]
        width = pen.textlength(text, font) + 4
        x = max(0, min(left, size[0] - width))
        y = max(0, top - _FONT_SIZE - 2)
        place = (x, y, x + width, y + _FONT_SIZE + 2)
        if text and not any(_intersect(place, other) for other in taken):
            taken.append(place)
            pen.rectangle(place, fill=box.colour)
            pen.text((x + 2, y), text, fill="white", font=font)
    return canvas


def _scale_into(corners: Sequence[float], scale: float, size: tuple[int, int]) -> tuple[float, float, float, float]:
    left, top, right, bottom = (
        min(max(value * scale, 0), side - 1) for value, side in zip(corners, size * 2, strict=True)
    )
    return left, top, max(left, right), max(top, bottom)


def _intersect(first: Sequence[float], second: Sequence[float]) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]
