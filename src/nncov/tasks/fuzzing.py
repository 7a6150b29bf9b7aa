"""Defines the part of a task that says what changed copies of an input have to keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nncov.data.mutators.base import BaseMutator
from nncov.data.mutators.geometry import Motion


@dataclass(frozen=True)
class Change:
    """Says how the output for one mutant departs from its target."""

    failures: Mapping[int, str] = field(default_factory=dict)
    """Each failure in words, such as "missed the dog", under a number from 0 that tells it from the seed's others.

    The number may be that of an object, a label or an entity. A mutant without failures passes.
    """
    margin: float | None = None
    """How far the output is from failing, on any scale. It is positive for a pass, and None if the task cannot tell."""


class FuzzRules:
    """These are the methods of a task that `fuzz` and `replay` ask, each about one input.

    An `output` is one input's item of what `decode` returned. Labels, outputs and targets consist of dicts, lists,
    tuples, texts, numbers, arrays and tensors, so that they can be stored without pickle.
    """

    fuzz_mutators: tuple[str | BaseMutator, ...] | None = None
    """The default mutators, written as for the option `mutators`. None stands for all that suit the inputs."""
    fuzz_validity: str = ""
    """The default bounds on a mutant, written as for the option `validity`."""
    tolerance_limits_movement: bool = False
    """Whether the fuzzer takes `tolerance` as a limit on how far an output moves, and not on its error."""

    @property
    def can_compare(self) -> bool:
        """Whether `compare` can say that an output fails."""
        raise NotImplementedError

    @property
    def moves_labels(self) -> bool:
        """Whether labels have positions in the image."""
        return type(self).move_label is not FuzzRules.move_label

    def fuzz_target(self, label: Any, output: Any) -> Any:
        """Return what every mutant of a seed has to keep, or None to set the seed aside.

        A target is shaped like a label, and holds what the model got right on the seed. If `label` is None, it is
        the model's own prediction.
        """
        return output

    def move_label(self, label: Any, motion: Motion) -> Any:
        """Return a label or a target as it is after the image has been shifted, scaled, rotated or sheared."""
        return label

    def align_label(self, label: Any, output: Any) -> Any:
        """Return a label as it applies to the output for a changed input, which may have other words."""
        return label

    def compare(self, target: Any, output: Any) -> Change:
        """Return the ways in which a mutant's output clearly misses its target. The seed's own output has to pass."""
        raise NotImplementedError

    def describe_label(self, label: Any) -> str:
        """Put a label or a target into one line of text."""
        return label if isinstance(label, str) else ""

    def describe_output(self, output: Any) -> str:
        """Put an output into one line of text."""
        return output if isinstance(output, str) else ""
