"""A short document, which the terminal, Markdown and notebooks each show in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    """Lines of plain text, then a table if there are rows."""

    heading: str = ""
    lines: Sequence[str] = ()
    titles: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    numeric: Sequence[int] = ()
    """The columns that are aligned right."""


@dataclass(frozen=True)
class Summary:
    title: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()

    @property
    def filled(self) -> list[Section]:
        return [section for section in self.sections if section.lines or section.rows]
