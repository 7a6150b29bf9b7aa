"""What a criterion reports. This module does not import torch, so that stored results open quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nncov.errors import ResultWarning
from nncov.results import BaseResult, data_frame, to_json_dict, warnings_to_json

if TYPE_CHECKING:
    import pandas as pd

ValueKind = Literal["share", "count", "score"]
"""A share runs from 0 to 1. A count and a score have no maximum."""


@dataclass(frozen=True)
class LayerResult:
    """A criterion's value for one layer.

    Args:
        value: The layer's value, or None if it is undefined.
        covered: For a share, the number of cells that were covered.
        total: For a share, the number of cells in the layer.
        fraction: For a criterion that is a sum over layers, this layer's part of the sum.
        neurons: For a criterion of single neurons, the covered share of each neuron.

    Example:
        >>> nncov.LayerResult(0.75, covered=3, total=4)
        LayerResult(value=0.75, covered=3, total=4, fraction=None)
    """

    value: float | None
    covered: int | None = None
    total: int | None = None
    fraction: float | None = None
    neurons: np.ndarray | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Result(BaseResult):
    """A criterion's value for a test suite.

    Args:
        name: The criterion's name, such as "kmnc".
        label: The name with the parameters that differ from their defaults, such as "kmnc:k=10".
        params: All the parameters, including those that were derived from the reference data.
        kind: "share", "count" or "score".
        value: The value, or None if it is undefined.
        covered: For a share, the number of cells that were covered.
        total: For a share, the number of cells.
        layers: The result for each layer, by the layer's name.
        details: Further values that are specific to the criterion.
        notes: Remarks on how the value was computed.
        warnings: Reasons to distrust the value. Each becomes a `ResultWarning`, which is a string with a `code`.
        reason: Why the value is undefined.
        title: The criterion's name in words.
        means: One sentence on what the value says.
        caveat: One sentence on what the value does not say.

    Example:
        >>> result = nncov.measure(torch.nn.Linear(4, 3), torch.randn(1, 4), criteria="tknc")["tknc"]
        >>> result.covered, result.total
        (2, 3)
    """

    name: str
    label: str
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

    def __post_init__(self) -> None:
        # A user's criterion may give plain strings. Other types are left for the check of stored files to refuse.
        if all(isinstance(warning, str) for warning in self.warnings):
            object.__setattr__(self, "warnings", tuple(ResultWarning.of(warning) for warning in self.warnings))

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values: dict[str, Any] = {
            "name": self.name,
            "label": self.label,
            "params": self.params,
            "kind": self.kind,
            "value": self.value,
        }
        if self.kind == "share":
            values["covered"] = self.covered
            values["total"] = self.total
        values |= {
            "layers": [_layer_to_json(name, layer) for name, layer in self.layers.items()],
            "details": self.details,
            "notes": self.notes,
            **warnings_to_json(self.warnings),
            "reason": self.reason,
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each layer, with the columns `layer`, `value`, `covered`, `total` and `fraction`."""
        rows = [(name, layer.value, layer.covered, layer.total, layer.fraction) for name, layer in self.layers.items()]
        return data_frame(rows, columns=["layer", "value", "covered", "total", "fraction"])


def _layer_to_json(name: str, layer: LayerResult) -> dict[str, Any]:
    """Return a layer's entry in the JSON, without the numbers that its criterion does not give."""
    optional = {"covered": layer.covered, "total": layer.total, "fraction": layer.fraction}
    present = {key: number for key, number in optional.items() if number is not None}
    return {"name": name, "value": layer.value, **present}
