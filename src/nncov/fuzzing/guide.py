"""Turns the options `guide` and `preset` into a guide, which says what steers the search."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nncov.criteria.base import Criterion
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.registry import CriterionLike, UnknownCriterion, create_criterion, registered_criteria
from nncov.errors import NncovError, UsageError, option, suggest_choice
from nncov.fuzzing.corpus import Corpus, MarginCorpus, PaperCorpus, UniformCorpus
from nncov.fuzzing.transfer_corpus import TransferCorpus

KeepRule = Literal["coverage", "random", "nothing"]

PAPER_PRESET = "nlc-paper"
PRESETS = ("default", PAPER_PRESET)
# These guides name no criterion, and report the coverage of DEFAULT_CRITERION.
NAMED_GUIDES: dict[str, KeepRule] = {"auto": "coverage", "margin": "nothing", "transfer": "nothing", "none": "random"}
DEFAULT_CRITERION = "kmnc"
MARGIN_PREFIX = "margin+"
# The guide `none`, which is the control, keeps this share of the mutants.
RANDOM_KEEP_SHARE = 0.1


@dataclass(frozen=True)
class Guide:
    """Says which mutants are interesting, and which kind of corpus chooses the parents."""

    name: str
    criterion: Criterion
    """The criterion whose coverage is reported. Each search works on a fresh copy."""
    follows_margins: bool
    """Whether effort goes to the mutants that are nearest to a failure."""
    keeps: KeepRule
    """Which mutants are interesting: those that add coverage, some at random, or none."""
    preset: str
    transfers: bool = False
    """Whether the chains of failures are tried on other seeds, if no margins are followed."""

    def as_control(self) -> "Guide":
        """Return the guide `none`, but reporting the coverage of this guide's criterion."""
        return replace(self, name="none", follows_margins=False, keeps="random", transfers=False)

    def select_interesting(self, gains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return whether each mutant is interesting, given the coverage that it added."""
        if self.keeps == "coverage":
            return gains > 0
        if self.keeps == "random":
            return rng.random(len(gains)) < RANDOM_KEEP_SHARE
        return np.zeros(len(gains), bool)

    def uses_transfer(self, seed_margins: np.ndarray) -> bool:
        """Return whether parents come from `TransferCorpus`. `finite` and a user's function have no margins."""
        return self.transfers and not (self.follows_margins and seed_margins.size)

    def create_corpus(self, seed_targets: np.ndarray, seed_margins: np.ndarray) -> Corpus:
        """Create a corpus that holds only the seeds, from their nearest targets and their margins to those."""
        if self.uses_transfer(seed_margins):
            return TransferCorpus(len(seed_margins))
        if self.follows_margins and seed_margins.size:
            return MarginCorpus(seed_targets, seed_margins)
        if self.preset == PAPER_PRESET:
            return PaperCorpus(len(seed_margins))
        return UniformCorpus(len(seed_margins))


def choose_guide(spec: CriterionLike | None, preset: str, has_reference: bool) -> Guide:
    """Create a guide from a name such as "auto" or "margin+nlc", or from a criterion."""
    if preset not in PRESETS:
        raise UsageError(f"Unknown preset '{preset}'. {suggest_choice(preset, PRESETS)}")
    if spec is None:
        spec = "nlc" if preset == PAPER_PRESET else "auto"
    follows_margins = False
    if isinstance(spec, str):
        name = spec.strip().lower()
        if name in NAMED_GUIDES:
            # `auto` takes what found most for each oracle in benchmarks/guidance.py.
            return Guide(
                name,
                create_criterion(DEFAULT_CRITERION),
                follows_margins=name in ("auto", "margin"),
                keeps=NAMED_GUIDES[name],
                preset=preset,
                transfers=name in ("auto", "transfer"),
            )
        follows_margins = spec.startswith(MARGIN_PREFIX)
        spec = spec.removeprefix(MARGIN_PREFIX)
    try:
        criterion = create_criterion(spec)
    except UnknownCriterion:
        choices = [*NAMED_GUIDES, *registered_criteria()]
        raise UsageError(f"Unknown guide '{spec}'. {suggest_choice(str(spec), choices)}") from None
    name = MARGIN_PREFIX + criterion.label if follows_margins else criterion.label
    return Guide(name, _adapt_to_reference(criterion, has_reference), follows_margins, "coverage", preset)


def _adapt_to_reference(criterion: Criterion, has_reference: bool) -> Criterion:
    """Make NLC start from the reference's state if there is a reference. Refuse a criterion that has to and cannot."""
    if isinstance(criterion, NeuralCoverage):
        return NeuralCoverage(**{**criterion.params, "prior": has_reference})
    if criterion.needs_prior and not has_reference:
        raise NncovError(
            f"Reference data is needed for {criterion.label}. Give it with {option('train')} or {option('profile')}."
        )
    return criterion
