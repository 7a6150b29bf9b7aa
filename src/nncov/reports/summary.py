"""A summary is a short document of lines and tables, which the terminal, Markdown and HTML each show in their way."""

from collections.abc import Sequence
from dataclasses import dataclass

from nncov.results import Assumption

MAX_ASSUMPTIONS = 12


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
