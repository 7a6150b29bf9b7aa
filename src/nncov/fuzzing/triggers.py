"""Reads from the chains of findings which changes may have caused them, and from what strength on."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nncov.fuzzing.chains import Chain, MutationEngine, Step
from nncov.fuzzing.engines import report_mutator_errors

MAX_COMBINED_STEPS = 3
# Short chains show best what strength a change needs. Longer ones are used until there are this many.
MIN_CHAINS = 6


class StepKind(NamedTuple):
    """This says what a step does, whatever its strength."""

    mutator: int
    name: str


class Trigger(NamedTuple):
    """A trigger is one kind of step, or a combination of kinds, together with the oracle that it is said to fail."""

    oracle: int
    kinds: tuple[StepKind, ...]

    @property
    def name(self) -> str:
        return " with ".join(kind.name for kind in self.kinds)


@dataclass(frozen=True, eq=False)
class FailingChain:
    """Holds the steps of one finding by their kind."""

    seed: int
    oracle: int
    steps: dict[StepKind, Step]
    """The strongest step of each kind, in the order of the chain."""
    length: int

    @classmethod
    def of(cls, engine: MutationEngine, seed: int, oracle: int, chain: Chain) -> "FailingChain":
        """Sort the steps of a chain into kinds."""
        steps: dict[StepKind, Step] = {}
        for step in chain:
            kind = kind_of(engine, step)
            if kind not in steps or step.strength > steps[kind].strength:
                steps[kind] = step
        return cls(seed, oracle, steps, len(chain))

    def triggers(self, size: int) -> list[Trigger]:
        """Return the triggers of this many steps that the chain contains."""
        return [Trigger(self.oracle, kinds) for kinds in itertools.combinations(sorted(self.steps), size)]

    def contains(self, trigger: Trigger) -> bool:
        """Return whether the finding fails the trigger's oracle, and has all of its steps."""
        return self.oracle == trigger.oracle and all(kind in self.steps for kind in trigger.kinds)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """Claims that a trigger breaks seeds once it is as strong as in the stronger half of some findings."""

    trigger: Trigger
    chains: Sequence[Chain]
    """The trigger's steps in those findings. A test copies them, with their directions and places, to other seeds."""
    weakest: dict[StepKind, Step]
    """The weakest step of each kind in `chains`."""

    @classmethod
    def of(cls, engine: MutationEngine, trigger: Trigger, findings: Iterable[FailingChain]) -> "Hypothesis":
        """Form the hypothesis from findings, at least one of which contains the trigger."""
        shortest_of_seed: dict[int, FailingChain] = {}
        for finding in sorted(findings, key=lambda finding: finding.length):
            if finding.contains(trigger):
                shortest_of_seed.setdefault(finding.seed, finding)
        chosen = list(shortest_of_seed.values())
        max_length = chosen[:MIN_CHAINS][-1].length
        chosen = [finding for finding in chosen if finding.length <= max_length]

        graded = [kind for kind in trigger.kinds if engine.mutators[kind.mutator].graded]
        if graded:
            chosen.sort(key=lambda finding: min(finding.steps[kind].strength for kind in graded))
            chosen = chosen[len(chosen) // 2 :]
        chains = [tuple(step for kind, step in finding.steps.items() if kind in trigger.kinds) for finding in chosen]
        weakest = {kind: min(finding.steps[kind] for finding in chosen) for kind in trigger.kinds}
        return cls(trigger, chains, weakest)

    def covers(self, engine: MutationEngine, step: Step) -> bool:
        """Return whether a step is one of those that the hypothesis speaks of."""
        weakest = self.weakest.get(kind_of(engine, step))
        if weakest is None:
            return False
        return step.strength >= weakest.strength or not engine.mutators[step.mutator].graded

    def describe(self, engine: MutationEngine, seed: int) -> str:
        """Put the trigger and its strength into words. Sizes are those in the seed at this position."""
        phrases = []
        for kind, step in self.weakest.items():
            mutator = engine.mutators[kind.mutator]
            if not mutator.graded:
                phrases.append(kind.name)
                continue
            with report_mutator_errors(mutator):
                threshold = mutator.describe_threshold(step.strength, step.draws, engine.image_size(seed))
            phrases.append(f"{kind.name} {threshold}")
        return ", together with ".join(phrases) + ("," if len(phrases) > 1 else "")


def kind_of(engine: MutationEngine, step: Step) -> StepKind:
    """Return what a step does, whatever its strength."""
    mutator = engine.mutators[step.mutator]
    with report_mutator_errors(mutator):
        return StepKind(step.mutator, str(mutator.name_trigger(step.draws)))


def weigh_triggers(findings: Iterable[FailingChain], size: int) -> dict[Trigger, float]:
    """Return the number of seeds whose findings point to each trigger of this many steps.

    A finding that contains several such triggers counts as an equal fraction of a seed for each.
    """
    weights: dict[Trigger, dict[int, float]] = defaultdict(dict)
    for finding in findings:
        for trigger in finding.triggers(size):
            weight = 1 / math.comb(len(finding.steps), size)
            weights[trigger][finding.seed] = max(weight, weights[trigger].get(finding.seed, 0))
    return {trigger: sum(of_seeds.values()) for trigger, of_seeds in weights.items()}
