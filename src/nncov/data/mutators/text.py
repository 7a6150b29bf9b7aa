"""Slips that people make when they type. Negations and numbers are left alone."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from nncov.data.mutators.base import Change

_NEGATIONS = "no not never none nobody nothing neither nor nowhere cannot without hardly barely scarcely"
_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion "
    "first second third half twice"
)
_PROTECTED = re.compile(
    rf"\d+(?:[.,:]\d+)*|n['\u2019]t\b|\b(?:{'|'.join((_NEGATIONS + ' ' + _NUMBERS).split())})\b", re.I
)
_WORD = re.compile(r"(?<![\w'\u2019])[^\W\d_]+(?![\w'\u2019])")
_KEYS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {key: row[max(0, at - 1) : at] + row[at + 1 : at + 2] for row in _KEYS for at, key in enumerate(row)}
_CONTRACTIONS = {"it is": "it's", "that is": "that's", "there is": "there's", "i am": "i'm", "let us": "let's"}
_CONTRACTIONS |= {f"{who} are": f"{who}'re" for who in ("you", "we", "they")}
_CONTRACTIONS |= {f"{who} will": f"{who}'ll" for who in ("i", "you", "we", "they", "it")}
_CONTRACTIONS |= {f"{who} have": f"{who}'ve" for who in ("i", "you", "we", "they")}
# In a shorter word, one letter too often makes another word.
LONG_WORD = 6


class TextMutator(Change):
    """A change to a text that is a pure function of a strength and four random numbers."""

    @abstractmethod
    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        """`strength` runs from 0 to 1, and `draws` are uniform in [0, 1). Return the text itself if nothing fits."""


class Slip(TextMutator):
    """It is made or not, so it has no strength."""

    graded = False

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return self.name

    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        if not (places := self.places(text)):
            return text
        place = places[int(draws[0] * len(places))]
        return text[: place.start()] + self.replacement(place[0], draws) + text[place.end() :]

    def places(self, text: str) -> list[re.Match[str]]:
        return [word for word in _WORD.finditer(text) if len(word[0]) >= LONG_WORD and not _PROTECTED.match(word[0])]

    @abstractmethod
    def replacement(self, found: str, draws: Sequence[float]) -> str: ...


def protected(text: str) -> list[str]:
    """The negations and numbers, in order."""
    return [found.lower() for found in _PROTECTED.findall(text)]


def _inner(word: str, draw: float, width: int = 1) -> int:
    """Readers go by the first letters and the last, which therefore stay."""
    return 2 + int(draw * (len(word) - 2 - width))


class Typo(Slip):
    name = "typo"

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        at = _inner(found, draws[1])
        near = _NEIGHBOURS.get(found[at].lower(), found[at])
        key = near[int(draws[2] * len(near))]
        return found[:at] + (key.upper() if found[at].isupper() else key) + found[at + 1 :]


class SwappedLetters(Slip):
    name = "swap"

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        at = _inner(found, draws[1], 2)
        return found[:at] + found[at + 1] + found[at] + found[at + 2 :]


class DroppedLetter(Slip):
    name = "drop"

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        at = _inner(found, draws[1])
        return found[:at] + found[at + 1 :]


class Case(Slip):
    name = "case"

    def places(self, text: str) -> list[re.Match[str]]:
        return [word for word in _WORD.finditer(text) if not _PROTECTED.match(word[0])]

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        return found.lower() if not found.islower() else found.upper() if draws[1] < 0.3 else found.capitalize()


class Punctuation(Slip):
    """Drops a comma or a final stop, or adds a stop. Question marks and quotes carry meaning, and stay."""

    name = "punctuation"

    def places(self, text: str) -> list[re.Match[str]]:
        return list(re.finditer(r"(?<=\S) ?,(?= )|(?<=[^\s.]) ?\.$|(?<=[^\W\d])$", text))

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        return "" if found else "."


class Spacing(Slip):
    """Doubles a space, or adds or drops one beside punctuation. Words are never split or joined."""

    name = "spacing"

    def places(self, text: str) -> list[re.Match[str]]:
        return list(re.finditer(r"(?<=\w) (?=\w)|(?<=[^\W\d]) ?[,.!?;:](?!\w)", text))

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        return found[1:] if len(found) == 2 else f" {found}"


class Contraction(Slip):
    name = "contraction"
    _OTHER = _CONTRACTIONS | {short: long for long, short in _CONTRACTIONS.items()}
    _PATTERN = re.compile(r"\b(?:" + "|".join(_OTHER).replace("'", " ?'") + r")\b", re.I | re.A)

    def places(self, text: str) -> list[re.Match[str]]:
        return list(self._PATTERN.finditer(text))

    def replacement(self, found: str, draws: Sequence[float]) -> str:
        return found[0] + self._OTHER[found.lower().replace(" '", "'")][1:]


TEXT_MUTATORS: tuple[type[TextMutator], ...] = (
    Typo,
    SwappedLetters,
    DroppedLetter,
    Case,
    Punctuation,
    Spacing,
    Contraction,
)
