"""Records what a run or a profile was made from, and says how two such records differ.

That includes recognising an encoder from one process to the next, so that a profile is not used with another one.
"""

import functools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nncov.config.specs import format_value
from nncov.data.records import Records
from nncov.errors import option
from nncov.io.checkpoint import Difference, compare_settings
from nncov.io.formats import Tree
from nncov.io.schemas import StoredOrigin

if TYPE_CHECKING:
    from nncov.capture.extractor import ActivationExtractor
    from nncov.models.encoders import Encoder

# These keys of `Origin.settings` are left out unless the user gives the option.
_OPTIONAL_SETTINGS = ("pixel_range", "output", "scores", "preprocessing", "sampling_rate")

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


@dataclass(frozen=True)
class Origin:
    """This names the model, the settings and the reference data behind a run or a profile."""

    model: str
    weights: str
    """A fingerprint of the weights."""
    settings: Mapping[str, Any]
    """Every setting that changes the values of neurons or their meaning."""
    reference: Mapping[str, Any] | None = None
    """The reference data's `fingerprint`, `inputs`, `sources` and sampling `seed`."""
    encoder: EncoderIdentity | None = None
    """What turned texts or rows into the model's inputs. It is None for arrays, and in files of format 1."""

    @classmethod
    def of(cls, extractor: "ActivationExtractor") -> "Origin":
        """Describe what an extractor measures. The keys of `settings` are stored, and enter fingerprints."""
        model = extractor.runner.model
        settings = {
            "layers": sorted(extractor.settings.layers),
            "activations": extractor.settings.activations,
            "reduce": extractor.settings.reduce,
            "trace": extractor.settings.trace,
            "mean": _to_list(model.mean),
            "std": _to_list(model.std),
            "image_size": _to_list(model.image_size),
            "task": extractor.task.name,
        }
        if model.is_variant:
            settings["model"] = model.name
        if extractor.reader.columns:
            settings["columns"] = extractor.reader.columns
        if extractor.options.pixel_range:
            settings["pixel_range"] = list(extractor.options.pixel_range)
        if extractor.options.sampling_rate and model.audio is None:
            settings["sampling_rate"] = extractor.options.sampling_rate
        if extractor.options.output is not None:
            settings["output"] = str(extractor.options.output)
        if extractor.options.scores is not None:
            settings["scores"] = extractor.options.scores
        preprocessing = extractor.options.preprocessing
        if preprocessing is not None:
            settings["preprocessing"] = str(getattr(preprocessing, "name", preprocessing))
        encoder = identify_encoder(model.encoder, reads_table=bool(extractor.reader.columns))
        return cls(model.name, extractor.runner.fingerprint(), settings, encoder=encoder)

    @property
    def fingerprints(self) -> dict[str, str | None]:
        """The hashes of the weights, the reference data and the settings."""
        return {
            "weights": self.weights,
            "reference": self.reference["fingerprint"] if self.reference else None,
            "settings": xxhash.xxh3_128_hexdigest(json.dumps(self.settings, sort_keys=True).encode()),
        }

    def differences(self, other: "Origin", *, reference: bool = True) -> list[Difference]:
        """Return the ways in which two origins differ, with or without those of their `reference` data.

        The key of a difference is "weights", "reference", "seed", "encode" or the name of a setting.
        """
        differences = []
        if self.weights != other.weights:
            differences.append(Difference("weights", f"the weights ({self.weights[:8]} and {other.weights[:8]})"))
        for key in {**self.settings, **other.settings}:
            first = self.settings.get(key)
            second = other.settings.get(key)
            if _settings_conflict(key, first, second):
                phrase = f"{option(key)} ({format_setting(first)} and {format_setting(second)})"
                differences.append(Difference(key, phrase))
        if self.encoder and other.encoder and self.encoder.differs_from(other.encoder):
            differences.append(Difference("encode", f"{option('encode')} ({self.encoder} and {other.encoder})"))
        if reference:
            differences += _compare_reference_data(self.reference or {}, other.reference or {})
        return differences

    def checkpoint_settings(self) -> dict[str, Any]:
        """Return the settings that `fuzz`, `attack` and `train` store, with the encoder if the model has one."""
        if self.encoder is None or not self.encoder.fingerprint:
            return dict(self.settings)
        return {**self.settings, "encoder": self.encoder.to_tree()}

    def checkpoint_differences(self, stored: Mapping[str, Any]) -> list[Difference]:
        """Return what comparing the stored `checkpoint_settings` key by key misses: a new option, another encoder."""
        if not stored:
            return []
        absent = {key: None for key in _OPTIONAL_SETTINGS if key not in stored}
        differences = compare_settings(absent, self.settings)
        if "encoder" in stored and self.encoder and EncoderIdentity(**stored["encoder"]).differs_from(self.encoder):
            differences.append(Difference("encode", option("encode")))
        return differences

    def to_tree(self) -> Tree:
        """Return the values of a `StoredOrigin`."""
        return {
            "model": self.model,
            "weights": self.weights,
            "settings": self.settings,
            "reference": self.reference,
            "encoder": None if self.encoder is None else self.encoder.to_tree(),
        }

    @classmethod
    def from_stored(cls, stored: StoredOrigin) -> "Origin":
        """Rebuild an origin from a file."""
        reference = None if stored.reference is None else dict(stored.reference)
        encoder = None
        if stored.encoder is not None:
            encoder = EncoderIdentity(stored.encoder.name, stored.encoder.fingerprint, stored.encoder.python)
        return cls(stored.model, stored.weights, stored.settings, reference, encoder)


def format_setting(value: Any) -> str:
    """Write a setting's value for a message or a report."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value)) or "none"
    return format_value(value)


def _to_list(values: Sequence[Any] | None) -> list[Any] | None:
    return None if values is None else list(values)


def _settings_conflict(key: str, first: Any, second: Any) -> bool:
    if key == "task":
        # The task stays "auto" until the model has run, as in an empty shard. Criteria see only its classes.
        # Generation also changes what the model is given.
        matters = not {"classification", "generation"}.isdisjoint((first, second))
        return "auto" not in (first, second) and first != second and matters
    if key == "columns" and not (first and second):
        return False  # Arrays have no columns.
    return bool(first != second)


def _compare_reference_data(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Difference]:
    if first.get("fingerprint") != second.get("fingerprint"):
        phrase = f"the reference data ({_describe_reference_data(first)} and {_describe_reference_data(second)})"
        return [Difference("reference", phrase)]
    if first.get("seed") != second.get("seed"):
        return [Difference("seed", f"{option('seed')} ({first['seed']} and {second['seed']})")]
    return []


def _describe_reference_data(reference: Mapping[str, Any]) -> str:
    return f"{reference['inputs']:,} inputs, {reference['fingerprint'][:8]}" if reference else "none"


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
        inputs = encoder(Records.of_texts([_SAMPLE_TEXT]))
    except Exception:
        return None  # A tokenizer without an unknown token may refuse the text.
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return None
    tokens = inputs["input_ids"].tolist()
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
