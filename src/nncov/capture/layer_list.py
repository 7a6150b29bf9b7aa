"""The layers of a model, as a result."""

from dataclasses import asdict, dataclass
from typing import Any

NEVER_RAN = "never ran"
UNRECOGNISED = "its weights are used in an operation that is not a known layer; select it with --layers"
SCRIPTED = "TorchScript hides its layers; use the module it was made from"
NEEDS_ATTENTION = (NEVER_RAN, UNRECOGNISED, SCRIPTED)


@dataclass(frozen=True)
class MeasuredLayer:
    name: str
    type: str
    neurons: int


@dataclass(frozen=True)
class SkippedLayer:
    name: str
    type: str
    reason: str


@dataclass(frozen=True)
class LayerList:
    """What `measure` would measure, in running order, and what it would not."""

    measured: tuple[MeasuredLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    trace: str | None
    warnings: tuple[str, ...] = ()

    @property
    def neurons(self) -> int:
        return sum(layer.neurons for layer in self.measured)

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import layers_html

        return layers_html(self)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return {
            "format": 1,
            "neurons": self.neurons,
            "trace": self.trace,
            "measured": [asdict(layer) for layer in self.measured],
            "skipped": [asdict(layer) for layer in self.skipped],
            "warnings": list(self.warnings),
        }
