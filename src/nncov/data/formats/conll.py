"""Read CoNLL files, which have a word and its tags on each line, and an empty line after each sentence."""

import re
from collections import Counter
from pathlib import Path

from nncov.data.grid import read_text_with_assumptions
from nncov.data.table import MAX_CELLS, DataTable, TableOptions, normalise_column_name
from nncov.data.tags import split_tag
from nncov.errors import NncovError, format_count
from nncov.io.files import read_text

SUFFIXES = (".conll", ".conllu", ".iob", ".bio")
WORD_COLUMN_NAMES = ("tokens", "words", "token", "word", "form")

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# In CoNLL-U these lines repeat a contraction such as "du", or stand for a word that is not there.
_NO_WORD_ID = re.compile(r"\d+[-.]\d+")
_OTHER_SUFFIX = re.compile(r"|\.(txt|tsv|tab|ner|iob2|bioes|bmes|train|dev|valid|test[ab]?|.*conll.*)")
_SAMPLE_LINES = 2000

Line = tuple[int, list[str]]
"""The number of a line, and its fields. An empty line has none."""


class ConllTable(DataTable):
    """This table has a row for each sentence, whose cells are lists. Without a header, columns are numbered from 1."""

    def where(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}"


def read_conll(path: Path, wanted: list[str], options: TableOptions) -> DataTable:
    """Read each sentence as a row. Comments and the marks between documents are left out."""
    text, assumptions = read_text_with_assumptions(path, options.encoding)
    lines = _split_lines(text, options.separator)
    width = _usual_width(lines)
    if width * len(lines) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells. Split it.")
    lines = _drop_comments(lines, width)
    names = [str(number + 1) for number in range(width)]
    first = next((position for position, (_, fields) in enumerate(lines) if fields), None)
    if first is not None and width == len(_CONLLU_COLUMNS) and lines[first][1][0][0].isdigit():
        names = list(_CONLLU_COLUMNS)
        lines = [line for line in lines if not line[1] or not _NO_WORD_ID.fullmatch(line[1][0])]
    elif first is not None and options.header != 0 and _is_header(lines[first][1], width):
        names = lines.pop(first)[1]

    table = ConllTable(str(path), {name: [] for name in names}, [], assumptions=assumptions)
    is_in_sentence = False
    for number, fields in lines:
        if fields and len(fields) != width:
            raise NncovError(
                f"{path}, line {number} has {format_count(len(fields), 'field')}, and most lines have {width}. "
                "Give each word its tag. If words hold spaces, put tabs between the columns."
            )
        if fields and not is_in_sentence:
            table.lines.append(number)
            for cells in table.columns.values():
                cells.append([])
        for cells, field in zip(table.columns.values(), fields, strict=False):
            cells[-1].append(field)
        is_in_sentence = bool(fields)
    return table


def may_be_conll(path: Path) -> bool:
    """Tell whether a file has one of the other names that CoNLL files are given, such as test.txt or eng.testb."""
    return _OTHER_SUFFIX.fullmatch(path.suffix.lower()) is not None


def looks_like_conll(path: Path, options: TableOptions) -> bool:
    """Tell a file with a word on each line from one with a sentence on each."""
    lines = _split_lines("\n".join(read_text(path, options.encoding).strip().split("\n")[:_SAMPLE_LINES]), None)
    width = _usual_width(lines)
    filled = [fields for _, fields in _drop_comments(lines, width) if fields]
    rows = [fields for fields in filled if len(fields) == width]
    if not rows or _share([" " in "".join(fields) for fields in rows]) > 0.2:
        return False
    has_gaps = any(not fields for _, fields in lines)
    if not has_gaps and any(normalise_column_name(field).startswith("sent") for field in rows[0]):
        return False  # This table numbers its sentences.
    columns = zip(*rows, strict=True)
    if width > 1 and any(_share([bool(split_tag(cell)[0]) for cell in column]) >= 0.6 for column in columns):
        return True
    return has_gaps and len(rows) >= 0.9 * len(filled) and len(rows) > 2 * sum(not fields for _, fields in lines)


def _share(flags: list[bool]) -> float:
    return sum(flags) / len(flags)


def _split_lines(text: str, separator: str | None) -> list[Line]:
    lines = text.split("\n")
    sample = [line.strip() for line in lines[:_SAMPLE_LINES] if line.strip() and not line.startswith("#")]
    if separator is None and sample:
        marks = "\t" if _share([" " in line for line in sample]) > 0.2 else "\t;,"
        separator = next((mark for mark in marks if _share([mark in line for line in sample]) > 0.5), None)

    def split(line: str) -> list[str]:
        # Only ASCII spaces separate, because a word may hold a no-break space.
        fields = line.split(separator) if separator and separator in line else re.split(r"[ \t]+", line)
        fields = [stripped for field in fields if (stripped := field.strip(" \t\r\ufeff"))]
        if separator in (",", ";") and line.startswith(f'"{separator}"{separator}'):
            fields = [separator, *fields[2:]]
        # A spreadsheet puts quotes around every field, or only around the word that is a quotation mark.
        are_all_quoted = len(fields) > 1 and all(len(field) > 1 and field[0] == field[-1] == '"' for field in fields)
        fields = [field[1:-1].replace('""', '"') if are_all_quoted or field == '"' * 4 else field for field in fields]
        return fields if any(fields) else []

    return [(number, split(line)) for number, line in enumerate(lines, 1)]


def _usual_width(lines: list[Line]) -> int:
    """Return the commonest number of fields. Of two that are equally common, the larger is taken."""
    widths = Counter(len(fields) for _, fields in lines if fields and not fields[0].startswith(("#", "-DOCSTART-")))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _drop_comments(lines: list[Line], width: int) -> list[Line]:
    """Drop the lines that hold no word. A word may start with "#" too, but then it has a tag like the others."""
    last_fields = {fields[-1] for _, fields in lines if fields and not fields[0].startswith("#")}
    kept: list[Line] = []
    for number, fields in lines:
        first = fields[0] if fields else ""
        may_be_comment = first.startswith("#") and (not kept or not kept[-1][1])
        is_like_word = len(fields) == width and " " not in first and (first != "#" or fields[-1] in last_fields)
        if first.startswith("-DOCSTART-"):
            kept.append((number, []))
        elif is_like_word or not may_be_comment:
            kept.append((number, fields))
    return kept


def _is_header(fields: list[str], width: int) -> bool:
    names = set(map(normalise_column_name, fields))
    has_tag_title = any(re.search("tag|label|ner|pos|entity", name) for name in names)
    is_upper_tag = fields[-1].isupper() and not fields[0].isupper()  # This is the word "word" with a tag such as POS.
    return len(names) == width and has_tag_title and not is_upper_tag and not names.isdisjoint(WORD_COLUMN_NAMES)
