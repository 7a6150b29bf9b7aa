"""Shows summaries in a terminal. All text is given to rich as `Text`, so that a name is never read as markup."""

import io

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from nncov.errors import escape_control_characters
from nncov.reports.summary import Section, Summary

LOG_WIDTH = 120


def literal_text(text: str, style: str = "") -> Text:
    """Wrap text so that neither rich nor the terminal interprets any of it."""
    return Text(escape_control_characters(text), style=style)


def render_summary(summary: Summary) -> RenderableType:
    """Lay out a summary for a rich console. Its warnings are left out, because they go to standard error."""
    parts: list[RenderableType] = [literal_text(summary.title, "bold"), literal_text(summary.subtitle)]
    for section in summary.nonempty_sections:
        parts.append("")
        if section.heading:
            parts.append(literal_text(section.heading, "bold"))
        for position, line in enumerate(section.lines):
            parts.append(literal_text(line, "red" if position in section.failed_lines else ""))
        if section.rows:
            parts.append(_build_table(section))
    return Group(*parts)


def as_text(summary: Summary) -> str:
    """Return what a terminal would show of a summary, without colours, for a log."""
    file = io.StringIO()
    Console(file=file, width=LOG_WIDTH, color_system=None).print(render_summary(summary))
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().splitlines())


def _build_table(section: Section) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column, title in enumerate(section.titles):
        table.add_column(literal_text(title), justify="right" if column in section.numeric else "left", overflow="fold")
    for row in section.rows:
        table.add_row(*map(literal_text, row))
    return table
