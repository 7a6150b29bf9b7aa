"""The result of `nncov.layers`. It needs no torch, because stored runs hold skipped layers too."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nncov.results import JSON_FORMAT, Assumption, BaseResult, assumptions_to_json, data_frame, warnings_to_json

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class MeasuredLayer:
    """This is a layer whose neurons the criteria see."""

    name: str
    type: str
    neurons: int

    def to_dict(self) -> dict[str, Any]:
        """Return the layer as plain values."""
        return {"name": self.name, "type": self.type, "neurons": self.neurons}


@dataclass(frozen=True)
class SkippedLayer:
    """This is a module or a call that was not measured."""

    name: str
    type: str
    reason: str
    """Why it was skipped, for people. The wording may change between releases."""
    code: str
    """Why it was skipped, for programs, such as "never-ran". docs/reference/stored-formats.md lists the codes."""

    def to_dict(self) -> dict[str, Any]:
        """Return the layer as plain values, for JSON results and for run files."""
        return {"name": self.name, "type": self.type, "reason": self.reason, "code": self.code}


@dataclass(frozen=True)
class LayerList(BaseResult):
    """This lists the layers that `measure` would measure, in the order in which they run, and those it would skip.

    Example:
        layers = nncov.layers(model, test)
        [layer.name for layer in layers.skipped if layer.code == "never-ran"]
    """

    measured: tuple[MeasuredLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    trace: str | None
    """The layer at which the surprise and region criteria compare inputs."""
    warnings: tuple[str, ...] = ()
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    @property
    def neurons(self) -> int:
        """The number of neurons in all measured layers."""
        return sum(layer.neurons for layer in self.measured)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        return {
            "format": JSON_FORMAT,
            "neurons": self.neurons,
            "trace": self.trace,
            "measured": [layer.to_dict() for layer in self.measured],
            "skipped": [layer.to_dict() for layer in self.skipped],
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each layer, the measured ones first."""
        rows = [{**layer.to_dict(), "measured": True} for layer in self.measured]
        rows += [{**layer.to_dict(), "measured": False} for layer in self.skipped]
        return data_frame(rows, ["name", "type", "measured", "neurons", "code", "reason"]).astype({"neurons": "Int64"})
