"""Draws two texts side by side, and marks the words in which they differ."""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from nncov.tasks.drawings import Drawing, Panel, Span

# Aligning takes quadratic time, and a report has no room for more.
MAX_WORDS = 400
_WORD = re.compile(r"\S+")


def draw_word_difference(
    expected: str | None, predicted: str, normalise: Callable[[str], str] = str, sound: bytes | None = None
) -> Drawing:
    """Show both texts as they are written, and mark the words that the other text lacks at that place.

    Args:
        expected: The label. If it is None, the prediction is shown without marks.
        predicted: The model's text.
        normalise: Maps a word to the form in which it is compared. A word that it makes empty is never marked.
        sound: The input as a sound file, if it is a clip.
    """
    texts = [_shorten(expected or ""), _shorten(predicted)]
    if expected is None:
        return Drawing(Panel(), Panel.of_text(texts[1]), sound)
    words = [[word for word in _WORD.finditer(text) if normalise(word[0])] for text in texts]
    left, right = ([normalise(word[0]) for word in side] for side in words)
    changes = [change for change in SequenceMatcher(None, left, right, False).get_opcodes() if change[0] != "equal"]
    missing = [words[0][start:stop] for _, start, stop, _, _ in changes]
    added = [words[1][start:stop] for _, _, _, start, stop in changes]
    return Drawing(_mark(texts[0], missing), _mark(texts[1], added), sound)


def _mark(text: str, stretches: Sequence[Sequence[re.Match[str]]]) -> Panel:
    """Cut a text into spans, with a marked one for each stretch of consecutive words."""
    spans = []
    position = 0
    for words in filter(None, stretches):
        start = words[0].start()
        spans.append(Span(text[position:start]))
        position = words[-1].end()
        spans.append(Span(text[start:position], is_wrong=True))
    spans.append(Span(text[position:]))
    return Panel(tuple(span for span in spans if span.text))


def _shorten(text: str) -> str:
    words = list(_WORD.finditer(text))
    return text if len(words) <= MAX_WORDS else text[: words[MAX_WORDS - 1].end()] + " …"
