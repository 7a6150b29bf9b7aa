"""Chooses mutators and validity rules for image, text or table seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nncov.config.specs import from_text, split_spec
from nncov.data.mutators import BUILT_IN, CONDITIONS, IMAGE_MUTATORS
from nncov.data.mutators.audio import AUDIO_MUTATORS, AudioMutator
from nncov.data.mutators.base import BaseMutator, Mutator
from nncov.data.mutators.geometry import Affine
from nncov.data.mutators.paper import paper_mutators
from nncov.data.mutators.rows import CategorySwap, ColumnSummary, NumericStep, RowMutator
from nncov.data.mutators.text import TEXT_MUTATORS, TextMutator
from nncov.data.mutators.text_content import CONTENT_MUTATORS, ContentMutator, WordSwap
from nncov.errors import NncovError, UsageError, format_list, option, suggest_choice
from nncov.fuzzing.audio_engine import AudioMutationEngine
from nncov.fuzzing.chains import MutationEngine
from nncov.fuzzing.engines import RowMutationEngine, TextMutationEngine
from nncov.fuzzing.guide import PAPER_PRESET
from nncov.fuzzing.image_engine import ImageMutationEngine, MixedImageMutationEngine
from nncov.fuzzing.seeds import AudioSeeds, ImageSeeds, MixedImageSeeds, RecordSeeds, Seeds
from nncov.fuzzing.validity import (
    AudioValidity,
    ConservativeValidity,
    ImageValidity,
    PaperValidity,
    RowValidity,
    TextValidity,
    UnboundedImageValidity,
    UnboundedRowValidity,
)
from nncov.io.user_code import load_object, names_user_code
from nncov.tasks.base import Task

MutatorLike = str | BaseMutator | type[BaseMutator]

# Under other tasks, such as generation, another name or place may call for another answer.
_TASKS_THAT_IGNORE_CONTENT = ("classification", "multilabel", "regression", "tokens")
_ADDED_IMAGE_MUTATORS = [mutator_class for group in CONDITIONS.values() for mutator_class in group]
# A campaign uses these only if they are named, so that its defaults stay those of earlier releases.
_OPTIONAL = (*_ADDED_IMAGE_MUTATORS, *CONTENT_MUTATORS)
# Fog or low light changes every pixel a lot and leaves the content, so the usual bounds would reject most of it.
_BOUNDS_OF_CONDITIONS = {"rms": "0.3", "area": "1", "correlation": "0.7", "steps": "1"}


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
    ignores_content: bool = False
    """Whether the task's answer should stay under other names, places and added sentences."""
    sweeps: bool = False
    """Whether this is for a sweep, which has more mutators by default, and no bounds on a mutant."""

    def for_task(self, task: Task) -> "MutationConfig":
        """Return this configuration with a task's defaults, except under the paper's preset, which has its own."""
        config = replace(self, moves_labels=task.moves_labels, ignores_content=task.name in _TASKS_THAT_IGNORE_CONTENT)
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
        return self._create_text_engine(seeds, bounds)

    def _create_text_engine(self, seeds: RecordSeeds, bounds: dict[str, str]) -> MutationEngine:
        defaults = [mutator_class() for mutator_class in TEXT_MUTATORS]
        added = CONTENT_MUTATORS if self.sweeps and self.ignores_content else ()
        mutators = self._choose_mutators(TextMutator, [*TEXT_MUTATORS, *CONTENT_MUTATORS], defaults, added)
        swaps = [mutator.name for mutator in mutators if isinstance(mutator, WordSwap)]
        if swaps and len(seeds.records.columns) > 1 and not self.sweeps:
            raise UsageError(
                f"A campaign changes one text of a pair at a time, so the mutator {swaps[0]} would make the two "
                f"disagree. Leave it out, or use {option('sweep', True)}, which changes both alike."
            )
        validity = from_text(TextValidity, bounds)
        validity.admitted = [mutator for mutator in mutators if isinstance(mutator, ContentMutator)]
        return TextMutationEngine(seeds, mutators, validity)

    def _create_image_engine(self, seeds: ImageSeeds, bounds: dict[str, str]) -> MutationEngine:
        validity: ImageValidity
        if self.preset == PAPER_PRESET:
            mutators = self._choose_mutators(Mutator, IMAGE_MUTATORS, paper_mutators(), groups=CONDITIONS)
            validity = from_text(PaperValidity, bounds)
        else:
            defaults = [mutator_class() for mutator_class in BUILT_IN.values()]
            added = _ADDED_IMAGE_MUTATORS if self.sweeps else []
            mutators = self._choose_mutators(Mutator, IMAGE_MUTATORS, defaults, added, CONDITIONS)
            if all(type(mutator) in _ADDED_IMAGE_MUTATORS for mutator in mutators):
                bounds = _BOUNDS_OF_CONDITIONS | bounds
            validity = from_text(ConservativeValidity, bounds)
        if self.sweeps:
            validity = UnboundedImageValidity()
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
        validity = UnboundedRowValidity() if self.sweeps else from_text(RowValidity, bounds)
        return RowMutationEngine(seeds, mutators, validity, columns)

    def _choose_mutators(
        self,
        base_class: type[BaseMutator],
        built_in_classes: Sequence[type[BaseMutator]],
        defaults: Sequence[BaseMutator],
        added_defaults: Sequence[type[BaseMutator]] = (),
        groups: Mapping[str, Sequence[type[BaseMutator]]] | None = None,
    ) -> list[Any]:
        """Return the mutators that the user asked for, with the geometric ones first and then in the built-in order.

        A later mutator replaces an earlier one of the same name, so `all` and `rotate:degrees=5` go together.
        A task's own mutators replace `defaults`, and not `added_defaults`. The name of a group stands for its members.
        """
        built_in = {mutator_class.name: mutator_class for mutator_class in built_in_classes}
        if self.task_mutators is not None:
            defaults = [_create_mutator(spec, base_class, built_in) for spec in self.task_mutators]
        defaults = [*(mutator_class() for mutator_class in added_defaults), *defaults]
        specs = self.mutators
        if isinstance(specs, str | BaseMutator | type):
            specs = [specs]
        chosen: dict[str, BaseMutator] = {}
        for spec in specs or ["all"]:
            mutators = [mutator for mutator in defaults if spec in ("all", mutator.name)]
            if not mutators and groups and isinstance(spec, str):
                mutators = [mutator_class() for mutator_class in groups.get(spec, ())]
            if not mutators:
                mutators = [_create_mutator(spec, base_class, built_in)]
            for mutator in mutators:
                chosen[mutator.name] = mutator
        # A user's mutator that has the name of an optional one still comes last, as its checkpoints expect.
        placed = [name for name, kind in built_in.items() if kind not in _OPTIONAL or type(chosen.get(name)) is kind]
        order = [*placed, *chosen]
        return sorted(chosen.values(), key=lambda mutator: (not mutator.geometric, order.index(mutator.name)))


def _create_mutator(spec: Any, base_class: type[BaseMutator], built_in: dict[str, type[BaseMutator]]) -> BaseMutator:
    """Create a mutator from a name with parameters, from file.py:Class, from a class or from an instance."""
    reserved = [name for name, kind in built_in.items() if kind not in _OPTIONAL]  # fog:Fog is a user's module.
    if isinstance(spec, str) and not names_user_code(spec, reserved):
        name, params = split_spec(spec)
        if name not in built_in:
            choices = ["all", *(CONDITIONS if base_class is Mutator else ()), *built_in]
            raise UsageError(f"Unknown mutator '{name}' for these seeds. {suggest_choice(name, choices)}")
        return from_text(built_in[name], params)
    mutator = load_object(spec) if isinstance(spec, str) else spec
    if isinstance(mutator, type) and issubclass(mutator, base_class):
        mutator = from_text(mutator, {})
    if not isinstance(mutator, base_class) or not isinstance(getattr(mutator, "name", None), str):
        raise UsageError(
            f"{mutator!r} is not a mutator for these seeds. Give a name, or a {base_class.__name__} that has a `name`."
        )
    return mutator
