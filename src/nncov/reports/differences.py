"""A changed text or row, with what changed marked."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from nncov.data.records import Records, Row

Piece = tuple[str, str]
"""A kind ("same", "old" or "new"), and its text."""

CONTEXT = 120


def marked(form: Records, before: Row, after: Row) -> list[Piece]:
    pieces: list[Piece] = []
    for title, old, new in zip(form.columns, before, after, strict=True):
        if form.is_text:
            pieces += [("same", " | ")] * bool(pieces) + list(_words(old, new))
        elif old != new:
            pieces += [
                ("same", f"{', ' * bool(pieces)}{title} "),
                ("old", _cell(old)),
                ("same", " "),
                ("new", _cell(new)),
            ]
    return pieces


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _words(old: str, new: str) -> Iterator[Piece]:
    first, second = (re.findall(r"\w+|\W", text) for text in (old, new))
    for kind, a, b, c, d in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        was, now = "".join(first[a:b]), "".join(second[c:d])
        if kind == "equal":
            yield "same", was if len(was) <= 2 * CONTEXT else f"{was[:CONTEXT]} … {was[-CONTEXT:]}"
        else:
            yield from ((mark, text) for mark, text in (("old", was), ("new", now)) if text)
