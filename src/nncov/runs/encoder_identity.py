"""Recognises an encoder from one process to the next, so that a profile is not used with another one."""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nncov.data.records import Records

if TYPE_CHECKING:
    from nncov.models.encoders import Encoder

# A tokenizer is recognised by what it makes of this text.
_SAMPLE_TEXT = "The 12 quick brown foxes weren't JUMPING over a naïve dog's kennel, 東京!"
_MAX_DEPTH = 6
_SCALARS = (bool, int, float, str, bytes, type(None))


@dataclass(frozen=True)
class EncoderIdentity:
    """This says what turned texts or table rows into a model's inputs."""

    name: str
    fingerprint: str
    python: str | None = None
    """The Python whose bytecode went into the fingerprint, if any did."""

    def __str__(self) -> str:
        return f"{self.name} {self.fingerprint[:8]}".strip()

    def differs_from(self, other: "EncoderIdentity") -> bool:
        """Return whether these are two encoders. Between versions of Python, only a function's name can tell."""
        if self.python and other.python and self.python != other.python:
            return self.name != other.name
        return self.fingerprint != other.fingerprint

    def to_tree(self) -> dict[str, str | None]:
        """Return the values of a `StoredEncoder`."""
        return {"name": self.name, "fingerprint": self.fingerprint, "python": self.python}


def identify_encoder(encoder: "Encoder", reads_table: bool) -> EncoderIdentity | None:
    """Describe a model's encoder. Return None for arrays without one, which may have been encoded in any way."""
    function = getattr(encoder, "function", None)
    if function is not None:
        digest = xxhash.xxh3_128()
        for part in _describe(function, depth=0):
            digest.update(part.encode(errors="backslashreplace"))
        name = getattr(function, "__name__", type(function).__name__)
        return EncoderIdentity(name, digest.hexdigest(), sys.implementation.cache_tag)
    if encoder.takes_text:
        return _identify_tokenizer(encoder)
    return EncoderIdentity("none", "") if reads_table else None


def _identify_tokenizer(encoder: "Encoder") -> EncoderIdentity | None:
    try:
        tokens = encoder(Records.of_texts([_SAMPLE_TEXT]))["input_ids"].tolist()
    except Exception:
        return None  # A tokenizer without an unknown token may refuse the text.
    return EncoderIdentity("tokenizer", xxhash.xxh3_128_hexdigest(repr(tokens).encode()))


def _describe(value: Any, depth: int) -> Iterator[str]:
    """Yield what decides a callable's results: its code, and the constants and fitted values that it holds.

    Lists, sets and the numbers among an object's attributes are left out, because code keeps logs and counts in them.
    """
    if isinstance(value, _SCALARS):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield _hash_array(value)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, Mapping):
        if all(isinstance(key, str) and isinstance(index, int | np.integer) for key, index in value.items()):
            yield repr(sorted(value.items()))  # This is a vocabulary.
    elif depth < _MAX_DEPTH:
        for part in _parts_of(value):
            yield from _describe(part, depth + 1)


def _parts_of(value: Any) -> list[Any]:
    """Return the values that a function, a tuple or another object is made of."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, tuple(sorted((value.__kwdefaults__ or {}).items()))]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return parts
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, tuple(sorted(value.keywords.items()))]
    attributes = sorted(getattr(value, "__dict__", {}).items())
    fitted = [item for name, item in attributes if isinstance(item, np.ndarray | dict) and not name.startswith("_")]
    return [type(value).__name__, *fitted]


def _hash_array(array: np.ndarray) -> str:
    """Hash an array of numbers. The bytes of an array of objects are addresses, which differ in every process."""
    if array.dtype.hasobject:
        return str(array.shape)
    return xxhash.xxh3_128_hexdigest(array.tobytes())
