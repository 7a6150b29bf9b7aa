"""Says how the entities of a mutated sentence depart from those that the model found in the original."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from nncov.data.tags import OUTSIDE, Entity, find_entities
from nncov.tasks.fuzzing import Change

Tagged = dict[str, Any]
"""A sentence's "words" and "tags". The tag of a word that is not scored is None.

A model's output also has the "confidence" of each tag.
"""

# A mutant fails only where the model gives its wrong tag at least this probability.
CLEAR_CONFIDENCE = 0.7
# Without labels, only what the model is this sure of is taken to be right.
SURE_CONFIDENCE = 0.99


def make_target(label: Tagged | None, output: Tagged, are_plain: bool) -> Tagged | None:
    """Return the tags that the model got right, with None for all other words. Without an entity, return None."""
    predicted = set(find_entities(output["tags"], are_plain))
    is_scored = np.array([tag is not None for tag in output["tags"]], bool)
    if label is None:
        is_scored &= np.asarray(output["confidence"]) >= SURE_CONFIDENCE
        expected = {entity for entity in predicted if is_scored[entity.start : entity.stop].all()}
    else:
        is_scored &= [tag is not None for tag in label["tags"]]
        expected = set(find_entities(label["tags"], are_plain))
    tags: list[str | None] = [OUTSIDE if flag else None for flag in is_scored]
    for entity in expected ^ predicted:
        tags[entity.start : entity.stop] = [None] * (entity.stop - entity.start)
    for name, start, stop in expected & predicted:
        tags[start:stop] = [name] if are_plain else [f"B-{name}"] + [f"I-{name}"] * (stop - start - 1)
    return {"words": list(output["words"]), "tags": tags} if expected & predicted else None


def line_up(words: Sequence[str], changed: Sequence[str]) -> list[int | None]:
    """Return where each word is in a changed sentence, or None if it was dropped, split or joined."""
    places: list[int | None] = [None] * len(words)
    for _, start, stop, new_start, new_stop in SequenceMatcher(None, words, changed, autojunk=False).get_opcodes():
        if stop - start == new_stop - new_start:
            places[start:stop] = range(new_start, new_stop)
    edits = sum(place is None or changed[place] != word for word, place in zip(words, places, strict=True))
    # Among repeated words, the longest common stretch need not be the one in place.
    if len(words) == len(changed) and sum(a != b for a, b in zip(words, changed, strict=True)) <= edits:
        return list(range(len(words)))
    return places


def carry_tags(target: Tagged, words: Sequence[str], are_plain: bool) -> tuple[list[str | None], dict[Entity, int]]:
    """Return the target's tags on the words of a changed sentence, and its entities there with their old starts."""
    places = line_up(target["words"], words)
    tags: list[str | None] = [None] * len(words)
    for tag, place in zip(target["tags"], places, strict=True):
        if place is not None and tag == OUTSIDE:
            tags[place] = tag
    starts = {}
    for name, start, stop in find_entities(target["tags"], are_plain):
        first = places[start]
        if first is not None and places[start:stop] == list(range(first, first + stop - start)):
            tags[first : first + stop - start] = target["tags"][start:stop]
            starts[Entity(name, first, first + stop - start)] = start
    return tags, starts


def compare_entities(target: Tagged, output: Tagged, are_plain: bool) -> Change:
    """Name each entity that was clearly lost or changed, and each that appeared where the original had none."""
    words = output["words"]
    tags, starts = carry_tags(target, words, are_plain)
    predicted = find_entities(output["tags"], are_plain)
    is_scored = np.array([None not in pair for pair in zip(tags, output["tags"], strict=True)], bool)
    marks = zip(_mark_words(list(starts), len(words)), _mark_words(predicted, len(words)), strict=True)
    is_wrong = is_scored & [before != after for before, after in marks]
    confidence = np.nan_to_num(output["confidence"])
    is_clear = is_wrong & (confidence >= CLEAR_CONFIDENCE)

    def quote(entity: Entity) -> str:
        return f"'{' '.join(words[entity.start : entity.stop])}' as {entity.type}"

    failures = {}
    reported: set[Entity] = set()
    for entity, number in starts.items():
        found = [other for other in predicted if other.overlaps(entity)]
        start = min(other.start for other in (entity, *found))
        stop = max(other.stop for other in (entity, *found))
        is_new = entity not in found and reported.isdisjoint(found)  # Two entities that merge are one failure.
        if is_new and is_scored[start:stop].all() and is_clear[start:stop].any():
            reported.update(found)
            instead = f"tagged {' and '.join(map(quote, found))}, and not" if found else "missed"
            failures[number] = f"{instead} {quote(entity)}"
    for entity in predicted:
        span = slice(entity.start, entity.stop)
        if all(tag == OUTSIDE for tag in tags[span]) and is_clear[span].any():
            failures.setdefault(len(target["words"]), f"tagged {quote(entity)}, which is no entity")
    leads = np.where(is_wrong, CLEAR_CONFIDENCE - confidence, confidence)[is_scored]
    margin = float(leads.min()) if len(leads) else 1.0
    return Change(failures, -abs(margin) if failures else max(abs(margin), 1e-6))


def _mark_words(entities: Sequence[Entity], count: int) -> list[tuple[str, bool]]:
    """Return for each word its entity's type, and whether it is the first word, whatever the scheme of the tags."""
    marks = [("", False)] * count
    for name, start, stop in entities:
        marks[start:stop] = [(name, position == start) for position in range(start, stop)]
    return marks
