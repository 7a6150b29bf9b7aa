"""What a criterion reports. Free of torch, so that stored results open quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nncov.results import to_json_dict

ValueKind = Literal["share", "count", "score"]


@dataclass(frozen=True)
class LayerResult:
    """A criterion's value for one layer."""

    value: float | None
    covered: int | None = None
    total: int | None = None
    fraction: float | None = None
    """For a criterion that is a sum over layers, this layer's part of it."""
    neurons: np.ndarray | None = field(default=None, compare=False, repr=False)
    """For a criterion of single neurons, the covered share of each."""


@dataclass(frozen=True)
class Result:
    """A criterion's value for a suite. `value` is None when it is undefined, and `reason` says why."""

    name: str
    label: str
    """The name with the parameters that differ from their defaults, such as 'kmnc:k=10'."""
    params: Mapping[str, Any]
    kind: ValueKind
    value: float | None
    covered: int | None = None
    total: int | None = None
    layers: Mapping[str, LayerResult] = field(default_factory=dict, repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    reason: str | None = None
    title: str = field(default="", repr=False)
    means: str = field(default="", repr=False)
    caveat: str = field(default="", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        layers = [
            {"name": name, "value": layer.value, **_present(layer, "covered", "total", "fraction")}
            for name, layer in self.layers.items()
        ]
        share = {"covered": self.covered, "total": self.total} if self.kind == "share" else {}
        return to_json_dict(
            {
                **{key: getattr(self, key) for key in ("name", "label", "params", "kind", "value")},
                **share,
                "layers": layers,
                **{key: getattr(self, key) for key in ("details", "notes", "warnings", "reason")},
            }
        )

    def to_tree(self) -> dict[str, Any]:
        return {**vars(self), "layers": {name: vars(layer) for name, layer in self.layers.items()}}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "Result":
        layers = {name: LayerResult(**layer) for name, layer in tree["layers"].items()}
        lists = {key: tuple(tree[key]) for key in ("notes", "warnings")}
        return cls(**{**tree, **lists, "layers": layers})


def _present(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names if getattr(source, name) is not None}
