"""Resample and compress audio clips, which are one-dimensional arrays of floats from -1 to 1.

A batch of clips is one (inputs, samples) array, in which the shorter clips are padded on the right with NaN. No file
that is read may hold NaN, so padding cannot be mistaken for silence, and stays recognisable in a stored array.
"""

import io
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from nncov.io.user_code import import_extra

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")

# A run keeps the start of some clips for its report, at the rate of a telephone.
PREVIEW_RATE = 8_000
PREVIEW_SECONDS = 10
MAX_PLAYED_SECONDS = 30
_MP3_RATES = (8_000, 16_000, 22_050, 32_000, 44_100, 48_000)
_INT16_PEAK = 2**15 - 1


def is_audio_name(name: str) -> bool:
    """Tell by its suffix whether a file holds audio that can be read."""
    return PurePath(name).suffix.lower() in AUDIO_SUFFIXES


def pad_clips(clips: Sequence[np.ndarray]) -> np.ndarray:
    """Stack clips of any lengths into one float32 array, padded with NaN."""
    padded = np.full((len(clips), max(map(len, clips), default=0)), np.nan, np.float32)
    for row, clip in zip(padded, clips, strict=True):
        row[: len(clip)] = clip
    return padded


def unpad_clips(padded: Any) -> list[np.ndarray]:
    """Return each row of an array, or of a tensor on the CPU, without the NaN at its end."""
    return [row[: len(row) - int(np.isnan(row)[::-1].argmin())] for row in np.asarray(padded)]


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Bring a clip to another sampling rate with SciPy's polyphase filter."""
    if rate == new_rate:
        return samples
    from scipy.signal import resample_poly  # It takes a second to import.

    divisor = math.gcd(rate, new_rate)
    return np.asarray(resample_poly(samples, new_rate // divisor, rate // divisor), np.float32)


def make_preview(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the start of a clip as 16-bit samples at `PREVIEW_RATE`."""
    start = resample(np.nan_to_num(samples[: PREVIEW_SECONDS * rate]), rate, PREVIEW_RATE)
    return np.asarray((start.clip(-1, 1) * _INT16_PEAK).round(), np.int16)


def encode_mp3(samples: np.ndarray, rate: int) -> bytes:
    """Compress the start of a clip to the one format that every browser plays."""
    soundfile = import_extra("soundfile", "audio")
    samples = samples[: MAX_PLAYED_SECONDS * rate]
    if rate not in _MP3_RATES:
        nearest = min(_MP3_RATES, key=lambda mp3_rate: abs(mp3_rate - rate))
        samples = resample(samples, rate, nearest)
        rate = nearest
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="MP3")
    return file.getvalue()


def is_mp3(file: bytes) -> bool:
    """Tell what `encode_mp3` returned from a JPEG or PNG file. An MPEG frame starts with eleven set bits."""
    return file[:1] == b"\xff" and file[1:2] >= b"\xe0"
