"""Decides whether a mutant is near enough to its seed that a person would still give it the seed's label.

The parameters of these classes are the keys of the option `validity`.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any, ClassVar

from torch import Tensor

from nncov.config.specs import Parameterised
from nncov.data.mutators.rows import ColumnSummary
from nncov.data.mutators.text import find_protected_words
from nncov.data.mutators.text_content import ContentMutator
from nncov.data.records import RecordValues

# A value in [0, 1] that moves by no more than this counts as unchanged.
UNCHANGED_TOLERANCE = 1e-6


class Validity(Parameterised):
    """This is the base class of the validity rules for all kinds of input."""

    name = "validity"
    steps: int
    """The greatest length of a chain."""
    allows_repeats: ClassVar[bool] = True
    """Whether a mutator may occur in a chain more than once."""


class ImageValidity(Validity, ABC):
    """This is the base class of the validity rules for images."""

    @abstractmethod
    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        """Return whether each mutant is valid. All images are in [0, 1], and seeds are moved as their mutants are."""


class ConservativeValidity(ImageValidity):
    """These are the default rules for images. A mutant has to keep to all of them.

    Args:
        rms: The greatest root mean square change.
        change: The change in one value that counts as large.
        area: The greatest share of the values that may have a large change.
        correlation: The least correlation with the seed. It protects faint images, which small changes can wipe out.
        steps: The greatest length of a chain.
    """

    allows_repeats = False

    def __init__(
        self, rms: float = 0.1, change: float = 0.25, area: float = 0.03, correlation: float = 0.93, steps: int = 4
    ) -> None:
        self.rms = rms
        self.change = change
        self.area = area
        self.correlation = correlation
        self.steps = steps
        for key in ("rms", "change", "area"):
            self._check(key, 0, 1)
        self._check("correlation", -1, 1)
        self._check("steps", 1, 16)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        mutants = mutants.flatten(1)
        seeds = seeds.flatten(1)
        changes = (mutants - seeds).abs_()
        within_rms = changes.norm(dim=1) <= self.rms * changes.shape[1] ** 0.5
        within_area = changes.gt_(self.change).mean(1) <= self.area

        centred_mutants = mutants - mutants.mean(1, keepdim=True)
        centred_seeds = seeds - seeds.mean(1, keepdim=True)
        seed_norms = centred_seeds.norm(dim=1)
        products = (centred_mutants * centred_seeds).sum(1)
        correlated = products >= self.correlation * centred_mutants.norm(dim=1) * seed_norms
        is_flat = seed_norms < 1e-4  # A seed of one colour has no structure to keep.
        valid: Tensor = within_rms & within_area & (correlated | is_flat)
        return valid


class PaperValidity(ImageValidity):
    """These are the rules of the NLC authors' fuzzer. A mutant has to keep to either `alpha` or `beta`.

    Args:
        alpha: Fewer values may change than this share of the seed's non-zero values.
        beta: No value may change by more than this.
        steps: The greatest length of a chain.
    """

    def __init__(self, alpha: float = 0.4, beta: float = 0.8, steps: int = 16) -> None:
        self.alpha = alpha
        self.beta = beta
        self.steps = steps
        self._check("alpha", 0, 1)
        self._check("beta", 0, 1)
        self._check("steps", 1, 64)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        changes = (mutants - seeds).abs().flatten(1)
        few_changes = (changes > UNCHANGED_TOLERANCE).sum(1) < self.alpha * (seeds.flatten(1) > 0).sum(1)
        small_changes = changes.amax(1) <= self.beta + UNCHANGED_TOLERANCE
        return few_changes | small_changes


class UnboundedImageValidity(ImageValidity):
    """This admits every image. A sweep uses it, because its metric is over all inputs."""

    allows_repeats = False
    steps = 1

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        return mutants.new_ones(len(mutants)).bool()


class AudioValidity(Validity):
    """This is the rule for audio. Each mutator bounds its own change, and occurs in a chain at most once.

    Args:
        steps: The greatest length of a chain.
    """

    allows_repeats = False

    def __init__(self, steps: int = 3) -> None:
        self.steps = steps
        self._check("steps", 1, 16)


class TextValidity(Validity):
    """These are the rules for texts. Negations and numbers stay, and no word has more than one typing error.

    Swapped names and places, and added sentences, do not count as changed words if their mutators are in use.

    Args:
        words: The greatest share of the words that may change. One word always may.
        steps: The greatest length of a chain.
    """

    def __init__(self, words: float = 0.15, steps: int = 3) -> None:
        self.words = words
        self.steps = steps
        self._check("words", 0, 1)
        self._check("steps", 1, 16)
        self.admitted: Sequence[ContentMutator] = ()
        """The mutators whose changes are undone before a text is compared with its seed."""

    def holds(self, text: str, seed: str) -> bool:
        """Return whether `text` is a valid mutant of `seed`."""
        for mutator in self.admitted:
            text = mutator.undo(text, seed)
        old_words = re.findall(r"\w+", seed.casefold())
        new_words = re.findall(r"\w+", text.casefold())
        changed_words = 0
        edits = SequenceMatcher(None, old_words, new_words, autojunk=False).get_opcodes()
        for operation, old_start, old_stop, new_start, new_stop in edits:
            if operation == "equal":
                continue
            changed_words += max(old_stop - old_start, new_stop - new_start)
            pairs = zip(old_words[old_start:old_stop], new_words[new_start:new_stop], strict=False)
            if any(_has_several_typos(old_word, new_word) for old_word, new_word in pairs):
                return False
        if not text.strip() or changed_words > max(1, self.words * len(old_words)):
            return False
        return find_protected_words(text) == find_protected_words(seed)


def _has_several_typos(word: str, mutated: str) -> bool:
    """Return whether `mutated` is a misspelling of `word` that one typing error cannot explain."""
    # Typing errors keep the first two letters and the last, so anything else is another word, as in a contraction.
    if word[:2] != mutated[:2] or word[-1] != mutated[-1]:
        return False
    start = len(os.path.commonprefix([word, mutated]))  # noqa: RUF071  # These are words, not paths.
    old = word[start:]
    new = mutated[start:]
    dropped = old[1:] == new
    replaced = old[1:] == new[1:]
    inserted = old == new[1:]
    swapped = old == new[:2][::-1] + new[2:]
    return not (dropped or replaced or inserted or swapped)


class RowValidity(Validity):
    """These are the rules for table rows. Only movable columns change, and only to values like those of the seeds.

    Args:
        sd: The greatest change in a number, in standard deviations of its column.
        steps: The greatest length of a chain.
    """

    def __init__(self, sd: float = 0.2, steps: int = 3) -> None:
        self.sd = sd
        self.steps = steps
        self._check("sd", 0)
        self._check("steps", 1, 16)

    def holds(self, row: RecordValues, seed: RecordValues, columns: Iterable[ColumnSummary]) -> bool:
        """Return whether `row` is a valid mutant of `seed`."""
        cells = zip(seed, row, columns, strict=True)
        return all(new == old or self._allows_change(old, new, column) for old, new, column in cells)

    def _allows_change(self, old: Any, new: Any, column: ColumnSummary) -> bool:
        if not column.movable:
            return False
        if not column.numeric:
            return new in column.values
        if old is None or type(new) not in (int, float) or not column.low <= new <= column.high:
            return False
        if column.whole and new != math.floor(new):
            return False
        # The factor lets a step of exactly the greatest size pass, whatever the rounding.
        return bool(abs(new - old) <= self.sd * column.sd * (1 + 1e-9))


class UnboundedRowValidity(RowValidity):
    """This admits every row. A sweep uses it, because its metric is over all inputs."""

    def holds(self, row: RecordValues, seed: RecordValues, columns: Iterable[ColumnSummary]) -> bool:
        return True
