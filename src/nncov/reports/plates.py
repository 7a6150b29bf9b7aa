"""Heat maps and interval plots, laid out as SVG marks. They keep a white ground, so that a colour means one thing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

INK, FAINT, RULE, BLANK = "#1b2430", "#566273", "#d9dfe7", "#eceff3"
SERIES = ("#1f66c1", "#b36b00", "#1a7f43", "#c62f2f", "#9c6ade", "#566273")
# Blue and orange, which stay apart under the common colour blindnesses.
_POSITIVE, _NEGATIVE = (66, 140, 220), (230, 140, 50)
MAX_LABEL = 28
MAX_WIDTH = 1300
_LETTER, _CELL, _ROW = 7, 46, 22


@dataclass(frozen=True)
class Mark:
    tag: str
    attributes: Mapping[str, Any]
    text: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Plate:
    title: str
    width: int
    height: int
    marks: Sequence[Mark]


@dataclass(frozen=True)
class Tile:
    value: float | None
    """From -1 to 1. It sets the colour."""
    text: str
    hint: str = ""
    strong: bool = False


Interval = Sequence[float | None]
"""A value, and the ends of its interval."""


def matrix(title: str, rows: Sequence[str], columns: Sequence[str], tiles: Mapping[tuple[str, str], Tile]) -> Plate:
    left, top = 14 + _extent(rows), 40 + round(0.72 * _extent(columns))
    marks = [_text(6, 18, title, bold=True, size=13)]
    for at, column in enumerate(columns):
        x = left + _CELL * at + _CELL // 2 - 4
        marks.append(_text(x, top - 6, _cut(column), transform=f"rotate(-45 {x} {top - 6})"))
    for line, row in enumerate(rows):
        y = top + _ROW * line
        marks.append(_text(left - 6, y + 15, _cut(row), "end"))
        for at, column in enumerate(columns):
            if (tile := tiles.get((row, column))) is not None:
                x = left + _CELL * at
                box = {"x": x, "y": y, "width": _CELL - 1, "height": _ROW - 1, "fill": _colour(tile.value)}
                label = _text(x + _CELL // 2, y + 15, tile.text, "middle", tile.strong, 11)
                marks += [Mark("rect", box, hint=tile.hint), replace(label, hint=tile.hint)]
    width = left + _CELL * len(columns) + max(8, round(0.72 * _extent(columns[-1:])) - 16)
    return Plate(title, max(width, 12 + 8 * len(title)), top + _ROW * len(rows) + 8, marks)


def intervals(
    title: str,
    rows: Sequence[str],
    series: Mapping[str, Mapping[str, Interval]],
    ticks: Sequence[float],
    spell: Callable[[float], str] = "{:g}".format,
) -> Plate:
    """A dot with whiskers for each row and series. What is undefined says so."""
    left, span, step = 14 + _extent(rows), 300, 8 + 9 * len(series)
    top = 30 + 16 * len(series) * (len(series) > 1)
    bottom = top + step * len(rows)

    def across(value: float) -> float:
        return round(left + span * min(1, max(0, (value - ticks[0]) / (ticks[-1] - ticks[0]))), 1)

    marks = [_text(6, 18, title, bold=True, size=13)]
    for tick in ticks:
        marks.append(_line(across(tick), top, across(tick), bottom, FAINT if tick == 0 else RULE, 1))
        marks.append(_text(across(tick), bottom + 14, spell(tick), "middle", size=11))
    marks += [_text(left - 6, top + step * at + step // 2 + 4, _cut(row), "end") for at, row in enumerate(rows)]
    for number, (name, own) in enumerate(series.items()):
        colour = SERIES[number % len(SERIES)]
        if len(series) > 1:
            marks += [_dot(left + 4, 32 + 16 * number, colour, ""), _text(left + 14, 36 + 16 * number, name, size=11)]
        for at, row in enumerate(rows):
            y, (value, low, high) = top + step * at + 8 + 9 * number, own.get(row, (None, None, None))
            if low is not None and high is not None:
                marks.append(_line(across(low), y, across(high), y, colour, 2))
            if value is not None:
                marks.append(_dot(across(value), y, colour, f"{row}, {name}: {spell(float(f'{value:.3g}'))}"))
            elif row in own:
                marks.append(_text(left + 4, y + 3, "undefined", size=9, colour=colour))
    return Plate(title, max(left + span + 24, 12 + 8 * len(title)), bottom + 22, marks)


def side_by_side(title: str, plates: Sequence[Plate]) -> Plate:
    """As one picture, in as many rows as it takes."""
    marks, x, y, width, height = list[Mark](), 0, 0, 0, 0
    for plate in plates:
        if x and x + plate.width > MAX_WIDTH:
            x, y = 0, height + 8
        for mark in plate.marks:
            moved = f"translate({x} {y}) {mark.attributes.get('transform', '')}".strip()
            marks.append(replace(mark, attributes={**mark.attributes, "transform": moved}) if x or y else mark)
        width, height = max(width, x + plate.width), max(height, y + plate.height)
        x += plate.width + 16
    return Plate(title, width, height, marks)


def _colour(value: float | None) -> str:
    if value is None:
        return BLANK
    return "#" + "".join(f"{round(255 - (255 - c) * abs(value)):02x}" for c in (_POSITIVE if value > 0 else _NEGATIVE))


def _cut(label: str) -> str:
    return label if len(label) <= MAX_LABEL else label[: MAX_LABEL - 1] + "…"


def _extent(labels: Sequence[str]) -> int:
    return _LETTER * max((len(_cut(label)) for label in labels), default=0)


def _text(
    x: float,
    y: float,
    text: str,
    anchor: str = "start",
    bold: bool = False,
    size: int = 12,
    colour: str = INK,
    **more: str,
) -> Mark:
    # As a style, or the page's rules for charts would win.
    style = f"fill:{colour};font-size:{size}px" + ";font-weight:700" * bold
    return Mark("text", {"x": x, "y": y, "text-anchor": anchor, "style": style, **more}, text)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int) -> Mark:
    return Mark("line", {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "stroke": colour, "stroke-width": width})


def _dot(x: float, y: float, colour: str, hint: str) -> Mark:
    return Mark("circle", {"cx": x, "cy": y, "r": 3.5, "style": f"fill:{colour}"}, hint=hint)
