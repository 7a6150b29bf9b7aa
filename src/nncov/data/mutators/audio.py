"""These mutators change an audio clip as another speaker, room, line or microphone might."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from nncov.data.mutators.base import BaseMutator, Size, draw_sign
from nncov.data.waveforms import resample

# Speeds are multiples of one over this, which keeps the resampling filter short.
_SPEED_STEPS = 200
_FILTER_ORDER = 4
_SHORTEST_ECHO_SECONDS = 0.01


class AudioMutator(BaseMutator):
    """Subclass this to add a mutator of audio. Give it a `name`, and implement `apply`.

    Example:
        >>> class Invert(nncov.AudioMutator):
        ...     name = "invert"
        ...
        ...     def apply(self, samples, rate, strength, draws):
        ...         return -samples
    """

    @abstractmethod
    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        """Change one clip.

        Args:
            samples: One channel of floats from -1 to 1.
            rate: The samples in a second.
            strength: A value from 0 (no change) to 1.
            draws: Four random values, uniform in [0, 1).

        Returns:
            The changed clip, which may have another length.
        """


class Speed(AudioMutator):
    """Plays the clip faster or slower by up to the share `change`. The pitch moves with it."""

    name = "speed"

    def __init__(self, change: float = 0.1) -> None:
        self.change = change
        self._check("change", 0, 0.5)

    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        return resample(samples, self._steps(strength, draws), _SPEED_STEPS)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"speed times {self._steps(strength, draws) / _SPEED_STEPS:g}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher speed" if draw_sign(draws) > 0 else "lower speed"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {abs(self._steps(strength, draws) / _SPEED_STEPS - 1):.1%} or more"

    def _steps(self, strength: float, draws: Sequence[float]) -> int:
        return round(_SPEED_STEPS * (1 + draw_sign(draws) * strength * self.change))


class Echo(AudioMutator):
    """Adds one reflection, of up to `level` times the amplitude, after 10 ms to `delay` seconds."""

    name = "echo"

    def __init__(self, level: float = 0.3, delay: float = 0.08) -> None:
        self.level = level
        self.delay = delay
        self._check("level", 0, 1)
        self._check("delay", _SHORTEST_ECHO_SECONDS, 2)

    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        lag = round(self._seconds(draws) * rate)
        echoed = samples.copy()
        echoed[lag:] += strength * self.level * samples[:-lag]
        return echoed

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"echo of {strength * self.level:.0%} after {self._seconds(draws) * 1000:.0f} ms"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "an echo"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.level:.0%} or more"

    def _seconds(self, draws: Sequence[float]) -> float:
        return _SHORTEST_ECHO_SECONDS + draws[0] * (self.delay - _SHORTEST_ECHO_SECONDS)


class BandLimit(AudioMutator):
    """Removes what lies below at most `low` Hz, or above at least `high` Hz. The defaults are a telephone's band."""

    name = "band_limit"

    def __init__(self, low: float = 300, high: float = 3400) -> None:
        self.low = low
        self.high = high
        self._check("low", 0)
        self._check("high", low)

    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        from scipy.signal import butter, sosfilt

        kind, cutoff = self._filter(strength, draws)
        if not 0 < cutoff < rate / 2:
            return samples
        return np.asarray(sosfilt(butter(_FILTER_ORDER, cutoff, kind, fs=rate, output="sos"), samples))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        kind, cutoff = self._filter(strength, draws)
        return f"band limit {'below' if kind == 'lowpass' else 'above'} {cutoff:,.0f} Hz"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a high-pass filter" if draw_sign(draws) < 0 else "a low-pass filter"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        kind, cutoff = self._filter(strength, draws)
        return f"at {cutoff:,.0f} Hz or {'less' if kind == 'lowpass' else 'more'}"

    def _filter(self, strength: float, draws: Sequence[float]) -> tuple[str, float]:
        if draw_sign(draws) < 0 or not strength:
            return "highpass", strength * self.low
        return "lowpass", self.high / math.sqrt(strength)


class AudioNoise(AudioMutator):
    """Adds white noise, down to a signal-to-noise ratio of `snr` decibels."""

    name = "noise"

    def __init__(self, snr: float = 20) -> None:
        self.snr = snr
        self._check("snr", -20, 100)

    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        generator = np.random.default_rng([int(draw * 2**32) for draw in draws])
        deviation = strength * 10 ** (-self.snr / 20) * math.sqrt(np.square(samples, dtype=np.float64).mean())
        return np.asarray(samples + deviation * generator.standard_normal(len(samples), np.float32))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"noise {self.snr - 20 * math.log10(max(strength, 1e-6)):.0f} dB below the signal"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"at a signal-to-noise ratio of {self.snr - 20 * math.log10(max(strength, 1e-6)):.0f} dB or less"


class Gain(AudioMutator):
    """Makes the clip louder or quieter by up to `db` decibels, but never so loud that it clips."""

    name = "gain"

    def __init__(self, db: float = 12) -> None:
        self.db = db
        self._check("db", 0, 100)

    def apply(self, samples: np.ndarray, rate: int, strength: float, draws: Sequence[float]) -> np.ndarray:
        factor: float = 10 ** (draw_sign(draws) * strength * self.db / 20)
        headroom = max(1.0, 1 / max(float(np.abs(samples).max()), 1e-9))
        return np.asarray(samples * min(factor, headroom))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        if draw_sign(draws) < 0:
            return f"gain -{strength * self.db:.1f} dB"
        return f"gain up to +{strength * self.db:.1f} dB"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher gain" if draw_sign(draws) > 0 else "lower gain"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {strength * self.db:.1f} dB or more"


# They are applied in the order in which a recording is made: speaker, room, line and amplifier.
AUDIO_MUTATORS: list[type[AudioMutator]] = [Speed, Echo, AudioNoise, BandLimit, Gain]
