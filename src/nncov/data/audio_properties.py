"""Compute the plain properties of audio clips, by which groups of them are described."""

from collections.abc import Sequence

import numpy as np

from nncov.data.properties import InputProperties

_FRAME_SECONDS = 0.025
# A frame this far below the loudest one, in decibels, is a pause.
_PAUSE_DB = 30
_SILENCE_DB = -100
_FULL_SCALE = 0.99
_BANDWIDTH_SHARE = 0.99


def compute_audio_properties(clips: Sequence[np.ndarray], rate: int) -> InputProperties:
    """Measure each clip's duration, levels, pauses, clipping and bandwidth."""
    rows = [_measure_clip(np.nan_to_num(clip), rate) for clip in clips]
    columns = {name: np.array([row[name] for row in rows], np.float32) for name in (rows[0] if rows else ())}
    return InputProperties("audio", len(clips), columns)


def _measure_clip(samples: np.ndarray, rate: int) -> dict[str, float]:
    width = min(len(samples), round(_FRAME_SECONDS * rate))
    frames = samples[: len(samples) // width * width].reshape(-1, width).astype(np.float64)
    powers = np.square(frames).mean(axis=1)
    levels = _to_decibels(powers)
    spectrum = np.square(np.abs(np.fft.rfft(frames * np.hanning(width)))).sum(axis=0).cumsum()
    return {
        "duration": len(samples) / rate,
        "loudness": float(_to_decibels(powers.mean())),
        "noise floor": float(np.quantile(levels, 0.1) - levels.max()),
        "pauses": float((levels < levels.max() - _PAUSE_DB).mean()),
        "clipping": float((np.abs(samples) >= _FULL_SCALE).mean()),
        "bandwidth": int(spectrum.searchsorted(_BANDWIDTH_SHARE * spectrum[-1])) * rate / width,
    }


def _to_decibels(power: np.ndarray) -> np.ndarray:
    return np.asarray(10 * np.log10(np.maximum(power, 10 ** (_SILENCE_DB / 10))))
