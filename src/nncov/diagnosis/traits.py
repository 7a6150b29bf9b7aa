"""Search the attributes of a group and of the rest for the trait that best separates them.

Every trait is a yes-or-no test of an input, scored by Youden's J: the share of the group that passes it, less the share
of the rest that does. A trait must also be significant after a correction for all the tests that were tried.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import hypergeom

from nncov.data.properties import encode_categories, format_cell, is_numeric
from nncov.diagnosis.user_groups import MAX_NUMERIC_VALUES

TraitSource = Literal["image", "text", "table", "audio", "metadata", "class", "predicted", "confidence", "words"]

_ALPHA = 0.01
_THRESHOLDS = 32
_MAX_VALUES_NAMED = 3
_MIN_VALUE_GAIN = 0.15

# Where two traits separate about equally well, the likelier cause is named. Darkness also lowers the contrast, noise
# also looks like sharpness, and nearly anything that breaks a model also lowers its confidence.
_SOURCE_BONUS = {"metadata": 0.06, "predicted": -0.03, "words": -0.03, "confidence": -0.15}
_IMAGE_BONUS = {
    "brightness": 0.05,
    "noise": 0.03,
    "warmth": 0.03,
    "greenness": 0.02,
    "contrast": 0.01,
    "flatness": -0.05,
    "width": -0.1,
    "height": -0.1,
}

# The words for lower and for higher values of each property. None stands for a direction that would mislead.
_PHRASES = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("blurrier", "sharper"),
    "noise": (None, "noisier"),
    "flatness": ("with fewer areas of one flat colour", "with more areas of one flat colour"),
    "blockiness": (None, "with stronger JPEG blocks"),
    "saturation": ("less colourful", "more colourful"),
    "warmth": ("tinted blue", "tinted orange"),
    "greenness": ("tinted purple", "tinted green"),
    "width": ("narrower before resizing", "wider before resizing"),
    "height": ("less tall before resizing", "taller before resizing"),
    "length": ("shorter", "longer"),
    "negation": ("without a negation", "with a negation"),
    "capitals": ("with fewer capital letters", "with more capital letters"),
    "duration": ("shorter", "longer"),
    "loudness": ("quieter", "louder"),
    "noise floor": ("with a lower noise floor", "with a higher noise floor"),
    "pauses": ("with a lower share of pauses", "with a higher share of pauses"),
    "clipping": (None, "with a higher share of clipped samples"),
    "bandwidth": ("narrower in bandwidth", "wider in bandwidth"),
    "confidence": ("low confidence", "high confidence"),
}
_UNITS = {"length": " words", "width": " pixels", "height": " pixels"}
_UNITS |= {"duration": " s", "loudness": " dB", "noise floor": " dB", "bandwidth": " Hz"}


@dataclass(frozen=True)
class Trait:
    """This is one way in which a group differs from the rest.

    Attributes:
        name: The property or column, such as "brightness".
        text: The trait with its effect, such as "darker (mean 0.18 against 0.47)".
        direction: 1 if the group has more of it, and -1 if it has less.
        group_value: The group's mean for a property, and else the share of the group that has the trait.
        rest_value: The same for the rest.
        separation: The share of the group that has the trait, less the share of the rest.
    """

    source: TraitSource
    name: str
    text: str
    direction: int
    group_value: float
    rest_value: float
    separation: float


@dataclass(frozen=True, eq=False)
class TraitCandidate:
    """A candidate is a trait, with whether each input has it, and the number of tests that it was the best of."""

    trait: Trait
    holds: np.ndarray
    tests: int


def measure_separation(holds: np.ndarray, is_member: np.ndarray) -> float:
    """Return the share of the members for which a trait holds, less that share of the rest."""
    return float(holds[is_member].mean() - holds[~is_member].mean())


def finite_mean(values: np.ndarray) -> float:
    """Return the mean of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean(dtype=np.float64)) if len(finite) else float("nan")


class TraitSearch:
    """This searches columns, which are keyed by their source and name, and the words of each input."""

    def __init__(
        self, is_member: np.ndarray, columns: Mapping[tuple[TraitSource, str], np.ndarray], words: list[set[str]] | None
    ) -> None:
        self.is_member = is_member
        self._numbers: dict[tuple[TraitSource, str], np.ndarray] = {}
        # For each input, the set of its values: one category, none if it is missing, or all its words.
        self._value_sets: dict[tuple[TraitSource, str], list[set[str]]] = {}
        for key, values in columns.items():
            self._add_column(key, values)
        if words is not None:
            self._value_sets["words", "words"] = words

    def find_best(self, among: np.ndarray, min_separation: float) -> TraitCandidate | None:
        """Return the significant trait that best separates the members from the rest `among` some inputs."""
        is_member = self.is_member[among]
        if is_member.all() or not is_member.any():
            return None
        candidates = [*self._propose_thresholds(among), *self._propose_values(among)]
        for candidate in sorted(candidates, key=lambda candidate: -self._rate(candidate, among)):
            holds = candidate.holds[among]
            if measure_separation(holds, is_member) >= min_separation:
                p = hypergeom.sf(holds[is_member].sum() - 1, len(holds), holds.sum(), is_member.sum())
                if p * candidate.tests * len(candidates) <= _ALPHA:
                    return candidate
        return None

    def _rate(self, candidate: TraitCandidate, among: np.ndarray) -> float:
        trait = candidate.trait
        bonus = _IMAGE_BONUS.get(trait.name, 0) if trait.source == "image" else _SOURCE_BONUS.get(trait.source, 0)
        return measure_separation(candidate.holds[among], self.is_member[among]) + bonus

    def _add_column(self, key: tuple[TraitSource, str], values: np.ndarray) -> None:
        if is_numeric(values):
            self._numbers[key] = values.astype(np.float64)
            # A few numbers may be codes, such as those of cameras, of which one in the middle stands out.
            if key[0] not in ("metadata", "table") or len(np.unique(values)) > MAX_NUMERIC_VALUES:
                return
        categories, codes = encode_categories(values)
        # An attribute that one side lacks, such as the labels of new data, would separate the two perfectly.
        if (codes[self.is_member] >= 0).any() and (codes[~self.is_member] >= 0).any():
            value_sets = [*({category} for category in categories), set()]
            self._value_sets[key] = [value_sets[code] for code in codes.tolist()]

    def _propose_thresholds(self, among: np.ndarray) -> Iterator[TraitCandidate]:
        """Yield the best upper limit and the best lower limit of each numeric column."""
        for (source, name), values in self._numbers.items():
            for direction in (-1, 1):
                if source in ("image", "text", "audio", "confidence") and _find_phrase(name, direction) is None:
                    continue
                signed = direction * values
                inside = np.sort(signed[among & self.is_member & np.isfinite(values)])
                outside = np.sort(signed[among & ~self.is_member & np.isfinite(values)])
                if len(inside) and len(outside):
                    limits = np.unique(inside[np.arange(_THRESHOLDS) * len(inside) // _THRESHOLDS])
                    gains = outside.searchsorted(limits) / len(outside) - inside.searchsorted(limits) / len(inside)
                    limit = limits[gains.argmax()]
                    trait = self._describe_threshold(source, name, direction, direction * limit)
                    yield TraitCandidate(trait, signed >= limit, len(limits))

    def _describe_threshold(self, source: TraitSource, name: str, direction: int, limit: float) -> Trait:
        values = self._numbers[source, name]
        holds = direction * values >= direction * limit
        if source in ("metadata", "table"):
            bound = "at least" if direction > 0 else "at most"
            return self._describe_shares(source, name, f"{name} {bound} {format_cell(limit)}", holds, direction)
        phrase = _find_phrase(name, direction) or name
        if name == "negation":
            return self._describe_shares(source, name, phrase, holds, direction)
        group_mean = finite_mean(values[self.is_member])
        rest_mean = finite_mean(values[~self.is_member])
        decimals = _choose_decimals(max(abs(group_mean), abs(rest_mean)))
        text = f"{phrase} (mean {group_mean:,.{decimals}f}{_UNITS.get(name, '')} against {rest_mean:,.{decimals}f})"
        return Trait(source, name, text, direction, group_mean, rest_mean, measure_separation(holds, self.is_member))

    def _propose_values(self, among: np.ndarray) -> Iterator[TraitCandidate]:
        """Yield, for each column of categories and for the words, the few values that best mark the group."""
        members = (among & self.is_member).sum()
        others = (among & ~self.is_member).sum()
        for (source, name), value_sets in self._value_sets.items():
            chosen: list[str] = []
            holds = np.zeros(len(among), dtype=bool)
            tests = 1
            while len(chosen) < _MAX_VALUES_NAMED:
                inside = _count_values(value_sets, among & ~holds & self.is_member)
                outside = _count_values(value_sets, among & ~holds & ~self.is_member)
                gains = {value: inside[value] / members - outside[value] / others for value in sorted(inside)}
                best = max(gains, key=gains.__getitem__, default=None)
                if best is None or gains[best] < _MIN_VALUE_GAIN:
                    break
                chosen.append(best)
                holds |= np.array([best in values for values in value_sets])
                tests *= len(inside.keys() | outside.keys())
            if chosen:
                yield TraitCandidate(
                    self._describe_shares(source, name, _describe_values(source, name, chosen), holds), holds, tests
                )

    def _describe_shares(
        self, source: TraitSource, name: str, phrase: str, holds: np.ndarray, direction: int = 1
    ) -> Trait:
        group_share = float(holds[self.is_member].mean())
        rest_share = float(holds[~self.is_member].mean())
        text = f"{phrase} ({group_share:.0%} against {rest_share:.0%})"
        return Trait(source, name, text, direction, group_share, rest_share, group_share - rest_share)


def _count_values(value_sets: list[set[str]], is_counted: np.ndarray) -> Counter[str]:
    return Counter(value for row in np.flatnonzero(is_counted).tolist() for value in value_sets[row])


def _find_phrase(name: str, direction: int) -> str | None:
    lower, higher = _PHRASES.get(name, (f"lower in {name}", f"higher in {name}"))
    return higher if direction > 0 else lower


def _describe_values(source: TraitSource, name: str, values: list[str]) -> str:
    if source == "words":
        return "with the word " + " or ".join(f"'{word}'" for word in values)
    openings = {"class": "labelled", "predicted": "predicted as"}
    return f"{openings.get(source, f'{name} is')} {' or '.join(values)}"


def _choose_decimals(size: float) -> int:
    """Return the number of decimals that shows about two digits of a number of this size."""
    if size >= 10:
        return 0
    return 3 if size < 0.1 else 2
