"""Outlines as Markdown, for a pull request or a job summary."""

import re

from nncov.errors import escape_control_characters
from nncov.reports.summary import Section, Summary

_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
# Code hosts turn these into links and notifications even when they are escaped. A word joiner stops that.
_AUTOMATIC = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)")


def as_markdown(outline: Summary) -> str:
    blocks = [f"### {_text(outline.title)}", _text(outline.subtitle)]
    for section in [*outline.filled, Section("Warnings", outline.warnings)]:
        if section.heading and (section.lines or section.rows):
            blocks.append(f"**{_text(section.heading)}**")
        bullet = "- " * (len(section.lines) > 1)
        blocks += ["\n".join(bullet + _text(line) for line in section.lines), _table(section)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(section: Section) -> str:
    rules = ["---:" if column in section.numeric else "---" for column in range(len(section.titles))]
    rows = [map(_text, section.titles), iter(rules), *(map(_text, row) for row in section.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if section.rows else ""


def _text(text: str) -> str:
    return _AUTOMATIC.sub("\u2060", _MARKUP.sub(lambda found: "\\" + found[0], escape_control_characters(text).strip()))
