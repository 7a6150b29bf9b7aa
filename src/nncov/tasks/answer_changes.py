"""Decides whether a mutant's answer says something else than its seed's, or is only worded or spelled differently."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

from nncov.data.mutators.text import LONG_WORD, find_protected_words
from nncov.tasks.answer_matching import split_words

SHORT_ANSWER_WORDS = 8
# A longer answer has changed if less than this share of the words is common to both.
MIN_SHARED_WORDS = 1 / 3
_ARTICLES = ("a", "an", "the")


def correct_typos(answer: str, reference: str) -> str:
    """Return the answer's words, with any typing error in a word of `reference` undone.

    A model that copies a name from the prompt is right to copy the mutant's spelling of it.
    """
    known = split_words(reference)
    words = split_words(answer)
    return " ".join(word if word in known else next((k for k in known if _is_typo(word, k)), word) for word in words)


def has_changed(original: str, answer: str) -> bool:
    """Return whether an answer differs in substance from the original one, as far as its words show that.

    A short answer has changed if a word is replaced, or if its numbers or negations differ. A long one may be worded
    in many ways, so it has changed only if most of its words are others.
    """
    old = _count_words(split_words(original))
    new = _count_words(correct_typos(answer, original).split())
    if not old or not new:
        return old != new
    if min(old.total(), new.total()) > SHORT_ANSWER_WORDS:
        return 2 * (old & new).total() < MIN_SHARED_WORDS * (old.total() + new.total())
    is_replaced = bool(old.keys() - new.keys()) and bool(new.keys() - old.keys())
    return is_replaced or set(find_protected_words(original)) != set(find_protected_words(answer))


def _count_words(words: Sequence[str]) -> Counter[str]:
    """Count the words but the articles, unless there are no others, as in the answer "A"."""
    return Counter([word for word in words if word not in _ARTICLES] or words)


def _is_typo(word: str, correct: str) -> bool:
    """Return whether one of the built-in typing errors, which keep both ends of a long word, makes `word`."""
    keeps_ends = word[:2] == correct[:2] and word[-1] == correct[-1]
    if not (keeps_ends and correct.isalpha() and len(correct) >= LONG_WORD and len(correct) - len(word) in (0, 1)):
        return False
    return sum(block.size for block in SequenceMatcher(None, word, correct).get_matching_blocks()) >= len(correct) - 1
