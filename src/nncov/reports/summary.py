"""Defines the summary, a short document of lines and tables, and writes it as Markdown for a pull request or a CI job.

terminal.py shows a summary in a terminal, and pages.py as HTML.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nncov.errors import escape_control_characters
from nncov.results import Assumption

MAX_ASSUMPTIONS = 12

# Markup anywhere, an underscore at the edge of a word, and the start of a list or of a heading's underline.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
# Code hosts turn mentions, issue numbers and addresses into links even when they are escaped. A word joiner stops that.
_AUTOMATIC_LINK = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Section:
    """A section has lines of plain text, and then a table if there are rows."""

    heading: str = ""
    lines: Sequence[str] = ()
    titles: Sequence[str] = ()
    """The titles of the table's columns."""
    rows: Sequence[Sequence[str]] = ()
    numeric: Sequence[int] = ()
    """The positions of the columns that are aligned right."""
    failed_lines: Sequence[int] = ()
    """The positions of the lines that report a failure, which a terminal shows in red."""


@dataclass(frozen=True)
class Summary:
    """The short form of a result."""

    title: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()

    @property
    def nonempty_sections(self) -> list[Section]:
        return [section for section in self.sections if section.lines or section.rows]


def assumption_section(assumptions: Sequence[Assumption]) -> Section:
    """List what nncov had to guess, each with the option that overrides it."""
    lines = [assumption.describe() for assumption in assumptions[:MAX_ASSUMPTIONS]]
    if len(assumptions) > MAX_ASSUMPTIONS:
        lines.append(f"The JSON result lists {len(assumptions) - MAX_ASSUMPTIONS:,} more.")
    return Section("Assumptions", lines)


def as_markdown(summary: Summary) -> str:
    """Write a summary and its warnings as Markdown."""
    blocks = [f"### {_escape(summary.title)}", _escape(summary.subtitle)]
    for section in [*summary.sections, Section("Warnings", summary.warnings)]:
        if section.heading and (section.lines or section.rows):
            blocks.append(f"**{_escape(section.heading)}**")
        bullet = "- " if len(section.lines) > 1 else ""
        blocks.append("\n".join(bullet + _escape(line) for line in section.lines))
        if section.rows:
            blocks.append(_format_table(section))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _format_table(section: Section) -> str:
    titles = [_escape(title) for title in section.titles]
    alignments = ["---:" if column in section.numeric else "---" for column in range(len(titles))]
    rows = [[_escape(cell) for cell in row] for row in section.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, alignments, *rows])


def _escape(text: str) -> str:
    """Make text show as it is, with no formatting, links or notifications."""
    escaped = _MARKUP.sub(r"\\\g<0>", escape_control_characters(text).strip())
    return _AUTOMATIC_LINK.sub(_WORD_JOINER, escaped)
