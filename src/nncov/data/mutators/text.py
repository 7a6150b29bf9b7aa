"""These mutators make the mistakes that people make when they type. Negations and numbers are left alone."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from nncov.data.mutators.base import BaseMutator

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
_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    key: row[max(0, position - 1) : position] + row[position + 1 : position + 2]
    for row in _KEYBOARD_ROWS
    for position, key in enumerate(row)
}
_CONTRACTIONS = {"it is": "it's", "that is": "that's", "there is": "there's", "i am": "i'm", "let us": "let's"}
_CONTRACTIONS |= {f"{subject} are": f"{subject}'re" for subject in ("you", "we", "they")}
_CONTRACTIONS |= {f"{subject} will": f"{subject}'ll" for subject in ("i", "you", "we", "they", "it")}
_CONTRACTIONS |= {f"{subject} have": f"{subject}'ve" for subject in ("i", "you", "we", "they")}
# In a shorter word, one letter too often makes another word.
LONG_WORD = 6


class TextMutator(BaseMutator):
    """Subclass this to add a mutator of texts. Give it a `name`, and implement `apply`.

    Example:
        >>> class Shout(nncov.TextMutator):
        ...     name = "shout"
        ...
        ...     def apply(self, text, strength, draws):
        ...         return text.upper()
    """

    @abstractmethod
    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        """Change one text.

        Args:
            text: The text to change.
            strength: A value from 0 (no change) to 1.
            draws: Four random values, uniform in [0, 1).

        Returns:
            The changed text, or the text itself if the change fits nowhere.
        """


class TextEdit(TextMutator):
    """This base class replaces one match in a text. An edit is made or not, so it has no strength."""

    graded = False

    def describe(self, strength: float, draws: Sequence[float], size: tuple[int, int]) -> str:
        return self.name

    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        matches = self.find_matches(text)
        if not matches:
            return text
        match = matches[int(draws[0] * len(matches))]
        return text[: match.start()] + self.replacement(match[0], draws) + text[match.end() :]

    def find_matches(self, text: str) -> list[re.Match[str]]:
        """Return the places where the edit can be made. By default these are the long words."""
        return [word for word in _WORD.finditer(text) if len(word[0]) >= LONG_WORD and not _PROTECTED.match(word[0])]

    @abstractmethod
    def replacement(self, original: str, draws: Sequence[float]) -> str:
        """Return what takes the place of the matched text."""


def find_protected_words(text: str) -> list[str]:
    """List the negations and numbers of a text, in order."""
    return [word.lower() for word in _PROTECTED.findall(text)]


def _choose_inner_position(word: str, draw: float, width: int = 1) -> int:
    """Choose where to change `width` letters. The first two letters and the last stay, since readers go by them."""
    return 2 + int(draw * (len(word) - 2 - width))


class Typo(TextEdit):
    """Replace a letter with its neighbour on the keyboard."""

    name = "typo"

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        position = _choose_inner_position(original, draws[1])
        neighbours = _NEIGHBOURS.get(original[position].lower(), original[position])
        key = neighbours[int(draws[2] * len(neighbours))]
        return original[:position] + (key.upper() if original[position].isupper() else key) + original[position + 1 :]

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a typo"


class SwappedLetters(TextEdit):
    """Swap two adjacent letters."""

    name = "swap"

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        position = _choose_inner_position(original, draws[1], 2)
        return original[:position] + original[position + 1] + original[position] + original[position + 2 :]

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a swap of two letters"


class DroppedLetter(TextEdit):
    """Leave out a letter."""

    name = "drop"

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        position = _choose_inner_position(original, draws[1])
        return original[:position] + original[position + 1 :]

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a dropped letter"


class Case(TextEdit):
    """Change the letter case of a word."""

    name = "case"

    def find_matches(self, text: str) -> list[re.Match[str]]:
        return [word for word in _WORD.finditer(text) if not _PROTECTED.match(word[0])]

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        if not original.islower():
            return original.lower()
        return original.upper() if draws[1] < 0.3 else original.capitalize()

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a word in another case"


class Punctuation(TextEdit):
    """Drop a comma or a final stop, or add a stop. Question marks and quotes carry meaning, and stay."""

    name = "punctuation"

    def find_matches(self, text: str) -> list[re.Match[str]]:
        return list(re.finditer(r"(?<=\S) ?,(?= )|(?<=[^\s.]) ?\.$|(?<=[^\W\d])$", text))

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        return "" if original else "."

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a change of punctuation"


class Spacing(TextEdit):
    """Double a space, or add or drop one beside punctuation. Words are never split or joined."""

    name = "spacing"

    def find_matches(self, text: str) -> list[re.Match[str]]:
        return list(re.finditer(r"(?<=\w) (?=\w)|(?<=[^\W\d]) ?[,.!?;:](?!\w)", text))

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        return original[1:] if len(original) == 2 else f" {original}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a change of spacing"


class Contraction(TextEdit):
    """Write a phrase such as "it is" as its contraction, or the other way round."""

    name = "contraction"
    _OTHER_FORM = _CONTRACTIONS | {short: long for long, short in _CONTRACTIONS.items()}
    _PATTERN = re.compile(r"\b(?:" + "|".join(_OTHER_FORM).replace("'", " ?'") + r")\b", re.I | re.A)

    def find_matches(self, text: str) -> list[re.Match[str]]:
        return list(self._PATTERN.finditer(text))

    def replacement(self, original: str, draws: Sequence[float]) -> str:
        return original[0] + self._OTHER_FORM[original.lower().replace(" '", "'")][1:]

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a contraction or its long form"


TEXT_MUTATORS: tuple[type[TextMutator], ...] = (
    Typo,
    SwappedLetters,
    DroppedLetter,
    Case,
    Punctuation,
    Spacing,
    Contraction,
)
