"""Decides whether a generated answer matches the expected one, in the way that the option `match` names."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from nncov.errors import NncovError, UsageError, describe_error, option
from nncov.io.user_code import load_object, names_user_code

Matcher = Callable[[str, Any], bool]
"""Is given the model's answer and the label."""

# The marks inside a number, and its sign, belong to it. Symbols such as + and $ are words of their own.
_WORD = re.compile(r"(?<!\w)-?\d+(?:[.,:/]\d+)*(?!\w)|\w+|[^\w\s]")


def list_answers(label: Any) -> list[str]:
    """Return the answers that a label accepts, as texts. A label is one answer, or a list of them."""
    answers = label if isinstance(label, list | tuple | np.ndarray) else [label]
    return [text for text in map(_spell, answers) if text]


def split_words(text: str) -> list[str]:
    """Return the words of a text without letter case and punctuation. In Chinese or Japanese, each character is one."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    spaced = "".join(f" {char} " if unicodedata.east_asian_width(char) == "W" else char for char in folded)
    words = _WORD.findall(spaced)
    # A text of punctuation alone would otherwise equal every other such text.
    return [word for word in words if len(word) > 1 or not unicodedata.category(word).startswith("P")] or words


def matches_exactly(answer: str, label: Any) -> bool:
    """Return whether the answer is one of the label's, apart from the white space around them."""
    return _spell(answer) in list_answers(label)


def matches_normalised(answer: str, label: Any) -> bool:
    """Return whether the answer is one of the label's, apart from letter case, punctuation and spacing."""
    return split_words(answer) in map(split_words, list_answers(label))


def contains_answer(answer: str, label: Any) -> bool:
    """Return whether the words of one of the label's answers stand in the answer. So "4" is not found in "14"."""
    words = f" {' '.join(split_words(answer))} "
    return any(f" {' '.join(split_words(expected))} " in words for expected in list_answers(label))


def matches_pattern(answer: str, label: Any) -> bool:
    """Return whether one of the label's regular expressions is found in the answer."""
    return any(compile_pattern(pattern).search(answer) for pattern in list_answers(label))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile an expected answer as a regular expression."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise NncovError(
            f"The expected answer {pattern[:60]!r} is not a regular expression: {error}. "
            f"Correct it, or use {option('match', 'contains')}."
        ) from error


MATCHERS: dict[str, Matcher] = {
    "exact": matches_exactly,
    "normalised": matches_normalised,
    "contains": contains_answer,
    "regex": matches_pattern,
}


def load_matcher(match: Any) -> tuple[str, Matcher]:
    """Return the name and the function for a value of the option `match`."""
    if match is None or isinstance(match, str):
        name = (match or "exact").lower().replace("normalized", "normalised")
        if name in MATCHERS:
            return name, MATCHERS[name]
    function = load_object(match) if isinstance(match, str) and names_user_code(match, MATCHERS) else match
    if not callable(function):
        raise UsageError(f"{option('match')} takes {', '.join(MATCHERS)} or file.py:function, not {match!r}.")
    name = getattr(function, "__name__", type(function).__name__)

    def call_function(answer: str, label: Any) -> bool:
        try:
            verdict = function(answer, label)
        except Exception as error:
            raise NncovError(
                f"The match function {name} failed: {type(error).__name__}: {describe_error(error)}. "
                f"It is called as {name}(answer, expected)."
            ) from error
        if verdict is None or isinstance(verdict, re.Match):
            return verdict is not None
        if not isinstance(verdict, int | float | np.generic) or verdict not in (0, 1):
            raise NncovError(f"The match function {name} returned {repr(verdict)[:60]}. Return True or False.")
        return bool(verdict)

    return f"{name}()", call_function


def _spell(answer: Any) -> str:
    """Write an answer as text. A table's reader may have made 4.0 of the answer 4."""
    if isinstance(answer, float | np.floating) and float(answer).is_integer():
        answer = int(answer)
    return "" if answer is None else unicodedata.normalize("NFC", str(answer)).strip()
