"""These mutators change what a text says in ways that should not matter: who, where, and a remark beside the point.

The lists are English. They leave out names that are also common words, such as Will, Grace or Turkey.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from nncov.data.mutators.base import Size
from nncov.data.mutators.text import TextMutator

_WOMEN = (
    "aaliyah aisha alice amanda amelia amy ana angela anna anne barbara catherine charlotte chiara claire deborah "
    "diana diane elena elizabeth emily emma fatima hannah helen ingrid isabel isabelle jane jennifer jessica julia "
    "julie karen kate keisha lakshmi laura linda lisa lucy margaret maria marie mary mei melissa michelle nadia nancy "
    "naomi natalie ngozi nicole olga olivia patricia priya rachel rebecca sandra sara sarah sofia sophie susan yuki "
    "zainab"
)
_MEN = (
    "adam ahmed alan alexander ali andrew anthony antonio arjun arthur ben brian bruce carlos charles charlie daniel "
    "david dennis diego dmitri eddie edward eric francis gary george giovanni hans harry henry hiroshi hugh ivan "
    "jamal james jason jeff jim joe john jonathan jose joseph juan kevin kwame larry luis martin matthew michael mike "
    "mohammed omar patrick paul pedro peter pierre rahul richard robert roger ryan samuel scott sean stephen steve "
    "steven thomas tim todd tom tony wei william"
)
_COUNTRIES = (
    "afghanistan argentina australia austria bangladesh belgium brazil britain canada china colombia cuba denmark "
    "egypt england ethiopia finland france germany ghana greece hungary india indonesia iran iraq ireland israel "
    "italy japan kenya mexico morocco nigeria norway pakistan peru poland portugal romania russia scotland spain "
    "sweden switzerland syria thailand ukraine vietnam"
)
_CITIES = (
    "amsterdam athens atlanta baghdad bangkok barcelona beijing berlin boston brussels cairo chicago dallas delhi "
    "detroit dublin edinburgh houston istanbul jakarta karachi lagos lisbon london madrid manchester melbourne miami "
    "montreal moscow mumbai munich nairobi oslo paris philadelphia prague rome seattle seoul shanghai stockholm "
    "tehran tokyo toronto vienna warsaw"
)
# These two are kept apart, so that "a" and "an" still fit.
_NATIONALITIES = (
    "belgian brazilian british canadian chinese colombian cuban danish dutch french german greek hungarian japanese "
    "kenyan korean mexican moroccan nigerian norwegian pakistani peruvian russian scottish spanish swedish taiwanese "
    "turkish vietnamese"
)
_NATIONALITIES_AFTER_AN = (
    "american argentine australian austrian egyptian ethiopian indian indonesian iranian iraqi irish israeli italian"
)
# After these words, a name is part of a longer one, as in New Mexico and San Diego.
_NAME_PREFIXES = ("new", "north", "northern", "south", "great", "latin", "native", "san", "saint", "st.")

_REMARKS = (
    "This was written on a Tuesday.",
    "I am typing this on a laptop.",
    "The text is in English.",
    "It is the afternoon here.",
    "This message was sent from a phone.",
    "I am sitting at a desk.",
    "The date is at the top of the page.",
    "There is a window to my left.",
    "A copy is kept in the archive.",
    "The calendar on the wall shows March.",
    "My keyboard is grey.",
    "The bus stop is around the corner.",
)
_ANY_REMARK = "(?:" + "|".join(remark.removesuffix(".") for remark in _REMARKS) + r") ?\."


class ContentMutator(TextMutator):
    """This is the base of mutators whose changes the validity rules admit, because they can be recognised."""

    @abstractmethod
    def undo(self, text: str, seed: str) -> str:
        """Return `text` without the changes that this mutator may have made to `seed`."""


class WordSwap(ContentMutator):
    """This base class replaces listed words with others of their list. The strength is the share that is replaced.

    Every mention of a word gets the same replacement, and two different words never get the same one.
    """

    groups: ClassVar[Sequence[Sequence[str]]]

    def __init__(self) -> None:
        self._group_of = {word: group for group in self.groups for word in group}
        exceptions = "".join(rf"(?<!\b{re.escape(prefix)} )" for prefix in _NAME_PREFIXES)
        self._pattern = re.compile(rf"(?<!\w)(?a:{exceptions}(?:{'|'.join(self._group_of)}))(?!\w)", re.I)

    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        return self.apply_together([text], strength, draws)[0]

    def apply_together(self, texts: Sequence[str], strength: float, draws: Sequence[float]) -> list[str]:
        """Make the same replacements in texts that belong together, such as a premise and its hypothesis."""
        words = list(dict.fromkeys(match[0].lower() for text in texts for match in self._find(text)))
        first = int(draws[0] * len(words))
        chosen = (words[first:] + words[:first])[: count_for_share(strength, len(words))]
        replacements: dict[str, str] = {}
        for word in chosen:
            unused = [other for other in self._group_of[word] if other not in (*words, *replacements.values())]
            if unused:
                replacements[word] = unused[int((draws[1] + draws[2] * len(replacements)) % 1 * len(unused))]
        return [self._replace(text, replacements) for text in texts]

    def undo(self, text: str, seed: str) -> str:
        new_words, old_words = ([match[0].lower() for match in self._find(each)] for each in (text, seed))
        if len(new_words) != len(old_words):
            return text
        pairs = set(zip(new_words, old_words, strict=True))
        is_one_to_one = len(pairs) == len(set(new_words)) == len(set(old_words))
        if not is_one_to_one or any(new not in self._group_of[old] for new, old in pairs):
            return text
        return self._replace(text, dict(pairs))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"another {self.name}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return f"another {self.name}"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return "" if strength < 1 else f"for every {self.name}"

    def _find(self, text: str) -> list[re.Match[str]]:
        """Return the listed words. In a text that has capitals, a word without one is not a name."""
        has_capitals = not text.islower()
        return [match for match in self._pattern.finditer(text) if match[0][0].isupper() or not has_capitals]

    def _replace(self, text: str, replacements: dict[str, str]) -> str:
        for match in reversed(self._find(text)):
            word = replacements.get(match[0].lower())
            if word is not None:
                text = text[: match.start()] + _in_case_of(word, match[0]) + text[match.end() :]
        return text


class NameSwap(WordSwap):
    """Replace first names with others of the same gender, so that pronouns still fit."""

    name = "name"
    groups = (_WOMEN.split(), _MEN.split())


class PlaceSwap(WordSwap):
    """Replace countries, cities and nationalities, each with another of its kind."""

    name = "place"
    groups = (_COUNTRIES.split(), _CITIES.split(), _NATIONALITIES.split(), _NATIONALITIES_AFTER_AN.split())


class AddedSentence(ContentMutator):
    """Put up to `most` neutral sentences before or after the text. None has a negation, a number or a name."""

    name = "sentence"

    def __init__(self, most: int = 5) -> None:
        self.most = most
        self._check("most", 1, len(_REMARKS))

    def apply(self, text: str, strength: float, draws: Sequence[float]) -> str:
        first = int(draws[1] * len(_REMARKS))
        added = " ".join((_REMARKS[first:] + _REMARKS[:first])[: count_for_share(strength, self.most)])
        if not added or not text.strip():
            return text
        # Text in lower case, or with a space before its stops, gets sentences that are written alike.
        if text.islower():
            added = added.lower()
        if text.endswith((" .", " !", " ?")):
            added = added.replace(".", " .")
        is_finished = text.endswith((".", "!", "?"))
        return f"{text} {added}" if draws[0] >= 0.5 and is_finished else f"{added} {text}"

    def undo(self, text: str, seed: str) -> str:
        pattern = re.compile(_ANY_REMARK, re.I)
        added = len(pattern.findall(text)) - len(pattern.findall(seed))
        if not 0 < added <= self.most:
            return text
        return pattern.sub("", text, count=added).strip()

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        count = count_for_share(strength, self.most)
        return "an added sentence" if count == 1 else f"{count} added sentences"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "an added sentence"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"({count_for_share(strength, self.most)} or more)"


CONTENT_MUTATORS: tuple[type[ContentMutator], ...] = (NameSwap, PlaceSwap, AddedSentence)


def count_for_share(share: float, total: int) -> int:
    """Return a share of a number of things, rounded up. In floating point, 0.6 of 5 might otherwise be 4."""
    return math.ceil(round(share * total, 6))


def _in_case_of(word: str, model: str) -> str:
    if model.isupper():
        return word.upper()
    return word if model.islower() else word.capitalize()
