"""From what the user asked for to a guide."""

from dataclasses import dataclass
from typing import Any

from nncov.criteria.base import Criterion
from nncov.criteria.registry import CriterionLike, create_criterion, registered_criteria
from nncov.errors import UsageError, suggest_choice

PRESETS = ("default", "nlc-paper")
PLAIN_GUIDES = ("auto", "margin", "none")
# Guides that name no criterion still report this one.
WATCHED = "kmnc"


@dataclass(frozen=True)
class Strategy:
    guide: str
    criterion: Criterion
    margin: bool
    """Effort follows the distance to a failure."""
    values: str
    """Which other mutants are worth keeping: "coverage", "random" or "none"."""
    preset: str

    def settings(self) -> dict[str, Any]:
        return {
            "guide": self.guide,
            "criterion": {"name": self.criterion.name, **self.criterion.params},
            "preset": self.preset,
        }


def choose_strategy(guide: CriterionLike | None, preset: str) -> Strategy:
    if preset not in PRESETS:
        raise UsageError(f"Unknown preset '{preset}'. {suggest_choice(preset, PRESETS)}")
    if guide is None:
        guide = "nlc" if preset == "nlc-paper" else "auto"
    if isinstance(guide, str) and (word := guide.strip().lower()) in PLAIN_GUIDES:
        values = {"auto": "coverage", "margin": "none", "none": "random"}[word]
        return Strategy(word, create_criterion(WATCHED), word != "none", values, preset)
    margin = isinstance(guide, str) and guide.startswith("margin+")
    criterion = _criterion(guide.removeprefix("margin+") if isinstance(guide, str) else guide)
    return Strategy("margin+" * margin + criterion.label, criterion, margin, "coverage", preset)


def _criterion(spec: CriterionLike) -> Criterion:
    try:
        return create_criterion(spec)
    except UsageError as error:
        if not str(error).startswith("Unknown criterion"):
            raise
        raise UsageError(
            f"Unknown guide '{spec}'. {suggest_choice(str(spec), [*PLAIN_GUIDES, *registered_criteria()])}"
        ) from None
