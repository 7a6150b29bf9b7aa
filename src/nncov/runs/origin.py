"""What a run or a profile was made from, and how two of them differ."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xxhash

from nncov.config.specs import format_value

if TYPE_CHECKING:
    from nncov.capture.extractor import ActivationExtractor


@dataclass(frozen=True)
class Origin:
    model: str
    weights: str
    """A fingerprint of the weights."""
    settings: Mapping[str, Any]
    """Every setting that changes the values of neurons or their meaning."""
    reference: Mapping[str, Any] | None = None
    """The reference data's `fingerprint`, `inputs`, `sources` and sampling `seed`."""

    @classmethod
    def of(cls, extractor: "ActivationExtractor") -> "Origin":
        """Describe what an extractor measures. The keys of `settings` are stored, and enter fingerprints."""
        model, capture = extractor.runner.model, extractor.settings
        settings = {
            "layers": sorted(capture.layers),
            "activations": capture.activations,
            "reduce": capture.reduce,
            "trace": capture.trace,
            "mean": model.mean and list(model.mean),
            "std": model.std and list(model.std),
            "image_size": model.image_size and list(model.image_size),
            "task": extractor.task.name,
        }
        if extractor.reader.columns:
            settings["columns"] = extractor.reader.columns
        return cls(model.name, extractor.runner.fingerprint(), settings)

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "weights": self.weights,
            "reference": self.reference["fingerprint"] if self.reference else None,
            "settings": xxhash.xxh3_128_hexdigest(json.dumps(self.settings, sort_keys=True).encode()),
        }

    def differences(self, other: "Origin", *, weights: bool = True, reference: bool = True) -> list[str]:
        found = []
        if weights and self.weights != other.weights:
            found.append(f"the weights ({self.weights[:8]} and {other.weights[:8]})")
        for key in {**self.settings, **other.settings}:
            mine, theirs = self.settings.get(key), other.settings.get(key)
            # The task stays "auto" until the model has run, as in an empty shard. Arrays have no columns.
            unknown = (key == "task" and "auto" in (mine, theirs)) or (key == "columns" and not (mine and theirs))
            if mine != theirs and not unknown:
                found.append(f"--{key.replace('_', '-')} ({format_setting(mine)} and {format_setting(theirs)})")
        mine, theirs = self.reference or {}, other.reference or {}
        if reference and mine.get("fingerprint") != theirs.get("fingerprint"):
            found.append(f"the reference data ({_described(mine)} and {_described(theirs)})")
        elif reference and mine.get("seed") != theirs.get("seed"):
            found.append(f"--seed ({mine['seed']} and {theirs['seed']})")
        return found


def format_setting(value: Any) -> str:
    return (",".join(map(format_value, value)) or "none") if isinstance(value, list | tuple) else format_value(value)


def _described(reference: Mapping[str, Any]) -> str:
    return f"{reference['inputs']:,} inputs, {reference['fingerprint'][:8]}" if reference else "none"
