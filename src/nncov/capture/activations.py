"""What capture hands to criteria."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

FLOAT32_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Activations:
    """The neuron values of some inputs, one row per input, on the model's device."""

    layers: Mapping[str, Tensor]
    """An (inputs, neurons) tensor for each layer that ran, in running order."""
    trace: Tensor | None = None
    """(inputs, features): what surprise and region coverage compare."""
    outputs: Tensor | None = None
    """(inputs, classes) logits, or None for a model without classes."""
    labels: Tensor | None = None
    """True classes where they are known, else -1. They only break results down by class."""
    indices: Tensor | None = None
    """Each input's position in its suite, where it has one."""
    decoded: Tensor | None = None
    """The task's outputs, which searchers judge. They are only there if they were asked for."""
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self._floats()[0]) if self._floats() else 0

    @property
    def device(self) -> torch.device:
        return self._floats()[0].device if self._floats() else torch.device("cpu")

    @property
    def widths(self) -> dict[str, int]:
        return {name: values.shape[1] for name, values in self.layers.items()}

    @property
    def predicted(self) -> Tensor:
        """The predicted class. Without classes, every input is in group 0."""
        if self.outputs is None:
            return torch.zeros(len(self), dtype=torch.long, device=self.device)
        outputs = self.outputs
        return self.memo("predicted", lambda: outputs.argmax(1))

    @property
    def finite(self) -> Tensor:
        """For each input, whether all its values are free of NaN and infinity."""
        return self.memo("finite", self._find_finite)

    def only_finite(self) -> "Activations":
        # None stands for the batch itself, which must not refer to itself or it outlives its use.
        rest = self.memo("only_finite", lambda: None if self.finite.all() else self.take(self.finite))
        return self if rest is None else rest

    def take(self, rows: Tensor | slice) -> "Activations":
        def pick(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[rows]

        layers = {name: values[rows] for name, values in self.layers.items()}
        return Activations(
            layers, pick(self.trace), pick(self.outputs), pick(self.labels), pick(self.indices), pick(self.decoded)
        )

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Work that several criteria share is done once per batch."""
        if key not in self._memo:
            self._memo[key] = compute()
        value: T = self._memo[key]
        return value

    def fits(self, other: "Activations") -> bool:
        """Whether both took the same path through the model, so that they can be joined."""
        return self._form() == other._form()

    @staticmethod
    def join(parts: Sequence["Activations"]) -> "Activations":
        if len(parts) == 1:
            return parts[0]

        def stacked(attribute: str) -> Tensor | None:
            values = [getattr(part, attribute) for part in parts]
            return None if values[0] is None else torch.cat(values)

        layers = {name: torch.cat([part.layers[name] for part in parts]) for name in parts[0].layers}
        return Activations(
            layers, stacked("trace"), stacked("outputs"), stacked("labels"), stacked("indices"), stacked("decoded")
        )

    def _form(self) -> object:
        extras = [
            None if x is None else x.shape[1:]
            for x in (self.trace, self.outputs, self.labels, self.indices, self.decoded)
        ]
        return self.widths, extras

    def _floats(self) -> list[Tensor]:
        return [x for x in (*self.layers.values(), self.trace, self.outputs) if x is not None]

    def _find_finite(self) -> Tensor:
        # A sum that is finite has no term that is not, and that is the usual case.
        if self._floats() and torch.stack([values.sum().float() for values in self._floats()]).isfinite().all():
            return torch.ones(len(self), dtype=torch.bool, device=self.device)
        # Zero times a finite number is zero, and times anything else NaN. Faster than isfinite.
        total = torch.zeros(len(self), device=self.device)
        for values in self._floats():
            total += (values * 0).sum(1)
        return total == 0
