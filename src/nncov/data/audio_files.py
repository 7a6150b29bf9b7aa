"""Decode one audio file to a single channel, and say why if that cannot be done."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nncov.errors import NncovError, option
from nncov.io.user_code import import_extra

# The memory of self-attention grows with the square of a clip's length.
MAX_SECONDS = 120.0
# This is one frame of the usual speech features, and the receptive field of wav2vec 2.0.
MIN_SECONDS = 0.025
MIN_RATE = 1_000
MAX_RATE = 384_000
MAX_CHANNELS = 16
CHANNELS_ASSUMPTION = "Several channels in a clip are averaged. If they cancel each other, the loudest is used."

# The sum of unrelated channels keeps all of their energy, and that of equal ones has more.
_CANCELLED_SHARE = 0.1

# libsndfile reads what there is of a WAV file that was cut short, and only notes the sizes in its log.
_SIZE_MISMATCH = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe cannot know the size, and states one of about this or more.
_UNKNOWN_SIZE = 2**31 - 2**16


class UnusableClip(NncovError):
    """An audio file is damaged, empty or too long."""

    def __init__(self, path: Path, problem: str, remedy: str = "Replace or remove it") -> None:
        super().__init__(f"{path} {problem}. {remedy}, or pass {option('skip_unreadable', True)}.")


@dataclass(frozen=True, eq=False)
class Clip:
    """This is an audio file as it was decoded."""

    samples: np.ndarray
    """The file's channels mixed to one, as float32."""
    rate: int
    channels: int


def read_clip(path: Path, max_seconds: float | None = None, data: bytes | None = None) -> Clip:
    """Decode a file. Its header is checked first, so that a long recording is refused without being read.

    `max_seconds` is the most that the model hears of a clip, if it has such a limit. If the file's `data` is given,
    `path` only names it in messages.
    """
    soundfile = import_extra("soundfile", "audio")
    try:
        if not (path.stat().st_size if data is None else data):
            raise UnusableClip(path, "is empty")
        with soundfile.SoundFile(path if data is None else io.BytesIO(data)) as file:
            rate = file.samplerate
            if not MIN_RATE <= rate <= MAX_RATE or file.channels > MAX_CHANNELS:
                limits = f"{MIN_RATE:,} to {MAX_RATE:,} Hz and {MAX_CHANNELS} channels"
                raise UnusableClip(path, f"has {rate:,} Hz and {file.channels} channels, and the limits are {limits}")
            _check_duration(path, file.frames / rate, max_seconds)
            sizes = _SIZE_MISMATCH.search(file.extra_info)
            if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
                raise UnusableClip(path, f"is cut short: it has {int(sizes[2]):,} of {int(sizes[1]):,} bytes of sound")
            frames = file.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise UnusableClip(path, f"is damaged, or is not audio ({error.error_string.rstrip('.')})") from error
    except OSError as error:
        raise UnusableClip(path, f"cannot be read ({error.strerror})") from error
    _check_duration(path, len(frames) / rate, max_seconds)
    if not np.isfinite(frames).all():
        raise UnusableClip(path, "holds NaN or infinity")
    return Clip(_mix_channels(frames), rate, frames.shape[1])


def _mix_channels(frames: np.ndarray) -> np.ndarray:
    """Return the mean of the channels, or the loudest one if they cancel, as they do when one is wired in reverse."""
    energies = np.square(frames).sum(axis=0)
    if np.square(frames.sum(axis=1)).sum() < _CANCELLED_SHARE * energies.sum():
        return np.ascontiguousarray(frames[:, energies.argmax()])
    return np.asarray(frames.mean(axis=1))


def _check_duration(path: Path, seconds: float, max_seconds: float | None) -> None:
    if not seconds:
        raise UnusableClip(path, "holds no samples")
    if seconds < MIN_SECONDS:
        raise UnusableClip(path, f"lasts {seconds * 1000:.3g} ms, and a clip needs at least {MIN_SECONDS * 1000:g} ms")
    if seconds > (max_seconds or MAX_SECONDS):
        limit = f"the model hears only {max_seconds:g} s" if max_seconds else f"the limit is {MAX_SECONDS:g} s"
        raise UnusableClip(path, f"lasts {seconds:,.1f} s, and {limit}", "Cut it into shorter clips")
