"""Outlines for a terminal. All text goes in as `Text`, so that a name is never read as markup."""

import io

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from nncov.errors import escape_control_characters
from nncov.reports.summary import Section, Summary

LOG_WIDTH = 120


def plain(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style=style)


def renderable(outline: Summary) -> RenderableType:
    """Without the warnings, which go to standard error."""
    parts: list[RenderableType] = [plain(outline.title, "bold"), plain(outline.subtitle)]
    for section in outline.filled:
        parts += ["", plain(section.heading, "bold")] if section.heading else [""]
        parts += [plain(line, "red" if line.startswith("FAILED") else "") for line in section.lines]
        parts += [_table(section)] if section.rows else []
    return Group(*parts)


def as_text(outline: Summary) -> str:
    file = io.StringIO()
    Console(file=file, width=LOG_WIDTH, color_system=None).print(renderable(outline))
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().splitlines())


def _table(section: Section) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column, title in enumerate(section.titles):
        table.add_column(plain(title), justify="right" if column in section.numeric else "left", overflow="fold")
    for row in section.rows:
        table.add_row(*map(plain, row))
    return table
