"""Holds the neuron values that capture hands to criteria."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from nncov.errors import NncovError

T = TypeVar("T")

FLOAT32_TOLERANCE = 1e-5
"""Rounding alone can change a single-precision activation by this relative amount."""


@dataclass(frozen=True, eq=False)
class Activations:
    """Holds the neuron values of some inputs, with one row for each input, on the model's device.

    A criterion receives these, and never sees the model.

    Example:
        >>> batch = Activations({"fc": torch.tensor([[1.0, -2.0], [0.5, 3.0]])})
        >>> len(batch), batch.widths
        (2, {'fc': 2})
    """

    layers: Mapping[str, Tensor]
    """An (inputs, neurons) tensor for each layer that ran, in running order."""
    trace: Tensor | None = None
    """The (inputs, features) vectors by which surprise and region coverage compare inputs."""
    outputs: Tensor | None = None
    """The (inputs, classes) logits, or None for a model without classes."""
    labels: Tensor | None = None
    """True classes where they are known, else -1. They only break results down by class."""
    indices: Tensor | None = None
    """Each input's position in its suite, where it has one."""
    decoded: Any = None
    """The task's outputs, as a tensor or a list with an item for each input, if they were asked for."""
    spreads: Mapping[str, Tensor] = field(default_factory=dict)
    """By layer, each neuron's standard deviation over positions. They are only there for `check`."""
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        tensors = self._float_tensors()
        return len(tensors[0]) if tensors else 0

    @property
    def device(self) -> torch.device:
        """The device that holds the values."""
        tensors = self._float_tensors()
        return tensors[0].device if tensors else torch.device("cpu")

    @property
    def widths(self) -> dict[str, int]:
        """The number of neurons in each layer."""
        return {name: values.shape[1] for name, values in self.layers.items()}

    @property
    def predicted(self) -> Tensor:
        """The class with the highest logit, by which criteria group inputs. Without classes, it is always 0."""
        outputs = self.outputs
        if outputs is None:
            return torch.zeros(len(self), dtype=torch.long, device=self.device)
        return self.memo("predicted", lambda: outputs.argmax(1))

    @property
    def finite(self) -> Tensor:
        """For each input, whether all its values are free of NaN and infinity."""
        return self.memo("finite", self._find_finite)

    def only_finite(self) -> "Activations":
        """Return the activations of the inputs whose values are all finite."""
        # None stands for the batch itself, which must not refer to itself or it outlives its use.
        subset = self.memo("only_finite", lambda: None if self.finite.all() else self.take(self.finite))
        return self if subset is None else subset

    def take(self, rows: Tensor | slice) -> "Activations":
        """Select some inputs.

        Args:
            rows: A slice, a tensor of row numbers, or a boolean mask.

        Returns:
            The activations of those inputs.
        """
        layers = {name: values[rows] for name, values in self.layers.items()}
        others = {name: values[rows] for name, values in self._optional_tensors().items()}
        spreads = {name: values[rows] for name, values in self.spreads.items()}
        decoded = self.decoded
        if isinstance(decoded, list):
            positions = torch.arange(len(decoded))[rows.cpu() if isinstance(rows, Tensor) else rows]
            decoded = [decoded[position] for position in positions.tolist()]
        elif decoded is not None:
            decoded = decoded[rows.to(decoded.device) if isinstance(rows, Tensor) else rows]
        return Activations(layers, spreads=spreads, decoded=decoded, **others)

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for this batch, however many criteria need it.

        Args:
            key: Identifies the value, and must include every parameter that it depends on.
            compute: Is called the first time that `key` is asked for.

        Returns:
            What `compute` returned.
        """
        if key not in self._memo:
            self._memo[key] = compute()
        value: T = self._memo[key]
        return value

    def fits(self, other: "Activations") -> bool:
        """Return whether both took the same path through the model, so that they can be joined."""
        return self.widths == other.widths and self._optional_shapes() == other._optional_shapes()

    @staticmethod
    def join(parts: Sequence["Activations"]) -> "Activations":
        """Concatenate the activations of several batches.

        Args:
            parts: At least one batch. They must all fit each other, as `fits` tells.

        Returns:
            The activations of all their inputs, in order.
        """
        first = parts[0]
        if len(parts) == 1:
            return first
        layers = {name: torch.cat([part.layers[name] for part in parts]) for name in first.layers}
        others = {name: torch.cat([getattr(part, name) for part in parts]) for name in first._optional_tensors()}
        spreads = {name: torch.cat([part.spreads[name] for part in parts]) for name in first.spreads}
        decoded = None if first.decoded is None else _join_decoded([part.decoded for part in parts])
        return Activations(layers, spreads=spreads, decoded=decoded, **others)

    def _optional_tensors(self) -> dict[str, Tensor]:
        tensors = {
            "trace": self.trace,
            "outputs": self.outputs,
            "labels": self.labels,
            "indices": self.indices,
        }
        return {name: values for name, values in tensors.items() if values is not None}

    def _optional_shapes(self) -> dict[str, torch.Size]:
        shapes = {name: values.shape[1:] for name, values in self._optional_tensors().items()}
        return shapes | ({"decoded": self.decoded.shape[1:]} if isinstance(self.decoded, Tensor) else {})

    def _float_tensors(self) -> list[Tensor]:
        return [values for values in (*self.layers.values(), self.trace, self.outputs) if values is not None]

    def _find_finite(self) -> Tensor:
        tensors = self._float_tensors()
        # A sum that is finite has no term that is not, and that is the usual case.
        if tensors and torch.stack([values.sum().float() for values in tensors]).isfinite().all():
            return torch.ones(len(self), dtype=torch.bool, device=self.device)
        # Zero times a finite number is zero, and times anything else NaN. This is faster than isfinite.
        total = torch.zeros(len(self), device=self.device)
        for values in tensors:
            total += (values * 0).sum(1)
        return total == 0


@dataclass(frozen=True, eq=False)
class Predictions:
    """Holds what `ActivationExtractor.predict` returns for a batch."""

    outputs: Any
    """The task's decoded outputs on the CPU, as a tensor or a list with an item for each input."""
    activations: list[Activations]
    """The activations of consecutive inputs. There are several parts if inputs took different paths."""

    @staticmethod
    def join(batches: Iterable[Activations], model_name: str) -> "Predictions":
        """Join the activations of consecutive batches, which hold the task's decoded outputs."""
        groups: list[list[Activations]] = []
        for part in batches:
            if not groups or not groups[-1][0].fits(part):
                groups.append([])
            groups[-1].append(part)
        parts = [Activations.join(group) for group in groups]
        if parts and isinstance(parts[0].decoded, list):
            return Predictions(_join_decoded([part.decoded for part in parts]), parts)
        outputs = [part.decoded.cpu() for part in parts if part.decoded is not None]
        if len({output.shape[1] for output in outputs}) != 1 or not outputs[0].shape[1]:
            raise NncovError(
                f"{model_name} does not return the same amount of numbers for each input, so its outputs "
                "cannot be compared. Give a module that calls it and returns one row of a fixed size for each input."
            )
        return Predictions(torch.cat(outputs), parts)


def _join_decoded(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
