"""Turns the SVG that matplotlib writes into a compact file with tooltips, and into panels for an HTML page."""

import copy
import re
from collections.abc import Mapping
from typing import NamedTuple
from xml.etree import ElementTree

from nncov.errors import escape_control_characters

TEXT_COLOUR = "#1b2430"
MUTED_COLOUR = "#566273"
GRID_COLOUR = "#d9dfe7"
SERIES_COLOURS = ("#1f66c1", "#b36b00", "#1a7f43", "#c62f2f", "#9c6ade", MUTED_COLOUR)

# The variable of page.css that replaces each colour in a page, so that charts follow the light or dark scheme.
_PAGE_VARIABLES = {
    **{colour: f"var(--series-{number})" for number, colour in enumerate(SERIES_COLOURS)},
    TEXT_COLOUR: "var(--text)",
    MUTED_COLOUR: "var(--muted)",
    GRID_COLOUR: "var(--rule)",
}
_COLOUR = re.compile(r"#[0-9a-f]{6}")
_EXCESS_DIGITS = re.compile(r"(?<=\.\d\d)\d+")
_FONT_FAMILY = re.compile(r"font-family:[^;]*;? ?")
_CLASSES = ("line", "band")


class Box(NamedTuple):
    """A rectangle, measured from the top left corner of a figure."""

    x: float
    y: float
    width: float
    height: float


class SvgDocument:
    """A figure's SVG, parsed.

    Args:
        svg: What matplotlib wrote.
        tooltips: The text to show over a group, by the group's id.
    """

    def __init__(self, svg: bytes, tooltips: Mapping[str, str]) -> None:
        self._root = ElementTree.fromstring(svg)
        for element in self._root.iter():
            _compact_element(element)
        for metadata in self._root.findall("metadata"):
            self._root.remove(metadata)
        self._charts: dict[str, ElementTree.Element] = {}
        for group in list(self._root.iter("g")):
            # matplotlib numbers the groups of every figure alike, and a page must not hold an id twice.
            group_id = group.attrib.pop("id", "")
            if group_id in tooltips:
                group.insert(0, _title_element(tooltips[group_id]))
            elif group_id in _CLASSES:
                group.set("class", group_id)
            elif group_id.startswith("chart-"):
                self._charts[group_id] = group

    def to_file_text(self, title: str) -> str:
        """Return the whole figure, on its white background, as the text of an SVG file."""
        attributes = {
            "xmlns": "http://www.w3.org/2000/svg",
            "viewBox": self._root.attrib["viewBox"],
            "width": self._root.attrib["width"].removesuffix("pt"),
            "height": self._root.attrib["height"].removesuffix("pt"),
            "role": "img",
            "font-family": "sans-serif",
        }
        root = ElementTree.Element("svg", attributes)
        root.extend([_title_element(title), *self._root])
        return ElementTree.tostring(root, encoding="unicode") + "\n"

    def extract_panel(self, chart_id: str, box: Box, title: str) -> str:
        """Return one chart as an `<svg>` element in the colours of the page.

        A marker is defined in the first chart that uses it, so a page must hold all the panels of a figure.
        """
        chart = copy.deepcopy(self._charts[chart_id])
        for element in chart.iter():
            if "style" in element.attrib:
                element.set("style", _COLOUR.sub(_to_page_colour, element.attrib["style"]))
        attributes = {
            "viewBox": " ".join(f"{side:g}" for side in box),
            "width": f"{box.width:g}",
            "role": "img",
            "aria-label": escape_control_characters(title),
        }
        root = ElementTree.Element("svg", attributes)
        root.append(chart)
        return ElementTree.tostring(root, encoding="unicode")


def _to_page_colour(match: re.Match[str]) -> str:
    return _PAGE_VARIABLES.get(match[0], match[0])


def _title_element(text: str) -> ElementTree.Element:
    title = ElementTree.Element("title")
    title.text = escape_control_characters(text)
    return title


def _compact_element(element: ElementTree.Element) -> None:
    """Drop the namespaces, which HTML does not read, and whatever takes up bytes without changing the drawing."""
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag not in ("text", "style"):
        element.text = None
    attributes = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    for name in attributes.keys() & {"d", "x", "y", "transform"}:
        attributes[name] = " ".join(_EXCESS_DIGITS.sub("", attributes[name]).split())
    if attributes.get("transform", "").startswith("rotate(-0 "):
        del attributes["transform"]
    if element.tag == "text":
        attributes["style"] = _FONT_FAMILY.sub("", attributes["style"])
    element.attrib = attributes
