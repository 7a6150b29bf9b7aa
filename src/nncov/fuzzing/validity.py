"""Whether a mutant is still near enough to its seed to keep the seed's label."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import Any, ClassVar

from torch import Tensor

from nncov.config.parameters import Parameterised
from nncov.data.mutators.rows import ColumnSummary
from nncov.data.mutators.text import find_protected_words
from nncov.data.records import RecordValues


class Validity(Parameterised):
    steps: int
    """The longest chain."""
    repeats: ClassVar[bool]
    """A mutator may occur in a chain more than once."""


class PictureValidity(Validity, ABC):
    @abstractmethod
    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        """For pictures in [0, 1]. `seeds` have been moved as their mutants have."""


class Conservative(PictureValidity):
    """All of: a root mean square change of at most `rms`; a change beyond `change` in at most the share `area`
    of the values; and a correlation with the seed of at least `correlation`, which protects faint pictures.
    """

    name, repeats = "validity", False

    def __init__(
        self, rms: float = 0.1, change: float = 0.25, area: float = 0.03, correlation: float = 0.93, steps: int = 4
    ) -> None:
        self.rms, self.change, self.area, self.correlation, self.steps = rms, change, area, correlation, steps
        for key in ("rms", "change", "area"):
            self._check(key, 0, 1)
        self._check("correlation", -1, 1)
        self._check("steps", 1, 16)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        a, b = mutants.flatten(1), seeds.flatten(1)
        change = (a - b).abs_()
        near = change.norm(dim=1) <= self.rms * change.shape[1] ** 0.5
        local = change.gt_(self.change).mean(1) <= self.area
        a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
        spread = b.norm(dim=1)
        # A seed of one colour has no structure to keep.
        alike = ((a * b).sum(1) >= self.correlation * a.norm(dim=1) * spread) | (spread < 1e-4)
        valid: Tensor = near & local & alike
        return valid


class Paper(PictureValidity):
    """Fewer than the share `alpha` of the non-zero values changed, or none changed by more than `beta`."""

    name, repeats = "validity", True

    def __init__(self, alpha: float = 0.4, beta: float = 0.8, steps: int = 16) -> None:
        self.alpha, self.beta, self.steps = alpha, beta, steps
        self._check("alpha", 0, 1)
        self._check("beta", 0, 1)
        self._check("steps", 1, 64)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        change = (mutants - seeds).abs().flatten(1)
        few = (change > 1e-6).sum(1) < self.alpha * (seeds.flatten(1) > 0).sum(1)
        return few | (change.amax(1) <= self.beta + 1e-6)


class TextValidity(Validity):
    """Negations and numbers stay. At most the share `words` of the words change, or one, and none by two slips."""

    name, repeats = "validity", True

    def __init__(self, words: float = 0.15, steps: int = 3) -> None:
        self.words, self.steps = words, steps
        self._check("words", 0, 1)
        self._check("steps", 1, 16)

    def holds(self, text: str, seed: str) -> bool:
        old, new = (re.findall(r"\w+", each.casefold()) for each in (seed, text))
        changes = [op for op in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if op[0] != "equal"]
        changed = sum(max(b - a, d - c) for _, a, b, c, d in changes)
        pairs = [pair for _, a, b, c, d in changes for pair in zip(old[a:b], new[c:d], strict=False)]
        readable = not any(_mangled(*pair) for pair in pairs)
        return (
            bool(text.strip())
            and readable
            and changed <= max(1, self.words * len(old))
            and find_protected_words(text) == find_protected_words(seed)
        )


class RowValidity(Validity):
    """Only movable columns change. A number stays in its range, whole if it was, and within `sd` deviations."""

    name, repeats = "validity", True

    def __init__(self, sd: float = 0.2, steps: int = 3) -> None:
        self.sd, self.steps = sd, steps
        self._check("sd", 0)
        self._check("steps", 1, 16)

    def holds(self, row: RecordValues, seed: RecordValues, columns: Iterable[ColumnSummary]) -> bool:
        return all(
            new == old or self._may(new, old, column) for new, old, column in zip(row, seed, columns, strict=True)
        )

    def _may(self, new: Any, old: Any, column: ColumnSummary) -> bool:
        if not (column.movable and column.numeric):
            return column.movable and new in column.values
        if old is None or type(new) not in (int, float) or not column.low <= new <= column.high:
            return False
        return abs(new - old) <= self.sd * column.sd * (1 + 1e-9) and (new == math.floor(new) or not column.whole)


def _mangled(word: str, changed: str) -> bool:
    """A misspelling of the word, as opposed to another word, that is more than one slip away from it."""
    if (word[:2], word[-1]) != (changed[:2], changed[-1]):
        return False
    start = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, word, changed)))
    old, new = word[start:], changed[start:]
    return not (old[1:] in (new, new[1:]) or old == new[1:] or old == new[1::-1] + new[2:])
