"""From what the user asked for to a guide, mutators and validity rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nncov.criteria.base import Criterion
from nncov.criteria.registry import CriterionLike, create, registered
from nncov.errors import UsageError, suggest
from nncov.fuzzing.mutators import BUILT_IN
from nncov.fuzzing.mutators.base import Mutator
from nncov.fuzzing.mutators.paper import paper_mutators
from nncov.fuzzing.validity import Conservative, Paper, Validity
from nncov.parameters import from_text
from nncov.specs import split_spec
from nncov.usercode import is_location, load_object

MutatorLike = str | Mutator | type[Mutator]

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
    mutators: list[Mutator]
    validity: Validity

    def settings(self) -> dict[str, Any]:
        return {
            "guide": self.guide,
            "criterion": {"name": self.criterion.name, **self.criterion.params},
            "preset": self.preset,
            "mutators": {mutator.name: mutator.params for mutator in self.mutators},
            "validity": self.validity.params,
        }


def choose_strategy(
    guide: CriterionLike | None,
    preset: str,
    mutators: MutatorLike | Iterable[MutatorLike] | None,
    validity: str | None,
) -> Strategy:
    if preset not in PRESETS:
        raise UsageError(f"Unknown preset '{preset}'. {suggest(preset, PRESETS)}")
    paper = preset == "nlc-paper"
    rules = from_text(Paper if paper else Conservative, split_spec(f"validity:{validity or ''}")[1])
    chosen = _mutators(mutators, paper_mutators() if paper else [kind() for kind in BUILT_IN.values()])
    if guide is None:
        guide = "nlc" if paper else "auto"
    if isinstance(guide, str) and (word := guide.strip().lower()) in PLAIN_GUIDES:
        values = {"auto": "coverage", "margin": "none", "none": "random"}[word]
        return Strategy(word, create(WATCHED), word != "none", values, preset, chosen, rules)
    margin = isinstance(guide, str) and guide.startswith("margin+")
    criterion = _criterion(guide.removeprefix("margin+") if isinstance(guide, str) else guide)
    return Strategy("margin+" * margin + criterion.label, criterion, margin, "coverage", preset, chosen, rules)


def _criterion(spec: CriterionLike) -> Criterion:
    try:
        return create(spec)
    except UsageError as error:
        if not str(error).startswith("Unknown criterion"):
            raise
        raise UsageError(f"Unknown guide '{spec}'. {suggest(str(spec), [*PLAIN_GUIDES, *registered()])}") from None


def _mutators(asked: MutatorLike | Iterable[MutatorLike] | None, usual: list[Mutator]) -> list[Mutator]:
    """A later one replaces an earlier one of its name, so `all` and `rotate:degrees=5` go together."""
    chosen: dict[str, Mutator] = {}
    for item in [asked] if isinstance(asked, str | Mutator | type) else asked or ["all"]:
        named = [mutator for mutator in usual if item in ("all", mutator.name)]
        chosen |= {mutator.name: mutator for mutator in named or [_mutator(item)]}
    order = [*BUILT_IN, *chosen]
    return sorted(chosen.values(), key=lambda mutator: (not mutator.geometric, order.index(mutator.name)))


def _mutator(item: Any) -> Mutator:
    if isinstance(item, str):
        if is_location(item, BUILT_IN):
            item = load_object(item)
        else:
            name, params = split_spec(item)
            if name not in BUILT_IN:
                raise UsageError(f"Unknown mutator '{name}'. {suggest(name, ['all', *BUILT_IN])}")
            return from_text(BUILT_IN[name], params)
    if isinstance(item, type) and issubclass(item, Mutator):
        item = from_text(item, {})
    if not isinstance(item, Mutator) or not isinstance(getattr(item, "name", None), str):
        raise UsageError(f"{item!r} is not a mutator. Give a name such as 'rotate', or a Mutator that has a `name`.")
    return item
