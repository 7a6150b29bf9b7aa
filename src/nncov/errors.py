"""The errors that nncov raises. Each message names a cause and a remedy."""

import difflib
import re
from collections.abc import Iterable

# Control characters, text-direction overrides, and halves of characters from undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class NncovError(Exception):
    """A model, a file or a setting that nncov cannot work with. The command line exits with 1."""


class UsageError(NncovError, ValueError):
    """A request that is wrong in itself, such as an unknown criterion. The command line exits with 2."""


class CannotFit(NncovError):
    """The reference data does not let a criterion be fitted."""


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    known = list(choices)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {format_list(known, 16)}."


def format_list(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def format_count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def describe_error(error: BaseException) -> str:
    """Another library's error, cut to one line."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    lines = str(error).strip().splitlines()
    return lines[0][:240].rstrip(".") if lines else type(error).__name__


def escape_control_characters(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
