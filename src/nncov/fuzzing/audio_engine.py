"""Turns mutants of audio seeds into clips."""

from collections.abc import Sequence

import numpy as np

from nncov.data.audio_files import MIN_SECONDS
from nncov.data.mutators.audio import AudioMutator
from nncov.data.ragged import ragged_array
from nncov.errors import NncovError
from nncov.fuzzing.chains import Mutant, MutationEngine, RenderedMutants, Step
from nncov.fuzzing.engines import report_mutator_errors
from nncov.fuzzing.seeds import AudioSeeds
from nncov.fuzzing.validity import UNCHANGED_TOLERANCE


class AudioMutationEngine(MutationEngine):
    """Mutates clips one at a time. A mutant is valid if it differs from its seed and has a length that can be read."""

    seeds: AudioSeeds
    mutators: Sequence[AudioMutator]

    def render(self, mutants: Sequence[Mutant]) -> RenderedMutants:
        clips = []
        valid = []
        for mutant in mutants:
            original = self.seeds.values[mutant.seed]
            clip = original
            for step in mutant.chain:
                clip = self._apply_step(clip, step)
            is_changed = len(clip) != len(original) or np.abs(clip - original).max() > UNCHANGED_TOLERANCE
            is_valid = bool(is_changed) and MIN_SECONDS <= len(clip) / self.seeds.rate <= self.seeds.max_seconds
            valid.append(is_valid)
            clips.append(_avoid_clipping(clip, original) if is_valid else original)
        return RenderedMutants(ragged_array(clips), np.array(valid), lambda: [None] * len(clips))

    def _apply_step(self, clip: np.ndarray, step: Step) -> np.ndarray:
        mutator = self.mutators[step.mutator]
        with report_mutator_errors(mutator):
            mutated = np.asarray(mutator.apply(clip.copy(), self.seeds.rate, step.strength, step.draws), np.float32)
        if mutated.ndim != 1 or not len(mutated) or not np.isfinite(mutated).all():
            raise NncovError(f"The mutator {mutator.name} has to return one channel of finite samples, and did not.")
        return mutated


def _avoid_clipping(clip: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Turn a clip down if it has become too loud for a file. Cutting its peaks off would be one more change."""
    excess = float(np.abs(clip).max()) / max(1.0, float(np.abs(original).max()))
    return clip / np.float32(excess) if excess > 1 else clip
