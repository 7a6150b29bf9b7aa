"""The errors and warnings of nncov, and helpers for writing their messages."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Control characters, text-direction overrides, and halves of characters from undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class NncovError(Exception):
    """A model, a file or a setting cannot be used. The command line exits with 1."""


class UsageError(NncovError, ValueError):
    """The request is wrong in itself, such as an unknown criterion. The command line exits with 2."""


class CannotFit(NncovError):
    """A criterion cannot be fitted on the given reference data."""


class ResultWarning(str):
    """A warning on a result is a string with a stable `code`.

    The wording may change between releases and the code never does, so programs should test the code.
    docs/reference/warnings.md lists the codes.
    """

    code: str

    def __new__(cls, code: str, message: str) -> "ResultWarning":
        warning = super().__new__(cls, message)
        warning.code = code
        return warning

    def __reduce__(self) -> tuple[type["ResultWarning"], tuple[str, str]]:
        return ResultWarning, (self.code, str(self))

    @staticmethod
    def of(text: str) -> "ResultWarning":
        """Give a code to text that may lack one, as in an old file or from a user's criterion."""
        return text if isinstance(text, ResultWarning) else ResultWarning("unclassified", text)

    def prefixed(self, prefix: str) -> "ResultWarning":
        """Return the same warning with `prefix` before its message."""
        return ResultWarning(self.code, prefix + self)


OptionFormatter = Callable[[str, object], str]
"""Writes an option's Python name, and its value unless that is None, as the caller would type them."""


def _format_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is None else f"{name}={value!r}"


_option_formatter: ContextVar[OptionFormatter] = ContextVar("option_formatter", default=_format_keyword)


def option(name: str, value: object = None) -> str:
    """Name an option in a message, in the caller's terms.

    `option("task", "other")` is `task='other'` for a Python caller and `--task other` on the command line.
    """
    return _option_formatter.get()(name, value)


def current_option_formatter() -> OptionFormatter:
    """Return the formatter in use, so that it can be handed to another thread or process."""
    return _option_formatter.get()


@contextmanager
def use_option_formatter(formatter: OptionFormatter) -> Iterator[None]:
    """Make `option` use `formatter` inside the block."""
    token = _option_formatter.set(formatter)
    try:
        yield
    finally:
        _option_formatter.reset(token)


def command(name: str) -> str:
    """Name a command in a message: `nncov.layers` for a Python caller and `'nncov layers'` on the command line."""
    return f"nncov.{name}" if _option_formatter.get() is _format_keyword else f"'nncov {name}'"


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or lists all choices if none is near."""
    known = list(choices)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {format_list(known, 16)}."


def format_list(items: Iterable[object], most: int = 5) -> str:
    """List the first `most` items, and say how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def format_count(number: int, noun: str, plural: str = "") -> str:
    """Write a number with its noun, as in "1 input" and "2,000 inputs"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def shorten_text(text: str, most: int) -> str:
    """Cut a text to at most `most` characters, of which the last is then an ellipsis."""
    return text if len(text) <= most else text[: most - 1] + "…"


def describe_error(error: BaseException) -> str:
    """Shorten another library's error to one line that fits into a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    lines = str(error).strip().splitlines()
    return lines[0][:240].rstrip(".") if lines else type(error).__name__


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would act on with their escape sequences."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
