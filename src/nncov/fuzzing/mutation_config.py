"""Chooses mutators and validity rules for image, text or table seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nncov.config.specs import from_text, split_spec
from nncov.data.mutators import BUILT_IN
from nncov.data.mutators.audio import AUDIO_MUTATORS, AudioMutator
from nncov.data.mutators.base import BaseMutator, Mutator
from nncov.data.mutators.geometry import Affine
from nncov.data.mutators.paper import paper_mutators
from nncov.data.mutators.rows import CategorySwap, ColumnSummary, NumericStep, RowMutator
from nncov.data.mutators.text import TEXT_MUTATORS, TextMutator
from nncov.errors import NncovError, UsageError, format_list, option, suggest_choice
from nncov.fuzzing.audio_engine import AudioMutationEngine
from nncov.fuzzing.chains import MutationEngine
from nncov.fuzzing.engines import ImageMutationEngine, MixedImageMutationEngine, RowMutationEngine, TextMutationEngine
from nncov.fuzzing.guide import PAPER_PRESET
from nncov.fuzzing.seeds import AudioSeeds, ImageSeeds, MixedImageSeeds, RecordSeeds, Seeds
from nncov.fuzzing.validity import (
    AudioValidity,
    ConservativeValidity,
    ImageValidity,
    PaperValidity,
    RowValidity,
    TextValidity,
)
from nncov.io.user_code import load_object, names_user_code
from nncov.tasks.base import Task

MutatorLike = str | BaseMutator | type[BaseMutator]


@dataclass(frozen=True)
class MutationConfig:
    """Holds the options of `fuzz` that say how seeds may be changed."""

    preset: str
    mutators: MutatorLike | Iterable[MutatorLike] | None
    validity: str | None
    free: Sequence[str]
    freeze: Sequence[str]
    task_mutators: Sequence[MutatorLike] | None = None
    """The mutators that the task uses by default, in place of all that suit the seeds."""
    task_validity: str = ""
    moves_labels: bool = False

    def for_task(self, task: Task) -> "MutationConfig":
        """Return this configuration with a task's defaults, except under the paper's preset, which has its own."""
        config = replace(self, moves_labels=task.moves_labels)
        if self.preset == PAPER_PRESET:
            return config
        return replace(config, task_mutators=task.fuzz_mutators, task_validity=task.fuzz_validity)

    def create_engine(self, all_seeds: Seeds, seeds: Seeds) -> MutationEngine:
        """Create the engine that mutates `seeds`.

        A table's ranges and categories are taken from `all_seeds`, which also has the seeds that were set aside.
        """
        bounds = split_spec(f"validity:{self.task_validity}")[1] | split_spec(f"validity:{self.validity or ''}")[1]
        is_table = isinstance(seeds, RecordSeeds) and not seeds.records.is_text
        if (self.free or self.freeze) and not is_table:
            raise UsageError(
                f"{option('free')} and {option('freeze')} name columns of a table, and these seeds are not a table. "
                "Leave them out."
            )
        if isinstance(seeds, ImageSeeds):
            return self._create_image_engine(seeds, bounds)
        if self.preset == PAPER_PRESET:
            raise UsageError(f"{option('preset', PAPER_PRESET)} is for images, and these seeds are not. Leave it out.")
        if isinstance(seeds, AudioSeeds):
            clip_mutators = self._choose_mutators(AudioMutator, AUDIO_MUTATORS, [kind() for kind in AUDIO_MUTATORS])
            return AudioMutationEngine(seeds, clip_mutators, from_text(AudioValidity, bounds))
        assert isinstance(seeds, RecordSeeds) and isinstance(all_seeds, RecordSeeds)
        if is_table:
            return self._create_row_engine(all_seeds, seeds, bounds)
        defaults = [mutator_class() for mutator_class in TEXT_MUTATORS]
        mutators = self._choose_mutators(TextMutator, TEXT_MUTATORS, defaults)
        return TextMutationEngine(seeds, mutators, from_text(TextValidity, bounds))

    def _create_image_engine(self, seeds: ImageSeeds, bounds: dict[str, str]) -> MutationEngine:
        classes = list(BUILT_IN.values())
        validity: ImageValidity
        if self.preset == PAPER_PRESET:
            mutators = self._choose_mutators(Mutator, classes, paper_mutators())
            validity = from_text(PaperValidity, bounds)
        else:
            mutators = self._choose_mutators(Mutator, classes, [mutator_class() for mutator_class in classes])
            validity = from_text(ConservativeValidity, bounds)
        for mutator in mutators:
            if self.moves_labels and mutator.geometric and not isinstance(mutator, Affine):
                raise UsageError(
                    f"The mutator {mutator.name} is geometric, and does not say where masks and boxes go. "
                    "Make it a subclass of nncov.data.mutators.geometry.Affine, or leave it out."
                )
        engine_class = MixedImageMutationEngine if isinstance(seeds, MixedImageSeeds) else ImageMutationEngine
        return engine_class(seeds, mutators, validity)

    def _create_row_engine(self, all_seeds: RecordSeeds, seeds: RecordSeeds, bounds: dict[str, str]) -> MutationEngine:
        records = all_seeds.records
        columns = {
            name: ColumnSummary.of(name, records.column(position), self.free, self.freeze)
            for position, name in enumerate(records.columns)
        }
        unknown = [name for name in (*self.free, *self.freeze) if name not in columns]
        if unknown:
            raise UsageError(f"There is no input column '{unknown[0]}'. The inputs are: {format_list(columns, 30)}.")
        defaults: list[BaseMutator] = []
        if any(column.movable and column.numeric for column in columns.values()):
            defaults.append(NumericStep())
        if any(column.movable and not column.numeric for column in columns.values()):
            defaults.append(CategorySwap())
        if not defaults:
            raise NncovError(
                "No column may change, because none is a number that varies and is not frozen. "
                f"Name some with {option('free')}."
            )
        mutators = self._choose_mutators(RowMutator, [NumericStep, CategorySwap], defaults)
        return RowMutationEngine(seeds, mutators, from_text(RowValidity, bounds), columns)

    def _choose_mutators(
        self,
        base_class: type[BaseMutator],
        built_in_classes: Sequence[type[BaseMutator]],
        defaults: Sequence[BaseMutator],
    ) -> list[Any]:
        """Return the mutators that the user asked for, with the geometric ones first and then in the built-in order.

        A later mutator replaces an earlier one of the same name, so `all` and `rotate:degrees=5` go together.
        """
        built_in = {mutator_class.name: mutator_class for mutator_class in built_in_classes}
        if self.task_mutators is not None:
            defaults = [_create_mutator(spec, base_class, built_in) for spec in self.task_mutators]
        specs = self.mutators
        if isinstance(specs, str | BaseMutator | type):
            specs = [specs]
        chosen: dict[str, BaseMutator] = {}
        for spec in specs or ["all"]:
            mutators = [mutator for mutator in defaults if spec in ("all", mutator.name)]
            if not mutators:
                mutators = [_create_mutator(spec, base_class, built_in)]
            for mutator in mutators:
                chosen[mutator.name] = mutator
        order = [*built_in, *chosen]
        return sorted(chosen.values(), key=lambda mutator: (not mutator.geometric, order.index(mutator.name)))


def _create_mutator(spec: Any, base_class: type[BaseMutator], built_in: dict[str, type[BaseMutator]]) -> BaseMutator:
    """Create a mutator from a name with parameters, from file.py:Class, from a class or from an instance."""
    if isinstance(spec, str) and not names_user_code(spec, built_in):
        name, params = split_spec(spec)
        if name not in built_in:
            raise UsageError(f"Unknown mutator '{name}' for these seeds. {suggest_choice(name, ['all', *built_in])}")
        return from_text(built_in[name], params)
    mutator = load_object(spec) if isinstance(spec, str) else spec
    if isinstance(mutator, type) and issubclass(mutator, base_class):
        mutator = from_text(mutator, {})
    if not isinstance(mutator, base_class) or not isinstance(getattr(mutator, "name", None), str):
        raise UsageError(
            f"{mutator!r} is not a mutator for these seeds. Give a name, or a {base_class.__name__} that has a `name`."
        )
    return mutator
