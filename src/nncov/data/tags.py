"""Read the tags of a sentence's words as entities, in any of the usual schemes.

An entity is read as the CoNLL evaluation script reads it, and as seqeval does by default: a tag that cannot continue
the entity before it starts a new one.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"
UNTYPED = "entity"
"""The type of the bare tags B and I."""

# BILOU and BMES have other letters for the same places.
_PLACES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I"}
_PREFIXED = re.compile(r"(?P<place>[BIESLUM])[-_](?P<type>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<place>[BIES])")


class Entity(NamedTuple):
    """An entity is the words from `start` up to, but not including, `stop`."""

    type: str
    start: int
    stop: int

    def overlaps(self, other: "Entity") -> bool:
        """Tell whether the two have a word in common."""
        return self.start < other.stop and other.start < self.stop


@lru_cache(maxsize=4096)
def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's place, which is B, I, E, S, O, or "" if it states none, and its type."""
    if tag in (OUTSIDE, "o"):
        return OUTSIDE, ""
    if tag in ("B", "I"):
        return tag, UNTYPED
    match = _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)
    return (_PLACES[match["place"].upper()], match["type"]) if match else ("", tag)


def list_types(tags: Iterable[str]) -> list[str]:
    """Return the types that these tags name, each once and in their order."""
    return [name for name in dict.fromkeys(split_tag(tag)[1] for tag in tags) if name]


def name_scheme(tags: Iterable[str]) -> str:
    """Return "IOBES", "IOB" or "IO", or "plain" for tags that mark no entities, such as parts of speech."""
    places = {split_tag(tag)[0] for tag in tags}
    if places & {"E", "S"}:
        return "IOBES"
    if "B" in places:
        return "IOB"
    return "IO" if places & {"I", OUTSIDE} else "plain"


def find_entities(tags: Sequence[str | None], are_plain: bool = False) -> list[Entity]:
    """Return the entities of a sentence. A word whose tag is None is passed over.

    With `are_plain`, each word is an entity of its own, so that F1 is the share of words with the right tag.
    """
    entities: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        if tag is None:
            continue
        place, name = split_tag(tag)
        place = "S" if are_plain else place or "I"
        if place in "IE" and is_open and entities[-1].type == name:
            entities[-1] = entities[-1]._replace(stop=position + 1)
        elif place != OUTSIDE:
            entities.append(Entity(name, position, position + 1))
        is_open = place in "BI"
    return entities
