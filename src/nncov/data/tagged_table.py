"""Find the words and the tags in a table, and check that they line up.

A sentence becomes an ordinary text whose words are separated by single spaces, and its label is the list of its tags.
"""

import ast
import re
from dataclasses import replace
from typing import Any

from nncov.data.cells import parse_integer
from nncov.data.formats.conll import WORD_COLUMN_NAMES, ConllTable
from nncov.data.source import ReadOptions
from nncov.data.table import TEXT_COLUMN_NAMES, DataTable, normalise_column_name
from nncov.data.tags import list_types, name_scheme, split_tag
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import Assumption

MAX_WORDS = 20_000
SPACE_IN_WORD = "\N{NO-BREAK SPACE}"

_TAG_COLUMN_NAMES = ("nertags", "tags", "labels", "ner", "nertag", "tag", "label", "upos", "postags")
_SENTENCE_COLUMN_NAMES = ("sentence", "sentenceid", "sentid", "sentenceidx", "sentencenumber")
_CHARACTER_WORD = r"[\u3040-\u30ff\u4e00-\u9fff]"
_LETTER = r"[^\s!-/:-@\[-`{-~\u2010-\u2027\u3001-\u30ff\u4e00-\u9fff\uff01-\uff0f]"
_ENDING = r"n['\u2019]t\b|['\u2019](?:s|m|d|re|ve|ll)\b"
# As in the CoNLL data, U.S., 3.5, O'Neil and Rolls-Royce stay whole, and endings such as 's and n't are words.
_WORD = re.compile(
    rf"(?:[^\W\d_]\.){{2,}}|\d+(?:[.,:]\d+)+|{_ENDING}|{_CHARACTER_WORD}"
    rf"|{_LETTER}(?:(?!{_ENDING})[-'\u2019]?{_LETTER})*|\S"
)
# Fewer sentences may lack a type by chance.
_SENTENCES_TO_MISS_A_TYPE = 50
_SAMPLE_ROWS = 200


def split_words(text: str) -> list[str]:
    """Split running text into words and punctuation marks."""
    return [match[0] for match in _WORD.finditer(text)]


def table_of_sentences(items: Any, name: str) -> DataTable | None:
    """Make a table of a list of sentences, each a list of words, a pair of words and tags, or a dict of such lists."""
    if not isinstance(items, list | tuple) or not items:
        return None
    if all(isinstance(item, dict) for item in items) and _has_text(items[0].values()):
        rows = list(items)
    elif not all(isinstance(item, list | tuple) for item in items):
        return None
    elif all(isinstance(word, str) for item in items for word in item):
        rows = [{"tokens": list(words)} for words in items]
    elif all(len(item) == 2 and _has_text(item[:1]) for item in items):
        rows = [{"tokens": words, "tags": tags} for words, tags in items]
    else:
        return None
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {str(key): [_to_cell(row.get(key)) for row in rows] for key in keys}
    return DataTable(name, columns, list(range(1, len(rows) + 1)))


def _has_text(cells: Any) -> bool:
    return any(isinstance(cell, str) or _holds_words([_to_cell(cell)]) for cell in cells)


def _to_cell(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value.tolist() if hasattr(value, "tolist") else value


def has_word_lists(table: DataTable, options: ReadOptions) -> bool:
    """Tell whether a table's texts are lists of words."""
    if isinstance(table, ConllTable) or any(_holds_findings(cells) for cells in table.columns.values()):
        return True
    titles = {normalise_column_name(name): name for name in table.columns}
    if options.columns or (not options.text and not titles.keys().isdisjoint(TEXT_COLUMN_NAMES)):
        return False
    wanted = [normalise_column_name(name) for name in options.text] or WORD_COLUMN_NAMES
    return any(_holds_words(table.columns[titles[title]]) for title in wanted if title in titles)


def read_sentences(table: DataTable, options: ReadOptions) -> tuple[DataTable, ReadOptions]:
    """Return a table of sentences and their tags, with options that name its two columns."""
    if not table.lines:
        return table, options
    reads_tags = options.task in ("auto", "tokens")
    tag_column = _choose_tag_column(table, options) if reads_tags else None
    word_column = _choose_word_column(table, tag_column, options)
    table = _group_words(table, word_column, tag_column)
    if tag_column is not None and _holds_findings(table.columns[tag_column]):
        return table, replace(options, text=[word_column], label=tag_column, task="tokens")
    tags = None if tag_column is None else _read_tags(table, tag_column)
    is_split = tags is not None or options.labels is not None
    sentences = [_read_words(table, word_column, row, is_split) for row in range(len(table.lines))]
    columns = table.columns | {word_column: [" ".join(words) or None for words in sentences]}
    options = replace(options, text=[word_column])
    if tag_column is not None and tags is not None:
        columns[tag_column] = _check_counts(table, sentences, tags, options)
        options = replace(options, label=tag_column, task="tokens")
        if options.role == "test":
            _compare_types(table, [tag for row in tags for tag in row or () if isinstance(tag, str)], options)
    elif isinstance(table, ConllTable):
        options = replace(options, label="none")
    if isinstance(table, ConllTable):  # Findings and subsets are written with these titles.
        columns = {"tokens": columns[word_column]} | ({"tags": columns[tag_column]} if tag_column else {})
        options = replace(options, text=["tokens"], label="tags" if tag_column else "none")
    categories = {name: names for name, names in table.categories.items() if name != tag_column}
    return replace(table, columns=columns, categories=categories), options


def _holds_findings(cells: list[Any]) -> bool:
    """Tell whether the fuzzer wrote these labels. Each has the words and tags of the sentence that was mutated."""
    return all(isinstance(cell, dict) and cell.keys() == {"words", "tags"} for cell in cells)


def _holds_words(cells: list[Any]) -> bool:
    return any(isinstance(cell, list) and cell and isinstance(cell[0], str) for cell in cells[:_SAMPLE_ROWS])


def _find_titled(table: DataTable, titles: tuple[str, ...]) -> list[str]:
    return [name for title in titles for name in table.columns if normalise_column_name(name) == title]


def _sample(table: DataTable, name: str) -> list[str]:
    """Return the words or tags in the first rows of a column, with names in place of numbers where there are any."""
    cells = [item for cell in table.columns[name][:_SAMPLE_ROWS] for item in _to_list(cell) or ()]
    return table.categories.get(name) or [str(cell) for cell in cells]


def _choose_tag_column(table: DataTable, options: ReadOptions) -> str | None:
    """Return the column that the user named, or of several the one whose tags are likest the model's."""
    if options.labels is not None or table.is_plain or (options.label or "").lower() == "none":
        return None
    if options.label is not None:
        return table.find_column(options.label, "label")
    candidates = _find_titled(table, _TAG_COLUMN_NAMES)
    if isinstance(table, ConllTable) and len(table.columns) > 1:
        others = [name for name in reversed(table.columns) if name not in (*candidates, *options.text)]
        candidates += [name for name in others if not _is_counter(table, name) and set(_sample(table, name)) != {"_"}]
        if len(candidates) == 1 and not options.text and not _find_titled(table, WORD_COLUMN_NAMES):
            return None
    if options.task != "tokens":
        candidates = [name for name in candidates if any(isinstance(cell, list | dict) for cell in table.columns[name])]
    if not candidates:
        return None
    known = _model_types(options)

    def likeness(name: str) -> tuple[float, bool]:
        sample = _sample(table, name)
        types = {kind.lower() for kind in list_types(sample)}
        has_places = 2 * sum(bool(split_tag(tag)[0]) for tag in sample) > len(sample)
        return len(types & known.keys()) / max(1, len(types)), has_places

    chosen = max(candidates, key=likeness)
    is_only_choice = len(candidates) == 1 or (isinstance(table, ConllTable) and len(table.columns) == 2)
    if not is_only_choice:
        table.assumptions.append(Assumption("label-column", f"The column '{chosen}' holds the tags.", "label"))
    return chosen


def _is_counter(table: DataTable, name: str) -> bool:
    cells = table.columns[name][:_SAMPLE_ROWS]
    return any(all(cell == [str(first + i) for i in range(len(cell))] for cell in cells) for first in (0, 1))


def _choose_word_column(table: DataTable, tag_column: str | None, options: ReadOptions) -> str:
    if len(options.text) > 1:
        raise NncovError(f"Words are tagged in one text at a time. Give {option('text')} one column.")
    if options.text and not table.is_plain:
        return table.find_column(options.text[0], "text")
    titled = _find_titled(table, (*WORD_COLUMN_NAMES, *TEXT_COLUMN_NAMES))
    if titled:
        return titled[0]
    others = [name for name in table.columns if name != tag_column]
    if isinstance(table, ConllTable):
        others = [name for name in others if not _is_counter(table, name)][:1]
        if others and others != ["1"]:
            table.assumptions.append(Assumption("text-column", f"The column '{others[0]}' holds the words.", "text"))
    if len(others) != 1:
        raise NncovError(
            f"Cannot tell which column of {table.name} holds the words. "
            f"Give {option('text')} one of: {table.list_columns()}."
        )
    return others[0]


def _group_words(table: DataTable, word_column: str, tag_column: str | None) -> DataTable:
    """Join the rows of a table that has one word in each, by the column that numbers its sentences."""
    words = table.columns[word_column]
    if normalise_column_name(word_column) not in ("word", "token") or any(isinstance(cell, list) for cell in words):
        return table
    numbers = _find_titled(table, _SENTENCE_COLUMN_NAMES)
    if not numbers:
        raise NncovError(
            f"{table.name} has a word in each row, and nothing says where its sentences end. "
            "Add a column 'sentence_id', or save it as a CoNLL file."
        )
    starts = [0]
    # Some files state the number only at a sentence's first word.
    for row, number in enumerate(table.columns[numbers[0]]):
        if number is not None and number != table.columns[numbers[0]][starts[-1]]:
            starts.append(row)
    spans = list(zip(starts, [*starts[1:], len(words)], strict=True))
    columns = {name: [table.columns[name][a:b] for a, b in spans] for name in (word_column, tag_column) if name}
    return replace(table, columns=columns, lines=[table.lines[start] for start in starts])


def _to_list(cell: Any) -> list[Any] | None:
    """Read a list, also as pandas writes one into a CSV file, or a text with spaces between its items."""
    if isinstance(cell, dict):
        return None
    if cell is None or isinstance(cell, list):
        return cell
    items = _parse_list(str(cell))
    return str(cell).split() if items is None else items


def _parse_list(text: str) -> list[Any] | None:
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    # NumPy prints no commas, and Python would read such strings as one.
    item = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d{1,9}"""
    if re.sub(rf"{item}|[\s,]", "", text[1:-1]):
        return None
    try:
        return [ast.literal_eval(part) for part in re.findall(item, text)]
    except (ValueError, SyntaxError):
        return None


def _read_words(table: DataTable, name: str, row: int, is_split: bool) -> list[str]:
    cell = table.columns[name][row]
    is_running_text = isinstance(cell, str) and not is_split and _parse_list(cell) is None
    is_titled_as_words = normalise_column_name(name) in WORD_COLUMN_NAMES or name.isdigit()
    words = split_words(cell) if is_running_text and not is_titled_as_words else _to_list(cell) or []
    if len(words) > MAX_WORDS:
        raise NncovError(
            f"{table.where(row)} starts a sentence of {len(words):,} words, and the limit is {MAX_WORDS:,}. "
            "Split it. In a CoNLL file, an empty line ends a sentence."
        )
    if any(isinstance(word, list | dict) for word in words):
        raise NncovError(f"{table.where(row)}: {name} is no list of words. Give {option('text')} such a column.")
    return [re.sub(r"\s+", SPACE_IN_WORD, "" if word is None else str(word).strip()) or SPACE_IN_WORD for word in words]


def _read_tags(table: DataTable, name: str) -> list[list[Any] | None]:
    """Return each sentence's tags as names, or as numbers if the table has no names for them."""
    names = table.categories.get(name, [])
    rows = []
    for row, cell in enumerate(table.columns[name]):
        tags = []
        for tag in [cell] if isinstance(cell, dict) else _to_list(cell) or ():
            if tag is None or isinstance(tag, list | dict) or not str(tag).strip():
                raise NncovError(
                    f"{table.where(row)}: {name} needs one tag for each word, such as B-PER or O, and holds "
                    f"{str(tag)[:40]!r}. Convert any spans of characters to such tags."
                )
            number = parse_integer(str(tag))
            is_named = number is not None and 0 <= number < len(names)
            tags.append(str(tag).strip() if number is None else names[number] if is_named else number)
        rows.append(tags or None)
    return rows


def _check_counts(
    table: DataTable, sentences: list[list[str]], tags: list[list[Any] | None], options: ReadOptions
) -> list[list[Any] | None]:
    """Raise an error at tags that do not line up with their words, or drop them if the user allows that."""
    wrong = [row for row, words in enumerate(sentences) if tags[row] is not None and len(tags[row] or ()) != len(words)]
    if not wrong or options.role == "new":
        return tags
    if not options.skip_unreadable:
        row = wrong[0]
        more = f", and {len(wrong) - 1:,} more do not line up either" if len(wrong) > 1 else ""
        raise NncovError(
            f"{table.where(row)} has {format_count(len(sentences[row]), 'word')} and "
            f"{format_count(len(tags[row] or ()), 'tag')}{more}. Give each word one tag, or pass "
            f"{option('skip_unreadable', True)} to leave such sentences unscored."
        )
    lines = format_list((table.lines[row] for row in wrong), 20)
    message = f"The tags of {format_count(len(wrong), 'sentence')} of {table.name} do not line up with the words"
    table.warn(ResultWarning("tags-misaligned", f"{message}, and are not scored: {lines}."))
    left_out = set(wrong)
    return [None if row in left_out else row_tags for row, row_tags in enumerate(tags)]


def _model_types(options: ReadOptions) -> dict[str, str]:
    """Return the model's types by their lower-case spelling."""
    classes = options.classes or options.model_classes
    return {name.lower(): name for name in list_types(classes.names.values() if classes else ())}


def _compare_types(table: DataTable, tags: list[str], options: ReadOptions) -> None:
    """Refuse tags that have nothing in common with the model's, and say how any others differ."""
    classes = options.classes or options.model_classes
    distinct_tags = list(dict.fromkeys(tags))
    types = {name.lower(): name for name in list_types(distinct_tags)}
    if classes is None or not types:
        return
    known = _model_types(options)
    if known.keys().isdisjoint(types):
        raise NncovError(
            f"{table.name} tags {format_list(types.values(), 8)}, and the model {format_list(known.values(), 8)}. "
            f"If these are other names for the same types, list the model's tags in their order, spelled as in the "
            f"data, with {option('classes')}. If the tags are in another column, name it with {option('label')}."
        )
    unused = [name for key, name in known.items() if key not in types]
    scheme = name_scheme(distinct_tags)
    model_scheme = name_scheme(classes.names.values())
    if unused and len(table.lines) >= _SENTENCES_TO_MISS_A_TYPE and model_scheme != "plain":
        message = f"{table.name} never tags {format_list(unused, 8)}, so whatever the model tags so counts as false."
        table.warn(ResultWarning("tags-not-in-data", message))
    if scheme != model_scheme:
        message = (
            f"The tags of {table.name} are in the {scheme} scheme, and the model's in the {model_scheme} scheme. "
            "Both are read as entities, which are compared."
        )
        table.assumptions.append(Assumption("tag-scheme", message, "classes"))
