"""From what the user asked for to the mutators and validity rules for their kind of seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nncov.config.parameters import from_text
from nncov.config.specs import split_spec
from nncov.data.mutators import BUILT_IN
from nncov.data.mutators.base import BaseMutator, Mutator
from nncov.data.mutators.paper import paper_mutators
from nncov.data.mutators.rows import CategorySwap, NumericStep, RowMutator
from nncov.data.mutators.text import TEXT_MUTATORS, TextMutator
from nncov.errors import NncovError, UsageError, format_list, suggest_choice
from nncov.fuzzing.chains import Workshop
from nncov.fuzzing.picturing import PictureWorkshop
from nncov.fuzzing.rewriting import RowWorkshop, TextWorkshop, observed_columns
from nncov.fuzzing.seeds import PictureSeeds, RecordSeeds, Seeds
from nncov.fuzzing.validity import Conservative, Paper, RowValidity, TextValidity
from nncov.io.user_code import load_object, names_user_code

MutatorLike = str | BaseMutator | type[BaseMutator]


@dataclass(frozen=True)
class Outfit:
    preset: str
    mutators: MutatorLike | Iterable[MutatorLike] | None
    validity: str | None
    free: Sequence[str]
    freeze: Sequence[str]

    def workshop(self, given: Seeds, seeds: Seeds) -> Workshop:
        """For the `seeds` that are left of those `given`. Ranges and categories are those of all."""
        bounds, paper = split_spec(f"validity:{self.validity or ''}")[1], self.preset == "nlc-paper"
        is_table = isinstance(seeds, RecordSeeds) and not seeds.records.is_text
        if (self.free or self.freeze) and not is_table:
            raise UsageError("--free and --freeze name columns of a table, and these seeds are none. Drop them.")
        if isinstance(seeds, PictureSeeds):
            kinds = list(BUILT_IN.values())
            mutators = self._chosen(Mutator, kinds, paper_mutators() if paper else [kind() for kind in kinds])
            return PictureWorkshop(seeds, mutators, from_text(Paper if paper else Conservative, bounds))
        assert isinstance(seeds, RecordSeeds) and isinstance(given, RecordSeeds)
        if paper:
            raise UsageError("The preset nlc-paper is for images. Drop it.")
        if not is_table:
            mutators = self._chosen(TextMutator, TEXT_MUTATORS, [kind() for kind in TEXT_MUTATORS])
            return TextWorkshop(seeds, mutators, from_text(TextValidity, bounds))
        columns = observed_columns(given, self.free, self.freeze)
        for title in {*self.free, *self.freeze} - columns.keys():
            raise UsageError(f"There is no input column '{title}'. The inputs are: {format_list(columns, 30)}.")
        movable = {column.numeric for column in columns.values() if column.movable}
        if not movable:
            raise NncovError(
                "No column may change: none is a number that varies and is not frozen. Name some with --free."
            )
        usual: list[BaseMutator] = [NumericStep()] * (True in movable)
        usual += [CategorySwap()] * (False in movable)
        return RowWorkshop(
            seeds, self._chosen(RowMutator, [NumericStep, CategorySwap], usual), from_text(RowValidity, bounds), columns
        )

    def _chosen(
        self, base: type[BaseMutator], kinds: Sequence[type[BaseMutator]], usual: Sequence[BaseMutator]
    ) -> list[Any]:
        """A later one replaces an earlier one of its name, so `all` and `rotate:degrees=5` go together."""
        chosen, known, asked = dict[str, BaseMutator](), {kind.name: kind for kind in kinds}, self.mutators
        for item in [asked] if isinstance(asked, str | BaseMutator | type) else asked or ["all"]:
            named = [mutator for mutator in usual if item in ("all", mutator.name)]
            chosen |= {mutator.name: mutator for mutator in named or [_mutator(item, base, known)]}
        order = [*known, *chosen]
        return sorted(chosen.values(), key=lambda mutator: (not mutator.geometric, order.index(mutator.name)))


def _mutator(item: Any, base: type[BaseMutator], known: dict[str, type[BaseMutator]]) -> BaseMutator:
    if isinstance(item, str):
        if not names_user_code(item, known):
            name, params = split_spec(item)
            if name not in known:
                raise UsageError(f"Unknown mutator '{name}' for these seeds. {suggest_choice(name, ['all', *known])}")
            return from_text(known[name], params)
        item = load_object(item)
    if isinstance(item, type) and issubclass(item, base):
        item = from_text(item, {})
    if not isinstance(item, base) or not isinstance(getattr(item, "name", None), str):
        raise UsageError(
            f"{item!r} is no mutator for these seeds. Give a name, or a {base.__name__} that has a `name`."
        )
    return item
