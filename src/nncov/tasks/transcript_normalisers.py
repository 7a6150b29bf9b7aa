"""Brings transcripts to one spelling, so that letter case and punctuation are not counted as word errors."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from nncov.errors import NncovError, UsageError, describe_error, option, suggest_choice
from nncov.io.user_code import import_extra, load_object, names_user_code
from nncov.models.audio_processor import AudioProcessor

Normaliser = Callable[[str], str]

_NAMES = ("basic", "english", "none")
# These marks are part of a word, as in "don't", "3.5" and "1,000".
_INNER_MARK = re.compile(r"((?<=\w)'(?=\w)|(?<=\d)[.,:](?=\d))")


def normalise_basic(text: str) -> str:
    """Drop letter case and punctuation. Accents and symbols stay, and a hyphen parts two words."""
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    parts = _INNER_MARK.split(folded)
    parts[::2] = ["".join(" " if _is_punctuation(letter) else letter for letter in part) for part in parts[::2]]
    return " ".join("".join(parts).split())


def choose_normaliser(choice: Any, audio: AudioProcessor | None) -> Normaliser:
    """Return the function that the option `normalise` names. Its words are parted by single spaces."""
    if choice is None or choice == "basic":
        return normalise_basic
    if choice == "none":
        function: Any = str
    elif choice == "english":
        spellings = getattr(audio and audio.tokenizer, "english_spelling_normalizer", None)
        function = _whisper_normalisers().EnglishTextNormalizer(spellings or {})
    elif isinstance(choice, str) and not names_user_code(choice, _NAMES):
        raise UsageError(f"Unknown {option('normalise', choice)}. {suggest_choice(choice, _NAMES)}")
    else:
        function = load_object(choice) if isinstance(choice, str) else choice

    def normalise(text: str) -> str:
        try:
            return " ".join(function(text).split())
        except Exception as error:
            raise NncovError(
                f"{option('normalise')} takes a function from a text to a text, and this one failed: "
                f"{type(error).__name__}: {describe_error(error)}."
            ) from error

    return normalise


def spell_alike(first: str, second: str) -> bool:
    """Tell whether two texts are the same but for English numbers that one has in digits and the other in words."""
    if not re.search(r"\d", first + second) or find_spec("transformers") is None:
        return False
    to_digits = _number_normaliser()
    return bool(to_digits(normalise_basic(first)) == to_digits(normalise_basic(second)))


def _is_punctuation(letter: str) -> bool:
    return letter not in "%&" and unicodedata.category(letter).startswith("P")


@cache
def _number_normaliser() -> Any:
    return _whisper_normalisers().EnglishNumberNormalizer()


def _whisper_normalisers() -> Any:
    return import_extra("transformers.models.whisper.english_normalizer", "text")
