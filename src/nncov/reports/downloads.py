"""Packs lists of inputs into a page as CSV files, which its script unpacks and saves without any request."""

import base64
import gzip
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nncov.io.spreadsheet import format_csv

# These keep a page small, whatever the data. They count characters before compression.
MAX_PAGE_CHARACTERS = 6_000_000
MAX_FILE_CHARACTERS = 2_000_000
MIN_FILE_CHARACTERS = 20_000


@dataclass(frozen=True)
class CsvFile:
    """This is a list of inputs that the reader of a page can save."""

    name: str
    """The file's name without its suffix, which is also its identifier in the page."""
    packed: str
    """The text, compressed with gzip and written in base64."""
    rows: int
    all_rows: int
    """The length of the whole list. It exceeds `rows` if the list was too long for the page."""


class CsvPacker:
    """Collects the files of one page. If they do not all fit, those that were added first get the room."""

    def __init__(self) -> None:
        self.files: dict[str, CsvFile] = {}
        self._room = MAX_PAGE_CHARACTERS

    def add(self, name: str, rows: Iterable[Mapping[str, Any]], count: int) -> None:
        """Pack as many of the `count` rows as fit. Rows beyond those are never read. No rows give no file."""
        limit = min(max(self._room, MIN_FILE_CHARACTERS), MAX_FILE_CHARACTERS)
        kept = []
        characters = 0
        for row in rows:
            kept.append(row)
            characters += sum(len(str(value)) + 1 for value in row.values())
            if characters >= limit:
                break
        if not kept:
            return
        self._room -= characters
        # Without a time stamp, the same result always gives the same page.
        compressed = gzip.compress(format_csv(kept).encode(errors="backslashreplace"), mtime=0)
        self.files[name] = CsvFile(name, base64.b64encode(compressed).decode(), len(kept), count)
